// The means of the chamfer distance.
//
// Variants: f32 f64
#include "common/neighbors/search.h"
#include "cpu/base/simd.h"

// Summing in parts keeps the rounding of millions of like terms from adding up.
enum { PART = 1024 };

pcops_status PCOPS_VARIANT(pcops_chamfer_mean)(pcops_context* ctx,
                                               const pcops_chamfer_mean_args* args) {
  (void)ctx;
  const pcops_chamfer_args* chamfer = &args->chamfer;
  const int64_t batch = chamfer->pairs.batch;
  for (int64_t b = 0; b < batch; b++) {
    double distance = 0;
    for (int side = 0; side < 2; side++) {
      const pcops_clouds* clouds = side ? &chamfer->pairs.points : &chamfer->pairs.query;
      const int64_t end = cloud_first_row(clouds, b + 1);
      double sum = 0;
      int64_t count = 0;
      for (int64_t begin = cloud_first_row(clouds, b); begin < end; begin += PART) {
        double part = 0;
        for (int64_t i = begin; i < pcops_min(begin + PART, end); i++) {
          if (chamfer->idx[side][i] < 0) continue;
          part += ((const real*)args->dist2[side])[i];
          count++;
        }
        sum += part;
      }
      const double weight = count ? 1 / (double)count : 0;
      ((real*)chamfer->weight)[side * batch + b] = (real)weight;
      distance += sum * weight;
    }
    ((real*)chamfer->distance)[b] = (real)distance;
  }
  return PCOPS_OK;
}
