// The kernels among which this family chooses: see common/kernels.h.
#ifndef PCOPS_COMMON_ROWS_KERNELS_H
#define PCOPS_COMMON_ROWS_KERNELS_H

#define PCOPS_ROWS_KERNELS(X)

#endif
