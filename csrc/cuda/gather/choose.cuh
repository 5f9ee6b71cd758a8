// The choice of kernel for gathering, interpolating and their gradients.
#pragma once

#include "cuda/base/runtime.cuh"
#include "pcops/gather.h"

namespace pcops {

// Where a kernel reads the features: as given, from an interleaved copy, or from shared memory.
// kFlat is as given too, by the kernels for small clouds. The kernels of both families are listed
// in this order.
enum class Source : uint8_t { kDirect, kInterleaved, kStaged, kFlat };

// `direct` names the family, by its first kernel. Staging takes at least `staged_bytes` a block.
Source choose_source(const pcops_gather_args& a, const DeviceInfo& device, pcops_kernel direct,
                     int64_t staged_bytes);

pcops_kernel choose_gradient(const pcops_gather_args& a, const DeviceInfo& device);

}  // namespace pcops
