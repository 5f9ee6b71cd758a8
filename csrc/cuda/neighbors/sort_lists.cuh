// Sorts many lists of distinct words, whose lengths only the GPU knows, by a merge sort. A thread
// finds its chunk of a merge by a binary search along the merge path, and then merges it serially.
#pragma once

#include <utility>

#include "cuda/base/runtime.cuh"

namespace pcops {

template <typename Word>
constexpr Word kNoWord = ~Word{0};

template <typename Word>
struct Lists {
  // An odd chunk spreads a warp's accesses over the banks of shared memory.
  static constexpr unsigned kChunk = 7, kMostThreads = 8192 / sizeof(Word);
  static constexpr unsigned kRun = kChunk * kMostThreads;  // what one block sorts

  Word *words, *spare;  // (count, capacity) each; `spare` is needed if `capacity` exceeds kRun
  unsigned* lengths;
  unsigned count, capacity;
};

// Chunk number `chunk` of the list, once each two sorted runs of `run` chunks, a power of two, are
// merged. The chunk must start within `length`.
template <typename Word, unsigned kChunk>
__device__ void merge_chunk(const Word* words, unsigned length, unsigned run, unsigned chunk,
                            Word (&merged)[kChunk]) {
  const unsigned begin = (chunk & ~(2 * run - 1)) * kChunk, before = chunk * kChunk - begin;
  const unsigned middle = min(begin + run * kChunk, length),
                 end = min(middle + run * kChunk, length);
  unsigned low = before - min(before, end - middle), high = min(before, middle - begin);
  while (low < high) {
    const unsigned probe = (low + high) / 2;
    if (words[begin + probe] < words[middle + before - 1 - probe]) {
      low = probe + 1;
    } else {
      high = probe;
    }
  }
  const auto read = [&](unsigned at, unsigned limit) {
    return at < limit ? words[at] : kNoWord<Word>;
  };
  unsigned left = begin + low, right = middle + before - low;
  Word a = read(left, middle), b = read(right, end);
#pragma unroll
  for (unsigned j = 0; j < kChunk; j++) {
    const bool from_left = a < b;
    merged[j] = from_left ? a : b;
    left += from_left;
    right += !from_left;
    const Word next = read(from_left ? left : right, from_left ? middle : end);
    a = from_left ? next : a;
    b = from_left ? b : next;
  }
}

// A block sorts one run in shared memory, and writes back no more than its first `wanted` words.
template <typename Word>
__global__ void __launch_bounds__(Lists<Word>::kMostThreads)
    sort_runs(Lists<Word> lists, unsigned runs, unsigned wanted) {
  constexpr unsigned kChunk = Lists<Word>::kChunk, kRun = Lists<Word>::kRun;
  extern __shared__ __align__(16) char run_memory[];
  Word* staged = reinterpret_cast<Word*>(run_memory);
  const unsigned list = blockIdx.x / runs, start = blockIdx.x % runs * kRun;
  if (start >= lists.lengths[list]) return;
  const unsigned length = min(lists.lengths[list] - start, kRun), at = threadIdx.x * kChunk;
  Word* words = lists.words + int64_t{list} * lists.capacity + start;
  Word own[kChunk];
  // Which words a thread starts with does not matter, so it takes them where the warp reads whole
  // lines.
  const unsigned chunks = (length + kChunk - 1) / kChunk, whole = length / kChunk;
#pragma unroll
  for (unsigned j = 0; j < kChunk; j++) {
    const unsigned from = threadIdx.x < whole ? j * whole + threadIdx.x : at + j;
    own[j] = from < length ? words[from] : kNoWord<Word>;
  }
#pragma unroll
  for (unsigned round = 0; round < kChunk; round++) {
#pragma unroll
    for (unsigned j = round % 2; j + 1 < kChunk; j += 2) {
      const Word a = own[j], b = own[j + 1];
      own[j] = a < b ? a : b;
      own[j + 1] = a < b ? b : a;
    }
  }
  for (unsigned run = 1;; run *= 2) {
    if (at < length) {
#pragma unroll
      for (unsigned j = 0; j < kChunk; j++) staged[at + j] = own[j];
    }
    __syncthreads();
    if (run >= chunks) break;
    if (at < length) merge_chunk(staged, length, run, threadIdx.x, own);
    __syncthreads();
  }
  for (unsigned i = threadIdx.x; i < min(length, wanted); i += blockDim.x) words[i] = staged[i];
}

template <typename Word>
__global__ void merge_lists(Lists<Word> lists, unsigned chunks, unsigned run) {
  constexpr unsigned kChunk = Lists<Word>::kChunk;
  const int64_t list = thread_index() / chunks;
  const auto chunk = static_cast<unsigned>(thread_index() % chunks);
  if (list >= lists.count || chunk * kChunk >= lists.lengths[list]) return;
  const unsigned length = lists.lengths[list];
  Word merged[kChunk];
  merge_chunk(lists.words + list * lists.capacity, length, run, chunk, merged);
#pragma unroll
  for (unsigned j = 0; j < kChunk; j++) {
    const unsigned at = chunk * kChunk + j;
    if (at < length) lists.spare[list * lists.capacity + at] = merged[j];
  }
}

// Afterwards each list in `lists.words` opens with its lowest `wanted` words, ascending.
template <typename Word>
pcops_status sort_lists(pcops_context* ctx, Lists<Word>& lists, unsigned wanted) {
  constexpr unsigned kChunk = Lists<Word>::kChunk, kMostThreads = Lists<Word>::kMostThreads;
  const unsigned chunks = blocks_for(lists.capacity, kChunk),
                 runs = blocks_for(chunks, kMostThreads);
  const auto threads = static_cast<unsigned>(pcops_min(pcops_round_up(chunks, 32), kMostThreads));
  PCOPS_TRY(launch(ctx, sort_runs<Word>,
                   {lists.count * runs, threads, threads * kChunk * sizeof(Word)}, lists, runs,
                   runs == 1 ? wanted : lists.capacity));
  for (unsigned run = kMostThreads; run < chunks; run *= 2) {
    PCOPS_TRY(
        launch(ctx, merge_lists<Word>, over(int64_t{lists.count} * chunks), lists, chunks, run));
    std::swap(lists.words, lists.spare);
  }
  return PCOPS_OK;
}

}  // namespace pcops
