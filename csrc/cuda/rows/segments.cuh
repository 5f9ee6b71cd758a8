// Reduces every segment of a list of entries in a fixed order, however unequal their lengths.
//
// A thread takes one pack of channels through a whole short segment. A long segment is cut into
// aligned runs of 32 places, whose totals form a list 32 times shorter, and the next launch treats
// that list in the same way. The first launch does nearly all the work.
//
// A Total stands for some terms of one segment, in N channels. It has
//   Args, N                           the operator's arguments, and the width of its packs
//   kResidentBlocks                   the most that leave it enough registers. Short segments keep
//                                     few loads in flight, so speed follows the resident threads
//   term_of(a, entry)                 static: the row that an entry reads
//   load(a, term, channel)            static: what `add` needs from memory, as a Loaded
//   add(a, term, loaded), merge(later), store(a, segment, channel, terms)
#pragma once

#include "common/rows/reduce.h"
#include "cuda/rows/packs.cuh"

namespace pcops::rows {

constexpr int kRun = 32;
constexpr int kLong = 128;         // at least 2 * kRun, so that a long segment holds a whole run
constexpr int kMostTopRuns = 256;  // a list this short is not cut again

// Terms whose loads overlap.
template <typename Total>
constexpr int kInFlight = Total::N == 1 ? 8 : 4;

// The places [begin, end) of a list.
struct Range {
  int32_t begin, end;

  __device__ bool is_long() const { return end - begin >= kLong; }
  // The aligned runs that lie wholly inside.
  __device__ Range runs() const {
    return {static_cast<int32_t>((begin + (kRun - 1U)) / kRun), end / kRun};
  }
  __device__ bool has_run(int32_t run) const {
    return is_long() && run >= runs().begin && run < runs().end;
  }
  // The places of one of those runs. The first and the last also take the ragged ends.
  __device__ Range share(int32_t run) const {
    return {run == runs().begin ? begin : run * kRun,
            run + 1 == runs().end ? end : (run + 1) * kRun};
  }
};

// `groups.ptr` says where each segment's places begin. After a sort, place p holds the entry
// order[p] of the segment targets[p]; without one, both are null and a place is its own entry.
struct Segments {
  grouping groups;
  const int32_t* order;
  const uint32_t* targets;

  // Empty where `ptr` is not valid.
  __device__ Range range(int64_t segment) const {
    if (segment < 0 || segment >= groups.segments) return {0, 0};
    const int64_t begin = pcops_index_at(groups.ptr, segment),
                  end = pcops_index_at(groups.ptr, segment + 1);
    if (begin < 0 || begin > end || end > groups.entries) return {0, 0};
    return {static_cast<int32_t>(begin), static_cast<int32_t>(end)};
  }

