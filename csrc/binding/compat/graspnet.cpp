// GraspNet's raw operator.
#include "pcops/compat/graspnet.h"

#include "binding/call.h"

namespace pcops {
namespace {

void graspnet_cylinders(const Tensor& new_xyz, const Tensor& xyz, const Tensor& rot, double radius,
                        double hmin, double hmax, const Tensor& idx) {
  Call call("cylinder_query");
  Dim b{"B"}, n{"N"}, m{"M"}, k{"nsample"};
  const Array queries = call.in("new_xyz", new_xyz, PCOPS_F32, {b, m, 3});
  const Array points = call.in("xyz", xyz, PCOPS_F32, {b, n, 3});
  const Array rotations = call.in("rot", rot, PCOPS_F32, {b, m, 9});
  const Array out = call.out("idx", idx, PCOPS_I32, {b, m, k});
  call.run(pcops_graspnet_cylinders, {.batch = b,
                                      .n = n,
                                      .m = m,
                                      .k = k,
                                      .radius = static_cast<float>(radius),
                                      .low = static_cast<float>(hmin),
                                      .high = static_cast<float>(hmax),
                                      .points = points.as<float>(),
                                      .queries = queries.as<float>(),
                                      .rotations = rotations.as<float>(),
                                      .idx = out.as<int32_t>()});
}

}  // namespace

PCOPS_BIND(graspnet_cylinders,
           "Tensor new_xyz, Tensor xyz, Tensor rot, float radius, float hmin, float hmax, "
           "Tensor(a!) idx")

}  // namespace pcops
