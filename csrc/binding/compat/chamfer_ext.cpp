// The chamfer extension's raw operator.
#include "pcops/compat/chamfer_ext.h"

#include "binding/clouds.h"

namespace pcops {
namespace {

void chamfer_ext_forward(const Tensor& xyz1, const Tensor& xyz2, const Tensor& dist1,
                         const Tensor& dist2, const Tensor& idx1, const Tensor& idx2) {
  Call call("chamfer");
  const pcops_cloud_pairs pairs = Pairs(call, xyz1, xyz2, {}, {}, {"xyz1", "xyz2", "", ""}).args;
  const Shape first = {pairs.batch, pairs.query.size}, second = {pairs.batch, pairs.points.size};
  call.run(pcops_chamfer_ext_forward,
           {.pairs = pairs,
            .dist2 = {call.out("dist1", dist1, pairs.dtype, first).data,
                      call.out("dist2", dist2, pairs.dtype, second).data},
            .idx = {call.out("idx1", idx1, PCOPS_I32, first).as<int32_t>(),
                    call.out("idx2", idx2, PCOPS_I32, second).as<int32_t>()}});
}

}  // namespace

PCOPS_BIND(chamfer_ext_forward,
           "Tensor xyz1, Tensor xyz2, Tensor(a!) dist1, Tensor(b!) dist2, Tensor(c!) idx1, "
           "Tensor(d!) idx2")

}  // namespace pcops
