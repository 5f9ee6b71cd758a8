// The kernels among which this family chooses: see common/kernels.h.
#ifndef PCOPS_COMMON_VOXELS_KERNELS_H
#define PCOPS_COMMON_VOXELS_KERNELS_H

#include "common/kernels.h"

#define PCOPS_VOXELS_KERNELS(X)

PCOPS_NUMBER_KERNELS(PCOPS_VOXELS_KERNELS, 5);

#endif
