// The raw operator that samples from a matrix.
#include "pcops/compat/mmcv.h"

#include "binding/call.h"

namespace pcops {
namespace {

void mmcv_sample_with_dist(const Tensor& dist, const Tensor& samples) {
  Call call("furthest_point_sample_with_dist");
  Dim b{"B"}, n{"N"}, m{"num_samples"};
  const Array matrix = call.in("dist", dist, kReals, {b, n, n});
  const Array out = call.out("samples", samples, PCOPS_I64, {b, m});
  call.run(pcops_mmcv_sample_with_dist, {.batch = b,
                                         .n = n,
                                         .samples = m,
                                         .dtype = matrix.dtype,
                                         .dist = matrix.data,
                                         .out = out.as<int64_t>()});
}

}  // namespace

PCOPS_BIND(mmcv_sample_with_dist, "Tensor dist, Tensor(a!) samples")

}  // namespace pcops
