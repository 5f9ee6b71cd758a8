// The photometric losses of one pixel, straight from the image. The cost is the window's overlap
// with the image, however large the block. Kernels use these where their tiles do not reach.
#ifndef PCOPS_COMMON_STEREO_PHOTOMETRIC_H
#define PCOPS_COMMON_STEREO_PHOTOMETRIC_H

#include "common/generic.h"
#include "pcops/photometric.h"

PCOPS_INLINE bool is_census(pcops_photometric_kind kind) {
  return kind >= PCOPS_PHOTOMETRIC_CENSUS_MSE;
}

PCOPS_INLINE bool is_squared(pcops_photometric_kind kind) {
  return kind == PCOPS_PHOTOMETRIC_MSE || kind == PCOPS_PHOTOMETRIC_CENSUS_MSE;
}

// Terms and slopes leave out their constant factors; these give the factor of a whole sum.
PCOPS_INLINE double loss_scale(const pcops_photometric_args* a) {
  const double halves = !is_census(a->kind) ? 1 : is_squared(a->kind) ? 0.25 : 0.5;
  return halves / ((double)a->block * (double)a->block);
}

PCOPS_INLINE double gradient_scale(const pcops_photometric_args* a) {
  return loss_scale(a) * (is_squared(a->kind) ? 2 : 1) * (is_census(a->kind) ? a->eps : 1);
}

PCOPS_GENERIC real penalty(bool squared, real x) { return squared ? x * x : real_abs(x); }

PCOPS_GENERIC real penalty_slope(bool squared, real x) {
  return squared ? x : (real)copysignf((float)(real_abs(x) > 0), (float)x);
}

// `own` and `other` are a pixel minus the centre, in each image. Equal ones give exactly 0.
PCOPS_GENERIC real census_gap(real own, real other, real eps) {
  return real_product(own, real_rsqrt(real_fma(own, own, eps))) -
         real_product(other, real_rsqrt(real_fma(other, other, eps)));
}

// By `own`. The soft step is monotonic, so the gap's sign needs no root.
PCOPS_GENERIC real census_slope(bool squared, real own, real other, real eps) {
  const real root = real_rsqrt(real_fma(own, own, eps));
  const real gap = squared ? census_gap(own, other, eps) : own - other;
  return penalty_slope(squared, gap) * (root * root * root);
}

// How many places of the window at `centre` read `pixel`, along an axis of `size`.
PCOPS_INLINE int times_read(int centre, int pixel, int size, int block) {
  int first = centre - block / 2, last = first + block - 1;
  if (pixel > 0 && first < pixel) first = pixel;
  if (pixel < size - 1 && last > pixel) last = pixel;
  return last < first ? 0 : last - first + 1;
}

// Adds to `sum` the unscaled loss of (y, x) in one plane.
PCOPS_GENERIC void add_pixel_loss(real* sum, const pcops_photometric_args* a, int64_t plane, int y,
                                  int x) {
  const int h = (int)a->height, w = (int)a->width, block = (int)a->block, halo = block / 2;
  const bool census = is_census(a->kind);
  real centre[2] = {0, 0}, pixel[2];
  for (int s = 0; s < 2 && census; s++) {
    load_element(&centre[s], a->images[s], a->dtype, (plane * h + y) * w + x);
  }
  for (int v = y < halo ? 0 : y - halo; v < h && v < y - halo + block; v++) {
    real row = 0;
    for (int u = x < halo ? 0 : x - halo; u < w && u < x - halo + block; u++) {
      for (int s = 0; s < 2; s++) {
        load_element(&pixel[s], a->images[s], a->dtype, (plane * h + v) * w + u);
      }
      const real own = pixel[0] - centre[0], other = pixel[1] - centre[1];
      const real gap = census ? census_gap(own, other, (real)a->eps) : own - other;
      row += (real)times_read(x, u, w, block) * penalty(is_squared(a->kind), gap);
    }
    *sum += (real)times_read(y, v, h, block) * row;
  }
}

// Adds to `sum` the unscaled gradient of (y, x) in one plane of image `side`. A census term is
// symmetric in its two pixels, so the pixel's own window and those that hold it share one slope.
PCOPS_GENERIC void add_pixel_gradient(real* sum, const pcops_photometric_args* a, int side,
                                      int64_t plane, int y, int x) {
  const int h = (int)a->height, w = (int)a->width, block = (int)a->block, halo = block / 2;
  const void *own = a->images[side], *other = a->images[1 - side];
  const int64_t image = plane / a->channels;
  const bool squared = is_squared(a->kind);
  real own_here, other_here, grad_here;
  load_element(&own_here, own, a->dtype, (plane * h + y) * w + x);
  load_element(&other_here, other, a->dtype, (plane * h + y) * w + x);
  load_element(&grad_here, a->loss, a->dtype, (image * h + y) * w + x);
  for (int v = y < halo ? 0 : y - halo; v < h && v <= y + halo; v++) {
    const real rows_there = (real)times_read(v, y, h, block);
    const real rows_here = (real)times_read(y, v, h, block);
    real row = 0;
    for (int u = x < halo ? 0 : x - halo; u < w && u <= x + halo; u++) {
      real own_there, other_there, weight;
      load_element(&weight, a->loss, a->dtype, (image * h + v) * w + u);
      weight *= rows_there * (real)times_read(u, x, w, block);
      if (!is_census(a->kind)) {
        row += weight * penalty_slope(squared, own_here - other_here);
        continue;
      }
      load_element(&own_there, own, a->dtype, (plane * h + v) * w + u);
      load_element(&other_there, other, a->dtype, (plane * h + v) * w + u);
      weight += grad_here * rows_here * (real)times_read(x, u, w, block);
      row += weight *
             census_slope(squared, own_here - own_there, other_here - other_there, (real)a->eps);
    }
    *sum += row;
  }
}

// Element `i` of the loss, and of each wanted gradient.
PCOPS_GENERIC void store_pixel_loss(const pcops_photometric_args* a, int64_t i, real scale) {
  const int64_t row = i / a->width, image = row / a->height;
  real sum = 0;
  for (int64_t plane = image * a->channels; plane < (image + 1) * a->channels; plane++) {
    add_pixel_loss(&sum, a, plane, (int)(row % a->height), (int)(i % a->width));
  }
  store_element(a->loss, a->dtype, i, sum * scale);
}

PCOPS_GENERIC void store_pixel_gradients(const pcops_photometric_args* a, int64_t i, real scale) {
  const int64_t row = i / a->width;
  for (int s = 0; s < 2; s++) {
    if (!a->grads[s]) continue;
    real sum = 0;
    add_pixel_gradient(&sum, a, s, row / a->height, (int)(row % a->height), (int)(i % a->width));
    store_element(a->grads[s], a->dtype, i, sum * scale);
  }
}

#endif
