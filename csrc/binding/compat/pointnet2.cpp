#include "pcops/legacy.h"

#include "binding/call.h"
#include "pcops/voxels.h"

namespace pcops {
namespace {

void legacy_sample(const Tensor& xyz, int64_t threads, bool skip_origin, const Tensor& idx) {
  Call call("furthest_point_sample");
  Dim b{"B"}, n{"N"}, m{"M"};
  const Array in = call.in("xyz", xyz, kReals, {b, n, 3});
  const Array out = call.out("idx", idx, PCOPS_I32, {b, m});
  const auto limit = static_cast<int>(call.within("threads", threads, 1, 1024));
  call.run(pcops_legacy_sample,
           {b, n, m, limit, skip_origin, in.dtype, in.data, out.as<int32_t>()});
}

pcops_cloud_pairs clouds(Call& call, const char* query_name, const Tensor& query,
                         const char* points_name, const Tensor& points) {
  Dim b{"B"}, m{"M"}, n{"N"}, d{"D"};
  const Array from = call.in(query_name, query, kReals, {b, m, d});
  const Array to = call.in(points_name, points, from.dtype, {b, n, d});
  return {b, d, from.dtype, {m, from.data, {}}, {n, to.data, {}}};
}

void legacy_ball_query(const Tensor& new_xyz, const Tensor& xyz, double min_radius, double radius,
                       bool keep_coincident, bool keep_empty, const Tensor& idx) {
  Call call("ball_query");
  const pcops_cloud_pairs pairs = clouds(call, "new_xyz", new_xyz, "xyz", xyz);
  Dim k{"nsample"};
  const Array out = call.out("idx", idx, PCOPS_I32, {pairs.batch, pairs.query.size, k});
  call.run(pcops_legacy_ball_query,
           {pairs, k, min_radius, radius, keep_coincident, keep_empty, out.as<int32_t>()});
}

void legacy_knn(const Tensor& query, const Tensor& points, double missing, bool root,
                bool transposed, const Tensor& dist, const Tensor& idx) {
  Call call("knn");
  const pcops_cloud_pairs pairs = clouds(call, "the queries", query, "the points", points);
  Dim k{"k"};
  const Extent m = pairs.query.size;
  const Shape shape = {pairs.batch, transposed ? k : m, transposed ? m : k};
  const Array distances = call.out("dist2", dist, pairs.dtype, shape);
  const Array out = call.out("idx", idx, kIndices, shape);
  call.run(pcops_legacy_knn,
           {pairs, k, missing, root, transposed, distances.data, out.dtype, out.data});
}

void legacy_chamfer(const Tensor& xyz1, const Tensor& xyz2, const Tensor& dist1,
                    const Tensor& dist2, const Tensor& idx1, const Tensor& idx2) {
  Call call("chamfer");
  const pcops_cloud_pairs pairs = clouds(call, "xyz1", xyz1, "xyz2", xyz2);
  const Shape first = {pairs.batch, pairs.query.size}, second = {pairs.batch, pairs.points.size};
  call.run(pcops_legacy_chamfer, {pairs,
                                  {call.out("dist1", dist1, pairs.dtype, first).data,
                                   call.out("dist2", dist2, pairs.dtype, second).data},
                                  {call.out("idx1", idx1, PCOPS_I32, first).as<int32_t>(),
                                   call.out("idx2", idx2, PCOPS_I32, second).as<int32_t>()}});
}

void legacy_hash(const Tensor& coords, const MaybeTensor& offsets, const Tensor& hashes) {
  Call call("sphash");
  Dim n{"N"}, k{"K", offsets ? -1 : 1};
  const Array in = call.in("coords", coords, PCOPS_I32, {n, 4});
  const Array moves = call.in("offsets", offsets, PCOPS_I32, {k, 3});
  const Array out = call.out("hashes", hashes, PCOPS_I64, offsets ? Shape{k, n} : Shape{n});
  call.run(pcops_legacy_hash, {n, k, in.as<int32_t>(), moves.as<int32_t>(), out.as<int64_t>()});
}

void legacy_find(const Tensor& queries, const Tensor& references, const MaybeTensor& values,
                 const Tensor& found) {
  Call call("sphashquery");
  Dim n{"N"}, m{"M"};
  const Array in = call.in("queries", queries, PCOPS_I64, {m});
  const Array keys = call.in("references", references, PCOPS_I64, {n});
  const Array held = call.in("values", values, PCOPS_I64, {n});
  const Array out = call.out("found", found, PCOPS_I64, {m});
  // An empty tensor has no address, but must still count as given.
  const int64_t unread = 0;
  const int64_t* given = values && n == 0 ? &unread : held.as<int64_t>();
  call.run(pcops_legacy_find,
           {n, m, keys.as<int64_t>(), given, in.as<int64_t>(), out.as<int64_t>()});
}

void legacy_count(const Tensor& idx, const Tensor& counts) {
  Call call("spcount");
  Dim n{"N"}, v{"V"};
  const Array in = call.in("idx", idx, kIndices, {n});
  const Array out = call.out("counts", counts, PCOPS_I32, {v});
  call.run(pcops_legacy_count, {n, v, in.indices(), out.as<int32_t>(), PCOPS_F32, nullptr});
}

void legacy_share(const Tensor& idx, const Tensor& counts, const Tensor& shares) {
  Call call("spvoxelize");
  Dim n{"N"}, v{"V"};
  const Array in = call.in("idx", idx, kIndices, {n});
  const Array sizes = call.in("counts", counts, PCOPS_I32, {v});
  const Array out = call.out("shares", shares, kReals, {1, n});
  call.run(pcops_legacy_share, {n, v, in.indices(), sizes.as<int32_t>(), out.dtype, out.data});
}

void legacy_weigh(const Tensor& coords, const Tensor& idx_query, double scale,
                  const Tensor& weights) {
  Call call("calc_ti_weights");
  Dim n{"N"}, d{"D"};
  const Array points = call.in("coords", coords, kReals, {n, d});
  const Array corners = call.in("idx_query", idx_query, kIndices, {8, n});
  const Array out = call.out("weights", weights, points.dtype, {8, n});
  call.run(pcops_legacy_weigh,
           {n, d, scale, points.dtype, points.data, corners.indices(), out.data});
}

void legacy_regrid(const Tensor& voxels, const MaybeTensor& table, const MaybeTensor& kept,
                   const std::vector<int64_t>& steps, const Tensor& out_voxels,
                   const MaybeTensor& out_table) {
  Call call("conv3d");
  pcops_legacy_regrid_args args{};
  call.within("the length of steps", std::ssize(steps), 6, 6);
  int64_t offsets = 1;
  for (int axis = 0; axis < 3; axis++) {
    args.stride[axis] = static_cast<int32_t>(call.within("stride", steps[axis], 1, INT32_MAX));
    args.size[axis] = static_cast<int32_t>(
        call.within("kernel_size", steps[axis + 3], 1, PCOPS_MAX_WINDOW_VOLUME));
    offsets *= args.size[axis];
  }
  if (out_table && !table) raise(Error::kValue, "conv3d", "out_table needs a table");
  Dim n{"N"}, m{"M"};
  args.voxels = call.in("voxels", voxels, PCOPS_I32, {n, 4}).as<int32_t>();
  args.table = call.in("table", table, PCOPS_I32, {offsets, n}).as<int32_t>();
  args.kept = call.in("kept", kept, PCOPS_I64, {m}).as<int64_t>();
  args.out_voxels = call.out("out_voxels", out_voxels, PCOPS_I32, {m, 4}).as<int32_t>();
  args.out_table = call.out("out_table", out_table, PCOPS_I32, {offsets, m}).as<int32_t>();
  args.n = n;
  args.m = m;
  call.run(pcops_legacy_regrid, args);
}

void legacy_pairs(const Tensor& nmap, const Tensor& idx_batch, const Tensor& idx_point,
                  const Tensor& pairs) {
  Call call("convert_map_forward");
  Dim k{"K"}, n{"N"}, p{"P"};
  const Array table = call.in("nmap", nmap, PCOPS_I32, {k, n});
  const Array offsets = call.in("idx_batch", idx_batch, PCOPS_I32, {p});
  const Array rows = call.in("idx_point", idx_point, PCOPS_I32, {p});
  const Array out = call.out("pairs", pairs, PCOPS_I32, {p, 2});
  call.run(pcops_legacy_pairs, {k, n, p, table.as<int32_t>(), offsets.as<int32_t>(),
                                rows.as<int32_t>(), out.as<int32_t>()});
}

}  // namespace

PCOPS_BIND(legacy_sample, "Tensor xyz, int threads, bool skip_origin, Tensor(a!) idx")
PCOPS_BIND(legacy_ball_query,
           "Tensor new_xyz, Tensor xyz, float min_radius, float radius, bool keep_coincident, "
           "bool keep_empty, Tensor(a!) idx")
PCOPS_BIND(legacy_knn,
           "Tensor query, Tensor points, float missing, bool root, bool transposed, "
           "Tensor(a!) dist, Tensor(b!) idx")
PCOPS_BIND(legacy_chamfer,
           "Tensor xyz1, Tensor xyz2, Tensor(a!) dist1, Tensor(b!) dist2, Tensor(c!) idx1, "
           "Tensor(d!) idx2")
PCOPS_BIND(legacy_weigh, "Tensor coords, Tensor idx_query, float scale, Tensor(a!) weights")
PCOPS_BIND(legacy_regrid,
           "Tensor voxels, Tensor? table, Tensor? kept, int[] steps, Tensor(a!) out_voxels, "
           "Tensor(b!)? out_table")
PCOPS_BIND(legacy_hash, "Tensor coords, Tensor? offsets, Tensor(a!) hashes")
PCOPS_BIND(legacy_find, "Tensor queries, Tensor references, Tensor? values, Tensor(a!) found")
PCOPS_BIND(legacy_count, "Tensor idx, Tensor(a!) counts")
PCOPS_BIND(legacy_share, "Tensor idx, Tensor counts, Tensor(a!) shares")
PCOPS_BIND(legacy_pairs, "Tensor nmap, Tensor idx_batch, Tensor idx_point, Tensor(a!) pairs")

}  // namespace pcops
