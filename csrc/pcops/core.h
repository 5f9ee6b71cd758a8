// What every operator shares: statuses, element types, and the context of a call.
//
// An operator is `pcops_status pcops_NAME(pcops_context*, const pcops_NAME_args*)`, for both
// devices. Arrays are dense, row-major, aligned to their element and on the context's device;
// outputs overlap nothing. The core never allocates, prints, exits, starts a thread or waits for
// the GPU unasked: memory, threads and the stream come from the context.
#ifndef PCOPS_CORE_H
#define PCOPS_CORE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define PCOPS_API extern "C" __attribute__((visibility("default")))
#else
#define PCOPS_API __attribute__((visibility("default")))
#endif

typedef enum {
  PCOPS_OK,
  PCOPS_INVALID_ARGUMENT,  // includes a size beyond a stated limit
  PCOPS_INVALID_TYPE,
  PCOPS_OUT_OF_MEMORY,
  PCOPS_DEVICE_ERROR,
} pcops_status;

typedef enum {
  PCOPS_F32,
  PCOPS_F64,
  PCOPS_F16,
  PCOPS_BF16,
  PCOPS_I8,
  PCOPS_I16,
  PCOPS_I32,
  PCOPS_I64,
  PCOPS_U8,
  PCOPS_U16,
  PCOPS_U32,
  PCOPS_U64,
  PCOPS_BOOL,
} pcops_dtype;

// An array of indices or lengths. `data` is NULL where an optional one is left out.
typedef struct {
  const void* data;
  pcops_dtype dtype;  // PCOPS_I32 or PCOPS_I64
} pcops_indices;

// A fault is bad input that shows only in an array's values. The kernel carries on safely, taking
// a bad index for -1 and clamping a bad length, and reports it through `pcops_fault_flag`.
typedef enum {
  PCOPS_FAULT_INDEX = 1,
  PCOPS_FAULT_LENGTH,
  PCOPS_FAULT_START,
  PCOPS_FAULT_PAIR,
  PCOPS_FAULT_REPEATED_PAIR,
  PCOPS_FAULT_DUPLICATE_VOXEL,
  PCOPS_FAULT_COORDINATE,
  PCOPS_FAULT_PTR,
  PCOPS_FAULT_MAX_POINTS,
} pcops_fault;

// How many words pcops_cuda_open provides.
enum { PCOPS_FAULT_WORDS = 1 << 15 };

// A kernel that meets a fault stores `tag << 8 | fault` in `*word`. Nothing in the core clears it.
typedef struct {
  uint32_t* word;  // the caller's on the CPU; on CUDA, set by pcops_cuda_open
  uint32_t tag;    // the caller's name for this call, below 2^24
  // Unless this is 0, the same goes to word[slot] too, and word[slot + 1] may get 1 + a row at
  // fault. With a slot for each call in flight, no fault hides another.
  uint32_t slot;
} pcops_fault_flag;

typedef void (*pcops_task)(int64_t begin, int64_t end, void* state);

enum { PCOPS_CPU = -1 };

typedef struct {
  int device;    // PCOPS_CPU, or the index of the current CUDA device
  void* stream;  // a cudaStream_t

  // Runs `task` over disjoint ranges that cover [0, count) and waits. Unused if `threads` is 1.
  void (*parallel_for)(int64_t count, pcops_task task, void* state);
  int threads;

  // Returns 64-byte-aligned memory on the device, or NULL. The caller releases it once the
  // operator has returned; on CUDA, in stream order. Called from the calling thread only.
  void* (*scratch)(void* owner, size_t bytes);
  void* owner;

  pcops_fault_flag fault;
  const char* error;  // static text, set along with any status but PCOPS_OK

  // Both or neither, to cut long CPU calls short. Any thread polls `stopped`, which must stay true
  // once it has been. The calling thread then calls `leave`, when no other is working any more.
  // That must not return: it may throw or longjmp, as the core holds nothing that needs releasing.
  bool (*stopped)(void* owner);
  void (*leave)(void* owner);
} pcops_context;

typedef enum { PCOPS_ISA_PORTABLE, PCOPS_ISA_AVX2, PCOPS_ISA_AVX512 } pcops_isa;

// The widest instruction set that this processor runs.
PCOPS_API pcops_isa pcops_best_isa(void);
// The instruction set in use, process-wide: the best one, unless another was set.
PCOPS_API pcops_isa pcops_current_isa(void);
// Returns false, and changes nothing, if this processor lacks `isa`.
PCOPS_API bool pcops_set_isa(pcops_isa isa);

// Keeps every GPU to what all of sm_80 and newer have: no wgmma, and 99 KiB of shared
// memory a block. Process-wide.
PCOPS_API void pcops_set_cuda_baseline(bool baseline);
PCOPS_API bool pcops_cuda_baseline(void);

// The compiled GPU code, as in "sm_80:sm_90a:compute_90", and the toolkit's version, as in 12090.
// NULL and 0 in a CPU-only build.
PCOPS_API const char* pcops_cuda_targets(void);
PCOPS_API int pcops_cuda_version(void);

// Makes `device` current for this thread and stores the one that was.
PCOPS_API pcops_status pcops_cuda_set_device(pcops_context* ctx, int device, int* previous);

// Readies a context for `ctx->device`, which must be current; required before an operator. Points
// `ctx->fault.word` at the device's fault words, which the host reads without synchronising.
// Fails, saying what to do, if this build cannot run on the device.
PCOPS_API pcops_status pcops_cuda_open(pcops_context* ctx);

// Waits for all work on the current device, so that every fault has been stored. `*waited` is
// false, and nothing happens, while `ctx->stream` is being captured into a graph.
PCOPS_API pcops_status pcops_cuda_wait(pcops_context* ctx, bool* waited);

#endif
