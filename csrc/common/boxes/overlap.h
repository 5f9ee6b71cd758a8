// The overlap of two rotated boxes and its gradient, without a branch: a pair in each lane.
//
// In its own frame b is the rectangle |x| <= X, |y| <= Y. By Green's theorem the area that a shares
// with it is the integral of clamp(x, -X, X) dy around a's edges, over the parts where |y| <= Y.
// Each edge's term is continuous in the boxes, and no polygon is built, so shared edges and corners
// are no special cases.
#ifndef PCOPS_COMMON_BOXES_OVERLAP_H
#define PCOPS_COMMON_BOXES_OVERLAP_H

#include "common/boxes/box.h"

#ifdef __CUDACC__
using vmask = bool;
BOX_INLINE vmask vlt(wide a, wide b) { return a.value < b.value; }
BOX_INLINE vmask vle(wide a, wide b) { return a.value <= b.value; }
BOX_INLINE vmask veq(wide a, wide b) { return a.value == b.value; }
BOX_INLINE wide vselect(vmask m, wide a, wide b) { return m ? a.value : b.value; }
BOX_INLINE wide vmin(wide a, wide b) { return vselect(vlt(a, b), a, b); }
BOX_INLINE wide vmax(wide a, wide b) { return vselect(vlt(b, a), a, b); }
BOX_INLINE wide vabs(wide a) { return fabs(a.value); }
#endif

// Pairs whose circles of this radius do not meet are disjoint. The slack covers float32 rounding.
BOX_INLINE double box_radius(const double* box) {
  if (box[BOX_DX] == 0) return NAN;
  return 0.50001 * sqrt(box[BOX_DX] * box[BOX_DX] + box[BOX_DY] * box[BOX_DY]);
}

BOX_INLINE wide wide_clamp(wide x, wide low, wide high) { return vmin(vmax(x, low), high); }

// The line middle + t * step on one axis, and the t in which it is within `half` of 0.
typedef struct {
  wide enter, leave;
  vmask on_face;
} slab_crossing;

BOX_INLINE slab_crossing cross_slab(wide middle, wide step, wide half) {
  const wide one = wide_of(1);
  const vmask parallel = vlt(vabs(step), wide_of(1e-300));
  const wide scale = 1.0 / vselect(parallel, one, step);
  const wide t0 = (-half - middle) * scale, t1 = (half - middle) * scale;
  slab_crossing slab;
  slab.enter = vselect(parallel, vselect(vle(vabs(middle), half), -one, one), vmin(t0, t1));
  slab.leave = vselect(parallel, one, vmax(t0, t1));
  slab.on_face = parallel & veq(vabs(middle), half);
  return slab;
}

// An edge middle + t * step, for t in [-1, 1]: its term of the area, and the integrals of 1 and of
// t over its part inside b. An edge along b's face is half inside.
typedef struct {
  wide area, length, moment;
} clipped_edge;

BOX_INLINE clipped_edge clip_edge(wide x, wide y, wide_pair step, wide_pair half) {
  const wide one = wide_of(1);
  const slab_crossing on_x = cross_slab(x, step.x, half.x), on_y = cross_slab(y, step.y, half.y);
  const wide t0 = wide_clamp(on_y.enter, -one, one), t3 = wide_clamp(on_y.leave, -one, one);
  const wide t1 = wide_clamp(on_x.enter, t0, t3), t2 = wide_clamp(on_x.leave, t0, t3);
  const wide middle = (t1 + t2) * 0.5;
  const wide sum = (t1 - t0) * wide_clamp(x + t0 * step.x, -half.x, half.x) +
                   (t2 - t1) * wide_clamp(x + middle * step.x, -half.x, half.x) +
                   (t3 - t2) * wide_clamp(x + t3 * step.x, -half.x, half.x);
  const wide length = (t2 - t1) * vselect(on_x.on_face | on_y.on_face, wide_of(0.5), one);
  const clipped_edge edge = {sum * step.y, length, length * middle};
  return edge;
}

// 1 if a < b, 0 if a > b, and a half between them.
BOX_INLINE wide share_below(wide a, wide b) {
  return vselect(vlt(a, b), wide_of(1), vselect(veq(a, b), wide_of(0.5), wide_of(0)));
}

