// The raw operators of the neighbour searches.
#include "pcops/neighbors.h"

#include "binding/clouds.h"

namespace pcops {
namespace {

// What every search takes first. `max_points` bounds the clouds that are searched.
#define SEARCH_PARAMETERS                                                               \
  const Tensor &query, const Tensor &points, const MaybeTensor &query_lengths,          \
      const MaybeTensor &lengths, const MaybeTensor &query_ptr, const MaybeTensor &ptr, \
      int64_t max_points
#define SEARCH_CLOUDS                                                         \
  {"query", query, "query_lengths", query_lengths, "query_ptr", query_ptr}, { \
    "points", points, "lengths", lengths, "ptr", ptr, max_points              \
  }
#define SEARCH_SCHEMA                                                                        \
  "Tensor query, Tensor points, Tensor? query_lengths, Tensor? lengths, Tensor? query_ptr, " \
  "Tensor? ptr, int max_points, "

void knn(SEARCH_PARAMETERS, const Tensor& dist2, const Tensor& idx) {
  Call call("knn");
  Pairs p(call, SEARCH_CLOUDS);
  Dim k{"k"};
  const Array distances = p.query.out(call, "dist2", dist2, p.args.dtype, k);
  const Array indices = p.query.out(call, "idx", idx, PCOPS_I64, k);
  call.run(pcops_knn,
           {.pairs = p.args, .k = k, .dist2 = distances.data, .idx = indices.as<int64_t>()});
}

void nearest_neighbor(SEARCH_PARAMETERS, const Tensor& dist2, const Tensor& idx) {
  Call call("nearest_neighbor");
  Pairs p(call, SEARCH_CLOUDS);
  const Array distances = p.query.out(call, "dist2", dist2, p.args.dtype);
  const Array indices = p.query.out(call, "idx", idx, PCOPS_I64);
  call.run(pcops_knn,
           {.pairs = p.args, .k = 1, .dist2 = distances.data, .idx = indices.as<int64_t>()});
}

void ball_query(SEARCH_PARAMETERS, double min_radius, double radius, bool keep_coincident,
                const Tensor& idx) {
  Call call("ball_query");
  Pairs p(call, SEARCH_CLOUDS);
  Dim k{"k"};
  const Array indices = p.query.out(call, "idx", idx, PCOPS_I64, k);
  call.run(pcops_ball_query, {.pairs = p.args,
                              .k = k,
                              .min_radius = min_radius,
                              .radius = radius,
                              .keep_coincident = keep_coincident,
                              .idx = indices.as<int64_t>()});
}

void knn_backward(SEARCH_PARAMETERS, const Tensor& idx, const Tensor& grad, bool deterministic,
                  const MaybeTensor& grad_query, const MaybeTensor& grad_points) {
  Call call("knn");
  Pairs p(call, SEARCH_CLOUDS);
  const pcops_dtype dtype = p.args.dtype;
  Dim k{"k"};
  const Array indices = p.query.in(call, "idx", idx, kIndices, k);
  const bool per_cloud = grad.dim() == 1;
  const Array in =
      per_cloud ? call.in("grad", grad, dtype, {p.b}) : p.query.in(call, "grad", grad, dtype, k);
  const Array to_query = p.query.out(call, "grad_query", grad_query, dtype, p.d);
  const Array to_points = p.points.out(call, "grad_points", grad_points, dtype, p.d);
  call.run(pcops_knn_backward, {.pairs = p.args,
                                .k = k,
                                .idx = indices.indices(),
                                .grad = in.data,
                                .grad_per_cloud = per_cloud,
                                .deterministic = deterministic,
                                .grad_query = to_query.data,
                                .grad_points = to_points.data});
}

void chamfer_distance(SEARCH_PARAMETERS, const Tensor& distance, const Tensor& a_idx,
                      const Tensor& b_idx, const Tensor& weight) {
  Call call("chamfer_distance");
  Pairs p(call, {"a", query, "a_lengths", query_lengths, "a_ptr", query_ptr, max_points},
          {"b", points, "b_lengths", lengths, "b_ptr", ptr, max_points});
  const Array sums = call.out("distance", distance, p.args.dtype, {p.b});
  const Array in_b = p.query.out(call, "a_idx", a_idx, PCOPS_I64);
  const Array in_a = p.points.out(call, "b_idx", b_idx, PCOPS_I64);
  const Array weights = call.out("weight", weight, p.args.dtype, {2, p.b});
  call.run(pcops_chamfer, {.pairs = p.args,
                           .distance = sums.data,
                           .idx = {in_b.as<int64_t>(), in_a.as<int64_t>()},
                           .weight = weights.data});
}

}  // namespace

PCOPS_BIND(knn, SEARCH_SCHEMA "Tensor(a!) dist2, Tensor(b!) idx")
PCOPS_BIND(nearest_neighbor, SEARCH_SCHEMA "Tensor(a!) dist2, Tensor(b!) idx")
PCOPS_BIND(ball_query,
           SEARCH_SCHEMA "float min_radius, float radius, bool keep_coincident, Tensor(a!) idx")
PCOPS_BIND(knn_backward, SEARCH_SCHEMA
           "Tensor idx, Tensor grad, bool deterministic, "
           "Tensor(a!)? grad_query, Tensor(b!)? grad_points")
PCOPS_BIND(chamfer_distance, SEARCH_SCHEMA
           "Tensor(a!) distance, Tensor(b!) a_idx, Tensor(c!) b_idx, Tensor(d!) weight")

}  // namespace pcops
