// Asks Linux for transparent huge pages.
#define _DEFAULT_SOURCE  // NOLINT(bugprone-reserved-identifier): strict C11 hides madvise
#include "cpu/base/pages.h"

#include <sys/mman.h>

// From MAPPED_BYTES on, malloc maps each array by itself, so the advice ends with the array.
enum { MAPPED_BYTES = 32 << 20, HUGE_PAGE_BYTES = 2 << 20 };

void pcops_prefer_huge_pages(void* array, int64_t bytes) {
  if (bytes < MAPPED_BYTES) return;
  const int64_t skipped = (int64_t)(-(uintptr_t)array % HUGE_PAGE_BYTES);
  const int64_t whole = (bytes - skipped) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
  madvise((char*)array + skipped, (size_t)whole, MADV_HUGEPAGE);
}