  // The segment that holds `place`: -1 before the first, and their number after the last.
  __device__ int32_t segment_at(int32_t place) const {
    if (targets != nullptr) return static_cast<int32_t>(targets[place]);
    uint32_t low = 0, high = groups.segments + 1;
    while (low < high) {
      const uint32_t middle = (low + high) / 2;
      if (pcops_index_at(groups.ptr, middle) <= place) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return static_cast<int32_t>(low) - 1;
  }

  __device__ void check_offset(int64_t i, pcops_fault_flag fault) const {
    const int64_t previous = i > 0 ? pcops_index_at(groups.ptr, i - 1) : 0;
    if (!offset_is_valid(&groups, i, previous, pcops_index_at(groups.ptr, i)))
      pcops_report(fault, PCOPS_FAULT_PTR);
  }
};

// Sorts the entries, unless they come with a `ptr`.
pcops_status list_segments(pcops_context* ctx, const grouping& groups, Segments* list);

// One level of runs: the segment of each, or -1 if it is not part of a long one, and their totals.
template <typename Total>
struct Runs {
  int32_t count;
  int32_t* owners;
  Total* totals;  // (count, packs)
};

// Adds those of the terms that exist.
template <typename Total, int kCount>
__device__ void take(Total& total, const typename Total::Args& a, const row_term (&terms)[kCount],
                     uint32_t channel) {
  typename Total::Loaded loaded[kCount];
#pragma unroll
  for (int u = 0; u < kCount; u++) {
    if (terms[u].source >= 0) loaded[u] = Total::load(a, terms[u], channel);
  }
#pragma unroll
  for (int u = 0; u < kCount; u++) {
    if (terms[u].source >= 0) total.add(a, terms[u], loaded[u]);
  }
}

template <typename Total>
__device__ Total reduce_range(const typename Total::Args& a, const int32_t* order, Range range,
                              uint32_t channel) {
  constexpr int kCount = kInFlight<Total>;
  Total total;
#pragma unroll 1
  for (int32_t left = range.end - range.begin; left > 0; left -= kCount) {
    int32_t entries[kCount];
#pragma unroll
    for (int u = 0; u < kCount; u++) {
      const int32_t place = range.end - max(left - u, 1);
      entries[u] = order != nullptr ? order[place] : place;
    }
    row_term terms[kCount];
#pragma unroll
    for (int u = 0; u < kCount; u++)
      terms[u] = u < left ? Total::term_of(a, entries[u]) : row_term{-1, 0};
    take(total, a, terms, channel);
  }
  return total;
}

// The items are the runs, and then the segments.
template <typename Total>
__global__ void __launch_bounds__(kThreads, Total::kResidentBlocks)
    reduce_places(const typename Total::Args a, const Segments list, const Runs<Total> runs,
                  const pcops_fault_flag fault) {
  const int64_t packs = pack_count<Total::N>(a.channels);
  own_pack(runs.count + list.groups.segments, packs, [&](uint32_t item, uint32_t pack) {
    const bool is_run = item < runs.count;
    const int32_t segment = is_run ? list.segment_at(item * kRun) : item - runs.count;
    Range range = list.range(segment);
    if (is_run) {
      if (pack == 0) runs.owners[item] = range.has_run(item) ? segment : -1;
      if (!range.has_run(item)) return;
      range = range.share(item);
    } else {
      // Only an empty range or an end of `ptr` can hide a fault.
      if (list.order == nullptr &&
          (range.begin == range.end || segment == 0 || segment + 1 == list.groups.segments)) {
        list.check_offset(segment, fault);
        list.check_offset(segment + 1, fault);
      }
      if (range.is_long()) return;
    }
    Total total =
        reduce_range<Total>(a, list.order, range, first_channel<Total::N>(pack, a.channels));
    if (is_run) {
      runs.totals[item * packs + pack] = total;
    } else {
      total.store(a, segment, first_channel<Total::N>(pack, a.channels), range.end - range.begin);
    }
  });
}

// `below` has been cut `level` times. A segment's first run there finishes it, unless it is still
// long and there is a level above.
template <typename Total>
__global__ void __launch_bounds__(kThreads)
    reduce_runs(const typename Total::Args a, const Segments list, int level,
                const Runs<Total> below, const Runs<Total> above) {
  const int64_t packs = pack_count<Total::N>(a.channels);
  own_pack(below.count, packs, [&](uint32_t item, uint32_t pack) {
    const int32_t segment = below.owners[item], run = item / kRun;
    const bool starts_run = item % kRun == 0 && run < above.count;
    if (segment < 0 && !starts_run) return;
    const Range places = list.range(segment);
    Range range = places;
    for (int i = 0; i < level; i++) range = range.runs();
    if (starts_run && pack == 0) above.owners[run] = range.has_run(run) ? segment : -1;
    const bool goes_up = above.count > 0 && range.is_long();
    if (goes_up ? !starts_run || !range.has_run(run) : segment < 0 || item != range.begin) return;
    if (goes_up) range = range.share(run);
    Total total;
#pragma unroll 8
    for (int32_t i = range.begin; i < range.end; i++) total.merge(below.totals[i * packs + pack]);
    if (goes_up) {
      above.totals[run * packs + pack] = total;
    } else {
      total.store(a, segment, first_channel<Total::N>(pack, a.channels), places.end - places.begin);
    }
  });
}

template <typename Total>
pcops_status reduce_segments(pcops_context* ctx, const typename Total::Args& a,
                             const Segments& list) {
  const int64_t packs = pack_count<Total::N>(a.channels), entries = list.groups.entries;
  Runs<Total> runs = {static_cast<int32_t>(entries < kLong ? 0 : entries / kRun)};
  if (runs.count > 0) {
    const int64_t all = runs.count + runs.count / (kRun - 1);  // of every level
    PCOPS_TRY_ALLOCATE(ctx, runs.totals,
                       all * packs + pcops_ceil_div(all * sizeof(int32_t), sizeof(Total)));
    runs.owners = reinterpret_cast<int32_t*>(runs.totals + all * packs);
  }
  PCOPS_TRY(launch(ctx, reduce_places<Total>, shape_for(runs.count + list.groups.segments, packs),
                   a, list, runs, ctx->fault));
  for (int level = 1; runs.count > 0; level++) {
    const Runs<Total> above = {runs.count > kMostTopRuns ? runs.count / kRun : 0,
                               runs.owners + runs.count, runs.totals + runs.count * packs};
    PCOPS_TRY(
        launch(ctx, reduce_runs<Total>, shape_for(runs.count, packs), a, list, level, runs, above));
    runs = above;
  }
  return PCOPS_OK;
}

}  // namespace pcops::rows
