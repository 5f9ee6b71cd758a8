// torchsparse's raw operators.
#include "pcops/compat/torchsparse.h"

#include "binding/call.h"
#include "pcops/voxels.h"

namespace pcops {
namespace {

void torchsparse_hash(const Tensor& coords, const MaybeTensor& offsets, const Tensor& hashes) {
  Call call("sphash");
  Dim n{"N"}, k{"K", offsets ? -1 : 1};
  const Array in = call.in("coords", coords, PCOPS_I32, {n, 4});
  const Array moves = call.in("offsets", offsets, PCOPS_I32, {k, 3});
  const Array out = call.out("hashes", hashes, PCOPS_I64, offsets ? Shape{k, n} : Shape{n});
  call.run(pcops_torchsparse_hash, {.n = n,
                                    .k = k,
                                    .coords = in.as<int32_t>(),
                                    .offsets = moves.as<int32_t>(),
                                    .out = out.as<int64_t>()});
}

void torchsparse_find(const Tensor& queries, const Tensor& references, const MaybeTensor& values,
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
  call.run(pcops_torchsparse_find, {.n = n,
                                    .m = m,
                                    .keys = keys.as<int64_t>(),
                                    .values = given,
                                    .queries = in.as<int64_t>(),
                                    .out = out.as<int64_t>()});
}

void torchsparse_count(const Tensor& idx, const Tensor& counts) {
  Call call("spcount");
  Dim n{"N"}, v{"V"};
  const Array in = call.in("idx", idx, kIndices, {n});
  const Array out = call.out("counts", counts, PCOPS_I32, {v});
  call.run(pcops_torchsparse_count, {.n = n,
                                     .bins = v,
                                     .idx = in.indices(),
                                     .counts = out.as<int32_t>(),
                                     .dtype = PCOPS_F32,
                                     .shares = nullptr});
}

void torchsparse_inverse_counts(const Tensor& idx, const Tensor& counts, const Tensor& inverses) {
  Call call("spvoxelize");
  Dim n{"N"}, v{"V"};
  const Array in = call.in("idx", idx, kIndices, {n});
  const Array sizes = call.in("counts", counts, PCOPS_I32, {v});
  const Array out = call.out("inverses", inverses, kReals, {1, n});
  call.run(pcops_torchsparse_inverse_counts, {.n = n,
                                              .bins = v,
                                              .idx = in.indices(),
                                              .counts = sizes.as<int32_t>(),
                                              .dtype = out.dtype,
                                              .shares = out.data});
}

void torchsparse_weights(const Tensor& coords, const Tensor& idx_query, double scale,
                         const Tensor& weights) {
  Call call("calc_ti_weights");
  Dim n{"N"}, d{"D"};
  const Array points = call.in("coords", coords, kReals, {n, d});
  const Array corners = call.in("idx_query", idx_query, kIndices, {8, n});
  const Array out = call.out("weights", weights, points.dtype, {8, n});
  call.run(pcops_torchsparse_weights, {.n = n,
                                       .columns = d,
                                       .scale = scale,
                                       .dtype = points.dtype,
                                       .points = points.data,
                                       .idx = corners.indices(),
                                       .weights = out.data});
}

void torchsparse_regrid(const Tensor& voxels, const MaybeTensor& table, const MaybeTensor& kept,
                        const std::vector<int64_t>& steps, const Tensor& out_voxels,
                        const MaybeTensor& out_table) {
  Call call("conv3d");
  pcops_torchsparse_regrid_args args{};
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
  call.run(pcops_torchsparse_regrid, args);
}

void torchsparse_pairs(const Tensor& nmap, const Tensor& idx_batch, const Tensor& idx_point,
                       const Tensor& pairs) {
  Call call("convert_map_forward");
  Dim k{"K"}, n{"N"}, p{"P"};
  const Array table = call.in("nmap", nmap, PCOPS_I32, {k, n});
  const Array offsets = call.in("idx_batch", idx_batch, PCOPS_I32, {p});
  const Array rows = call.in("idx_point", idx_point, PCOPS_I32, {p});
  const Array out = call.out("pairs", pairs, PCOPS_I32, {p, 2});
  call.run(pcops_torchsparse_pairs, {.k = k,
                                     .n = n,
                                     .pairs = p,
                                     .table = table.as<int32_t>(),
                                     .offsets = offsets.as<int32_t>(),
                                     .rows = rows.as<int32_t>(),
                                     .out = out.as<int32_t>()});
}

}  // namespace

PCOPS_BIND(torchsparse_weights, "Tensor coords, Tensor idx_query, float scale, Tensor(a!) weights")
PCOPS_BIND(torchsparse_regrid,
           "Tensor voxels, Tensor? table, Tensor? kept, int[] steps, Tensor(a!) out_voxels, "
           "Tensor(b!)? out_table")
PCOPS_BIND(torchsparse_hash, "Tensor coords, Tensor? offsets, Tensor(a!) hashes")
PCOPS_BIND(torchsparse_find, "Tensor queries, Tensor references, Tensor? values, Tensor(a!) found")
PCOPS_BIND(torchsparse_count, "Tensor idx, Tensor(a!) counts")
PCOPS_BIND(torchsparse_inverse_counts, "Tensor idx, Tensor counts, Tensor(a!) inverses")
PCOPS_BIND(torchsparse_pairs, "Tensor nmap, Tensor idx_batch, Tensor idx_point, Tensor(a!) pairs")

}  // namespace pcops
