// What every launcher needs: the device's abilities, checked launches, and dispatch on type.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <type_traits>

#include "common/kernels.h"

namespace pcops {

constexpr unsigned kFullWarp = 0xffffffffU;

// Turing lacks asynchronous copies, mbarriers, warp reductions and all mma types but float16.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr bool kCompilingForAmpere = false;
#else
constexpr bool kCompilingForAmpere = true;
#endif
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kCompilingForWgmma = true;
#else
constexpr bool kCompilingForWgmma = false;
#endif

// What both the GPU and the code loaded for it can do, cut down if the baseline is forced.
struct DeviceInfo {
  int multiprocessors;
  int shared_bytes;    // the most that one block may use: 64 KiB on Turing, later at least 99
  bool ampere;         // or newer. Guard such code with kCompilingForAmpere
  bool wgmma;          // and such with kCompilingForWgmma
  bool quick_doubles;  // at least a quarter as quick as floats. Most GPUs manage a 64th
};

DeviceInfo device_info(const pcops_context* ctx);

inline cudaStream_t stream_of(const pcops_context* ctx) {
  return static_cast<cudaStream_t>(ctx->stream);
}

// Turns the result of a runtime call into a status.
pcops_status check(pcops_context* ctx, cudaError_t error);

constexpr bool kCooperative = true;

struct Shape {
  dim3 grid, block;
  size_t shared_bytes = 0;
  bool cooperative = false;  // all blocks are resident at once, and may wait for one another
};

pcops_status launch_untyped(pcops_context* ctx, const void* kernel, const Shape& shape,
                            void** arguments);

// Launches on the context's stream: PCOPS_TRY(launch(ctx, kernel, {grid, block}, arguments...)).
template <typename... Parameters>
pcops_status launch(pcops_context* ctx, void (*kernel)(Parameters...), const Shape& shape,
                    std::common_type_t<Parameters>... arguments) {
  void* pointers[] = {&arguments...};
  return launch_untyped(ctx, reinterpret_cast<const void*>(kernel), shape, pointers);
}

inline pcops_status fill_bytes(pcops_context* ctx, void* data, int value, size_t bytes) {
  return check(ctx, cudaMemsetAsync(data, value, bytes, stream_of(ctx)));
}

// The grid of a grid-stride loop over `count` items, `per_block` at a time.
inline unsigned blocks_for(int64_t count, int64_t per_block) {
  return static_cast<unsigned>(pcops_clamp(pcops_ceil_div(count, per_block), 1, 1 << 30));
}

// The launch of such a loop with a thread for each item.
inline Shape over(int64_t count) { return {blocks_for(count, 256), 256}; }

__device__ inline int64_t thread_index() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ inline int64_t thread_count() { return int64_t{gridDim.x} * blockDim.x; }

__host__ __device__ inline bool aligned(const void* pointer, size_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

// The type in which elements stored as T are computed and summed.
template <typename T>
using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

// N elements that move in one instruction.
template <typename T, int N = 16 / sizeof(T)>
struct alignas(sizeof(T) * N) Pack {
  T at[N];
};

// A store that leaves the cache to the data that will be read again.
template <typename T>
__device__ __forceinline__ void store_streaming(T* to, const T& value) {
  using Narrow = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
  using Wide = std::conditional_t<sizeof(T) == 8, uint2, uint4>;
  using Bits = std::conditional_t<sizeof(T) < 8, Narrow, Wide>;
  __stcs(reinterpret_cast<Bits*>(to), *reinterpret_cast<const Bits*>(&value));
}

// These call `function` with a value of the C++ type that `dtype` names.
template <typename Function>
pcops_status with_real(pcops_context* ctx, pcops_dtype dtype, Function function) {
  if (dtype == PCOPS_F32) return function(float{});
  if (dtype == PCOPS_F64) return function(double{});
  return pcops_fail(ctx, PCOPS_INVALID_TYPE, "unsupported dtype");
}

template <typename Function>
pcops_status with_floating(pcops_context* ctx, pcops_dtype dtype, Function function) {
  if (dtype == PCOPS_F16) return function(__half{});
  if (dtype == PCOPS_BF16) return function(__nv_bfloat16{});
  return with_real(ctx, dtype, function);
}

// For kernels that only move elements: an unsigned integer of the same size.
template <typename Function>
pcops_status with_bits(pcops_dtype dtype, Function function) {
  switch (pcops_dtype_size(dtype)) {
    case 1:
      return function(uint8_t{});
    case 2:
      return function(uint16_t{});
    case 4:
      return function(uint32_t{});
    default:
      return function(uint64_t{});
  }
}

}  // namespace pcops
