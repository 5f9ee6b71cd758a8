// The kernels among which this family chooses: see common/kernels.h.
#ifndef PCOPS_COMMON_ROWS_KERNELS_H
#define PCOPS_COMMON_ROWS_KERNELS_H

#include "common/kernels.h"

#define PCOPS_ROWS_KERNELS(X)

PCOPS_NUMBER_KERNELS(PCOPS_ROWS_KERNELS, 4);

#endif
