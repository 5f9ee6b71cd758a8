// Chooses a search method. The costs were fitted to times on an H100, and the limits are crossovers
// there: `python -m benchmarks.kernels knn` and `ball_query` repeat the comparison.
#include "common/neighbors/kernels.h"
#include "cuda/neighbors/choose.cuh"

#include <algorithm>
#include <cmath>

namespace pcops {
namespace {

// Nanoseconds for a scan by warps once it fills the GPU, and for building the index: its fixed
// launches, one doubling of a cloud's sorted runs, and a point.
constexpr double kScanPerPair = 0.0016;
constexpr double kBuildFixed = 14'000, kBuildPerDoubling = 4'000, kBuildPerPoint = 0.2;
constexpr double kFirstRun = 1024;

// A packet needs this many queries in a cloud. To walk together they must lie close, with no more
// than this many points for each.
constexpr int64_t kLeastQueries = 16, kMostPointsPerQuery = 2;
// Packets scan clouds up to this size. With very many queries, they walk sooner.
constexpr int64_t kMostScanned = 1024, kVeryManyQueries = 200'000, kMostScannedByVeryMany = 768;

// Nanoseconds for a selection: its launches with and without the histograms, what a point costs in
// one pass for a block of queries and for each of them, and a candidate in the sort.
constexpr double kSelectFixed = 120'000, kSortFixed = 25'000;
constexpr double kSweepPerBlock = 0.012, kSweepPerQuery = 0.0022, kSortPerCandidate = 0.03;
// The usual number of passes, and of candidates for each of k.
constexpr double kSelectPasses = 3, kCandidatesPerSlot = 1.6;
// A warp's merges into a pool take k² times this many nanoseconds, and a multiprocessor runs at
// most this many such warps at full speed.
constexpr double kPoolPerSquare = 0.075, kPoolWarps = 12;

// A walk is shared in clouds of at least this size, by as many warps as a multiprocessor holds.
// One of them joins their lists, which hold at most this many entries in all.
constexpr int64_t kLeastShared = 1 << 17, kResidentWarps = 32, kMostJoined = 4096;

constexpr int64_t kNever = INT64_MAX;

// What sets one kind of search apart.
struct Costs {
  // The fewest queries with which packets beat warps: scanning a small cloud, and walking the tree.
  int64_t scanning_packets = kNever, walking_packets = kNever;
  double per_point;  // nanoseconds that a point adds to a lone warp's scan
  double per_walk;   // and that a query's walk adds to the whole GPU's time
  double pool_use;   // the share of k² that its merges are expected to cost
  int entry_bytes;
};

bool has_packets(const pcops_knn_args& a) {
  return a.pairs.dtype == PCOPS_F32 && a.k <= kPacketNeighbors;
}
bool has_packets(const pcops_ball_query_args& a) {
  return a.pairs.dtype == PCOPS_F32 && a.k <= kPacketBallSlots;
}

Costs costs_of(const pcops_knn_args& a) {
  Costs costs;
  costs.per_point = 8.5;
  costs.pool_use = a.k > 32 ? 1 : 0;
  costs.entry_bytes = 2 * pcops_dtype_size(a.pairs.dtype);
  costs.per_walk = a.k <= 4 ? 0.2 : 0;
  if (!has_packets(a)) return costs;
  // A thread's insertions grow with k, and a warp's do not.
  costs.scanning_packets = a.k > 8 && a.pairs.points.size > 512 ? kNever : 12'000;
  costs.walking_packets = a.k <= 4 ? 60'000 : a.k <= 8 ? 100'000 : 250'000;
  return costs;
}

Costs costs_of(const pcops_ball_query_args& a) {
  Costs costs;
  costs.per_point = 3.5;
  costs.pool_use = a.k > kPacketBallSlots ? 0.25 : 0;
  costs.entry_bytes = 4;
  costs.per_walk = 0.6;
  if (!has_packets(a)) return costs;
  costs.scanning_packets = 24'000;
  costs.walking_packets = 60'000;
  return costs;
}

int64_t pool_bytes(const pcops_cloud_pairs& pairs, int64_t k, int entry_bytes) {
  return (pcops_min(k, pairs.points.size) + kPoolQueue) * entry_bytes;
}

double selection_cost(const pcops_knn_args& args) {
  const pcops_cloud_pairs& pairs = args.pairs;
  const int64_t n = pairs.points.size, rows = clouds_rows(&pairs.query, pairs.batch);
  const int64_t capacity = selection_capacity(args);
  const double sweep =
      n * (kSweepPerBlock * clouds_tiles(&pairs.query, pairs.batch, kBlockQueries) +
           kSweepPerQuery * rows);
  const double cost = n <= capacity ? kSortFixed + sweep + kSortPerCandidate * rows * n
                                    : kSelectFixed + kSelectPasses * sweep +
                                          kSortPerCandidate * kCandidatesPerSlot * rows * args.k;
  return cost * pcops_dtype_size(pairs.dtype) / 4;
}

// Packed clouds count as if each were as large as their bound allows, which favours the index: it
// is never much slower, whatever their sizes.
template <typename Args>
pcops_kernel fastest(const Args& args, const DeviceInfo& device, pcops_kernel warp_scan) {
  const Costs costs = costs_of(args);
  const pcops_cloud_pairs& pairs = args.pairs;
  const int64_t n = pairs.points.size, rows = clouds_rows(&pairs.query, pairs.batch);
  const int64_t points = clouds_rows(&pairs.points, pairs.batch);
  if (rows >= kLeastQueries * pairs.batch) {
    const bool walk = rows >= costs.walking_packets && kMostPointsPerQuery * rows >= points;
    const int64_t most = walk && rows >= kVeryManyQueries ? kMostScannedByVeryMany : kMostScanned;
    const bool scan = n <= most && rows >= costs.scanning_packets;
    if (scan || walk) return Method{true, !scan}.kernel(warp_scan);
  }
  // A scan is bound by one warp's latency or by the GPU's throughput, and so are the merges.
  const double scan = n * std::max(costs.per_point, kScanPerPair * rows);
  const double walk = kBuildFixed + kBuildPerDoubling * std::log2(n / kFirstRun + 1) +
                      kBuildPerPoint * points + costs.per_walk * rows;
  const double pools = device.shared_bytes / pool_bytes(pairs, args.k, costs.entry_bytes);
  const double k = pcops_min(args.k, n);
  const bool selects =
      pools < 1 ||
      selection_cost({pairs, args.k}) <
          std::min(scan, walk) +
              costs.pool_use * kPoolPerSquare * k * k *
                  std::max(1.0, rows / (device.multiprocessors * std::min(pools, kPoolWarps)));
  return Method{false, scan > walk, selects}.kernel(warp_scan);
}

template <typename Args>
bool can_run(pcops_kernel kernel, const Args& args, const DeviceInfo& device,
             pcops_kernel warp_scan) {
  const Method method = Method::of(kernel, warp_scan);
  if (method.selects) return true;
  return kernel != CUDA_KNN_FEATURES && (!method.packets || has_packets(args)) &&
         pool_bytes(args.pairs, args.k, costs_of(args).entry_bytes) <= device.shared_bytes;
}

bool features_can_run(pcops_kernel kernel, const pcops_knn_args& args, const DeviceInfo& device) {
  const int64_t bytes = kBlockQueries * pool_bytes(args.pairs, args.k, costs_of(args).entry_bytes);
  return kernel == CUDA_KNN_SELECT ||
         (kernel == CUDA_KNN_FEATURES && bytes <= block_pool_bytes(device));
}

pcops_kernel fastest_for_features(const pcops_knn_args& args, const DeviceInfo& device) {
  return features_can_run(CUDA_KNN_FEATURES, args, device) ? CUDA_KNN_FEATURES : CUDA_KNN_SELECT;
}

}  // namespace

Method choose_method(const pcops_knn_args& args, const DeviceInfo& device) {
  constexpr pcops_kernel kFirst = CUDA_KNN_WARP_SCAN;
  return Method::of(PCOPS_CHOOSE(fastest, can_run, args, device, kFirst), kFirst);
}

Method choose_method(const pcops_ball_query_args& args, const DeviceInfo& device) {
  constexpr pcops_kernel kFirst = CUDA_BALL_QUERY_WARP_SCAN;
  return Method::of(PCOPS_CHOOSE(fastest, can_run, args, device, kFirst), kFirst);
}

pcops_kernel choose_for_features(const pcops_search_args& args, const DeviceInfo& device) {
  return PCOPS_CHOOSE(fastest_for_features, features_can_run, args.knn, device);
}

unsigned sharing_warps(const pcops_knn_args& args, Method method, const DeviceInfo& device) {
  if (method.packets || !method.indexed || args.pairs.points.size < kLeastShared) {
    return 1;
  }
  const int64_t room =
      kResidentWarps * device.multiprocessors / clouds_rows(&args.pairs.query, args.pairs.batch);
  const int64_t pools =
      device.shared_bytes / pool_bytes(args.pairs, args.k, costs_of(args).entry_bytes);
  unsigned warps = 1;
  while (warps < kMostSharingWarps && 2 * warps <= std::min({room, pools, kMostJoined / args.k}))
    warps *= 2;
  return warps;
}

}  // namespace pcops
