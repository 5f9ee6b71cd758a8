// The raw operators of the drop-ins for packed clouds.
#include "pcops/compat/packed.h"

#include "binding/call.h"

namespace pcops {
namespace {

void pointops_thin(const Tensor& xyz, const Tensor& new_xyz, const Tensor& candidates,
                   double min_radius, double radius, bool spread, const Tensor& idx,
                   const Tensor& dist2) {
  Call call("ball_query");
  Dim n{"N"}, m{"M"}, width{"W"}, k{"nsample"};
  const Array points = call.in("xyz", xyz, PCOPS_F32, {n, 3});
  const Array centres = call.in("new_xyz", new_xyz, PCOPS_F32, {m, 3});
  const Array table = call.in("candidates", candidates, PCOPS_I64, {m, width});
  const Array out = call.out("idx", idx, PCOPS_I32, {m, k});
  const Array distances = call.out("dist2", dist2, PCOPS_F32, {m, k});
  call.run(pcops_pointops_thin, {.n = n,
                                 .m = m,
                                 .width = width,
                                 .k = k,
                                 .min_radius = min_radius,
                                 .radius = radius,
                                 .spread = spread,
                                 .points = points.as<float>(),
                                 .centres = centres.as<float>(),
                                 .candidates = table.as<int64_t>(),
                                 .idx = out.as<int32_t>(),
                                 .dist2 = distances.as<float>()});
}

void list_edges(const Tensor& table, int64_t most, bool loops, bool neighbors_first,
                const Tensor& ends, const MaybeTensor& edges) {
  Call call("list_edges");
  Dim m{"M"}, k{"k"}, count{"E"};
  const Array neighbors = call.in("table", table, PCOPS_I64, {m, k});
  const Array sums = call.out("ends", ends, PCOPS_I64, {m});
  const Array out = call.out("edges", edges, PCOPS_I64, {2, count});
  if (count == 0) return;
  call.run(pcops_list_edges, {.m = m,
                              .k = k,
                              .count = edges ? count.size : 0,
                              .most = most,
                              .loops = loops,
                              .neighbors_first = neighbors_first,
                              .table = neighbors.as<int64_t>(),
                              .ends = sums.as<int64_t>(),
                              .edges = out.as<int64_t>()});
}

void voxel_query(const Tensor& xyz, const Tensor& new_xyz, const Tensor& new_coords,
                 const Tensor& point_indices, double radius, int64_t z_range, int64_t y_range,
                 int64_t x_range, const Tensor& idx) {
  Call call("voxel_query");
  Dim n{"N"}, m{"M"}, k{"nsample"}, b{"B"}, z{"Z"}, y{"Y"}, x{"X"};
  const Array points = call.in("xyz", xyz, PCOPS_F32, {n, 3});
  const Array centres = call.in("new_xyz", new_xyz, PCOPS_F32, {m, 3});
  const Array cells = call.in("new_coords", new_coords, PCOPS_I32, {m, 4});
  const Array table = call.in("point_indices", point_indices, PCOPS_I32, {b, z, y, x});
  const Array out = call.out("idx", idx, PCOPS_I32, {m, k});
  call.run(pcops_voxel_query, {.n = n,
                               .m = m,
                               .k = k,
                               .batch = b,
                               .shape = {z, y, x},
                               .reach = {z_range, y_range, x_range},
                               .radius = radius,
                               .points = points.as<float>(),
                               .centres = centres.as<float>(),
                               .cells = cells.as<int32_t>(),
                               .table = table.as<int32_t>(),
                               .idx = out.as<int32_t>()});
}

void pointgroup_cluster(const Tensor& semantic_label, const Tensor& ball_query_idxs,
                        const Tensor& start_len, int64_t threshold, const Tensor& members,
                        const Tensor& ptr) {
  Call call("bfs_cluster");
  Dim n{"N"}, edges{"nActive"};
  const Array labels = call.in("semantic_label", semantic_label, PCOPS_I32, {n});
  const Array neighbors = call.in("ball_query_idxs", ball_query_idxs, PCOPS_I32, {edges});
  const Array spans = call.in("start_len", start_len, PCOPS_I32, {n, 2});
  const Array listed = call.out("members", members, PCOPS_I32, {n});
  const Array starts = call.out("ptr", ptr, PCOPS_I32, {n + 1});
  call.run(pcops_pointgroup_cluster, {.n = n,
                                      .edges = edges,
                                      .least = threshold,
                                      .labels = labels.as<int32_t>(),
                                      .neighbors = neighbors.as<int32_t>(),
                                      .spans = spans.as<int32_t>(),
                                      .members = listed.as<int32_t>(),
                                      .ptr = starts.as<int32_t>()});
}

}  // namespace

PCOPS_BIND(pointops_thin,
           "Tensor xyz, Tensor new_xyz, Tensor candidates, float min_radius, float radius, "
           "bool spread, Tensor(a!) idx, Tensor(b!) dist2")
PCOPS_BIND(list_edges,
           "Tensor table, int most, bool loops, bool neighbors_first, Tensor(a!) ends, "
           "Tensor(b!)? edges")
PCOPS_BIND(voxel_query,
           "Tensor xyz, Tensor new_xyz, Tensor new_coords, Tensor point_indices, float radius, "
           "int z_range, int y_range, int x_range, Tensor(a!) idx")
PCOPS_BIND(pointgroup_cluster,
           "Tensor semantic_label, Tensor ball_query_idxs, Tensor start_len, int threshold, "
           "Tensor(a!) members, Tensor(b!) ptr")

}  // namespace pcops
