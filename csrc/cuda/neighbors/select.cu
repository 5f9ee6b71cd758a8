// kNN and ball query by radix selection, for large k and for few queries in a large cloud.
//
// A word holds a point's distance above its index, so that words are distinct and rank as the
// points do. Each pass counts one more digit of a query's words, and narrows the range that holds
// its k-th. Once the words up to that range's end fit in a list, usually after two passes, they are
// collected and sorted. Distances are measured anew in each pass, so memory follows k and not the
// cloud.
#include "cuda/neighbors/brute_force.cuh"
#include "cuda/neighbors/sort_lists.cuh"

namespace pcops {
namespace {

using namespace brute_force;

constexpr int kDigitBits = 8, kBins = 1 << kDigitBits;
constexpr int kCollect = -1;
constexpr int64_t kScratchBytes = 256 << 20;  // more queries than fit in this take turns

template <typename T>
using WordOf = std::conditional_t<sizeof(T) == 4, uint64_t, unsigned __int128>;

// What the passes know of one query. It starts as zeros.
template <typename Word>
struct Cut {
  Word edge;       // where the range starts or, once settled, the last word to collect
  unsigned below;  // how many words lie under the range
  bool settled;
};

// One turn: `lists.count` queries, from `first_row` on.
template <typename T>
struct Selection {
  pcops_search_args args;
  pcops_fault_flag fault;
  int64_t first_row;
  unsigned k;  // no more than a cloud holds
  int index_bits;
  Lists<WordOf<T>> lists;
  Cut<WordOf<T>>* cuts;
  unsigned* bins;  // (queries, kBins)
};

// For one warp: appends the words up to `last` to list number `slot`.
template <typename Word>
__device__ void collect(const Lists<Word>& lists, int64_t slot, const Word (&words)[kPerLane],
                        Word last) {
  unsigned places[kPerLane], count = 0, start = 0;
#pragma unroll
  for (int p = 0; p < kPerLane; p++) {
    const unsigned wanted = __ballot_sync(kFullWarp, words[p] <= last);
    places[p] = count + count_below(wanted);
    count += __popc(wanted);
  }
  if (count == 0) return;
  if (lane_index() == 0) start = atomicAdd(lists.lengths + slot, count);
  start = from_lane(start, 0);
#pragma unroll
  for (int p = 0; p < kPerLane; p++) {
    if (words[p] <= last) lists.words[slot * lists.capacity + start + places[p]] = words[p];
  }
}

// Counts the digit at `shift`, or collects if that is kCollect. A block takes kBlockQueries rows,
// cloud by cloud, and every gridDim.y-th tile of their points.
template <typename T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 4 ? 4 : 2)
    sweep_words(const __grid_constant__ Selection<T> job, int shift) {
  using Word = WordOf<T>;
  extern __shared__ unsigned all_bins[];
  const pcops_cloud_pairs& pairs = job.args.knn.pairs;
  const Ball<T> ball(job.args);
  const int own = warp_index() * kQueries;
  unsigned* bins = all_bins + own * kBins;
  int64_t row = job.first_row + int64_t{blockIdx.x} * kBlockQueries;
  const int64_t last = pcops_min(row + kBlockQueries, job.first_row + job.lists.count);
  for (int64_t next = row; row < last; row = next) {
    const int64_t b = cloud_of_row(&pairs.query, pairs.batch, row);
    const int64_t first = row - cloud_first_row(&pairs.query, b), slot = row - job.first_row + own;
    next = pcops_min(last, cloud_first_row(&pairs.query, b + 1));
    const Cloud<T> queries(pairs.query, b, pairs.dim, job.fault);
    const Cloud<T> points(pairs.points, b, pairs.dim, job.fault);
    const bool all_fit = points.length <= job.lists.capacity;
    const bool open = lane_index() < kQueries && row + own + lane_index() < next &&
                      (shift == kCollect || (!all_fit && !job.cuts[slot + lane_index()].settled));
    unsigned live = __ballot_sync(kFullWarp, open);
    if (int64_t{blockIdx.y} * kTile >= points.length || !__syncthreads_or(live)) continue;
    live &= usable_queries(queries, first);
    // `sweep` opens with a barrier.
    for (int i = lane_index(); shift != kCollect && i < kQueries * kBins; i += 32) bins[i] = 0;
    sweep(queries, first, live, points, int64_t{blockIdx.y} * kTile, points.length,
          int64_t{gridDim.y} * kTile, [&](int q, int64_t start, Pack<T, kPerLane> distances) {
            const Word edge = all_fit ? kNoWord<Word> - 1 : job.cuts[slot + q].edge;
            Word words[kPerLane];
#pragma unroll
            for (int p = 0; p < kPerLane; p++) {
              const Neighbor<T> n =
                  rank(job.args, ball, points, start + 32 * p + lane_index(), distances.at[p]);
              words[p] = n.index == PCOPS_NO_POINT ? kNoWord<Word>
                                                   : Word{bits_of(n.dist2)} << job.index_bits |
                                                         static_cast<unsigned>(n.index);
            }
            if (shift == kCollect) return collect(job.lists, slot + q, words, edge);
#pragma unroll
            for (int p = 0; p < kPerLane; p++) {
              // A word under the range wraps round to one far above it.
              const Word digit = (words[p] - edge) >> shift;
              if (digit < kBins) atomicAdd(bins + q * kBins + static_cast<int>(digit), 1);
            }
          });
    __syncwarp();
    for (int i = lane_index(); shift != kCollect && i < kQueries * kBins; i += 32) {
      if (bins[i] != 0) atomicAdd(job.bins + slot * kBins + i, bins[i]);
    }
  }
}

// A warp takes one query, finds the digit of its k-th word, and clears its bins.
template <typename T>
__global__ void narrow_cuts(const __grid_constant__ Selection<T> job, int shift) {
  using Word = WordOf<T>;
  constexpr int kOwn = kBins / 32;
  const int64_t slot = thread_index() / 32;
  if (slot >= job.lists.count) return;
  const Cut<Word> cut = job.cuts[slot];
  if (cut.settled) return;
  unsigned* bins = job.bins + slot * kBins + lane_index() * kOwn;
  unsigned counts[kOwn], sum = 0;
#pragma unroll
  for (int j = 0; j < kOwn; j++) {
    sum += counts[j] = bins[j];
    bins[j] = 0;
  }
  unsigned through = cut.below + warp_inclusive_sum(sum) - sum, below = 0;
  int digit = -1;
#pragma unroll
  for (int j = 0; j < kOwn; j++) {
    if (digit >= 0) continue;
    below = through;
    through += counts[j];
    // With fewer than k words, the last digit takes them all.
    if (through >= job.k || lane_index() * kOwn + j == kBins - 1) digit = lane_index() * kOwn + j;
  }
  if (lane_index() != __ffs(__ballot_sync(kFullWarp, digit >= 0)) - 1) return;
  const bool settled = through <= job.lists.capacity;
  const Word start = cut.edge + (static_cast<Word>(digit) << shift);
  job.cuts[slot] = {settled ? start + (Word{1} << shift) - 1 : start, below, settled};
}

template <typename T>
__global__ void write_lists(const __grid_constant__ Selection<T> job) {
  const pcops_knn_args& args = job.args.knn;
  const int64_t slot = blockIdx.x, row = job.first_row + slot;
  const int64_t b = cloud_of_row(&args.pairs.query, args.pairs.batch, row);
  const auto first = static_cast<int>(cloud_first_index(&args.pairs.points, b));
  const unsigned length = job.lists.lengths[slot];
  for (int64_t i = blockIdx.y * blockDim.x + threadIdx.x; i < args.k; i += gridDim.y * blockDim.x) {
    Neighbor<T> found = no_entry<Neighbor<T>>();
    if (i < length) {
      const WordOf<T> word = job.lists.words[slot * job.lists.capacity + i];
      found = {static_cast<int>(static_cast<unsigned>(word) & ((1U << job.index_bits) - 1)),
               from_bits(static_cast<Bits<T>>(word >> job.index_bits))};
    }
    write_neighbor(found, args, row * args.k + i, first);
  }
}

template <typename T>
pcops_status take_turn(pcops_context* ctx, Selection<T> job) {
  const int64_t n = job.args.knn.pairs.points.size;
  const unsigned queries = job.lists.count, groups = blocks_for(queries, kBlockQueries);
  const int64_t parts = 8 * device_info(ctx).multiprocessors / groups;
  const dim3 grid(groups, static_cast<unsigned>(pcops_clamp(parts, 1, blocks_for(n, 2 * kTile))));
  // A distance has no sign bit.
  int shift = job.index_bits + (job.args.is_ball ? 0 : 8 * static_cast<int>(sizeof(T)) - 1);
  while (n > job.lists.capacity && shift > 0) {
    shift = max(shift - kDigitBits, 0);
    PCOPS_TRY(launch(ctx, sweep_words<T>,
                     {grid, kThreads, kBlockQueries * kBins * sizeof(unsigned)}, job, shift));
    PCOPS_TRY(launch(ctx, narrow_cuts<T>, over(int64_t{32} * queries), job, shift));
  }
  PCOPS_TRY(launch(ctx, sweep_words<T>, {grid, kThreads}, job, kCollect));
  PCOPS_TRY(sort_lists(ctx, job.lists, job.k));
  const auto spans = static_cast<unsigned>(pcops_min(blocks_for(job.args.knn.k, 2048), 4096));
  return launch(ctx, write_lists<T>, {dim3(queries, spans), 256}, job);
}

template <typename T>
pcops_status select(pcops_context* ctx, const pcops_search_args& args) {
  using Word = WordOf<T>;
  const int64_t n = args.knn.pairs.points.size, capacity = selection_capacity(args.knn);
  const int64_t rows = clouds_rows(&args.knn.pairs.query, args.knn.pairs.batch);
  // Scratch for each query: its list or two, and what each turn clears.
  const int64_t words = capacity * (capacity > Lists<Word>::kRun ? 2 : 1);
  const int64_t cleared = sizeof(Cut<Word>) + sizeof(unsigned) * (n > capacity ? 1 + kBins : 1);
  const int64_t bytes = words * sizeof(Word) + cleared;
  const int64_t turn =
      pcops_ceil_div(rows, pcops_ceil_div(rows, pcops_max(kScratchBytes / bytes, 1)));
  char* memory = nullptr;
  PCOPS_TRY_ALLOCATE(ctx, memory, turn * bytes);

  Selection<T> job = {args, ctx->fault};
  job.k = static_cast<unsigned>(pcops_clamp(n, 1, args.knn.k));
  job.index_bits = 64 - __builtin_clzll(n | 1);
  job.lists.capacity = static_cast<unsigned>(capacity);
  job.lists.words = reinterpret_cast<Word*>(memory);
  job.lists.spare = job.lists.words + turn * capacity;
  job.cuts = reinterpret_cast<Cut<Word>*>(job.lists.words + turn * words);
  job.lists.lengths = reinterpret_cast<unsigned*>(job.cuts + turn);
  job.bins = job.lists.lengths + turn;
  for (; job.first_row < rows; job.first_row += turn) {
    job.lists.count = static_cast<unsigned>(pcops_min(turn, rows - job.first_row));
    PCOPS_TRY(fill_bytes(ctx, job.cuts, 0, turn * cleared));
    PCOPS_TRY(take_turn(ctx, job));
  }
  return PCOPS_OK;
}

}  // namespace

pcops_status search_by_selection(pcops_context* ctx, const pcops_search_args& args) {
  return with_real(ctx, args.knn.pairs.dtype,
                   [&](auto type) { return select<decltype(type)>(ctx, args); });
}

}  // namespace pcops
