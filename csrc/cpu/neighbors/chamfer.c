// The means of the chamfer distance.
//
// Variants: f32 f64
#include "common/neighbors/chamfer.h"

// Summing in parts keeps the rounding of millions of like terms from adding up.
enum { PART = 1024 };

static chamfer_tally tally_side(const pcops_chamfer_mean_args* args, int side, int64_t b,
                                pcops_fault_flag fault) {
  const pcops_cloud_pairs* pairs = &args->chamfer.pairs;
  const pcops_clouds* clouds = side ? &pairs->points : &pairs->query;
  const int64_t first = cloud_first_row(clouds, b), end = first + cloud_length(clouds, b, fault);
  chamfer_tally tally = {0};
  for (int64_t begin = first; begin < end; begin += PART) {
    double part = 0;
    for (int64_t i = begin; i < pcops_min(begin + PART, end); i++) {
      if (args->chamfer.idx[side][i] < 0) {
        tally.seen |= kind_of_point((const real*)clouds->data + i * pairs->dim, pairs->dim);
        continue;
      }
      part += ((const real*)args->dist2[side])[i];
      tally.count++;
    }
    tally.sum += part;
  }
  return tally;
}

pcops_status PCOPS_VARIANT(pcops_chamfer_mean)(pcops_context* ctx,
                                               const pcops_chamfer_mean_args* args) {
  const pcops_chamfer_args* chamfer = &args->chamfer;
  for (int64_t b = 0; b < chamfer->pairs.batch; b++) {
    const chamfer_tally sides[2] = {tally_side(args, 0, b, ctx->fault),
                                    tally_side(args, 1, b, ctx->fault)};
    write_chamfer(sides, chamfer->pairs.batch, (real*)chamfer->distance + b,
                  (real*)chamfer->weight + b);
  }
  return PCOPS_OK;
}
