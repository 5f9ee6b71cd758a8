// The `chamfer` extension of GRNet, PoinTr and Point-MAE.
#ifndef PCOPS_COMPAT_CHAMFER_EXT_H
#define PCOPS_COMPAT_CHAMFER_EXT_H

#include "pcops/neighbors.h"

// Each point's nearest in the other cloud. Side 0 is `query` and side 1 is `points`; `dim` is 3. A
// point that finds none gets index 0, and the distance inf, or 0 if the other cloud is empty.
typedef struct {
  pcops_cloud_pairs pairs;
  void* dist2[2];   // (batch, size)
  int32_t* idx[2];  // (batch, size)
} pcops_chamfer_ext_forward_args;

PCOPS_API pcops_status pcops_chamfer_ext_forward(pcops_context* ctx,
                                                 const pcops_chamfer_ext_forward_args* args);

#endif
