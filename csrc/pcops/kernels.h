// Forcing and watching the choice of kernels, for tests and tuning. All of it is process-wide.
// Which kernels exist, and their places, may change in any release.
#ifndef PCOPS_KERNELS_H
#define PCOPS_KERNELS_H

#include "pcops/core.h"

// The name of the kernel at `place` in the list of all, as in "cuda.knn.warp_walk", or NULL past
// the last.
PCOPS_API const char* pcops_kernel_name(int place);

// Makes the kernel's family run it on every call that it can serve, until pcops_free_kernels.
PCOPS_API void pcops_force_kernel(int place);
PCOPS_API void pcops_free_kernels(void);

// `watcher` gets the name of each chosen kernel as it starts, on any thread. NULL ends that.
PCOPS_API void pcops_watch_kernels(void (*watcher)(const char* name));

#endif
