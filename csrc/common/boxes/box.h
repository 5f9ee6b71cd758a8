// Reading a box, and the sine and cosine of its yaw, to the same bits on every device.
//
// `wide` is float64 arithmetic that is never contracted: a vector on the CPU, a number on the GPU.
#ifndef PCOPS_COMMON_BOXES_BOX_H
#define PCOPS_COMMON_BOXES_BOX_H

#include "common/generic.h"
#include "pcops/box_overlap.h"

#ifdef __CUDACC__
#define BOX_INLINE static __device__ __forceinline__

struct wide {
  double value;
  wide() = default;
  __device__ wide(double x) : value(x) {}
};
BOX_INLINE wide operator-(wide a) { return -a.value; }
BOX_INLINE wide operator+(wide a, wide b) { return __dadd_rn(a.value, b.value); }
BOX_INLINE wide operator-(wide a, wide b) { return __dsub_rn(a.value, b.value); }
BOX_INLINE wide operator*(wide a, wide b) { return __dmul_rn(a.value, b.value); }
BOX_INLINE wide operator/(wide a, wide b) { return __ddiv_rn(a.value, b.value); }
BOX_INLINE wide wide_of(double x) { return x; }
BOX_INLINE double wide_first(wide x) { return x.value; }
#else
#define BOX_INLINE PCOPS_INLINE

typedef double wide __attribute__((vector_size(VECTOR_BYTES)));
BOX_INLINE wide wide_of(double x) { return x - (wide){0}; }
BOX_INLINE double wide_first(wide x) { return x[0]; }
#endif

enum { BOX_X, BOX_Y, BOX_Z, BOX_DX, BOX_DY, BOX_DZ, BOX_YAW, BOX_FIELDS };

// The column that holds `field`, or -1.
BOX_INLINE int box_column(pcops_box_format format, int field) {
  if (format.columns == BOX_FIELDS) return field;
  return field == BOX_Z || field == BOX_DZ ? -1 : field - (field > BOX_Z) - (field > BOX_DZ);
}

// Returns false for a void box, which reads as zeros. A box in the plane reads as one of height 1.
BOX_INLINE bool read_box(pcops_box_format format, const void* boxes, int64_t row, double* box) {
  for (int field = 0; field < BOX_FIELDS; field++) {
    const int column = box_column(format, field);
    box[field] = field == BOX_DZ;
    if (column < 0 || (format.bev && (field == BOX_Z || field == BOX_DZ))) continue;
    const int64_t at = row * format.columns + column;
    box[field] = format.dtype == PCOPS_F32 ? ((const float*)boxes)[at] : ((const double*)boxes)[at];
  }
  const double sum = fabs(box[BOX_X]) + fabs(box[BOX_Y]) + fabs(box[BOX_Z]) + box[BOX_DX] +
                     box[BOX_DY] + box[BOX_DZ];
  if (box[BOX_DX] > 0 && box[BOX_DY] > 0 && box[BOX_DZ] > 0 && sum < INFINITY &&
      fabs(box[BOX_YAW]) <= 0x1p31) {
    return true;
  }
  for (int field = 0; field < BOX_FIELDS; field++) box[field] = 0;
  return false;
}

typedef struct {
  wide x, y;
} wide_pair;

BOX_INLINE wide nearest_integer(wide x) { return x + 0x1.8p52 - 0x1.8p52; }

// (cos, sin), without a branch; libm and CUDA differ in the last bit. Cody-Waite reduction by
// quarter turns, with a first term short enough for exact products, and then Taylor series.
BOX_INLINE wide_pair heading(wide angle) {
  const wide turns = nearest_integer(angle * 0x1.45f306dc9c883p-1);
  const wide r = angle - turns * 0x1.921fbp0 - turns * 0x1.5110b4611a626p-22, r2 = r * r;
  wide c = wide_of(1 / 20922789888000.0), s = wide_of(1 / 355687428096000.0);
  c = 1 / 87178291200.0 - r2 * c, s = 1 / 1307674368000.0 - r2 * s;
  c = 1 / 479001600.0 - r2 * c, s = 1 / 6227020800.0 - r2 * s;
  c = 1 / 3628800.0 - r2 * c, s = 1 / 39916800.0 - r2 * s;
  c = 1 / 40320.0 - r2 * c, s = 1 / 362880.0 - r2 * s;
  c = 1 / 720.0 - r2 * c, s = 1 / 5040.0 - r2 * s;
  c = 1 / 24.0 - r2 * c, s = 1 / 120.0 - r2 * s;
  c = 1 / 2.0 - r2 * c, s = 1 / 6.0 - r2 * s;
  c = 1.0 - r2 * c, s = r - r * r2 * s;
  // q is from -2 to 2, where these polynomials are exactly the cosine and sine of q quarter turns.
  const wide q = turns - 4.0 * nearest_integer(turns * 0.25), q2 = q * q;
  const wide qc = (q2 - 1.0) * (q2 - 6.0) * (1 / 6.0), qs = q * (4.0 - q2) * (1 / 3.0);
  const wide_pair result = {qc * c - qs * s, qs * c + qc * s};
  return result;
}

#endif
