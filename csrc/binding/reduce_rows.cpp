// The raw operator that reduces rows.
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
                               .out = result.data});
}

}  // namespace

PCOPS_BIND(reduce_rows,
           "Tensor feats, Tensor table, Tensor? weights, bool scatter, int mode, "
           "Tensor(a!)? record, Tensor(b!) out")

}  // namespace pcops
