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

constexpr int64_t kNever = INT64_MAX;

// What sets one kind of search apart.
struct Costs {
  // The fewest queries with which packets beat warps: scanning a small cloud, and walking the tree.
  int64_t scanning_packets = kNever, walking_packets = kNever;
  double per_point;  // nanoseconds that a point adds to a lone warp's scan
  double per_walk;   // and that a query's walk adds to the whole GPU's time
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
  costs.per_walk = a.k <= 4 ? 0.2 : 0;
  if (!has_packets(a)) return costs;
  // A thread's insertions grow with k, and a warp's do not.
  costs.scanning_packets = a.k > 8 && a.pairs.points.size > 512 ? kNever : 12'000;
  costs.walking_packets = a.k <= 4 ? 60'000 : a.k <= 8 ? 100'000 : 400'000;
  return costs;
}

Costs costs_of(const pcops_ball_query_args& a) {
  Costs costs;
  costs.per_point = 3.5;
  costs.per_walk = 0.6;
  if (!has_packets(a)) return costs;
  costs.scanning_packets = 24'000;
  costs.walking_packets = 60'000;
  return costs;
}

template <typename Args>
pcops_kernel fastest(const Args& args, pcops_kernel warp_scan) {
  const Costs costs = costs_of(args);
  const int64_t n = args.pairs.points.size, m = args.pairs.query.size, rows = args.pairs.batch * m;
  if (m >= kLeastQueries) {
    const bool walk = rows >= costs.walking_packets && kMostPointsPerQuery * m >= n;
    const int64_t most = walk && rows >= kVeryManyQueries ? kMostScannedByVeryMany : kMostScanned;
    const bool scan = n <= most && rows >= costs.scanning_packets;
    if (scan || walk) return Method{true, !scan}.kernel(warp_scan);
  }
  // A scan is bound by one warp's latency or by the GPU's throughput.
  const double scan = n * std::max(costs.per_point, kScanPerPair * rows);
  const double build = kBuildFixed + kBuildPerDoubling * std::log2(n / kFirstRun + 1) +
                       kBuildPerPoint * args.pairs.batch * n;
  return Method{false, scan > build + costs.per_walk * rows}.kernel(warp_scan);
}

template <typename Args>
bool can_run(pcops_kernel kernel, const Args& args, pcops_kernel warp_scan) {
  const Method method = Method::of(kernel, warp_scan);
  return kernel != CUDA_KNN_FEATURES && (!method.packets || has_packets(args)) &&
         (!method.indexed || args.pairs.points.size > 0);
}

}  // namespace

Method choose_method(const pcops_knn_args& args) {
  return Method::of(PCOPS_CHOOSE(fastest, can_run, args, CUDA_KNN_WARP_SCAN), CUDA_KNN_WARP_SCAN);
}

Method choose_method(const pcops_ball_query_args& args) {
  constexpr pcops_kernel kFirst = CUDA_BALL_QUERY_WARP_SCAN;
  return Method::of(PCOPS_CHOOSE(fastest, can_run, args, kFirst), kFirst);
}

}  // namespace pcops
