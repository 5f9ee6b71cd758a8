// The raw operator of hard voxelization.
#include "pcops/hard_voxels.h"

#include <cmath>

#include "binding/call.h"

namespace pcops {
namespace {

void hard_voxels(const Tensor& points, const Reals& voxel_size, const Reals& bounds,
                 const Tensor& coords, const Tensor& members, const Tensor& counts,
                 const Tensor& inverse, const Tensor& total) {
  const char* op = "hard_voxelize";
  Call call(op);
  const int64_t axes =
      call.within("the axes of bounds", std::ssize(voxel_size), 1, PCOPS_GRID_AXES);
  call.within("the length of bounds", std::ssize(bounds), 2 * axes, 2 * axes);
  Dim p{"P"}, c{"C"}, v{"max_voxels"}, k{"max_points"};
  const Array data = call.in("points", points, kReals, {p, c});
  pcops_hard_voxels_args args{};
  args.coords = call.out("coords", coords, PCOPS_I32, {v, axes}).as<int32_t>();
  args.members = call.out("members", members, PCOPS_I32, {v, k}).as<int32_t>();
  args.counts = call.out("counts", counts, PCOPS_I32, {v}).as<int32_t>();
  args.inverse = call.out("inverse", inverse, PCOPS_I64, {p}).as<int64_t>();
  args.total = call.out("total", total, PCOPS_I32, {1}).as<int32_t>();
  args.points = p;
  args.columns = c;
  args.max_voxels = v;
  args.max_points = k;
  args.axes = static_cast<int>(axes);
  args.dtype = data.dtype;
  args.data = data.data;
  for (int axis = 0; axis < axes; axis++) {
    args.low[axis] = bounds[axis];
    args.size[axis] = voxel_size[axis];
    // In float32 whatever the points' type, which gives the grids that detectors were trained on.
    const float extent = static_cast<float>(bounds[axes + axis]) - static_cast<float>(bounds[axis]);
    const float cells = std::round(extent / static_cast<float>(voxel_size[axis]));
    if (!(cells >= 1 && cells < 0x1p31F)) {
      raise(Error::kValue, op,
            "bounds must list the low corner and then the high one, from 1 to 2^31 - 1 times "
            "voxel_size apart on each axis");
    }
    args.cells[axis] = static_cast<int32_t>(cells);
  }
  call.run(pcops_hard_voxels, args);
}

}  // namespace

PCOPS_BIND(hard_voxels,
           "Tensor points, float[] voxel_size, float[] bounds, Tensor(a!) coords, "
           "Tensor(b!) members, Tensor(c!) counts, Tensor(d!) inverse, Tensor(e!) total")

}  // namespace pcops
