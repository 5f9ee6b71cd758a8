// The raw operators of the neighbour searches.
#include "pcops/neighbors.h"

#include "binding/clouds.h"

namespace pcops {
namespace {

void knn(const Tensor& query, const Tensor& points, const MaybeTensor& query_lengths,
         const MaybeTensor& lengths, const Tensor& dist2, const Tensor& idx) {
  Call call("knn");
  Pairs p(call, query, points, query_lengths, lengths);
  Dim k{"k"};
  const Array distances = call.out("dist2", dist2, p.args.dtype, {p.b, p.m, k});
  const Array indices = call.out("idx", idx, PCOPS_I64, {p.b, p.m, k});
  call.run(pcops_knn,
           {.pairs = p.args, .k = k, .dist2 = distances.data, .idx = indices.as<int64_t>()});
}

void nearest_neighbor(const Tensor& query, const Tensor& points, const MaybeTensor& query_lengths,
                      const MaybeTensor& lengths, const Tensor& dist2, const Tensor& idx) {
  Call call("nearest_neighbor");
  Pairs p(call, query, points, query_lengths, lengths);
  const Array distances = call.out("dist2", dist2, p.args.dtype, {p.b, p.m});
  const Array indices = call.out("idx", idx, PCOPS_I64, {p.b, p.m});
  call.run(pcops_knn,
           {.pairs = p.args, .k = 1, .dist2 = distances.data, .idx = indices.as<int64_t>()});
}

void ball_query(const Tensor& query, const Tensor& points, const MaybeTensor& query_lengths,
                const MaybeTensor& lengths, double min_radius, double radius, bool keep_coincident,
                const Tensor& idx) {
  Call call("ball_query");
  Pairs p(call, query, points, query_lengths, lengths, kSearchNames, true);
  Dim k{"k"};
  const Array indices = call.out("idx", idx, PCOPS_I64, {p.b, p.m, k});
  call.run(pcops_ball_query, {.pairs = p.args,
                              .k = k,
                              .min_radius = min_radius,
                              .radius = radius,
                              .keep_coincident = keep_coincident,
                              .idx = indices.as<int64_t>()});
}

void knn_backward(const Tensor& query, const Tensor& points, const Tensor& idx, const Tensor& grad,
                  bool deterministic, const MaybeTensor& grad_query,
                  const MaybeTensor& grad_points) {
  Call call("knn");
  Pairs p(call, query, points, std::nullopt, std::nullopt);
  const pcops_dtype dtype = p.args.dtype;
  Dim k{"k"};
  const Array indices = call.in("idx", idx, kIndices, {p.b, p.m, k});
  const bool per_cloud = grad.dim() == 1;
  const Array in =
      per_cloud ? call.in("grad", grad, dtype, {p.b}) : call.in("grad", grad, dtype, {p.b, p.m, k});
  const Array to_query = call.out("grad_query", grad_query, dtype, {p.b, p.m, p.d});
  const Array to_points = call.out("grad_points", grad_points, dtype, {p.b, p.n, p.d});
  call.run(pcops_knn_backward, {.pairs = p.args,
                                .k = k,
                                .idx = indices.indices(),
                                .grad = in.data,
                                .grad_per_cloud = per_cloud,
                                .deterministic = deterministic,
                                .grad_query = to_query.data,
                                .grad_points = to_points.data});
}

void chamfer_distance(const Tensor& a, const Tensor& b, const MaybeTensor& a_lengths,
                      const MaybeTensor& b_lengths, const Tensor& distance, const Tensor& a_idx,
                      const Tensor& b_idx, const Tensor& weight) {
  Call call("chamfer_distance");
  Pairs p(call, a, b, a_lengths, b_lengths, {"a", "b", "a_lengths", "b_lengths"});
  const Array sums = call.out("distance", distance, p.args.dtype, {p.b});
  const Array in_b = call.out("a_idx", a_idx, PCOPS_I64, {p.b, p.m});
  const Array in_a = call.out("b_idx", b_idx, PCOPS_I64, {p.b, p.n});
  const Array weights = call.out("weight", weight, p.args.dtype, {2, p.b});
  call.run(pcops_chamfer, {.pairs = p.args,
                           .distance = sums.data,
                           .idx = {in_b.as<int64_t>(), in_a.as<int64_t>()},
                           .weight = weights.data});
}

}  // namespace

#define PAIRS "Tensor query, Tensor points, Tensor? query_lengths, Tensor? lengths, "
PCOPS_BIND(knn, PAIRS "Tensor(a!) dist2, Tensor(b!) idx")
PCOPS_BIND(nearest_neighbor, PAIRS "Tensor(a!) dist2, Tensor(b!) idx")
PCOPS_BIND(ball_query, PAIRS "float min_radius, float radius, bool keep_coincident, Tensor(a!) idx")
PCOPS_BIND(knn_backward,
           "Tensor query, Tensor points, Tensor idx, Tensor grad, bool deterministic, "
           "Tensor(a!)? grad_query, Tensor(b!)? grad_points")
PCOPS_BIND(chamfer_distance,
           "Tensor a, Tensor b, Tensor? a_lengths, Tensor? b_lengths, Tensor(a!) distance, "
           "Tensor(b!) a_idx, Tensor(c!) b_idx, Tensor(d!) weight")

}  // namespace pcops
