// A producer-consumer ring buffer in shared memory, synchronised by mbarriers.
#pragma once

#include "cuda/sparse_conv/ptx/mma.cuh"

namespace pcops {

struct Barrier {
  unsigned address;

  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  __device__ void arrive() const {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory");
  }
  // Arrives once this thread's copies so far have landed.
  __device__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
  }
  // Arrives, and holds the barrier until a bulk copy has landed. From sm_90 on.
  __device__ void arrive_with_bulk_copy(unsigned to, const void* from, int bytes) const {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %3;\n"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];" ::
            "r"(address),
        "r"(to), "l"(from), "r"(bytes)
        : "memory");
  }
  __device__ bool has_passed(unsigned parity) const {
    unsigned passed;
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(passed)
        : "r"(address), "r"(parity)
        : "memory");
#else
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(passed)
        : "r"(address), "r"(parity)
        : "memory");
    if (!passed) __nanosleep(20);  // try_wait sleeps by itself
#endif
    return passed;
  }
  __device__ void wait(unsigned parity) const {
    while (!has_passed(parity)) {
    }
  }
};

// Each slot has a note of 16 bytes, and barriers that tell when it is full and when empty.
template <int kSlots>
struct Queue {
  struct Slot {
    uint4 note;
    uint64_t full, empty;
  } slots[kSlots];

  // Takes how many arrivals fill a slot, and how many empty it.
  __device__ void init(int writers, int readers) {
    for (Slot& slot : slots) {
      Barrier{shared_address(&slot.full)}.init(writers);
      Barrier{shared_address(&slot.empty)}.init(readers);
    }
  }
};

// One thread's place in a queue.
template <int kSlots>
struct Cursor {
  using Slot = typename Queue<kSlots>::Slot;
  unsigned first;
  int slot = 0;
  unsigned parity = 0;

  __device__ explicit Cursor(Queue<kSlots>& queue) : first(in_register(shared_address(&queue))) {}
  __device__ unsigned at(unsigned member) const {
    return first + slot * unsigned{sizeof(Slot)} + member;
  }
  __device__ Barrier full() const { return {at(offsetof(Slot, full))}; }
  __device__ Barrier empty() const { return {at(offsetof(Slot, empty))}; }
  __device__ void await_room() const { empty().wait(parity ^ 1); }

  template <typename Note>
  __device__ void write(const Note& note) const {
    store_shared(at(offsetof(Slot, note)), note);
  }
  template <typename Note>
  __device__ Note await() const {
    full().wait(parity);
    return load_shared<Note>(at(offsetof(Slot, note)));
  }
  __device__ void advance() {
    if (++slot == kSlots) slot = 0, parity ^= 1;
  }
  // Every reader arrives itself: racecheck cannot follow one lane that arrives for its warp.
  __device__ void release() {
    empty().arrive();
    advance();
  }
};

}  // namespace pcops
