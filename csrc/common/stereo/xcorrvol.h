// What both devices share of the correlation volume.
//
// Kernels work on padded images, in which the window of pixel (y, x) starts at (y, x); the right
// image has a further margin on its left, for the shifts. A window's mean and norm are found once,
// and dot = sum(left * right) - n * mean0 * mean1 is summed in double.
//
// With a = gradient / (norm0 * norm1 + eps) for each pair of windows, a pixel's gradient is
//   the sum, over the pairs that hold it, of a * (the pixel opposite), plus
//   the sum, over the windows that hold it, of offset - slope * (the pixel itself), where
//   slope = sum(a * correlation * norm0 * norm1) / (own norm)² over a window's pairs, and
//   offset = slope * (own mean) - sum(a * opposite mean).
#ifndef PCOPS_COMMON_STEREO_XCORRVOL_H
#define PCOPS_COMMON_STEREO_XCORRVOL_H

#include "common/generic.h"
#include "pcops/xcorrvol.h"

#define XCORR_EPS 1e-8

// Where norm0 * norm1 + eps is below this share of n * mean0 * mean1, cancellation could cost a
// correlation 1e-4 (1e-10 for float64 images), and centred_dot takes over. Only two windows that
// both vary by about a millionth (a thousandth) of their level get there.
PCOPS_INLINE float xcorr_trusted_fraction(bool wide) { return wide ? 0x1p-20F : 0x1p-37F; }

PCOPS_INLINE double centred_dot(const double* a, int64_t a_pitch, double a_mean, const double* b,
                                int64_t b_pitch, double b_mean, int block) {
  double dot = 0;
  for (int j = 0; j < block; j++, a += a_pitch, b += b_pitch) {
    for (int i = 0; i < block; i++) dot += (a[i] - a_mean) * (b[i] - b_mean);
  }
  return dot;
}

// A window's `slope`, from the sum over its pairs.
PCOPS_INLINE double xcorr_slope(double sum, double norm) {
  return norm == 0 ? 0 : sum / (norm * norm);
}

// The padded positions [begin, end) that are copies of one position of the image.
typedef struct {
  int64_t begin, end;
} xcorr_copies;

PCOPS_INLINE xcorr_copies copies_of(int64_t i, int64_t size, int64_t block, int64_t margin) {
  const int64_t own = i + margin + block / 2;
  const xcorr_copies copies = {i == 0 ? 0 : own,
                               i == size - 1 ? size + margin + block - 1 : own + 1};
  return copies;
}

// How many of `count` images or planes to work on at a time, so that scratch stays small.
PCOPS_INLINE int64_t xcorr_group(int64_t count, int64_t padded_pixels_each) {
  return pcops_clamp((1 << 19) / pcops_max(padded_pixels_each, 1), 1, pcops_min(count, 1024));
}

#endif
