// Which distances lie in a ball. For the variants f32 and f64.
#ifndef PCOPS_CPU_NEIGHBORS_BALL_H
#define PCOPS_CPU_NEIGHBORS_BALL_H

#include "cpu/base/simd.h"

// A ball holds what lies from `inner` to `outer`, and also what is no further than `core`.
typedef struct {
  real inner, outer, core;  // squared
} ball;

PCOPS_INLINE ball ball_of(double min_radius, double radius, bool keep_coincident) {
  return (ball){(real)min_radius * (real)min_radius, (real)radius * (real)radius,
                keep_coincident ? 0 : -1};
}

PCOPS_INLINE vmask in_ball(ball shape, vreal d) {
  return (vle(vsplat(shape.inner), d) & vlt(d, vsplat(shape.outer))) | vle(d, vsplat(shape.core));
}

#endif
