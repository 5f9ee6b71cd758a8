// The kernels among which this family chooses: see common/kernels.h.
#ifndef PCOPS_COMMON_BOXES_KERNELS_H
#define PCOPS_COMMON_BOXES_KERNELS_H

#define PCOPS_BOXES_KERNELS(X)

#endif
