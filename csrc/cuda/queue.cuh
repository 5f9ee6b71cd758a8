// A ring of slots in shared memory, through which some warps of a block feed others.
#pragma once

#include "cuda/tensor_core.cuh"

namespace pcops {

struct Barrier {
  uint64_t state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                 : "memory");
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Arrives once this thread's copies so far have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }
  // Arrives, and holds the barrier until a bulk copy has landed. From sm_90 on.
  __device__ void arrive_with_bulk_copy(unsigned to, const void* from, int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %3;\n"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];" ::
            "r"(shared_address(this)),
        "r"(to), "l"(from), "r"(bytes)
        : "memory");
  }
  __device__ void wait(unsigned parity) {
    for (unsigned done = 0, spins = 0; !done;) {
      if (++spins > 1 << 22) __trap();
#if __CUDA_ARCH__ >= 900
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
          : "=r"(done)
          : "r"(shared_address(this)), "r"(parity)
          : "memory");
#else
      asm volatile(
          "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; "
          "}"
          : "=r"(done)
          : "r"(shared_address(this)), "r"(parity)
          : "memory");
      if (!done) __nanosleep(20);
#endif
    }
  }
};

template <typename Note, int kSlots>
struct Queue {
  Note notes[kSlots];
  Barrier full[kSlots], empty[kSlots];

  // Counts the writers' arrivals, and the reading warps.
  __device__ void init(int writers, int readers) {
    for (int slot = 0; slot < kSlots; slot++) {
      full[slot].init(writers);
      empty[slot].init(readers);
    }
  }
};

// One thread's place in a queue.
template <typename Note, int kSlots>
struct Cursor {
  Queue<Note, kSlots>& queue;
  int slot = 0;
  unsigned parity = 0;

  __device__ explicit Cursor(Queue<Note, kSlots>& queue) : queue(queue) {}
  __device__ Note& note() const { return queue.notes[slot]; }
  __device__ Barrier& full() const { return queue.full[slot]; }
  __device__ void await_room() const { queue.empty[slot].wait(parity ^ 1); }
  __device__ Note await_note() const {
    full().wait(parity);
    return note();
  }
  __device__ void advance() {
    if (++slot == kSlots) slot = 0, parity ^= 1;
  }
  // For the whole of a reading warp.
  __device__ void release() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) queue.empty[slot].arrive();
    advance();
  }
};

}  // namespace pcops
