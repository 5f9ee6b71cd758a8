// The raw operators that gather, group and interpolate.
#include "pcops/gather.h"

#include "binding/call.h"

namespace pcops {
namespace {

// The sizes of one call. K stays unset where idx has no such dimension.
struct Sizes {
  Dim b{"B"}, c{"C"}, n{"N"}, m{"M"}, k{"K"};

  pcops_gather_args weighted(pcops_dtype dtype, const Array& idx, const Array& weight,
                             const Array& out) const {
    return {b, c, n, m, k, dtype, idx.indices(), weight.data, {}, {}, out.data, {}, {}};
  }
  pcops_gather_args copying(const Array& idx, const Array& out) const {
    pcops_gather_args args = weighted(out.dtype, idx, {}, out);
    if (k >= 0) args.columns *= k;
    args.neighbors = 1;
    return args;
  }
};

pcops_dtype weight_type(const Array& values) {
  return values.dtype == PCOPS_F64 ? PCOPS_F64 : PCOPS_F32;
}

void run_forward(Call& call, pcops_gather_args args, const Array& features) {
  args.features = features.data;
  call.run(pcops_gather, args);
}

void run_backward(Call& call, pcops_gather_args args, const Array& grad, bool deterministic,
                  bool accumulate) {
  args.grad = grad.data;
  args.deterministic = deterministic;
  args.accumulate = accumulate;
  call.run(pcops_gather_backward, args);
}

void gather_points(const Tensor& features, const Tensor& idx, const Tensor& gathered) {
  Call call("gather_points");
  Sizes s;
  const Array in = call.in("features", features, kFloats, {s.b, s.c, s.n});
  const Array at = call.in("idx", idx, kIndices, {s.b, s.m});
  const Array out = call.out("gathered", gathered, in.dtype, {s.b, s.c, s.m});
  run_forward(call, s.copying(at, out), in);
}

void gather_points_backward(const Tensor& grad, const Tensor& idx, bool deterministic,
                            const Tensor& grad_features, bool accumulate) {
  Call call("gather_points");
  Sizes s;
  const Array in = call.in("grad", grad, kFloats, {s.b, s.c, s.m});
  const Array at = call.in("idx", idx, kIndices, {s.b, s.m});
  const Array out = call.out("grad_features", grad_features, in.dtype, {s.b, s.c, s.n});
  run_backward(call, s.copying(at, out), in, deterministic, accumulate);
}

void group_points(const Tensor& features, const Tensor& idx, const Tensor& grouped) {
  Call call("group_points");
  Sizes s;
  const Array in = call.in("features", features, kFloats, {s.b, s.c, s.n});
  const Array at = call.in("idx", idx, kIndices, {s.b, s.m, s.k});
  const Array out = call.out("grouped", grouped, in.dtype, {s.b, s.c, s.m, s.k});
  run_forward(call, s.copying(at, out), in);
}

void group_points_backward(const Tensor& grad, const Tensor& idx, bool deterministic,
                           const Tensor& grad_features, bool accumulate) {
  Call call("group_points");
  Sizes s;
  const Array in = call.in("grad", grad, kFloats, {s.b, s.c, s.m, s.k});
  const Array at = call.in("idx", idx, kIndices, {s.b, s.m, s.k});
  const Array out = call.out("grad_features", grad_features, in.dtype, {s.b, s.c, s.n});
  run_backward(call, s.copying(at, out), in, deterministic, accumulate);
}

void interpolate_points(const Tensor& features, const Tensor& idx, const Tensor& weight,
                        const Tensor& interpolated) {
  Call call("interpolate_points");
  Sizes s;
  const Array in = call.in("features", features, kFloats, {s.b, s.c, s.n});
  const Array at = call.in("idx", idx, kIndices, {s.b, s.m, s.k});
  const Array weights = call.in("weight", weight, weight_type(in), {s.b, s.m, s.k});
  const Array out = call.out("interpolated", interpolated, in.dtype, {s.b, s.c, s.m});
  run_forward(call, s.weighted(in.dtype, at, weights, out), in);
}

void interpolate_points_backward(const Tensor& grad, const Tensor& idx, const Tensor& weight,
                                 bool deterministic, const Tensor& grad_features, bool accumulate) {
  Call call("interpolate_points");
  Sizes s;
  const Array in = call.in("grad", grad, kFloats, {s.b, s.c, s.m});
  const Array at = call.in("idx", idx, kIndices, {s.b, s.m, s.k});
  const Array weights = call.in("weight", weight, weight_type(in), {s.b, s.m, s.k});
  const Array out = call.out("grad_features", grad_features, in.dtype, {s.b, s.c, s.n});
  run_backward(call, s.weighted(in.dtype, at, weights, out), in, deterministic, accumulate);
}

void interpolate_points_weight_backward(const Tensor& grad, const Tensor& features,
                                        const Tensor& idx, const Tensor& grad_weight) {
  Call call("interpolate_points");
  Sizes s;
  const Array in = call.in("grad", grad, kFloats, {s.b, s.c, s.m});
  const Array values = call.in("features", features, in.dtype, {s.b, s.c, s.n});
  const Array at = call.in("idx", idx, kIndices, {s.b, s.m, s.k});
  const Array out = call.out("grad_weight", grad_weight, weight_type(in), {s.b, s.m, s.k});
  pcops_gather_args args = s.weighted(in.dtype, at, {}, out);
  args.features = values.data;
  args.grad = in.data;
  call.run(pcops_gather_weight_backward, args);
}

}  // namespace

PCOPS_BIND(gather_points, "Tensor features, Tensor idx, Tensor(a!) gathered")
PCOPS_BIND(
    gather_points_backward,
    "Tensor grad, Tensor idx, bool deterministic, Tensor(a!) grad_features, bool accumulate=False")
PCOPS_BIND(group_points, "Tensor features, Tensor idx, Tensor(a!) grouped")
PCOPS_BIND(
    group_points_backward,
    "Tensor grad, Tensor idx, bool deterministic, Tensor(a!) grad_features, bool accumulate=False")
PCOPS_BIND(interpolate_points,
           "Tensor features, Tensor idx, Tensor weight, Tensor(a!) interpolated")
PCOPS_BIND(interpolate_points_backward,
           "Tensor grad, Tensor idx, Tensor weight, bool deterministic, Tensor(a!) grad_features, "
           "bool accumulate=False")
PCOPS_BIND(interpolate_points_weight_backward,
           "Tensor grad, Tensor features, Tensor idx, Tensor(a!) grad_weight")

}  // namespace pcops
