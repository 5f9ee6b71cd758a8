// The kernels among which a family chooses, and how a choice is forced and watched.
//
// A family has two pure functions of a call's shape and the device: one names the kernel that
// should be fastest, and one says whether a kernel can serve the call at all.
#ifndef PCOPS_COMMON_KERNELS_H
#define PCOPS_COMMON_KERNELS_H

#include "common/base.h"

// A family's common/<family>/kernels.h lists each kernel's constant and its name,
// "device.family.kernel". It numbers them within its own range, so that no other family's code
// depends on the list.
typedef int pcops_kernel;
enum { PCOPS_KERNELS_PER_FAMILY = 32, CPU_LOOP_THREADS = 0, PCOPS_NO_KERNEL = -1 };

#define PCOPS_KERNEL_CONSTANT_(constant, name) constant,
#define PCOPS_NUMBER_KERNELS(list, family) \
  enum { list##_BEFORE = (family) * PCOPS_KERNELS_PER_FAMILY - 1, list(PCOPS_KERNEL_CONSTANT_) }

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
