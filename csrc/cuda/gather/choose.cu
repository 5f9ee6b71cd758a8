// Chooses the gather kernels. The costs were fitted to times on an H100, and the limits are
// crossovers there: `python -m benchmarks.kernels gather` repeats the comparison.
#include "cuda/gather/choose.cuh"

#include "common/gather/kernels.h"
#include "cuda/gather/backward.cuh"
#include "cuda/gather/flat.cuh"

namespace pcops {
namespace {

// With more points than this for each read, copying whole rows into shared memory costs more than
// fetching a sector for each read.
constexpr int64_t kMostPointsPerRead = 4;
// Interleaving costs this many sector reads for each sector that it moves, and for its launch.
constexpr double kInterleaveSector = 4, kInterleaveLaunch = 1e6;
// With fewer columns a cloud cannot keep a block busy, which shows once blocks are many.
constexpr int64_t kMostFlatColumns = 128, kLeastFlatClouds = 128;

// The gradients' costs in microseconds, beyond one pass over the output. Only their order counts.
// An entry is an element of `idx`, and a term is an entry in one channel. Atomics count by slabs.
constexpr double kSortedFixed = 45, kSortedPerEntry = 45e-6, kSortedPerTerm = 6e-6;
constexpr double kTilesFixed = 7, kTilesPerStep = 1.8, kTilesPerSort = 0.029;
constexpr double kAtomicsFixed = 12, kAtomicsPerEntry = 16e-6, kAtomicsPerPoint = 35e-6;
constexpr double kFlatFixed = 4, kFlatPerStep = 0.12, kFlatPerTerm = 6e-6, kFlatPerSum = 2.6e-6;
constexpr double kInPlaceFixed = 6, kInPlacePerRow = 1e-3;
// However small a cloud is, these start a block for each pack or slab of its channels.
constexpr double kSortedPerPack = 15e-3, kAtomicsPerSlab = 2.8e-3;
// With one tile every block sorts for itself, which pays only while blocks are few or write much.
constexpr int kMostOneTileBlocksPerMultiprocessor = 4, kLeastOneTilePoints = 128;

bool reads_densely(const pcops_gather_args& a) {
  return a.points > 0 && kMostPointsPerRead * a.columns * a.neighbors >= a.points;
}

pcops_kernel kernel_of(Source source, pcops_kernel direct) {
  return static_cast<pcops_kernel>(direct + static_cast<int>(source));
}

pcops_kernel fastest_source(const pcops_gather_args& a, pcops_kernel direct, bool fits) {
  if (a.columns <= kMostFlatColumns && a.batch >= kLeastFlatClouds && flat::can_read(a))
    return kernel_of(Source::kFlat, direct);
  if (fits && reads_densely(a)) return kernel_of(Source::kStaged, direct);
  const int width = kSectorBytes / pcops_dtype_size(a.dtype);
  const auto reads = static_cast<double>(a.columns * a.neighbors);
  const auto slabs = static_cast<double>(pcops_ceil_div(a.channels, width));
  const double saved = reads * (static_cast<double>(a.channels) - slabs);
  const double spent = kInterleaveSector * slabs * static_cast<double>(a.points);
  const bool pays =
      a.points > 0 && static_cast<double>(a.batch) * (saved - spent) > kInterleaveLaunch;
  return pays ? kernel_of(Source::kInterleaved, direct) : direct;
}

bool source_can_run(pcops_kernel kernel, const pcops_gather_args& a, pcops_kernel direct,
                    bool fits) {
  if (kernel == direct) return true;
  if (kernel == kernel_of(Source::kFlat, direct)) return flat::can_read(a);
  return a.points > 0 && a.neighbors > 0 && (fits || kernel != kernel_of(Source::kStaged, direct));
}

bool gradient_can_run(pcops_kernel kernel, const pcops_gather_args& a, const DeviceInfo& device) {
  switch (kernel) {
    case CUDA_GATHER_BACKWARD_IN_PLACE:
      return !a.deterministic && !a.weight && pcops_dtype_size(a.dtype) >= 4;
    case CUDA_GATHER_BACKWARD_ATOMICS:
      return !a.deterministic;
    case CUDA_GATHER_BACKWARD_ONE_TILE:
      return a.columns * a.neighbors <= scatter::kTile && scatter::tiles_can_run(a, device);
    case CUDA_GATHER_BACKWARD_TILES:
      return scatter::tiles_can_run(a, device);
    case CUDA_GATHER_BACKWARD_FLAT:
      return flat::shared_bytes(a) <= device.shared_bytes;
    default:
      return true;
  }
}

double gradient_cost(pcops_kernel kernel, const pcops_gather_args& a, const DeviceInfo& device) {
  const auto batch = static_cast<double>(a.batch), rows = batch * a.channels;
  const double entries = batch * a.columns * a.neighbors, terms = entries * a.channels;
  switch (kernel) {
    case CUDA_GATHER_BACKWARD_FLAT:
      return kFlatFixed + kFlatPerStep * a.columns * a.neighbors + kFlatPerTerm * terms +
             kFlatPerSum * rows * a.points;
    case CUDA_GATHER_BACKWARD_IN_PLACE:
      return a.columns <= kMostFlatColumns && !reads_densely(a)
                 ? kInPlaceFixed + kInPlacePerRow * rows
                 : INFINITY;
    case CUDA_GATHER_BACKWARD_ATOMICS: {
      const auto slabs = static_cast<double>(pcops_ceil_div(a.channels, scatter::kAtomicWidth));
      return kAtomicsFixed +
             slabs * fmax(kAtomicsPerEntry * entries + kAtomicsPerPoint * batch * a.points,
                          kAtomicsPerSlab * batch);
    }
    case CUDA_GATHER_BACKWARD_TILES: {
      // Two blocks share a multiprocessor, and each takes its cloud's tiles one after another.
      const int64_t waves = pcops_ceil_div(scatter::even_windows(a, device).blocks(a.batch),
                                           2 * device.multiprocessors);
      return kTilesFixed + kTilesPerStep * waves * scatter::tile_count(a) +
             kTilesPerSort * batch * scatter::tile_count(a);
    }
    default:
      return kSortedFixed + fmax(kSortedPerEntry * entries + kSortedPerTerm * terms,
                                 kSortedPerPack * batch * pcops_ceil_div(a.channels, 4));
  }
}

pcops_kernel fastest_gradient(const pcops_gather_args& a, const DeviceInfo& device) {
  const auto can_run = [&](pcops_kernel kernel) { return gradient_can_run(kernel, a, device); };
  if (can_run(CUDA_GATHER_BACKWARD_IN_PLACE) && a.accumulate && !reads_densely(a))
    return CUDA_GATHER_BACKWARD_IN_PLACE;
  const int64_t blocks = scatter::even_windows(a, device).blocks(a.batch);
  if (can_run(CUDA_GATHER_BACKWARD_ONE_TILE) && a.points >= kLeastOneTilePoints &&
      (a.points > scatter::max_window(device.ampere) ||
       blocks <= kMostOneTileBlocksPerMultiprocessor * device.multiprocessors)) {
    return CUDA_GATHER_BACKWARD_ONE_TILE;
  }
  pcops_kernel best = CUDA_GATHER_BACKWARD_SORTED;
  for (const pcops_kernel kernel : {CUDA_GATHER_BACKWARD_TILES, CUDA_GATHER_BACKWARD_ATOMICS,
                                    CUDA_GATHER_BACKWARD_FLAT, CUDA_GATHER_BACKWARD_IN_PLACE}) {
    if (can_run(kernel) && gradient_cost(kernel, a, device) < gradient_cost(best, a, device))
      best = kernel;
  }
  return best;
}

}  // namespace

Source choose_source(const pcops_gather_args& a, const DeviceInfo& device, pcops_kernel direct,
                     int64_t staged_bytes) {
  const bool fits = staged_bytes <= device.shared_bytes;
  const pcops_kernel kernel = PCOPS_CHOOSE(fastest_source, source_can_run, a, direct, fits);
  pcops_note_kernel(kernel);
  return static_cast<Source>(kernel - direct);
}

pcops_kernel choose_gradient(const pcops_gather_args& a, const DeviceInfo& device) {
  const pcops_kernel kernel = PCOPS_CHOOSE(fastest_gradient, gradient_can_run, a, device);
  pcops_note_kernel(kernel);
  return kernel;
}

}  // namespace pcops
