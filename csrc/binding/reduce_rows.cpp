// The raw operators that reduce rows.
#include "pcops/reduce_rows.h"

#include "binding/call.h"

namespace pcops {
namespace {

void reduce_rows(const Tensor& feats, const Tensor& table, const MaybeTensor& weights, bool scatter,
                 int64_t mode, const MaybeTensor& record, const Tensor& out) {
  Call call("reduce_rows");
  Dim rows_in{"N"}, rows_out{"M"}, channels{"C"}, depth{"K"};
  Dim& width = scatter ? rows_in : rows_out;
  call.within("mode", mode, PCOPS_ROWS_SUM, PCOPS_ROWS_MAX_REVERSED);
  const Array in = call.in("feats", feats, kFloats, {rows_in, channels});
  const Array links = call.in("table", table, kIndices, {depth, width});
  const Array factors =
      call.in("weights", weights, in.dtype == PCOPS_F64 ? PCOPS_F64 : PCOPS_F32, {depth, width});
  const Array result = call.out("out", out, in.dtype, {rows_out, channels});
  if (record.has_value() == (mode == PCOPS_ROWS_SUM)) {
    raise(Error::kValue, "reduce_rows", "record must be given for every mode but a sum");
  }
  Array recorded;
  if (mode == PCOPS_ROWS_MEAN) {
    recorded = call.out("record", record, PCOPS_I32, {rows_out});
  } else if (mode == PCOPS_ROWS_MAX) {
    recorded = call.out("record", record, PCOPS_I32, {rows_out, channels});
  } else if (mode == PCOPS_ROWS_MEAN_BACKWARD) {
    recorded = call.in("record", record, PCOPS_I32, {rows_in});
  } else {
    recorded = call.in("record", record, PCOPS_I32, {rows_in, channels});
  }
  call.run(pcops_reduce_rows, {.rows_in = rows_in,
                               .rows_out = rows_out,
                               .channels = channels,
                               .depth = depth,
                               .scatter = scatter,
                               .mode = static_cast<pcops_rows_mode>(mode),
                               .dtype = in.dtype,
                               .in = in.data,
                               .table = links.indices(),
                               .weights = factors.data,
                               .record = recorded.as<int32_t>(),
                               .out = result.data,
                               .row_major = false,
                               .ptr = {},
                               .partial = false,
                               .unordered = false});
}

// The weighted sum through a row-major table, and its transpose.
void interpolate_rows(const Tensor& feats, const Tensor& idx, const MaybeTensor& weight,
                      bool scatter, bool unordered, const Tensor& out) {
  Call call("interpolate_rows");
  Dim named{"N"}, width{"M"}, channels{"C"}, depth{"K"};
  Dim &rows_in = scatter ? width : named, &rows_out = scatter ? named : width;
  const Array in = call.in("feats", feats, kFloats, {rows_in, channels});
  const Array links = call.in("idx", idx, kIndices, {width, depth});
  const Array factors =
      call.in("weight", weight, in.dtype == PCOPS_F64 ? PCOPS_F64 : PCOPS_F32, {width, depth});
  const Array result = call.out("out", out, in.dtype, {rows_out, channels});
  call.run(pcops_reduce_rows, {.rows_in = rows_in,
                               .rows_out = rows_out,
                               .channels = channels,
                               .depth = depth,
                               .scatter = scatter,
                               .mode = PCOPS_ROWS_SUM,
                               .dtype = in.dtype,
                               .in = in.data,
                               .table = links.indices(),
                               .weights = factors.data,
                               .record = nullptr,
                               .out = result.data,
                               .row_major = true,
                               .ptr = {},
                               .partial = false,
                               .unordered = unordered});
}

void segment_reduce(const Tensor& feats, const MaybeTensor& index, const MaybeTensor& ptr,
                    bool partial, int64_t mode, const MaybeTensor& record, const Tensor& out) {
  Call call("segment_reduce");
  Dim rows{"N"}, segments{"S"}, channels{"C"};
  if (index.has_value() == ptr.has_value())
    raise(Error::kValue, "segment_reduce", "give either index or ptr");
  if (mode != PCOPS_ROWS_MIN) call.within("mode", mode, PCOPS_ROWS_SUM, PCOPS_ROWS_MAX);
  const Array in = call.in("feats", feats, {kFloats, PCOPS_I64}, {rows, channels});
  const Array result = call.out("out", out, in.dtype, {segments, channels});
  const Array labels = call.in("index", index, kIndices, {rows});
  const Array offsets = call.in("ptr", ptr, kIndices, {segments + 1});
  const Array recorded = mode == PCOPS_ROWS_MEAN
                             ? call.out("record", record, PCOPS_I32, {segments})
                             : call.out("record", record, PCOPS_I32, {segments, channels});
  call.run(pcops_reduce_rows, {.rows_in = rows,
                               .rows_out = segments,
                               .channels = channels,
                               .depth = 1,
                               .scatter = true,
                               .mode = static_cast<pcops_rows_mode>(mode),
                               .dtype = in.dtype,
                               .in = in.data,
                               .table = labels.indices(),
                               .weights = nullptr,
                               .record = recorded.as<int32_t>(),
                               .out = result.data,
                               .row_major = false,
                               .ptr = offsets.indices(),
                               .partial = partial,
                               .unordered = false});
}

}  // namespace

PCOPS_BIND(interpolate_rows,
           "Tensor feats, Tensor idx, Tensor? weight, bool scatter, bool unordered, Tensor(a!) out")
PCOPS_BIND(segment_reduce,
           "Tensor feats, Tensor? index, Tensor? ptr, bool partial, int mode, "
           "Tensor(a!)? record, Tensor(b!) out")
PCOPS_BIND(reduce_rows,
           "Tensor feats, Tensor table, Tensor? weights, bool scatter, int mode, "
           "Tensor(a!)? record, Tensor(b!) out")

}  // namespace pcops
