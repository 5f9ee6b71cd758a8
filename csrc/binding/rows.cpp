// The raw operators that gather rows, multiply them, and work on segments.
#include "pcops/rows.h"

#include "binding/call.h"

namespace pcops {
namespace {

void gather_rows(const Tensor& feats, const Tensor& idx, const MaybeTensor& centres,
                 const Tensor& out) {
  Call call("gather_rows");
  Dim rows{"N"}, channels{"C"}, groups{"M"}, group{"K"}, centre_channels{"D"};
  const Array in = call.in("feats", feats, centres ? kReals : Types{kFloats, kIntegers, PCOPS_BOOL},
                           {rows, channels});
  const Array named = call.in("idx", idx, kIndices, {groups, group});
  const Array origins = call.in("centres", centres, in.dtype, {groups, centre_channels});
  const Array result = call.out("out", out, in.dtype, {groups, group, channels});
  call.run(pcops_gather_rows, {.rows_in = rows,
                               .rows_out = groups * group,
                               .channels = channels,
                               .dtype = in.dtype,
                               .in = in.data,
                               .idx = named.indices(),
                               .out = result.data,
                               .group = group,
                               .centre_channels = centre_channels,
                               .centres = origins.data});
}

void row_products(const Tensor& named, const Tensor& own, const Tensor& table, bool row_major,
                  const Tensor& out) {
  Call call("row_products");
  Dim rows{"N"}, width{"M"}, channels{"C"}, depth{"K"};
  Dim &outer = row_major ? width : depth, &inner = row_major ? depth : width;
  const Array left = call.in("named", named, kFloats, {rows, channels});
  const Array right = call.in("own", own, left.dtype, {width, channels});
  const Array links = call.in("table", table, kIndices, {outer, inner});
  const Array result =
      call.out("out", out, left.dtype == PCOPS_F64 ? PCOPS_F64 : PCOPS_F32, {outer, inner});
  call.run(pcops_row_products, {.rows = rows,
                                .width = width,
                                .depth = depth,
                                .channels = channels,
                                .row_major = row_major,
                                .dtype = left.dtype,
                                .named = left.data,
                                .own = right.data,
                                .table = links.indices(),
                                .out = result.data});
}

void segment_index(const Tensor& ptr, bool partial, const Tensor& out) {
  Call call("segment_index");
  Dim offsets{"S + 1"}, rows{"N"};
  const Array starts = call.in("ptr", ptr, kIndices, {offsets});
  const Array result = call.out("out", out, PCOPS_I32, {rows});
  call.run(pcops_segment_index, {.rows = rows,
                                 .segments = offsets - 1,
                                 .ptr = starts.indices(),
                                 .partial = partial,
                                 .out = result.as<int32_t>()});
}

void segment_softmax(const Tensor& feats, const MaybeTensor& grad, const MaybeTensor& index,
                     const MaybeTensor& ptr, int64_t size, const Tensor& out) {
  Call call("segment_softmax");
  Dim rows{"N"}, channels{"C"};
  if (index.has_value() == ptr.has_value())
    raise(Error::kValue, "segment_softmax", "give either index or ptr");
  call.within("size", size, 0, INT32_MAX - 1);
  const Array in = call.in("feats", feats, kFloats, {rows, channels});
  const Array upstream = call.in("grad", grad, in.dtype, {rows, channels});
  const Array labels = call.in("index", index, kIndices, {rows});
  const Array offsets = call.in("ptr", ptr, kIndices, {size + 1});
  const Array result = call.out("out", out, in.dtype, {rows, channels});
  call.run(pcops_segment_softmax, {.rows = rows,
                                   .segments = size,
                                   .channels = channels,
                                   .dtype = in.dtype,
                                   .in = in.data,
                                   .grad = upstream.data,
                                   .index = labels.indices(),
                                   .ptr = offsets.indices(),
                                   .out = result.data});
}

}  // namespace

PCOPS_BIND(gather_rows, "Tensor feats, Tensor idx, Tensor? centres, Tensor(a!) out")
PCOPS_BIND(row_products, "Tensor named, Tensor own, Tensor table, bool row_major, Tensor(a!) out")
PCOPS_BIND(segment_index, "Tensor ptr, bool partial, Tensor(a!) out")
PCOPS_BIND(segment_softmax,
           "Tensor feats, Tensor? grad, Tensor? index, Tensor? ptr, int size, Tensor(a!) out")

}  // namespace pcops
