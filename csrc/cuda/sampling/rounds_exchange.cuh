// The all-to-all exchange of a round: each block sends its candidates to all blocks of its cloud,
// through global memory and with no grid-wide barrier.
#pragma once

#include "cuda/sampling/rounds_select.cuh"

namespace pcops::sampling {

// A candidate in flight, or with slot -1 its block's threshold.
template <typename T>
struct Message {
  T x, y, z;
  unsigned key[kKeyWords<T>];
  int slot;
};

// A message travels in 16-byte packets, which arrive whole. Each carries the round's number, so a
// reader needs no fence and no flag, and an exchange costs one trip through memory.
template <typename T>
constexpr int kPackets = (sizeof(Message<T>) + 11) / 12;

template <typename T>
__device__ void send(uint4* to, int stride, unsigned round, const Message<T>& message) {
  unsigned words[kPackets<T>][3] = {};
  memcpy(words, &message, sizeof message);
  for (const auto& w : words) {
    asm volatile(
        "{ .reg .b128 p; .reg .b64 a, b; mov.b64 a, {%1, %2}; mov.b64 b, {%3, %4};"
        "mov.b128 p, {a, b}; st.relaxed.gpu.global.b128 [%0], p; }" ::"l"(to),
        "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(round)
        : "memory");
    to += stride;
  }
}

template <typename T>
__device__ Message<T> receive(const uint4* from, int stride, unsigned round) {
  unsigned words[kPackets<T>][3], stale;
  do {
    stale = 0;
    for (int p = 0; p < kPackets<T>; p++) {
      unsigned sent;
      asm volatile(
          "{ .reg .b128 p; .reg .b64 a, b; ld.relaxed.gpu.global.b128 p, [%4];"
          "mov.b128 {a, b}, p; mov.b64 {%0, %1}, a; mov.b64 {%2, %3}, b; }"
          : "=r"(words[p][0]), "=r"(words[p][1]), "=r"(words[p][2]), "=r"(sent)
          : "l"(from + p * stride)
          : "memory");
      stale |= sent ^ round;
    }
  } while (stale);
  Message<T> message;
  memcpy(&message, words, sizeof message);
  return message;
}

// A cloud's buffer of packets: (2, packets, blocks, each), all zero at first. Rounds alternate
// between the two halves, and no block can be two rounds ahead of another, so what it overwrites
// has been read.
struct Exchange {
  uint4* packets;
  int each, total;  // messages from one block, and from all
  int first;        // this block's
  unsigned round = 0;
};

// Replaces the block's list by the candidates of all blocks that reach the highest threshold.
template <typename T>
__device__ void exchange_candidates(SelectSpace<T>& s, Key<T> threshold, Exchange& exchange) {
  uint4* box = exchange.packets + ++exchange.round % 2 * kPackets<T> * exchange.total + threadIdx.x;
  const unsigned place = threadIdx.x - exchange.first;
  const bool own = place < exchange.each;
  if (own) {
    const bool real = place < s.own_count;
    const Point<T> p = s.list.points[place];
    const Key<T> key = real ? s.list.keys[place] : threshold;
    Message<T> message = {p.x, p.y, p.z, {}, real ? s.list.slots[place] : -1};
    memcpy(message.key, &key, sizeof message.key);
    send(box, exchange.total, exchange.round, message);
  }
  __syncwarp();
  Message<T> message = {};
  if (threadIdx.x < exchange.total) message = receive<T>(box, exchange.total, exchange.round);
  Key<T> key = 0;
  memcpy(&key, message.key, sizeof message.key);
  threshold = block_max(message.slot < 0 ? key : 0, s.top_keys, kWarps);
  if (message.slot >= 0 && key >= threshold) {
    s.list.put(atomicAdd(&s.count, 1), {message.x, message.y, message.z, distance_in<T>(key)}, key,
               own ? message.slot : -1);
  }
  __syncthreads();
}

}  // namespace pcops::sampling
