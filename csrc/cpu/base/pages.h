// Huge pages for large outputs.
#ifndef PCOPS_CPU_BASE_PAGES_H
#define PCOPS_CPU_BASE_PAGES_H

#include "common/base.h"

// Call it before filling an output. A large array comes fresh from the system, and faulting it in
// 4 KiB at a time takes several times as long as writing it.
void pcops_prefer_huge_pages(void* array, int64_t bytes);

#endif
