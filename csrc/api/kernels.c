// The forced kernels and the watcher.
#include "common/kernels.h"

#include <stdatomic.h>
#include <string.h>

#define NAME(constant, name) name,
static const char* const names[] = {PCOPS_KERNELS(NAME)};

// For each kernel: 1 + the one that is forced in its family, or 0.
static atomic_int forced[PCOPS_KERNEL_COUNT];
static void (*_Atomic current_watcher)(const char*);

const char* pcops_kernel_name(int kernel) {
  return kernel >= 0 && kernel < PCOPS_KERNEL_COUNT ? names[kernel] : NULL;
}

void pcops_force_kernel(int kernel) {
  const char* name = pcops_kernel_name(kernel);
  if (!name) return;
  const size_t family = (size_t)(strrchr(name, '.') - name) + 1;
  for (int other = 0; other < PCOPS_KERNEL_COUNT; other++) {
    if (strncmp(names[other], name, family) == 0) forced[other] = kernel + 1;
  }
}

void pcops_free_kernels(void) {
  for (int kernel = 0; kernel < PCOPS_KERNEL_COUNT; kernel++) forced[kernel] = 0;
}

void pcops_watch_kernels(void (*watcher)(const char* name)) { current_watcher = watcher; }

pcops_kernel pcops_forced_kernel(pcops_kernel usual, pcops_kernel otherwise) {
  const int kernel = forced[usual];
  return kernel ? (pcops_kernel)(kernel - 1) : otherwise;
}

void pcops_note_kernel(pcops_kernel kernel) {
  void (*watcher)(const char*) = current_watcher;
  if (watcher) watcher(names[kernel]);
}
