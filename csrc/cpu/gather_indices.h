#ifndef PCOPS_CPU_GATHER_INDICES_H
#define PCOPS_CPU_GATHER_INDICES_H

#include "common/base.h"
#include "pcops/gather.h"

// Copies `a->idx` into scratch, each entry checked: every channel then reads it as it is.
pcops_status pcops_checked_indices(pcops_context* ctx, const pcops_gather_args* a,
                                   const int32_t** checked);

#endif
