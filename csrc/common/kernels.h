// The kernels among which a family chooses, and how a choice is forced and watched.
//
// A family has two pure functions of a call's shape and the device: one names the kernel that
// should be fastest, and one says whether a kernel can serve the call at all.
#ifndef PCOPS_COMMON_KERNELS_H
#define PCOPS_COMMON_KERNELS_H

#include "common/base.h"
#include "pcops/kernels.h"

// Each kernel's constant and its name, "device.family.kernel".
#define PCOPS_KERNELS(X)                                            \
  X(CPU_LOOP_THREADS, "cpu.loop.threads")                           \
  X(CPU_SAMPLING_STREAMED, "cpu.sampling.streamed")                 \
  X(CPU_SAMPLING_TREE, "cpu.sampling.tree")                         \
  X(CPU_SAMPLING_ROUNDS, "cpu.sampling.rounds")                     \
  X(CPU_KNN_UNSORTED, "cpu.knn.unsorted")                           \
  X(CPU_KNN_SORTED, "cpu.knn.sorted")                               \
  X(CPU_KNN_PACKETS, "cpu.knn.packets")                             \
  X(CPU_KNN_FEATURES, "cpu.knn.features")                           \
  X(CPU_BALL_QUERY_UNSORTED, "cpu.ball_query.unsorted")             \
  X(CPU_BALL_QUERY_SORTED, "cpu.ball_query.sorted")                 \
  X(CPU_GATHER_ROWS, "cpu.gather.rows")                             \
  X(CPU_GATHER_LANES, "cpu.gather.lanes")                           \
  X(CPU_GATHER_BACKWARD_ROWS, "cpu.gather_backward.rows")           \
  X(CPU_GATHER_BACKWARD_LANES, "cpu.gather_backward.lanes")         \
  X(CPU_PHOTOMETRIC_BANDS, "cpu.photometric.bands")                 \
  X(CPU_PHOTOMETRIC_PIXELS, "cpu.photometric.pixels")               \
  X(CUDA_SAMPLING_REGISTERS, "cuda.sampling.registers")             \
  X(CUDA_SAMPLING_ROUNDS, "cuda.sampling.rounds")                   \
  X(CUDA_SAMPLING_STREAMED, "cuda.sampling.streamed")               \
  X(CUDA_KNN_WARP_SCAN, "cuda.knn.warp_scan")                       \
  X(CUDA_KNN_WARP_WALK, "cuda.knn.warp_walk")                       \
  X(CUDA_KNN_PACKET_SCAN, "cuda.knn.packet_scan")                   \
  X(CUDA_KNN_PACKET_WALK, "cuda.knn.packet_walk")                   \
  X(CUDA_KNN_FEATURES, "cuda.knn.features")                         \
  X(CUDA_BALL_QUERY_WARP_SCAN, "cuda.ball_query.warp_scan")         \
  X(CUDA_BALL_QUERY_WARP_WALK, "cuda.ball_query.warp_walk")         \
  X(CUDA_BALL_QUERY_PACKET_SCAN, "cuda.ball_query.packet_scan")     \
  X(CUDA_BALL_QUERY_PACKET_WALK, "cuda.ball_query.packet_walk")     \
  X(CUDA_GATHER_DIRECT, "cuda.gather.direct")                       \
  X(CUDA_GATHER_INTERLEAVED, "cuda.gather.interleaved")             \
  X(CUDA_GATHER_STAGED, "cuda.gather.staged")                       \
  X(CUDA_INTERPOLATE_DIRECT, "cuda.interpolate.direct")             \
  X(CUDA_INTERPOLATE_INTERLEAVED, "cuda.interpolate.interleaved")   \
  X(CUDA_INTERPOLATE_STAGED, "cuda.interpolate.staged")             \
  X(CUDA_GATHER_BACKWARD_IN_PLACE, "cuda.gather_backward.in_place") \
  X(CUDA_GATHER_BACKWARD_ATOMICS, "cuda.gather_backward.atomics")   \
  X(CUDA_GATHER_BACKWARD_ONE_TILE, "cuda.gather_backward.one_tile") \
  X(CUDA_GATHER_BACKWARD_TILES, "cuda.gather_backward.tiles")       \
  X(CUDA_GATHER_BACKWARD_SORTED, "cuda.gather_backward.sorted")     \
  X(CUDA_SPARSE_CONV_WARP, "cuda.sparse_conv.warp")                 \
  X(CUDA_SPARSE_CONV_TILES, "cuda.sparse_conv.tiles")               \
  X(CUDA_WEIGHT_GRAD_WARP, "cuda.weight_grad.warp")                 \
  X(CUDA_WEIGHT_GRAD_PANELS, "cuda.weight_grad.panels")             \
  X(CUDA_PHOTOMETRIC_TILES, "cuda.photometric.tiles")               \
  X(CUDA_PHOTOMETRIC_PIXELS, "cuda.photometric.pixels")

#define PCOPS_KERNEL_CONSTANT_(constant, name) constant,
typedef enum { PCOPS_KERNELS(PCOPS_KERNEL_CONSTANT_) PCOPS_KERNEL_COUNT } pcops_kernel;

#ifdef __cplusplus
extern "C" {
#endif
// The kernel that is forced in the family of `usual`, or `otherwise` if none is.
pcops_kernel pcops_forced_kernel(pcops_kernel usual, pcops_kernel otherwise);
// Tells the watcher, if there is one, that `kernel` runs.
void pcops_note_kernel(pcops_kernel kernel);
#ifdef __cplusplus
}
#endif

// `fastest(...)`, unless another kernel of its family is forced and `can_run(kernel, ...)`.
#define PCOPS_CHOOSE(fastest, can_run, ...)                               \
  __extension__({                                                         \
    const pcops_kernel usual_ = fastest(__VA_ARGS__),                     \
                       forced_ = pcops_forced_kernel(usual_, usual_);     \
    forced_ != usual_&& can_run(forced_, __VA_ARGS__) ? forced_ : usual_; \
  })

#endif
