#include "pcops/voxels.h"

#include <bit>

#include "binding/call.h"
#include "pcops/voxel_points.h"

namespace pcops {
namespace {

using Integers = std::vector<int64_t>;
using Reals = std::vector<double>;

constexpr int64_t kSummaryWords = sizeof(pcops_voxel_summary) / sizeof(int32_t);

// The struct whose int32 members are `values`, in order.
template <typename Struct>
Struct from_words(const Call& call, const char* name, const Integers& values) {
  std::array<int32_t, sizeof(Struct) / sizeof(int32_t)> words{};
  call.within("the length of a list", std::ssize(values), words.size(), words.size());
  for (size_t i = 0; i < words.size(); i++) {
    words[i] = static_cast<int32_t>(call.within(name, values[i], INT32_MIN, INT32_MAX));
  }
  return std::bit_cast<Struct>(words);
}

void voxel_table(const Tensor& coords, const Tensor& queries, const Integers& sizes, int64_t checks,
                 const Tensor& table) {
  Call call("kernel_map");
  const auto window = from_words<pcops_window>(call, "window", sizes);
  const int64_t volume = pcops_voxel_fanout(&window, true);
  if (volume < 0) raise(Error::kValue, "kernel_map", "the window is beyond its limits");
  Dim n{"N"}, q{"M"};
  const Array from = call.in("coords", coords, PCOPS_I32, {n, 4});
  const Array asked = call.in("out_coords", queries, PCOPS_I32, {q, 4});
  const Array out = call.out("table", table, PCOPS_I32, {volume, q});
  const auto level = static_cast<pcops_voxel_checks>(
      call.within("checks", checks, PCOPS_UNCHECKED, PCOPS_CHECK_BOTH));
  call.run(pcops_voxel_table,
           {n, q, window, level, from.as<int32_t>(), asked.as<int32_t>(), out.as<int32_t>()});
}

void voxel_reach(const Tensor& coords, const Integers& sizes, bool transposed,
                 const Tensor& candidates, const Tensor& found, const Tensor& summary) {
  Call call("kernel_map");
  const auto window = from_words<pcops_window>(call, "window", sizes);
  const int64_t fanout = pcops_voxel_fanout(&window, transposed);
  if (fanout < 0) raise(Error::kValue, "kernel_map", "the window is beyond its limits");
  Dim n{"N"};
  const Array from = call.in("coords", coords, PCOPS_I32, {n, 4});
  call.run(pcops_voxel_reach,
           {n, window, transposed, from.as<int32_t>(),
            call.out("candidates", candidates, PCOPS_I32, {fanout * n, 4}).as<int32_t>(),
            call.out("found", found, PCOPS_I32, {fanout * n}).as<int32_t>(),
            call.out("summary", summary, PCOPS_I32, {kSummaryWords}).as<pcops_voxel_summary>()});
}

void voxel_sort(const Tensor& candidates, const Tensor& found, const Integers& words,
                const Tensor& sorted) {
  Call call("kernel_map");
  const auto summary = from_words<pcops_voxel_summary>(call, "summary", words);
  Dim n{"N"};
  const Array from = call.in("candidates", candidates, PCOPS_I32, {n, 4});
  const Array rows = call.in("found", found, PCOPS_I32, {n});
  const Array out =
      call.out("sorted", sorted, PCOPS_I32, {call.within("count", summary.count, 0, n), 4});
  call.run(pcops_voxel_sort,
           {n, summary, from.as<int32_t>(), rows.as<int32_t>(), out.as<int32_t>()});
}

// `scales` is the voxel size on each axis, then the stride.
pcops_grid_points grid_points(Call& call, const Tensor& points, const Reals& scales) {
  call.within("the length of scales", std::ssize(scales), 6, 6);
  Dim p{"P"};
  const Array xyz = call.in("points", points, kReals, {p, 3});
  return {
      p, xyz.dtype, {scales[0], scales[1], scales[2]}, {scales[3], scales[4], scales[5]}, xyz.data};
}

void voxel_cells(const Tensor& points, const MaybeTensor& batch, const Reals& scales,
                 const Tensor& cells) {
  Call call("voxelize or devoxelize");
  const pcops_grid_points grid = grid_points(call, points, scales);
  Dim p{"P", grid.count};
  call.run(pcops_voxel_cells, {grid, call.in("batch", batch, kIndices, {p}).indices(),
                               call.out("cells", cells, PCOPS_I32, {p, 4}).as<int32_t>()});
}

void voxel_weights(const Tensor& points, const Tensor& corners, const MaybeTensor& grad_weights,
                   const Reals& scales, const Tensor& out) {
  Call call("devoxelize");
  const pcops_grid_points grid = grid_points(call, points, scales);
  Dim p{"P", grid.count};
  const Array rows = call.in("corners", corners, PCOPS_I32, {8, p});
  const Array grads = call.in("grad_weights", grad_weights, grid.dtype, {8, p});
  const Array result = grad_weights ? call.out("grad_points", out, grid.dtype, {p, 3})
                                    : call.out("weights", out, grid.dtype, {8, p});
  call.run(pcops_voxel_weights, {grid, rows.as<int32_t>(), grads.data, result.data});
}

}  // namespace

PCOPS_BIND(voxel_table, "Tensor coords, Tensor queries, int[] window, int checks, Tensor(a!) table")
PCOPS_BIND(voxel_reach,
           "Tensor coords, int[] window, bool transposed, Tensor(a!) candidates, "
           "Tensor(b!) found, Tensor(c!) summary")
PCOPS_BIND(voxel_sort, "Tensor candidates, Tensor found, int[] summary, Tensor(a!) sorted")
PCOPS_BIND(voxel_cells, "Tensor points, Tensor? batch, float[] scales, Tensor(a!) cells")
PCOPS_BIND(voxel_weights,
           "Tensor points, Tensor corners, Tensor? grad_weights, float[] scales, Tensor(a!) out")

}  // namespace pcops
