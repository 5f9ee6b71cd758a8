// The features' gradient, which is a scatter-add.
#include "common/gather/kernels.h"
#include "cuda/gather/backward.cuh"

#include "cuda/gather/flat.cuh"

namespace pcops {

extern "C" pcops_status pcops_gather_backward_cuda(pcops_context* ctx, const pcops_gather_args* a) {
  if (a->columns == 0 || a->neighbors == 0) {
    const size_t bytes = a->batch * a->channels * a->points * pcops_dtype_size(a->dtype);
    return a->accumulate ? PCOPS_OK : fill_bytes(ctx, a->out, 0, bytes);
  }
  switch (choose_gradient(*a, device_info(ctx))) {
    case CUDA_GATHER_BACKWARD_IN_PLACE:
      return scatter::in_place(ctx, *a);
    case CUDA_GATHER_BACKWARD_ATOMICS:
      return scatter::by_atomics(ctx, *a);
    case CUDA_GATHER_BACKWARD_ONE_TILE:
      return scatter::by_one_tile(ctx, *a);
    case CUDA_GATHER_BACKWARD_TILES:
      return scatter::by_tiles(ctx, *a);
    case CUDA_GATHER_BACKWARD_FLAT:
      return flat::add(ctx, *a);
    default:
      return scatter::by_sorting(ctx, *a);
  }
}

}  // namespace pcops
