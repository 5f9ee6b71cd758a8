// The exchange of a round: each block sends its candidates to all blocks of its team.
#pragma once

#include "cuda/sampling/exchange.cuh"
#include "cuda/sampling/rounds_select.cuh"

namespace pcops::sampling {

// A candidate in flight, or with slot -1 its block's threshold.
template <typename T>
struct Message {
  T x, y, z;
  unsigned key[kKeyWords<T>];
  int slot;
};

// Replaces the block's list by the candidates of all blocks that reach the highest threshold.
template <typename T>
__device__ void exchange_candidates(SelectSpace<T>& s, Key<T> threshold,
                                    Exchange<Message<T>>& exchange) {
  exchange.round++;
  const unsigned place = threadIdx.x - exchange.first;
  const bool own = place < exchange.each;
  if (own) {
    const bool real = place < s.own_count;
    const Point<T> p = s.list.points[place];
    const Key<T> key = real ? s.list.keys[place] : threshold;
    Message<T> message = {p.x, p.y, p.z, {}, real ? s.list.slots[place] : -1};
    memcpy(message.key, &key, sizeof message.key);
    exchange.send(threadIdx.x, message);
  }
  __syncwarp();
  Message<T> message = {};
  if (threadIdx.x < exchange.total) message = exchange.receive(threadIdx.x);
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
