// The raw operator of furthest point sampling.
#include "pcops/sampling.h"

#include "binding/call.h"

namespace pcops {
namespace {

void furthest_point_sample(const Tensor& points, const MaybeTensor& lengths,
                           const MaybeTensor& starts, int64_t start, const Tensor& samples) {
  const char* op = "furthest_point_sample";
  Call call(op);
  Dim b{"B"}, n{"N"}, d{"D"}, s{"S"}, m{"num_samples"};
  const Array cloud = call.in("points", points, kReals, {b, n, d});
  const Array valid = call.in("lengths", lengths, kIndices, {b});
  const bool set = starts && starts->dim() != 1;
  const Array opening = call.in("start", starts, kIndices, set ? Shape{b, s} : Shape{b});
  const Array out = call.out("samples", samples, PCOPS_I64, {b, m});
  if (!starts && n > 0 && (start < 0 || start >= n)) {
    raise(Error::kIndex, op,
          "start must be from 0 to " + std::to_string(n - 1) + ", got " + std::to_string(start));
  }
  // An empty set has no data, and so reaches the core as the single start "none".
  call.run(pcops_furthest_point_sample, {.batch = b,
                                         .n = n,
                                         .dims = d,
                                         .samples = m,
                                         .dtype = cloud.dtype,
                                         .points = cloud.data,
                                         .lengths = valid.indices(),
                                         .starts = opening.indices(),
                                         .start_count = set ? s.size : 1,
                                         .start = starts ? -1 : start,
                                         .out = out.as<int64_t>()});
}

}  // namespace

PCOPS_BIND(furthest_point_sample,
           "Tensor points, Tensor? lengths, Tensor? starts, int start, Tensor(a!) samples")

}  // namespace pcops
