// Picks a kernel for the weight gradient, and adds up its slots.
#include "common/sparse_conv/kernels.h"
#include "cuda/sparse_conv/weight_grad.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 256, kColumns = 4;

// blockIdx.y is the offset, and threadIdx.y takes every blockDim.y-th of its slots.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    add_slots(WeightGradient g, int64_t channels_in, int channels_out, weight_strides strides,
              T* grad_weight) {
  using Sums = Pack<Real<T>, kColumns>;
  __shared__ Sums thread_sums[kThreads];
  const int row_packs = g.padded_out / kColumns;
  const int64_t index = thread_index(), in = index / row_packs,
                slot_packs = int64_t{g.padded_in} * row_packs;
  const int out = static_cast<int>(index - in * row_packs) * kColumns;
  const bool exists = in < channels_in && out < channels_out;
  const int2 span = g.spans[blockIdx.y];
  const Sums* partials = static_cast<const Sums*>(g.partials) + span.x * slot_packs + index;
  Sums sums = {};
  const auto add = [&](const Sums& partial) {
#pragma unroll
    for (int i = 0; i < kColumns; i++) sums.at[i] += partial.at[i];
  };
  constexpr int kBatch = 8;
  for (int first = threadIdx.y; exists && first < span.y; first += kBatch * blockDim.y) {
    Sums batch[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; i++) {
      const int part = first + i * blockDim.y;
      if (part < span.y) batch[i] = partials[part * slot_packs];
    }
#pragma unroll
    for (const Sums& partial : batch) add(partial);
  }
  thread_sums[threadIdx.y * blockDim.x + threadIdx.x] = sums;
  __syncthreads();
  if (!exists || threadIdx.y != 0) return;
  for (int y = 1; y < blockDim.y; y++) add(thread_sums[y * blockDim.x + threadIdx.x]);
  T* to = grad_weight + blockIdx.y * strides.offset + in * strides.in + out * strides.out;
#pragma unroll
  for (int i = 0; i < kColumns; i++) {
    if (out + i < channels_out) to[i * strides.out] = static_cast<T>(sums.at[i]);
  }
}

// Whole waves of blocks: enough slots that offsets of unequal size even out, and few enough that
// writing their sums costs less than computing them.
int64_t slot_count(const pcops_neighbor_table& map, int64_t wave) {
  constexpr int64_t kSlotsPerOffset = 4, kLeastRowsPerSlot = 2048;
  const int64_t wanted = pcops_round_up(kSlotsPerOffset * map.offsets, wave);
  const int64_t worthwhile = map.offsets + map.offsets * map.rows_out / kLeastRowsPerSlot;
  const int64_t slots =
      pcops_min(wanted, worthwhile < wave ? worthwhile : worthwhile / wave * wave);
  return pcops_max(slots, map.offsets);
}

bool can_run(pcops_kernel kernel, const pcops_sparse_weight_grad_args& a,
             const DeviceInfo& device) {
  return kernel == CUDA_WEIGHT_GRAD_WARP || (pcops_dtype_size(a.dtype) == 2 && device.ampere);
}

// A panel holds 64 channels. Panels pay once both sides fill over half of one, and one side more
// than a whole one. The crossover is an H100's: `python -m benchmarks.kernels weight_grad`.
pcops_kernel fastest(const pcops_sparse_weight_grad_args& a, const DeviceInfo& device) {
  constexpr int64_t kPanelChannels = 64;
  const bool wide = pcops_min(a.channels_in, a.channels_out) > kPanelChannels / 2 &&
                    pcops_max(a.channels_in, a.channels_out) > kPanelChannels;
  return wide && can_run(CUDA_WEIGHT_GRAD_PANELS, a, device) ? CUDA_WEIGHT_GRAD_PANELS
                                                             : CUDA_WEIGHT_GRAD_WARP;
}

}  // namespace
}  // namespace pcops

extern "C" pcops_status pcops_sparse_weight_grad_cuda(pcops_context* ctx,
                                                      const pcops_sparse_weight_grad_args* a) {
  using namespace pcops;
  const DeviceInfo device = device_info(ctx);
  const int64_t element = pcops_dtype_size(a->dtype);
  const pcops_kernel chosen = PCOPS_CHOOSE(fastest, can_run, *a, device);
  pcops_note_kernel(chosen);
  const WeightGradientKernel kernel = chosen == CUDA_WEIGHT_GRAD_PANELS
                                          ? panel_weight_gradient(*a, device)
                                          : warp_weight_gradient(*a, device);

  WeightGradient g = {
      {reinterpret_cast<const int2*>(a->pairs), static_cast<int>(sparse_pair_lists(&a->map)),
       static_cast<int>(a->map.rows_out)},
      static_cast<int>(a->map.offsets)};
  PCOPS_TRY(in_pieces(ctx, a->feats, a->map.rows_in, a->channels_in * element, &g.feats));
  PCOPS_TRY(in_pieces(ctx, a->grad_out, a->map.rows_out, a->channels_out * element, &g.grad_out));
  g.tiles_in = static_cast<int>(pcops_ceil_div(a->channels_in, kernel.tile_in));
  g.tiles_out = static_cast<int>(pcops_ceil_div(a->channels_out, kernel.tile_out));
  g.padded_in = g.tiles_in * kernel.tile_in;
  g.padded_out = g.tiles_out * kernel.tile_out;
  const int64_t tiles = int64_t{g.tiles_in} * g.tiles_out;
  const int64_t resident = pcops_min(kernel.resident, device.shared_bytes / kernel.shared_bytes);
  g.slots =
      static_cast<int>(slot_count(a->map, pcops_max(device.multiprocessors * resident / tiles, 1)));
  const int64_t partial_bytes =
      g.slots * int64_t{g.padded_in} * g.padded_out * pcops_max(element, sizeof(float));
  char* scratch;
  PCOPS_TRY_ALLOCATE(ctx, scratch, partial_bytes + g.offsets * int64_t{sizeof *g.spans});
  g.partials = scratch;
  g.spans = reinterpret_cast<int2*>(scratch + partial_bytes);

  const Shape shape = {static_cast<unsigned>(g.slots * tiles),
                       static_cast<unsigned>(kernel.threads),
                       static_cast<size_t>(kernel.shared_bytes)};
  PCOPS_TRY(launch(ctx, kernel.function, shape, g));
  // Small layers have too few sums to fill the GPU, and many slots for each.
  const int64_t packs = a->channels_in * g.padded_out / kColumns;
  unsigned across = kThreads;
  while (across > 32 && packs * g.offsets < across * device.multiprocessors * 16) across /= 2;
  const dim3 grid(blocks_for(packs, across), g.offsets), block(across, kThreads / across);
  const weight_strides strides =
      layer_strides(g.offsets, a->channels_in, a->channels_out, a->outputs_first);
  return with_floating(ctx, a->weight_dtype, [&](auto type) {
    using T = decltype(type);
    return launch(ctx, add_slots<T>, {grid, block}, g, a->channels_in,
                  static_cast<int>(a->channels_out), strides, static_cast<T*>(a->grad_weight));
  });
}
