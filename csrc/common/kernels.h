// The kernels among which a family chooses, and how a choice is forced and watched.
//
// A family has two pure functions of a call's shape and the device: one names the kernel that
// should be fastest, and one says whether a kernel can serve the call at all.
#ifndef PCOPS_COMMON_KERNELS_H
#define PCOPS_COMMON_KERNELS_H

#include "common/base.h"
#include "common/boxes/kernels.h"
#include "common/gather/kernels.h"
#include "common/neighbors/kernels.h"
#include "common/rows/kernels.h"
#include "common/sampling/kernels.h"
#include "common/sparse_conv/kernels.h"
#include "common/stereo/kernels.h"
#include "common/voxels/kernels.h"
#include "pcops/kernels.h"

// Each kernel's constant and its name, "device.family.kernel".
#define PCOPS_KERNELS(X)                  \
  X(CPU_LOOP_THREADS, "cpu.loop.threads") \
  PCOPS_SAMPLING_KERNELS(X)               \
  PCOPS_NEIGHBORS_KERNELS(X)              \
  PCOPS_GATHER_KERNELS(X)                 \
  PCOPS_ROWS_KERNELS(X)                   \
  PCOPS_VOXELS_KERNELS(X)                 \
  PCOPS_SPARSE_CONV_KERNELS(X)            \
  PCOPS_STEREO_KERNELS(X)                 \
  PCOPS_BOXES_KERNELS(X)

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
