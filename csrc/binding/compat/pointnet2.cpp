// The PointNet++ extensions' raw operators.
#include "pcops/compat/pointnet2.h"

#include "binding/clouds.h"

namespace pcops {
namespace {

void pointnet2_sample(const Tensor& xyz, int64_t threads, bool skip_origin, const Tensor& idx) {
  Call call("furthest_point_sample");
  Dim b{"B"}, n{"N"}, m{"M"};
  const Array in = call.in("xyz", xyz, kReals, {b, n, 3});
  const Array out = call.out("idx", idx, PCOPS_I32, {b, m});
  const auto limit = static_cast<int>(call.within("threads", threads, 1, 1024));
  call.run(pcops_pointnet2_sample, {.batch = b,
                                    .n = n,
                                    .m = m,
                                    .threads = limit,
                                    .skip_origin = skip_origin,
                                    .dtype = in.dtype,
                                    .points = in.data,
                                    .out = out.as<int32_t>(),
                                    .ptr = {},
                                    .sample_ptr = {},
                                    .cluster = false,
                                    .dims = 3,
                                    .starts = {}});
}

void packed_sample(const Tensor& xyz, const Tensor& ptr, const Tensor& sample_ptr,
                   const MaybeTensor& starts, bool cluster, const Tensor& idx) {
  Call call("furthest_point_sample");
  Dim b{"B"}, n{"N"}, d{"D", cluster ? -1 : 3}, m{"M"};
  const Array in = call.in("xyz", xyz, kReals, {n, d});
  const pcops_indices clouds = unwrap_ptr(call, "ptr", ptr, b);
  const pcops_indices shares = unwrap_ptr(call, "sample_ptr", sample_ptr, b);
  const Array first = call.in("starts", starts, kIndices, {b});
  const Array out = call.out("idx", idx, PCOPS_I32, {m});
  call.run(pcops_pointnet2_sample, {.batch = b,
                                    .n = n,
                                    .m = m,
                                    .threads = cluster ? 256 : 1024,
                                    .skip_origin = false,
                                    .dtype = in.dtype,
                                    .points = in.data,
                                    .out = out.as<int32_t>(),
                                    .ptr = clouds,
                                    .sample_ptr = shares,
                                    .cluster = cluster,
                                    .dims = d,
                                    .starts = first.indices()});
}

void pointnet2_ball_query(const Tensor& new_xyz, const Tensor& xyz, double min_radius,
                          double radius, bool keep_coincident, bool keep_empty, const Tensor& idx) {
  Call call("ball_query");
  const pcops_cloud_pairs pairs =
      Pairs(call, new_xyz, xyz, {}, {}, {"new_xyz", "xyz", "", ""}).args;
  Dim k{"nsample"};
  const Array out = call.out("idx", idx, PCOPS_I32, {pairs.batch, pairs.query.size, k});
  call.run(pcops_pointnet2_ball_query, {.pairs = pairs,
                                        .k = k,
                                        .min_radius = min_radius,
                                        .radius = radius,
                                        .keep_coincident = keep_coincident,
                                        .keep_empty = keep_empty,
                                        .idx = out.as<int32_t>()});
}

void pointnet2_knn(const Tensor& query, const Tensor& points, double missing, bool root,
                   bool transposed, const Tensor& dist, const Tensor& idx) {
  Call call("knn");
  const pcops_cloud_pairs pairs =
      Pairs(call, query, points, {}, {}, {"the queries", "the points", "", ""}).args;
  Dim k{"k"};
  const Extent m = pairs.query.size;
  const Shape shape = {pairs.batch, transposed ? k : m, transposed ? m : k};
  const Array distances = call.out("dist2", dist, pairs.dtype, shape);
  const Array out = call.out("idx", idx, kIndices, shape);
  call.run(pcops_pointnet2_knn, {.pairs = pairs,
                                 .k = k,
                                 .missing = missing,
                                 .root = root,
                                 .transposed = transposed,
                                 .dist = distances.data,
                                 .idx_dtype = out.dtype,
                                 .idx = out.data});
}

}  // namespace

PCOPS_BIND(pointnet2_sample, "Tensor xyz, int threads, bool skip_origin, Tensor(a!) idx")
PCOPS_BIND(packed_sample,
           "Tensor xyz, Tensor ptr, Tensor sample_ptr, Tensor? starts, bool cluster, "
           "Tensor(a!) idx")
PCOPS_BIND(pointnet2_ball_query,
           "Tensor new_xyz, Tensor xyz, float min_radius, float radius, bool keep_coincident, "
           "bool keep_empty, Tensor(a!) idx")
PCOPS_BIND(pointnet2_knn,
           "Tensor query, Tensor points, float missing, bool root, bool transposed, "
           "Tensor(a!) dist, Tensor(b!) idx")

}  // namespace pcops
