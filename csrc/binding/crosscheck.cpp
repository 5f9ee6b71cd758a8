// The raw operator that cross-checks two index maps.
#include "pcops/crosscheck.h"

#include "binding/call.h"

namespace pcops {
namespace {

void crosscheck(const Tensor& forward, const Tensor& backward, const Tensor& mutual) {
  Call call("crosscheck");
  const bool batched = forward.dim() != 1;
  Dim b{"B", batched ? -1 : 1}, n{"N"}, m{"M"};
  const Array there = call.in("forward", forward, kIndices, batched ? Shape{b, n} : Shape{n});
  const Array back = call.in("backward", backward, kIndices, batched ? Shape{b, m} : Shape{m});
  const Array out = call.out("mutual", mutual, PCOPS_BOOL, batched ? Shape{b, n} : Shape{n});
  call.run(pcops_crosscheck, {.batch = b,
                              .n = n,
                              .m = m,
                              .forward = there.indices(),
                              .backward = back.indices(),
                              .out = out.as<bool>()});
}

}  // namespace

PCOPS_BIND(crosscheck, "Tensor forward, Tensor backward, Tensor(a!) mutual")

}  // namespace pcops
