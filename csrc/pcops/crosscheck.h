// Mutual matches between two lists of indices.
#ifndef PCOPS_CROSSCHECK_H
#define PCOPS_CROSSCHECK_H

#include "pcops/core.h"

// out[b, i] is whether backward[b, forward[b, i]] == i. A negative index matches nothing; an
// index of `forward` from m on is a fault.
typedef struct {
  int64_t batch, n, m;
  pcops_indices forward;   // (batch, n)
  pcops_indices backward;  // (batch, m)
  bool* out;               // (batch, n)
} pcops_crosscheck_args;

PCOPS_API pcops_status pcops_crosscheck(pcops_context* ctx, const pcops_crosscheck_args* args);

#endif
