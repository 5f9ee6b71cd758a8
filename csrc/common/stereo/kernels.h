// The kernels among which this family chooses: see common/kernels.h.
#ifndef PCOPS_COMMON_STEREO_KERNELS_H
#define PCOPS_COMMON_STEREO_KERNELS_H

#include "common/kernels.h"

#define PCOPS_STEREO_KERNELS(X)                         \
  X(CPU_PHOTOMETRIC_BANDS, "cpu.photometric.bands")     \
  X(CPU_PHOTOMETRIC_PIXELS, "cpu.photometric.pixels")   \
  X(CUDA_PHOTOMETRIC_TILES, "cuda.photometric.tiles")   \
  X(CUDA_PHOTOMETRIC_LINES, "cuda.photometric.lines")   \
  X(CUDA_PHOTOMETRIC_PIXELS, "cuda.photometric.pixels") \
  X(CUDA_XCORRVOL_DOUBLES, "cuda.xcorrvol.doubles")     \
  X(CUDA_XCORRVOL_FLOAT_PAIRS, "cuda.xcorrvol.float_pairs")

PCOPS_NUMBER_KERNELS(PCOPS_STEREO_KERNELS, 7);

#endif
