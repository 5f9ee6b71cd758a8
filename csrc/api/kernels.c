// The forced kernels and the watcher.
#include "pcops/kernels.h"

#include <stdatomic.h>
#include <string.h>

#include "common/boxes/kernels.h"
#include "common/gather/kernels.h"
#include "common/neighbors/kernels.h"
#include "common/rows/kernels.h"
#include "common/sampling/kernels.h"
#include "common/sparse_conv/kernels.h"
#include "common/stereo/kernels.h"
#include "common/voxels/kernels.h"

// Numbers that no kernel has are NULL.
#define NAME(constant, name) [constant] = (name),
// clang-format off
static const char* const names[] = {
    NAME(CPU_LOOP_THREADS, "cpu.loop.threads")
    PCOPS_SAMPLING_KERNELS(NAME)
    PCOPS_NEIGHBORS_KERNELS(NAME)
    PCOPS_GATHER_KERNELS(NAME)
    PCOPS_ROWS_KERNELS(NAME)
    PCOPS_VOXELS_KERNELS(NAME)
    PCOPS_SPARSE_CONV_KERNELS(NAME)
    PCOPS_STEREO_KERNELS(NAME)
    PCOPS_BOXES_KERNELS(NAME)
};
// clang-format on
enum { NUMBERS = sizeof names / sizeof *names };

// For each kernel: 1 + the one that is forced in its family, or 0.
static atomic_int forced[NUMBERS];
static void (*_Atomic current_watcher)(const char*);

// The number of the kernel at `place` among those that exist.
static pcops_kernel kernel_at(int place) {
  for (int kernel = 0; kernel < NUMBERS; kernel++) {
    if (names[kernel] && place-- == 0) return kernel;
  }
  return PCOPS_NO_KERNEL;
}

const char* pcops_kernel_name(int place) {
  return kernel_at(place) == PCOPS_NO_KERNEL ? NULL : names[kernel_at(place)];
}

void pcops_force_kernel(int place) {
  const char* name = pcops_kernel_name(place);
  if (!name) return;
  const size_t family = (size_t)(strrchr(name, '.') - name) + 1;
  for (int other = 0; other < NUMBERS; other++) {
    if (names[other] && strncmp(names[other], name, family) == 0)
      forced[other] = kernel_at(place) + 1;
  }
}

void pcops_free_kernels(void) {
  for (int kernel = 0; kernel < NUMBERS; kernel++) forced[kernel] = 0;
}

void pcops_watch_kernels(void (*watcher)(const char* name)) { current_watcher = watcher; }

pcops_kernel pcops_forced_kernel(pcops_kernel usual, pcops_kernel otherwise) {
  const int kernel = forced[usual];
  return kernel ? kernel - 1 : otherwise;
}

void pcops_note_kernel(pcops_kernel kernel) {
  void (*watcher)(const char*) = current_watcher;
  if (watcher) watcher(names[kernel]);
}
