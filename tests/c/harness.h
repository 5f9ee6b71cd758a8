// Tests of the C API with no PyTorch, which `make sanitize` runs under ASan and UBSan.
//
// Each file here defines `void test_<file name>(pcops_context*)`. It is called for every
// instruction set, with one thread and with three.
#ifndef PCOPS_TESTS_HARNESS_H
#define PCOPS_TESTS_HARNESS_H

#include "pcops.h"

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))

// Exactly `count` uninitialised elements, so that any overrun is seen. Freed after the test.
#define ARRAY(type, count) ((type*)allocate((size_t)(count) * sizeof(type)))

_Noreturn void fail(const char* file, int line, const char* condition);
void* allocate(size_t bytes);

// Seeded: an integer in [0, n), and `count` floats in [-1, 1).
int64_t random_below(int64_t n);
float* random_floats(int64_t count);

// The fault reported since the last call, or 0.
int take_fault(pcops_context* ctx);

#endif
