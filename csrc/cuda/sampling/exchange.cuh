// An all-to-all exchange among the blocks of a team, through global memory and with no barrier.
//
// A message travels in 16-byte packets, which arrive whole. Each carries the round's number, so a
// reader needs no fence and no flag, and an exchange costs one trip through memory.
#pragma once

#include <cooperative_groups.h>

#include "cuda/sampling/teams.cuh"

namespace pcops::sampling {

// A team's buffer of packets: (2, packets, blocks, each), all zero at first. Rounds alternate
// between the two halves, and no block can be two rounds ahead of another, so what it overwrites
// has been read.
template <typename Message>
struct Exchange {
  static constexpr int kPackets = (sizeof(Message) + 11) / 12;

  // The packets to allocate for each block of a launch, if it sends at most `most` messages.
  static constexpr __host__ __device__ int room(int most) { return 2 * kPackets * most; }

  // All blocks of a cooperative launch call this first. `buffer` is null if each works alone.
  static __device__ void clear(const Job& job, uint4* buffer, int most) {
    if (!buffer || (job.deal && job.deal->dealt == 0)) return;
#pragma unroll 1
    for (int at = threadIdx.x; at < room(most); at += blockDim.x) {
      buffer[blockIdx.x * room(most) + at] = {};
    }
    cooperative_groups::this_grid().sync();
  }

  uint4* packets;
  int each, total;  // messages from one block, and from all
  int first;        // this block's
  unsigned round = 0;

  __device__ Exchange(uint4* buffer, int most, const Team& team, int each)
      : packets(team.size > 1 ? buffer + (blockIdx.x - team.rank) * room(most) : nullptr),
        each(each),
        total(each * team.size),
        first(each * team.rank) {}

  __device__ uint4* box(int at) const { return packets + round % 2 * kPackets * total + at; }

  __device__ void send(int at, const Message& message) const {
    unsigned words[kPackets][3] = {};
    memcpy(words, &message, sizeof message);
    uint4* to = box(at);
    for (const auto& w : words) {
      asm volatile(
          "{ .reg .b128 p; .reg .b64 a, b; mov.b64 a, {%1, %2}; mov.b64 b, {%3, %4};"
          "mov.b128 p, {a, b}; st.relaxed.gpu.global.b128 [%0], p; }" ::"l"(to),
          "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(round)
          : "memory");
      to += total;
    }
  }

  __device__ Message receive(int at) const {
    const uint4* from = box(at);
    unsigned words[kPackets][3], stale;
    do {
      stale = 0;
      for (int p = 0; p < kPackets; p++) {
        unsigned sent;
        asm volatile(
            "{ .reg .b128 p; .reg .b64 a, b; ld.relaxed.gpu.global.b128 p, [%4];"
            "mov.b128 {a, b}, p; mov.b64 {%0, %1}, a; mov.b64 {%2, %3}, b; }"
            : "=r"(words[p][0]), "=r"(words[p][1]), "=r"(words[p][2]), "=r"(sent)
            : "l"(from + p * total)
            : "memory");
        stale |= sent ^ round;
      }
    } while (stale);
    Message message;
    memcpy(&message, words, sizeof message);
    return message;
  }
};

}  // namespace pcops::sampling
