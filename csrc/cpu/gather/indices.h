// The indices of a gather, prepared once for all its channels.
#ifndef PCOPS_CPU_GATHER_INDICES_H
#define PCOPS_CPU_GATHER_INDICES_H

#include "pcops/gather.h"

// How many entries ahead of its reads a loop may look.
enum { PCOPS_LOOKAHEAD = 64 };

// `a->idx` in scratch, with each faulty index reported and made -1, and PCOPS_LOOKAHEAD zeros
// after.
pcops_status pcops_checked_indices(pcops_context* ctx, const pcops_gather_args* a,
                                   const int32_t** checked);

// Each cloud's checked indices, in the order that fetches a row from memory soonest: several
// ascending sweeps that take turns, each of which the processor's own prefetcher then runs ahead
// of.
pcops_status pcops_fetch_order(pcops_context* ctx, const pcops_gather_args* a,
                               const int32_t* checked, const int32_t** order);

#endif
