// The squared and absolute losses for windows too large for a tile in shared memory.
#pragma once

#include "cuda/base/runtime.cuh"
#include "pcops/photometric.h"

namespace pcops {

pcops_status box_loss_by_lines(pcops_context* ctx, const pcops_photometric_args& a, bool backward);

}  // namespace pcops
