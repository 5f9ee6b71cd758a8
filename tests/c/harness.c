// The context, allocator and main loop of the C tests.
#define _POSIX_C_SOURCE 200112L
#include "harness.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// The build defines TESTS as TEST(extrude) TEST(crosscheck) ..., one for each file.
#define TEST(name) void test_##name(pcops_context*);
TESTS
#undef TEST
#define TEST(name) test_##name,
static void (*const tests[])(pcops_context*) = {TESTS};

enum { MAX_THREADS = 3, MAX_BLOCKS = 1 << 20 };

static void* blocks[MAX_BLOCKS];
static int block_count;
static uint64_t random_state;

void fail(const char* file, int line, const char* condition) {
  printf("%s:%d: failed with instruction set %d: %s\n", file, line, pcops_current_isa(), condition);
  exit(1);
}

static void* keep(void* block, size_t bytes) {
  CHECK(block && block_count < MAX_BLOCKS);
  blocks[block_count++] = block;
  return memset(block, 0xff, bytes);  // NaN or -1, to whatever reads it before writing
}

void* allocate(size_t bytes) { return keep(malloc(bytes), bytes); }

static void* scratch(void* owner, size_t bytes) {
  (void)owner;
  void* block = NULL;
  return posix_memalign(&block, 64, bytes) == 0 ? keep(block, bytes) : NULL;
}

int64_t random_below(int64_t n) {
  random_state = random_state * 6364136223846793005U + 1442695040888963407U;
  return (int64_t)(random_state >> 24) % n;
}

float* random_floats(int64_t count) {
  float* values = ARRAY(float, count);
  for (int64_t i = 0; i < count; i++) values[i] = (float)random_below(1 << 24) * 0x1p-23F - 1;
  return values;
}

int take_fault(pcops_context* ctx) {
  const int fault = (int)(*ctx->fault.word & 0xff);
  *ctx->fault.word = 0;
  return fault;
}

typedef struct {
  pthread_t thread;
  pcops_task task;
  void* state;
  int64_t index;
} worker;

static void* work(void* argument) {
  const worker* self = argument;
  self->task(self->index, self->index + 1, self->state);
  return NULL;
}

static void parallel_for(int64_t count, pcops_task task, void* state) {
  CHECK(count <= MAX_THREADS);
  worker workers[MAX_THREADS];
  for (int64_t i = 0; i < count; i++) {
    workers[i] = (worker){.task = task, .state = state, .index = i};
    CHECK(pthread_create(&workers[i].thread, NULL, work, &workers[i]) == 0);
  }
  for (int64_t i = 0; i < count; i++) pthread_join(workers[i].thread, NULL);
}

int main(void) {
  int passed = 0;
  uint32_t fault = 0;
  pcops_context ctx = {
      .device = PCOPS_CPU, .parallel_for = parallel_for, .scratch = scratch, .fault.word = &fault};
  for (int isa = 0; pcops_set_isa((pcops_isa)isa); isa++) {
    for (ctx.threads = 1; ctx.threads <= MAX_THREADS; ctx.threads += 2) {
      for (size_t i = 0; i < sizeof tests / sizeof *tests; i++, passed++) {
        random_state = 1;
        tests[i](&ctx);
        CHECK(take_fault(&ctx) == 0);
        while (block_count > 0) free(blocks[--block_count]);
      }
    }
  }
  printf("sanitizers: %d passed, 0 failed\n", passed);
  return 0;
}
