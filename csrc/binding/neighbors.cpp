#include "pcops/neighbors.h"

#include "binding/call.h"

namespace pcops {
namespace {

struct Names {
  const char *query, *points, *query_lengths, *lengths;
};
constexpr Names kSearchNames = {"query", "points", "query_lengths", "lengths"};

// The two batches of clouds that every operator here takes.
struct Pairs {
  Dim b{"B"}, m{"M"}, n{"N"}, d{"D"};
  pcops_cloud_pairs args{};

  Pairs(Call& call, const Tensor& query, const Tensor& points, const MaybeTensor& query_lengths,
        const MaybeTensor& lengths, const Names& names = kSearchNames, bool spatial = false) {
    const Extent dim = spatial ? Extent(3) : Extent(d);
    const Array from = call.in(names.query, query, kReals, {b, m, dim});
    const Array to = call.in(names.points, points, from.dtype, {b, n, dim});
    const Array from_lengths = call.in(names.query_lengths, query_lengths, kIndices, {b});
    const Array to_lengths = call.in(names.lengths, lengths, kIndices, {b});
    args = {b,
            spatial ? 3 : d.size,
            from.dtype,
            {m, from.data, from_lengths.indices()},
            {n, to.data, to_lengths.indices()}};
  }
};

void knn(const Tensor& query, const Tensor& points, const MaybeTensor& query_lengths,
         const MaybeTensor& lengths, const Tensor& dist2, const Tensor& idx) {
  Call call("knn");
  Pairs p(call, query, points, query_lengths, lengths);
  Dim k{"k"};
  const Array distances = call.out("dist2", dist2, p.args.dtype, {p.b, p.m, k});
  const Array indices = call.out("idx", idx, PCOPS_I64, {p.b, p.m, k});
  call.run(pcops_knn, {p.args, k, distances.data, indices.as<int64_t>()});
}

void nearest_neighbor(const Tensor& query, const Tensor& points, const MaybeTensor& query_lengths,
                      const MaybeTensor& lengths, const Tensor& dist2, const Tensor& idx) {
  Call call("nearest_neighbor");
  Pairs p(call, query, points, query_lengths, lengths);
  const Array distances = call.out("dist2", dist2, p.args.dtype, {p.b, p.m});
  const Array indices = call.out("idx", idx, PCOPS_I64, {p.b, p.m});
  call.run(pcops_knn, {p.args, 1, distances.data, indices.as<int64_t>()});
}

void ball_query(const Tensor& query, const Tensor& points, const MaybeTensor& query_lengths,
                const MaybeTensor& lengths, double min_radius, double radius, bool keep_coincident,
                const Tensor& idx) {
  Call call("ball_query");
  Pairs p(call, query, points, query_lengths, lengths, kSearchNames, true);
  Dim k{"k"};
  const Array indices = call.out("idx", idx, PCOPS_I64, {p.b, p.m, k});
  call.run(pcops_ball_query,
           {p.args, k, min_radius, radius, keep_coincident, indices.as<int64_t>()});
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
  call.run(pcops_knn_backward, {p.args, k, indices.indices(), in.data, per_cloud, deterministic,
                                to_query.data, to_points.data});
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
  call.run(pcops_chamfer,
           {p.args, sums.data, {in_b.as<int64_t>(), in_a.as<int64_t>()}, weights.data});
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
