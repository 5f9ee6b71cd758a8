// The kernels among which this family chooses: see common/kernels.h.
#ifndef PCOPS_COMMON_BOXES_KERNELS_H
#define PCOPS_COMMON_BOXES_KERNELS_H

#include "common/kernels.h"

#define PCOPS_BOXES_KERNELS(X)

PCOPS_NUMBER_KERNELS(PCOPS_BOXES_KERNELS, 8);

#endif
