// The raw operators of sparse convolution.
#include "pcops/sparse_conv.h"

#include "binding/call.h"
#include "pcops/grouped_conv.h"

namespace pcops {
namespace {

constexpr const char* kName = "sparse_conv";

pcops_neighbor_table map_of(Call& call, const Tensor& table, int64_t rows_in, bool symmetric) {
  Dim offsets{"K"}, rows_out{"rows_out"};
  const Array entries = call.in("table", table, PCOPS_I32, {offsets, rows_out});
  return {call.within("the number of kernel offsets", offsets, 1, PCOPS_MAX_OFFSETS),
          call.within("rows_in", rows_in, 0, PCOPS_MAX_ROWS),
          call.within("rows_out", rows_out, 0, PCOPS_MAX_ROWS), entries.as<int32_t>(), symmetric};
}

Types parameter_types(pcops_dtype dtype) {
  return dtype == PCOPS_F64 ? Types(dtype) : Types{dtype, PCOPS_F32};
}

void sparse_conv(const Tensor& feats, const Tensor& weight, const MaybeTensor& bias,
                 const MaybeTensor& residual, const Tensor& table, const MaybeTensor& plan,
                 bool symmetric, bool adjoint, bool relu, bool tf32, bool outputs_first,
                 const Tensor& result) {
  Call call(kName);
  Dim rows_in{"rows_in"}, in{"Cin"}, out{"Cout"};
  const Array x = call.in("feats", feats, kFloats, {rows_in, in});
  const pcops_neighbor_table map = map_of(call, table, rows_in, symmetric);
  Dim offsets{"K", map.offsets}, rows_out{"rows_out", map.rows_out};
  const Types parameters = parameter_types(x.dtype);
  Dim &from = adjoint ? out : in, &to = adjoint ? in : out;
  const Array w = outputs_first ? call.in("weight", weight, parameters, {to, offsets, from})
                                : call.in("weight", weight, parameters, {offsets, from, to});
  const Array b = call.in("bias", bias, parameters, {out});
  const Array r = call.in("residual", residual, x.dtype, {rows_out, out});
  const Array words = call.in("plan", plan, PCOPS_I32, {pcops_sparse_plan_size(&map)});
  const Array y = call.out("out", result, x.dtype, {rows_out, out});
  call.run(pcops_sparse_conv, {.map = map,
                               .plan = words.as<int32_t>(),
                               .channels_in = in,
                               .channels_out = out,
                               .dtype = x.dtype,
                               .weight_dtype = w.dtype,
                               .bias_dtype = b.dtype,
                               .feats = x.data,
                               .weight = w.data,
                               .bias = b.data,
                               .residual = r.data,
                               .out = y.data,
                               .adjoint = adjoint,
                               .relu = relu,
                               .tf32 = tf32,
                               .outputs_first = outputs_first});
}

void sparse_weight_grad(const Tensor& feats, const Tensor& grad_out, const Tensor& table,
                        const MaybeTensor& pairs, bool symmetric, bool tf32, bool outputs_first,
                        const Tensor& grad_weight) {
  Call call(kName);
  Dim rows_in{"rows_in"}, in{"Cin"}, out{"Cout"};
  const Array x = call.in("feats", feats, kFloats, {rows_in, in});
  const pcops_neighbor_table map = map_of(call, table, rows_in, symmetric);
  const Array g = call.in("grad_out", grad_out, x.dtype, {map.rows_out, out});
  const Array words = call.in("pairs", pairs, PCOPS_I32, {pcops_sparse_pairs_size(&map)});
  const Types types = parameter_types(x.dtype);
  const Array w = outputs_first
                      ? call.out("grad_weight", grad_weight, types, {out, map.offsets, in})
                      : call.out("grad_weight", grad_weight, types, {map.offsets, in, out});
  call.run(pcops_sparse_weight_grad, {.map = map,
                                      .pairs = words.as<int32_t>(),
                                      .channels_in = in,
                                      .channels_out = out,
                                      .dtype = x.dtype,
                                      .weight_dtype = w.dtype,
                                      .feats = x.data,
                                      .grad_out = g.data,
                                      .grad_weight = w.data,
                                      .tf32 = tf32,
                                      .outputs_first = outputs_first});
}

pcops_dtype real_type(pcops_dtype dtype) { return dtype == PCOPS_F64 ? PCOPS_F64 : PCOPS_F32; }

// `weight` is the weight or its gradient, of which only the shape is read here.
pcops_grouped_layer grouped_layer(Call& call, const Tensor& feats, const Tensor& table,
                                  const Tensor& weight, int64_t groups) {
  Dim offsets{"K"}, width{"Cin / groups"}, out{"Cout"}, rows_in{"rows_in"};
  Call(kName).in("weight", weight, kReals, {offsets, width, out});
  call.within("groups", groups, 1, PCOPS_MAX_CHANNELS);
  call.within("Cin / groups", width, 1, PCOPS_MAX_CHANNELS);
  call.within("the remainder of Cout / groups", out % groups, 0, 0);
  const Array x = call.in("feats", feats, kFloats, {rows_in, groups * width});
  return {map_of(call, table, rows_in, false), groups, width, out / groups, x.dtype, x.data};
}

void grouped_conv(const Tensor& feats, const Tensor& weight, const MaybeTensor& bias,
                  const MaybeTensor& residual, const Tensor& table, int64_t groups, bool relu,
                  const Tensor& result) {
  Call call(kName);
  const pcops_grouped_layer layer = grouped_layer(call, feats, table, weight, groups);
  const int64_t out = groups * layer.width_out, rows = layer.map.rows_out;
  const pcops_dtype real = real_type(layer.dtype);
  call.run(
      pcops_grouped_conv,
      {.layer = layer,
       .weight = call.in("weight", weight, real, {layer.map.offsets, layer.width_in, out}).data,
       .bias = call.in("bias", bias, real, {out}).data,
       .residual = call.in("residual", residual, layer.dtype, {rows, out}).data,
       .out = call.out("out", result, layer.dtype, {rows, out}).data,
       .relu = relu});
}

void grouped_weight_grad(const Tensor& feats, const Tensor& grad_out, const Tensor& table,
                         int64_t groups, const Tensor& grad_weight) {
  Call call(kName);
  const pcops_grouped_layer layer = grouped_layer(call, feats, table, grad_weight, groups);
  const int64_t out = groups * layer.width_out;
  const Array g = call.in("grad_out", grad_out, layer.dtype, {layer.map.rows_out, out});
  const Array w = call.out("grad_weight", grad_weight, real_type(layer.dtype),
                           {layer.map.offsets, layer.width_in, out});
  call.run(pcops_grouped_weight_grad, {.layer = layer, .grad_out = g.data, .grad_weight = w.data});
}

void sparse_reverse(const Tensor& table, int64_t rows_in, const Tensor& reverse) {
  Call call(kName);
  const pcops_neighbor_table map = map_of(call, table, rows_in, false);
  const Array out = call.out("reverse", reverse, PCOPS_I32, {map.offsets, rows_in});
  call.run(pcops_sparse_reverse, {.map = map, .out = out.as<int32_t>()});
}

void sparse_plan(const Tensor& table, int64_t rows_in, const Tensor& plan) {
  Call call(kName);
  const pcops_neighbor_table map = map_of(call, table, rows_in, false);
  const Array out = call.out("plan", plan, PCOPS_I32, {pcops_sparse_plan_size(&map)});
  call.run(pcops_sparse_plan, {.map = map, .out = out.as<int32_t>()});
}

void sparse_pairs(const Tensor& table, int64_t rows_in, bool symmetric, const Tensor& pairs) {
  Call call(kName);
  const pcops_neighbor_table map = map_of(call, table, rows_in, symmetric);
  const Array out = call.out("pairs", pairs, PCOPS_I32, {pcops_sparse_pairs_size(&map)});
  call.run(pcops_sparse_pairs, {.map = map, .out = out.as<int32_t>()});
}

void sparse_table(const Tensor& neighbor_map, const Tensor& neighbor_offset, int64_t rows_in,
                  bool swapped, const Tensor& table) {
  Call call(kName);
  Dim count{"P"}, offsets{"K"}, rows_out{"rows_out"};
  if (!neighbor_offset.defined() || !neighbor_offset.is_cpu()) {
    raise(Error::kValue, kName, "neighbor_offset must be on the CPU");
  }
  const Array counts = Call(kName).in("neighbor_offset", neighbor_offset, kIndices, {offsets});
  const Array pairs = call.in("neighbor_map", neighbor_map, kIndices, {count, 2});
  if (table.defined() && table.is_cpu())
    call.in("neighbor_offset", neighbor_offset, kIndices, {offsets});
  const Array out = call.out("table", table, PCOPS_I32, {offsets, rows_out});
  call.run(pcops_sparse_table, {.offsets = offsets,
                                .rows_in = rows_in,
                                .rows_out = rows_out,
                                .pair_count = count,
                                .pairs = pairs.indices(),
                                .counts = counts.indices(),
                                .swapped = swapped,
                                .table = out.as<int32_t>()});
}

}  // namespace

PCOPS_BIND(sparse_conv,
           "Tensor feats, Tensor weight, Tensor? bias, Tensor? residual, Tensor table, "
           "Tensor? plan, bool symmetric, bool adjoint, bool relu, bool tf32, bool outputs_first, "
           "Tensor(a!) out")
PCOPS_BIND(sparse_weight_grad,
           "Tensor feats, Tensor grad_out, Tensor table, Tensor? pairs, bool symmetric, "
           "bool tf32, bool outputs_first, Tensor(a!) grad_weight")
PCOPS_BIND(grouped_conv,
           "Tensor feats, Tensor weight, Tensor? bias, Tensor? residual, Tensor table, int groups, "
           "bool relu, Tensor(a!) out")
PCOPS_BIND(grouped_weight_grad,
           "Tensor feats, Tensor grad_out, Tensor table, int groups, Tensor(a!) grad_weight")
PCOPS_BIND(sparse_reverse, "Tensor table, SymInt rows_in, Tensor(a!) reverse")
PCOPS_BIND(sparse_plan, "Tensor table, SymInt rows_in, Tensor(a!) plan")
PCOPS_BIND(sparse_pairs, "Tensor table, SymInt rows_in, bool symmetric, Tensor(a!) pairs")
PCOPS_BIND(sparse_table,
           "Tensor neighbor_map, Tensor neighbor_offset, SymInt rows_in, bool swapped, "
           "Tensor(a!) table")

}  // namespace pcops
