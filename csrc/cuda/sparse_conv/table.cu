// Conversions between a neighbour table, its reverse, and lists of pairs.
#include "cuda/sparse_conv/plan.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32;
constexpr int kBatch = 8;  // loads in flight per thread

__device__ void enter(int32_t* entry, int64_t row, pcops_fault_flag fault) {
  if (atomicExch(entry, static_cast<int32_t>(row)) != -1)
    pcops_report(fault, PCOPS_FAULT_REPEATED_PAIR);
}

__global__ void reverse_table(pcops_sparse_derive_args a, pcops_fault_flag fault) {
  const int64_t k = blockIdx.y, o = thread_index();
  const int i = o < a.map.rows_out ? sparse_neighbor(&a.map, k, o, fault) : -1;
  if (i >= 0) enter(a.out + k * a.map.rows_in + i, o, fault);
}

// The host's counts reach the GPU as a kernel argument, which needs no copy and can be captured.
struct Runs {
  static constexpr int kMost = 128;
  int64_t first_offset;
  int64_t starts[kMost + 1];
};

__global__ void enter_pairs(pcops_sparse_table_args a, const __grid_constant__ Runs runs,
                            pcops_fault_flag fault) {
  for (int64_t p = runs.starts[0] + thread_index(); p < runs.starts[Runs::kMost];
       p += thread_count()) {
    int run = 0;
    for (int step = Runs::kMost / 2; step > 0; step /= 2)
      run += runs.starts[run + step] <= p ? step : 0;
    int64_t i, o;
    if (sparse_pair(&a, p, &i, &o, fault))
      enter(a.table + (runs.first_offset + run) * a.rows_out + o, i, fault);
  }
}

// Each warp compacts one stretch of one offset: it counts in one launch, and writes in the next.
template <bool kWrite>
__global__ void __launch_bounds__(kThreads)
    compact_pairs(pcops_neighbor_table map, int64_t stretch, int* counts, PairLists<int2> lists,
                  pcops_fault_flag fault) {
  const int lane = lane_index(), list = blockIdx.y;
  const int warp = blockIdx.x * kWarps + warp_index(), warps = gridDim.x * kWarps;
  counts += list * warps;
  int count = 0;
  if (kWrite) {
    for (int earlier = lane; earlier < warp; earlier += 32) count += counts[earlier];
    count = reduce_add(count);
  }
  const int64_t end = pcops_min((warp + 1) * stretch, map.rows_out);
  for (int64_t first = warp * stretch; first < end; first += 32 * kBatch) {
    int inputs[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; i++) {
      const int64_t o = first + 32 * i + lane;
      inputs[i] = o < end ? __ldg(map.table + list * map.rows_out + o) : -1;
    }
#pragma unroll
    for (int i = 0; i < kBatch; i++) {
      const bool exists = static_cast<unsigned>(inputs[i]) < map.rows_in;
      if (!kWrite && !exists && inputs[i] != -1) pcops_report(fault, PCOPS_FAULT_PAIR);
      const unsigned found = __ballot_sync(kFullWarp, exists);
      if (kWrite && exists) {
        lists.pairs(list)[count + __popc(found & ((1U << lane) - 1))] =
            make_int2(inputs[i] + 1, static_cast<int>(first + 32 * i + lane + 1));
      }
      count += __popc(found);
    }
  }
  if (!kWrite && lane == 0) counts[warp] = count;
  if (kWrite && lane == 0 && warp == warps - 1) *lists.length(list) = make_int2(count, 0);
}

pcops_status clear(pcops_context* ctx, int32_t* table, int64_t entries) {
  return entries == 0 ? PCOPS_OK : fill_bytes(ctx, table, 0xff, entries * sizeof *table);
}

}  // namespace
}  // namespace pcops

using namespace pcops;

extern "C" pcops_status pcops_sparse_reverse_cuda(pcops_context* ctx,
                                                  const pcops_sparse_derive_args* a) {
  PCOPS_TRY(clear(ctx, a->out, a->map.offsets * a->map.rows_in));
  const dim3 grid(blocks_for(a->map.rows_out, kThreads), static_cast<unsigned>(a->map.offsets));
  return launch(ctx, reverse_table, {grid, kThreads}, *a, ctx->fault);
}

extern "C" pcops_status pcops_sparse_table_cuda(pcops_context* ctx,
                                                const pcops_sparse_table_args* a) {
  PCOPS_TRY(clear(ctx, a->table, a->offsets * a->rows_out));
  for (Runs runs = {}; runs.first_offset < a->offsets; runs.first_offset += Runs::kMost) {
    runs.starts[0] = runs.starts[Runs::kMost];
    for (int run = 0; run < Runs::kMost; run++) {
      const int64_t k = runs.first_offset + run;
      runs.starts[run + 1] = runs.starts[run] + (k < a->offsets ? pcops_index_at(a->counts, k) : 0);
    }
    const unsigned blocks = blocks_for(runs.starts[Runs::kMost] - runs.starts[0], kThreads);
    PCOPS_TRY(launch(ctx, enter_pairs, {blocks, kThreads}, *a, runs, ctx->fault));
  }
  return PCOPS_OK;
}

extern "C" pcops_status pcops_sparse_pairs_cuda(pcops_context* ctx,
                                                const pcops_sparse_derive_args* a) {
  constexpr int kMostWarps = 512;
  const int64_t rows = a->map.rows_out;
  const PairLists<int2> lists = {reinterpret_cast<int2*>(a->out),
                                 static_cast<int>(sparse_pair_lists(&a->map)),
                                 static_cast<int>(rows)};
  const int64_t stretch = pcops_round_up(rows / kMostWarps + 1, 32 * kBatch);
  const dim3 grid(blocks_for(rows, stretch * kWarps), lists.lists);
  int* counts;
  PCOPS_TRY_ALLOCATE(ctx, counts, int64_t{grid.x} * kWarps * grid.y);
  PCOPS_TRY(launch(ctx, compact_pairs<false>, {grid, kThreads}, a->map, stretch, counts, lists,
                   ctx->fault));
  return launch(ctx, compact_pairs<true>, {grid, kThreads}, a->map, stretch, counts, lists,
                ctx->fault);
}
