// The kernels among which this family chooses: see common/kernels.h.
#ifndef PCOPS_COMMON_VOXELS_KERNELS_H
#define PCOPS_COMMON_VOXELS_KERNELS_H

#define PCOPS_VOXELS_KERNELS(X)

#endif
