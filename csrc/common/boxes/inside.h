// Whether a box holds a point, and in which of its cells. No product is fused into a sum.
#ifndef PCOPS_COMMON_BOXES_INSIDE_H
#define PCOPS_COMMON_BOXES_INSIDE_H

#include "common/boxes/box.h"
#include "common/clouds.h"
#include "pcops/box_points.h"

// A frame is a box made ready for points: its centre, heading, limits and sizes.
enum {
  FRAME_CENTRE = 0,
  FRAME_COS = 3,
  FRAME_SIN,
  FRAME_LIMIT,
  FRAME_SIZE = FRAME_LIMIT + 3,
  FRAME_FIELDS = FRAME_SIZE + 4,
};

PCOPS_GENERIC void make_frame(real* frame, const pcops_scenes* s, int64_t row) {
  const pcops_box_format format = {s->dtype, BOX_FIELDS, false};
  double box[BOX_FIELDS];
  const bool sound = read_box(format, s->boxes.data, row, box);
  const wide_pair turn = heading(wide_of(box[BOX_YAW]));
  frame[FRAME_COS] = (real)wide_first(turn.x);
  frame[FRAME_SIN] = (real)wide_first(turn.y);
  for (int axis = 0; axis < 3; axis++) {
    const double limit = sound ? box[BOX_DX + axis] / 2 + (axis < 2 ? s->margin : 0) : -1;
    // Rounded up, so that a float is below it exactly if it is below the limit itself.
    const real rounded = (real)limit;
    frame[FRAME_LIMIT + axis] = rounded < limit ? nextafterf((float)rounded, INFINITY) : rounded;
    frame[FRAME_CENTRE + axis] = (real)box[BOX_X + axis];
    frame[FRAME_SIZE + axis] = (real)box[BOX_DX + axis];
  }
}

// Stores the point's place in the frame, and returns whether it is inside.
PCOPS_GENERIC bool frame_holds(const real* frame, const real* point, real* local) {
  const real dx = point[0] - frame[FRAME_CENTRE], dy = point[1] - frame[FRAME_CENTRE + 1];
  local[0] = real_product(dx, frame[FRAME_COS]) + real_product(dy, frame[FRAME_SIN]);
  local[1] = real_product(dy, frame[FRAME_COS]) - real_product(dx, frame[FRAME_SIN]);
  local[2] = point[2] - frame[FRAME_CENTRE + 2];
  return real_abs(local[0]) < frame[FRAME_LIMIT] && real_abs(local[1]) < frame[FRAME_LIMIT + 1] &&
         real_abs(local[2]) <= frame[FRAME_LIMIT + 2];
}

// The cell of a point that is inside. One on a face or in the margin joins the nearest cell.
PCOPS_GENERIC int32_t frame_cell(const real* frame, const real* point, const int64_t* cells) {
  real local[3];
  frame_holds(frame, point, local);
  int32_t cell = 0;
  for (int axis = 0; axis < 3; axis++) {
    const int32_t count = (int32_t)cells[axis];
    const real size = frame[FRAME_SIZE + axis];
    const real place = (local[axis] + real_product(size, (real)0.5)) / (size / (real)count);
    cell = cell * count + (place >= (real)count ? count - 1 : place > 0 ? (int32_t)place : 0);
  }
  return cell;
}

PCOPS_INLINE int64_t roi_cells(const pcops_roi_pool_args* a) {
  return a->cells[0] * a->cells[1] * a->cells[2];
}

// How many boxes a point's row of the mask has.
PCOPS_INLINE int64_t mask_width(const pcops_scenes* s) {
  return clouds_are_packed(&s->boxes) ? s->boxes.rows : s->boxes.size;
}

// Whether a later point's `value` takes the place of the maximum so far.
PCOPS_GENERIC bool roi_beats(real value, real best, int32_t winner) {
  return winner < 0 || (!(value <= best) && !isnan(best));
}

// What a point gets of the gradient of one channel of its `cell`, which counts through all boxes.
PCOPS_GENERIC real roi_gradient(const real* grad, const pcops_roi_pool_args* a, int64_t cell,
                                int64_t channel, int64_t point) {
  const int64_t at = cell * a->channels + channel;
  return a->mean ? grad[at] / (real)a->lists[cell] : a->winners[at] == point ? grad[at] : 0;
}

#endif