// The volume that the boxes share or, with `normalize`, their IoU. Unless it is NULL, `gradient`
// gets the derivatives by a's fields: moving an edge adds the area that its part inside b sweeps.
BOX_INLINE wide box_overlap(const wide* a, const wide* b, bool normalize, wide* gradient) {
  const wide zero = wide_of(0);
  const wide_pair frame = heading(b[BOX_YAW]), turn = heading(a[BOX_YAW] - b[BOX_YAW]);
  const wide dx = a[BOX_X] - b[BOX_X], dy = a[BOX_Y] - b[BOX_Y], dz = a[BOX_Z] - b[BOX_Z];
  const wide x = frame.x * dx + frame.y * dy, y = frame.x * dy - frame.y * dx;
  const wide_pair own = {a[BOX_DX] * 0.5, a[BOX_DY] * 0.5};
  const wide_pair half = {b[BOX_DX] * 0.5, b[BOX_DY] * 0.5};
  const wide_pair ahead = {own.x * turn.x, own.x * turn.y};
  const wide_pair aside = {-own.y * turn.y, own.y * turn.x};
  const clipped_edge front = clip_edge(x + ahead.x, y + ahead.y, aside, half);
  const clipped_edge back = clip_edge(x - ahead.x, y - ahead.y, aside, half);
  const clipped_edge left = clip_edge(x + aside.x, y + aside.y, ahead, half);
  const clipped_edge right = clip_edge(x - aside.x, y - aside.y, ahead, half);
  const wide area = (front.area - back.area) + (right.area - left.area);

  const wide top = dz + a[BOX_DZ] * 0.5, bottom = dz - a[BOX_DZ] * 0.5, roof = b[BOX_DZ] * 0.5;
  const wide height = vmin(top, roof) - vmax(bottom, -roof);
  const wide volume = a[BOX_DX] * a[BOX_DY] * a[BOX_DZ], other = b[BOX_DX] * b[BOX_DY] * b[BOX_DZ];
  const wide shared = vmin(vmin(volume, other), area * height), united = volume + other - shared;

  // The terms of disjoint boxes cancel only up to rounding, so a separating axis decides.
  const wide c = vabs(turn.x), s = vabs(turn.y);
  const vmask meet = vlt(vabs(x), half.x + own.x * c + own.y * s) &
                     vlt(vabs(y), half.y + own.x * s + own.y * c) &
                     vlt(vabs(x * turn.x + y * turn.y), own.x + half.x * c + half.y * s) &
                     vlt(vabs(y * turn.x - x * turn.y), own.y + half.x * s + half.y * c) &
                     vlt(zero, height) & vlt(zero, shared) & vlt(united, wide_of(INFINITY));
  const wide value = normalize ? vmin(shared / united, wide_of(1)) : shared;

  if (gradient) {
    const wide by_shared = normalize ? (1.0 + value) / united : wide_of(1);
    const wide by_volume = normalize ? -value / united : zero;
    const wide by_area = by_shared * height, by_height = by_shared * area;
    const wide forward = own.y * (front.length - back.length);
    const wide sideways = own.x * (left.length - right.length);
    const wide u = forward * turn.x - sideways * turn.y, v = forward * turn.y + sideways * turn.x;
    const wide upper = share_below(top, roof), lower = share_below(-roof, bottom);
    gradient[BOX_X] = by_area * (u * frame.x - v * frame.y);
    gradient[BOX_Y] = by_area * (u * frame.y + v * frame.x);
    gradient[BOX_Z] = by_height * (upper - lower);
    gradient[BOX_DX] =
        by_area * own.y * (front.length + back.length) * 0.5 + by_volume * a[BOX_DY] * a[BOX_DZ];
    gradient[BOX_DY] =
        by_area * own.x * (left.length + right.length) * 0.5 + by_volume * a[BOX_DX] * a[BOX_DZ];
    gradient[BOX_DZ] = by_height * (upper + lower) * 0.5 + by_volume * a[BOX_DX] * a[BOX_DY];
    gradient[BOX_YAW] = by_area * (own.x * own.x * (left.moment - right.moment) -
                                   own.y * own.y * (front.moment - back.moment));
    for (int field = 0; field < BOX_FIELDS; field++) {
      gradient[field] = vselect(meet, gradient[field], zero);
    }
  }
  return vselect(meet, value, zero);
}

// One operand of the backward pass. The gradient by b is that by a with the operands exchanged.
typedef struct {
  int64_t count, others;
  const void *boxes, *other_boxes;
  int64_t stride, other_stride;  // in grad_out
  void* grad;
} iou_side;

PCOPS_INLINE iou_side iou_side_of(const pcops_box_iou_args* a, bool second) {
  const int64_t stride = a->aligned ? 0 : a->m;
  const iou_side of_a = {a->n, a->m, a->a, a->b, stride, 1, a->grad_a};
  const iou_side of_b = {a->m, a->n, a->b, a->a, 1, stride, a->grad_b};
  return second ? of_b : of_a;
}

BOX_INLINE void store_box_gradient(pcops_box_format format, void* grad, int64_t row,
                                   const double* sums) {
  for (int field = 0; field < BOX_FIELDS; field++) {
    const int column = box_column(format, field);
    const double sum = format.bev && (field == BOX_Z || field == BOX_DZ) ? 0 : sums[field];
    if (column >= 0) store_element(grad, format.dtype, row * format.columns + column, sum);
  }
}

// The row that NMS takes in the `rank`-th place, or -1.
BOX_INLINE int64_t nms_row(const pcops_box_nms_args* a, int64_t rank, pcops_fault_flag fault) {
  return a->order ? pcops_checked_index(a->order[rank], a->n, fault) : rank;
}

BOX_INLINE bool nms_same_group(const pcops_box_nms_args* a, int64_t row, int64_t other) {
  return !a->groups.data || pcops_index_at(a->groups, row) == pcops_index_at(a->groups, other);
}

BOX_INLINE bool nms_suppresses(const pcops_box_nms_args* a, double iou) {
  return a->format.dtype == PCOPS_F32 ? (float)iou > (float)a->threshold : iou > a->threshold;
}

#endif
