// The raw operators on voxel coordinates.
#include "pcops/voxels.h"

#include <cstring>

#include "binding/call.h"
#include "pcops/voxel_points.h"
#include "pcops/voxel_sort.h"
#include "pcops/voxel_volume.h"

namespace pcops {
namespace {

pcops_window window_of(const Call& call, const Integers& values) {
  std::array<int32_t, sizeof(pcops_window) / sizeof(int32_t)> words{};
  call.within("the length of window", std::ssize(values), words.size(), words.size());
  for (size_t i = 0; i < words.size(); i++) {
    words[i] = static_cast<int32_t>(call.within("window", values[i], 0, INT32_MAX));
  }
  pcops_window window{};
  std::memcpy(&window, words.data(), sizeof window);  // GCC 10 has no std::bit_cast
  if (pcops_voxel_fanout(&window, true) < 0) {
    raise(Error::kValue, "kernel_map", "the window is beyond its limits");
  }
  return window;
}

// Three sizes for each of `count` grids, or none at all for unbounded ones.
class Shapes {
 public:
  Shapes(const Call& call, const Integers& values, int64_t count) {
    if (!values.empty())
      call.within("the length of shape", std::ssize(values), 3 * count, 3 * count);
    for (const int64_t size : values) {
      sizes_.push_back(static_cast<int32_t>(call.within("shape", size, 0, INT32_MAX)));
    }
  }
  const int32_t* data() const { return sizes_.empty() ? nullptr : sizes_.data(); }

