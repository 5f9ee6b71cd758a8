// The raw operator of furthest point sampling.
#include "pcops/sampling.h"

#include "binding/clouds.h"

namespace pcops {
namespace {

void furthest_point_sample(const Tensor& points, const MaybeTensor& lengths, const MaybeTensor& ptr,
                           const MaybeTensor& sample_ptr, int64_t max_points,
                           const MaybeTensor& starts, int64_t start, const Tensor& samples) {
  const char* op = "furthest_point_sample";
  Call call(op);
  Dim b{"B"}, d{"D"}, s{"S"}, m{"num_samples"};
  const Clouds clouds(call, {"points", points, "lengths", lengths, "ptr", ptr, max_points}, kReals,
                      b, "N", d);
  const int64_t n = clouds.n;
  const pcops_indices shares =
      sample_ptr ? unwrap_ptr(call, "sample_ptr", *sample_ptr, b) : pcops_indices{};
  const bool set = starts && starts->dim() != 1;
  const Array opening = call.in("start", starts, kIndices, set ? Shape{b, s} : Shape{b});
  const Array out = call.out("samples", samples, PCOPS_I64, sample_ptr ? Shape{m} : Shape{b, m});
  if (!starts && n > 0 && (start < 0 || start >= n)) {
    raise(Error::kIndex, op,
          "start must be from 0 to " + std::to_string(n - 1) + ", got " + std::to_string(start));
  }
  // An empty set has no data, and so reaches the core as the single start "none".
  call.run(pcops_furthest_point_sample, {.batch = b,
                                         .n = clouds.args.size,
                                         .dims = d,
                                         .samples = m,
                                         .dtype = clouds.dtype,
                                         .points = clouds.args.data,
                                         .lengths = clouds.args.lengths,
                                         .starts = opening.indices(),
                                         .start_count = set ? s.size : 1,
                                         .start = starts ? -1 : start,
                                         .out = out.as<int64_t>(),
                                         .rows = n,
                                         .ptr = clouds.args.ptr,
                                         .sample_ptr = shares});
}

}  // namespace

PCOPS_BIND(furthest_point_sample,
           "Tensor points, Tensor? lengths, Tensor? ptr, Tensor? sample_ptr, int max_points, "
           "Tensor? starts, int start, Tensor(a!) samples")

}  // namespace pcops
