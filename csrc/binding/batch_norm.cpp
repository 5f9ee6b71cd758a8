// The raw operators of batch normalisation.
#include "pcops/batch_norm.h"

#include "binding/call.h"

namespace pcops {
namespace {

pcops_dtype wide(pcops_dtype dtype) { return dtype == PCOPS_F64 ? PCOPS_F64 : PCOPS_F32; }

pcops_per_channel per_channel(const Array& array) { return {array.data, array.dtype}; }

pcops_row_mask row_mask(Call& call, const MaybeTensor& valid, const MaybeTensor& count,
                        int64_t rows) {
  return {call.in("valid", valid, PCOPS_BOOL, {rows}).as<uint8_t>(),
          call.in("count", count, PCOPS_I64, {}).as<int64_t>()};
}

void batch_statistics(const Tensor& feats, const Tensor& mean, const Tensor& variance,
                      const MaybeTensor& running_mean, const MaybeTensor& running_var,
                      const MaybeTensor& batches, double momentum, const MaybeTensor& valid,
                      const MaybeTensor& count) {
  Call call("batch_norm");
  Dim n{"N"}, c{"C"};
  const Array in = call.in("feats", feats, kFloats, {n, c});
  call.run(pcops_batch_statistics,
           {.rows = n,
            .channels = c,
            .dtype = in.dtype,
            .in = in.data,
            .mean = call.out("mean", mean, wide(in.dtype), {c}).data,
            .variance = call.out("variance", variance, wide(in.dtype), {c}).data,
            .running_mean = per_channel(call.out("running_mean", running_mean, kFloats, {c})),
            .running_variance = per_channel(call.out("running_var", running_var, kFloats, {c})),
            .batches = call.out("num_batches_tracked", batches, PCOPS_I64, {}).as<int64_t>(),
            .momentum = momentum,
            .mask = row_mask(call, valid, count, n)});
}

// The operands that the two passes share.
pcops_batch_norm_args operands(Call& call, const Tensor& feats, const Tensor& mean,
                               const Tensor& variance, const MaybeTensor& weight,
                               const MaybeTensor& bias, double eps, bool relu) {
  Dim n{"N"}, c{"C"};
  const Array in = call.in("feats", feats, kFloats, {n, c});
  return {n,
          c,
          in.dtype,
          relu,
          eps,
          per_channel(call.in("mean", mean, kFloats, {c})),
          per_channel(call.in("variance", variance, kFloats, {c})),
          per_channel(call.in("weight", weight, kFloats, {c})),
          per_channel(call.in("bias", bias, kFloats, {c})),
          in.data,
          nullptr,
          nullptr,
          {}};
}

void batch_norm(const Tensor& feats, const Tensor& mean, const Tensor& variance,
                const MaybeTensor& weight, const MaybeTensor& bias, const MaybeTensor& residual,
                double eps, bool relu, const Tensor& out, const MaybeTensor& valid,
                const MaybeTensor& count) {
  Call call("batch_norm");
  pcops_batch_norm_args a = operands(call, feats, mean, variance, weight, bias, eps, relu);
  a.mask = row_mask(call, valid, count, a.rows);
  a.residual = call.in("residual", residual, a.dtype, {a.rows, a.channels}).data;
  a.out = call.out("out", out, a.dtype, {a.rows, a.channels}).data;
  call.run(pcops_batch_norm, a);
}

void batch_norm_backward(const Tensor& grad, const Tensor& feats, const Tensor& mean,
                         const Tensor& variance, const MaybeTensor& weight, const MaybeTensor& bias,
                         const MaybeTensor& out, double eps, bool relu, bool own_statistics,
                         const Tensor& grad_feats, const MaybeTensor& grad_residual,
                         const Tensor& grad_weight, const Tensor& grad_bias,
                         const MaybeTensor& valid, const MaybeTensor& count) {
  Call call("batch_norm");
  pcops_batch_norm_args a = operands(call, feats, mean, variance, weight, bias, eps, relu);
  a.mask = row_mask(call, valid, count, a.rows);
  const Shape shape = {a.rows, a.channels};
  a.out = call.in("out", out, a.dtype, shape).data;
  call.run(pcops_batch_norm_backward,
           {.forward = a,
            .own_statistics = own_statistics,
            .grad_out = call.in("grad", grad, a.dtype, shape).data,
            .grad_in = call.out("grad_feats", grad_feats, a.dtype, shape).data,
            .grad_residual = call.out("grad_residual", grad_residual, a.dtype, shape).data,
            .grad_weight = call.out("grad_weight", grad_weight, wide(a.dtype), {a.channels}).data,
            .grad_bias = call.out("grad_bias", grad_bias, wide(a.dtype), {a.channels}).data});
}

}  // namespace

PCOPS_BIND(batch_statistics,
           "Tensor feats, Tensor(a!) mean, Tensor(b!) variance, Tensor(c!)? running_mean, "
           "Tensor(d!)? running_var, Tensor(e!)? batches, float momentum, "
           "Tensor? valid, Tensor? count")
PCOPS_BIND(batch_norm,
           "Tensor feats, Tensor mean, Tensor variance, Tensor? weight, Tensor? bias, "
           "Tensor? residual, float eps, bool relu, Tensor(a!) out, Tensor? valid, Tensor? count")
PCOPS_BIND(batch_norm_backward,
           "Tensor grad, Tensor feats, Tensor mean, Tensor variance, Tensor? weight, Tensor? bias, "
           "Tensor? out, float eps, bool relu, bool own_statistics, Tensor(a!) grad_feats, "
           "Tensor(b!)? grad_residual, Tensor(c!) grad_weight, Tensor(d!) grad_bias, "
           "Tensor? valid, Tensor? count")

}  // namespace pcops