 private:
  std::vector<int32_t> sizes_;
};

const int64_t* live_of(Call& call, const MaybeTensor& live) {
  return call.in("live", live, PCOPS_I64, {}).as<int64_t>();
}

void voxel_table(const Tensor& coords, const Tensor& queries, const Integers& sizes,
                 bool check_queries, bool duplicates, bool own_centre, const Integers& shape,
                 const MaybeTensor& live, const MaybeTensor& live_queries, const Tensor& table) {
  Call call(shape.empty() ? "kernel_map" : "SparseTensor(shape=...)");
  const pcops_window window = window_of(call, sizes);
  const int64_t volume = pcops_voxel_fanout(&window, true);
  Dim n{"N"}, q{"M"};
  const Array from = call.in("coords", coords, PCOPS_I32, {n, 4});
  const Array asked = call.in("out_coords", queries, PCOPS_I32, {q, 4});
  const Array out = call.out("table", table, PCOPS_I32, {volume, q});
  call.run(pcops_voxel_table, {.rows = n,
                               .query_rows = q,
                               .window = window,
                               .check_queries = check_queries,
                               .coords = from.as<int32_t>(),
                               .queries = asked.as<int32_t>(),
                               .table = out.as<int32_t>(),
                               .duplicates = duplicates,
                               .own_centre = own_centre,
                               .shape = Shapes(call, shape, 1).data(),
                               .live = live_of(call, live),
                               .live_queries = live_of(call, live_queries)});
}

pcops_voxel_source source_of(Call& call, const Tensor& coords, const Integers& sizes,
                             bool transposed, const MaybeTensor& live = std::nullopt) {
  Dim n{"N"};
  const Array from = call.in("coords", coords, PCOPS_I32, {n, 4});
  return {n, window_of(call, sizes), transposed, from.as<int32_t>(), live_of(call, live)};
}

void voxel_count(const Tensor& coords, const Integers& sizes, bool transposed,
                 const Integers& shapes, const Tensor& counts) {
  Call call("kernel_map");
  const pcops_voxel_source from = source_of(call, coords, sizes, transposed);
  Dim levels{"levels"};
  const Array out = call.out("counts", counts, PCOPS_I32, {levels});
  call.run(pcops_voxel_count, {.from = from,
                               .levels = levels,
                               .counts = out.as<int32_t>(),
                               .shapes = Shapes(call, shapes, levels).data()});
}

void link_voxels(const Tensor& coords, const Integers& sizes, bool transposed, bool checked,
                 const Integers& shape, bool duplicates, const MaybeTensor& live,
                 const MaybeTensor& found_live, const Tensor& voxels, const Tensor& table,
                 const Tensor& reverse) {
  Call call("kernel_map");
  const pcops_voxel_source from = source_of(call, coords, sizes, transposed, live);
  const int64_t volume = pcops_voxel_fanout(&from.window, true);
  Dim m{"M"};
  const Array found = call.out("voxels", voxels, PCOPS_I32, {m, 4});
  call.run(pcops_link_voxels,
           {.from = from,
            .count = m,
            .checked = checked,
            .voxels = found.as<int32_t>(),
            .table = call.out("table", table, PCOPS_I32, {volume, m}).as<int32_t>(),
            .reverse = call.out("reverse", reverse, PCOPS_I32, {volume, from.rows}).as<int32_t>(),
            .shape = Shapes(call, shape, 1).data(),
            .duplicates = duplicates,
            .live = call.out("live", found_live, PCOPS_I64, {}).as<int64_t>()});
}

void voxel_box(const Tensor& coords, const Tensor& box) {
  Call call("voxelize");
  Dim n{"N"};
  const Array from = call.in("coords", coords, PCOPS_I32, {n, 4});
  const Array out = call.out("box", box, PCOPS_I32, {2, 4});
  call.run(pcops_voxel_box, {.rows = n, .coords = from.as<int32_t>(), .box = out.as<int32_t>()});
}

template <size_t kCount>
void copy_words(const Call& call, const char* name, const Integers& values,
                int32_t (&words)[kCount]) {
  call.within("the number of axes", std::ssize(values), kCount, kCount);
  for (size_t i = 0; i < kCount; i++)
    words[i] = static_cast<int32_t>(call.within(name, values[i], INT32_MIN, INT32_MAX));
}

void voxel_sort(const Tensor& coords, const Integers& low, const Integers& high,
                const Tensor& numbers, const Tensor& firsts, const Tensor& count) {
  Call call("voxelize");
  Dim n{"N"};
  pcops_voxel_sort_args args{};
  copy_words(call, "low", low, args.low);
  copy_words(call, "high", high, args.high);
  args.coords = call.in("coords", coords, PCOPS_I32, {n, 4}).as<int32_t>();
  args.numbers = call.out("numbers", numbers, PCOPS_I32, {n}).as<int32_t>();
  args.firsts = call.out("firsts", firsts, PCOPS_I32, {n}).as<int32_t>();
  args.count = call.out("count", count, PCOPS_I32, {1}).as<int32_t>();
  args.rows = n;
  call.run(pcops_voxel_sort, args);
}

void voxel_volume(const Tensor& from, const Tensor& coords, const Integers& origin, bool gather,
                  const Tensor& to) {
  Call call("dense(batch_size=...)");
  Dim n{"N"}, c{"C"}, b{"B"}, x{"X"}, y{"Y"}, z{"Z"};
  const Types any = {kFloats, kIntegers, PCOPS_BOOL};
  const Array voxels = call.in("coords", coords, PCOPS_I32, {n, 4});
  const Array source =
      gather ? call.in("volume", from, any, {b, c, x, y, z}) : call.in("feats", from, any, {n, c});
  const Array target = gather ? call.out("feats", to, source.dtype, {n, c})
                              : call.out("volume", to, source.dtype, {b, c, x, y, z});
  pcops_voxel_volume_args args = {.rows = n,
                                  .channels = c,
                                  .box = {b, x, y, z},
                                  .origin = {},
                                  .dtype = source.dtype,
                                  .coords = voxels.as<int32_t>(),
                                  .feats = gather ? target.data : source.data,
                                  .volume = gather ? source.data : target.data,
                                  .gather = gather};
  copy_words(call, "origin", origin, args.origin);
  call.run(pcops_voxel_volume, args);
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
                 const Integers& shape, const Tensor& cells) {
  Call call("voxelize or devoxelize");
  const pcops_grid_points grid = grid_points(call, points, scales);
  Dim p{"P", grid.count};
  call.run(pcops_voxel_cells, {.grid = grid,
                               .batch = call.in("batch", batch, kIndices, {p}).indices(),
                               .cells = call.out("cells", cells, PCOPS_I32, {p, 4}).as<int32_t>(),
                               .shape = Shapes(call, shape, 1).data()});
}

void voxel_weights(const Tensor& points, const Tensor& corners, const MaybeTensor& grad_weights,
                   const Reals& scales, bool wide, const Tensor& out) {
  Call call("devoxelize");
  const pcops_grid_points grid = grid_points(call, points, scales);
  Dim p{"P", grid.count};
  const Array rows = call.in("corners", corners, PCOPS_I32, {8, p});
  const pcops_dtype dtype = wide ? PCOPS_F64 : grid.dtype;
  const Array grads = call.in("grad_weights", grad_weights, dtype, {8, p});
  const Array result = grad_weights ? call.out("grad_points", out, grid.dtype, {p, 3})
                                    : call.out("weights", out, dtype, {8, p});
  call.run(pcops_voxel_weights, {.grid = grid,
                                 .wide = wide,
                                 .corners = rows.as<int32_t>(),
                                 .grad_weights = grads.data,
                                 .out = result.data});
}

}  // namespace

PCOPS_BIND(voxel_table,
           "Tensor coords, Tensor queries, int[] window, bool check_queries, bool duplicates, bool "
           "own_centre, int[] shape, Tensor? live, Tensor? live_queries, Tensor(a!) table")
PCOPS_BIND(voxel_count,
           "Tensor coords, int[] window, bool transposed, int[] shapes, Tensor(a!) counts")
PCOPS_BIND(link_voxels,
           "Tensor coords, int[] window, bool transposed, bool checked, int[] shape, bool "
           "duplicates, Tensor? live, Tensor(d!)? found_live, Tensor(a!) voxels, "
           "Tensor(b!) table, Tensor(c!) reverse")
PCOPS_BIND(voxel_box, "Tensor coords, Tensor(a!) box")
PCOPS_BIND(
    voxel_sort,
    "Tensor coords, int[] low, int[] high, Tensor(a!) numbers, Tensor(b!) firsts, Tensor(c!) count")
PCOPS_BIND(voxel_volume,
           "Tensor source, Tensor coords, int[] origin, bool gather, Tensor(a!) target")
PCOPS_BIND(voxel_cells,
           "Tensor points, Tensor? batch, float[] scales, int[] shape, Tensor(a!) cells")
PCOPS_BIND(voxel_weights,
           "Tensor points, Tensor corners, Tensor? grad_weights, float[] scales, bool wide, "
           "Tensor(a!) out")

}  // namespace pcops
