// Projects a point to its pixel and clips its patch, on both devices.
#ifndef PCOPS_COMMON_STEREO_PROJ_NN_H
#define PCOPS_COMMON_STEREO_PROJ_NN_H

#include "common/generic.h"
#include "pcops/proj_nn.h"

// The first column and row of a patch, which may hang over the image's edge.
typedef struct {
  int u, v;
} proj_corner;

// The order of operations is fixed, so that both devices round to the same pixel.
PCOPS_GENERIC real camera_row(const real* row, const real* point) {
  return real_fma(row[2], point[2], real_fma(row[0], point[0], real_product(row[1], point[1])));
}

// Finds where the patch starts along an axis of `size`, or returns false if it misses the image.
PCOPS_GENERIC bool patch_start(const pcops_proj_nn_args* a, real at, int size, int* start) {
  at = real_abs(at) < (real)(1 << 29) ? at : (real)(1 << 29);
  const real below = real_floor(at), half = (real)0.5;
  const int pixel = (int)below + (at - below >= half);
  const bool truncated = a->legacy & (at < -half) & (at - below != half);
  *start = pixel + truncated - (int)a->patch / 2;
  return (*start < size) & (*start > -(int)a->patch);
}

PCOPS_GENERIC bool find_patch(const pcops_proj_nn_args* a, const real* camera, const real* point,
                              proj_corner* corner) {
  const real depth = camera_row(camera + 6, point);
  const bool along = patch_start(a, camera_row(camera, point) / depth, (int)a->width, &corner->u);
  const bool down =
      patch_start(a, camera_row(camera + 3, point) / depth, (int)a->height, &corner->v);
  return ((depth > 0) | a->legacy) & along & down;
}

// Matches are nearer than this, squared.
PCOPS_INLINE float proj_ceiling(const pcops_proj_nn_args* a) { return a->legacy ? 1e9F : INFINITY; }

// What `out` holds for pixel (v, u) of image `b`.
PCOPS_INLINE int64_t proj_index(const pcops_proj_nn_args* a, int64_t b, int v, int u) {
  return ((a->legacy ? b * a->height : 0) + v) * a->width + u;
}

// The part of a patch that lies in the image; `right` and `bottom` are exclusive.
typedef struct {
  int left, top, right, bottom;
} proj_patch;

PCOPS_INLINE proj_patch clip_patch(const pcops_proj_nn_args* a, proj_corner corner) {
  const proj_patch patch = {corner.u < 0 ? 0 : corner.u, corner.v < 0 ? 0 : corner.v,
                            (int)pcops_min(corner.u + a->patch, a->width),
                            (int)pcops_min(corner.v + a->patch, a->height)};
  return patch;
}

#endif
