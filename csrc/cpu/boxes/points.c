// Points in boxes, tested a vector at a time from a copy with one array for each axis.
//
// Variants: f32 f64
#include "common/boxes/inside.h"
#include "cpu/base/pages.h"
#include "cpu/base/parallel.h"

enum { CHUNK_POINTS = 1024, CHUNK_TESTS = 1 << 17 };

typedef struct job job;
typedef void (*member_visitor)(const job* work, int64_t b, int64_t box, int64_t row);

struct job {
  const pcops_context* ctx;
  const pcops_scenes* scenes;
  const void* args;
  real *axes[3], *frames;
};

static const real* point_at(const job* work, int64_t row) {
  return (const real*)work->scenes->points.data + 3 * row;
}

// The index by which the caller knows `row` of cloud `b`.
static int64_t index_of(const pcops_clouds* clouds, int64_t b, int64_t row) {
  return row - cloud_first_row(clouds, b) + cloud_first_index(clouds, b);
}

static int64_t end_of_points(const job* work, int64_t b) {
  const pcops_clouds* points = &work->scenes->points;
  return cloud_first_row(points, b) + cloud_length(points, b, work->ctx->fault);
}

static void split_axes(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job* work = state;
  for (int64_t row = begin; row < end; row++) {
    for (int axis = 0; axis < 3; axis++) work->axes[axis][row] = point_at(work, row)[axis];
  }
}

// Runs `body` over the points or, if `by_box`, over the boxes.
static pcops_status run(pcops_context* ctx, const pcops_scenes* s, const void* args, bool by_box,
                        pcops_body body) {
  const int64_t points = clouds_rows(&s->points, s->batch),
                boxes = clouds_rows(&s->boxes, s->batch);
  job work = {.ctx = ctx, .scenes = s, .args = args};
  PCOPS_TRY_ALLOCATE(ctx, work.frames, boxes * FRAME_FIELDS + 3 * (points + LANES));
  for (int64_t box = 0; box < boxes; box++) make_frame(work.frames + box * FRAME_FIELDS, s, box);
  for (int axis = 0; axis < 3; axis++) {
    work.axes[axis] = work.frames + boxes * FRAME_FIELDS + axis * (points + LANES);
    vstore(work.axes[axis] + points, vsplat(0));
  }
  pcops_parallel(ctx, points, 16 * CHUNK_POINTS, split_axes, &work);
  const int64_t grain = by_box ? CHUNK_TESTS / (s->points.size + 1024) : CHUNK_POINTS;
  pcops_parallel(ctx, by_box ? boxes : points, grain, body, &work);
  return PCOPS_OK;
}

// A bit for each of the next rows from `first`, up to 64 and before `end`, that `box` holds. This
// is frame_holds on vectors.
PCOPS_INLINE uint64_t members(const job* work, int64_t box, int64_t first, int64_t end) {
  const real* frame = work->frames + box * FRAME_FIELDS;
  const real c = frame[FRAME_COS], s = frame[FRAME_SIN], *limit = frame + FRAME_LIMIT;
  const int64_t count = pcops_min(end - first, 64);
  uint64_t bits = 0;
  for (int64_t i = 0; i < count; i += LANES) {
    const vreal dx = vload(work->axes[0] + first + i) - frame[FRAME_CENTRE];
    const vreal dy = vload(work->axes[1] + first + i) - frame[FRAME_CENTRE + 1];
    const vreal dz = vload(work->axes[2] + first + i) - frame[FRAME_CENTRE + 2];
    const vmask inside = vlt(vabs(dx * c + dy * s), vsplat(limit[0])) &
                         vlt(vabs(dy * c - dx * s), vsplat(limit[1])) &
                         vle(vabs(dz), vsplat(limit[2]));
    bits |= (uint64_t)vbits(inside) << i;
  }
  return bits & ~(uint64_t)0 >> (64 - count);
}

PCOPS_INLINE void visit_box(const job* work, int64_t b, int64_t box, int64_t begin, int64_t end,
                            member_visitor visit) {
  for (int64_t first = begin; first < end; first += 64) {
    for (uint64_t bits = members(work, box, first, end); bits; bits &= bits - 1) {
      visit(work, b, box, first + __builtin_ctzll(bits));
    }
  }
}

// Visits each of the rows from `begin` to `end` with each box that holds it, lowest box first.
PCOPS_INLINE void visit_points(const job* work, int64_t begin, int64_t end, member_visitor visit) {
  const pcops_scenes* s = work->scenes;
  for (int64_t b = cloud_of_row(&s->points, s->batch, begin); begin < end; b++) {
    const int64_t last = pcops_min(end_of_points(work, b), end);
    for (int64_t box = cloud_first_row(&s->boxes, b); box < cloud_first_row(&s->boxes, b + 1);
         box++) {
      visit_box(work, b, box, begin, last, visit);
    }
    begin = cloud_first_row(&s->points, b + 1);
  }
}

static void mark_point(const job* work, int64_t b, int64_t box, int64_t row) {
  const pcops_points_in_boxes_args* a = work->args;
  const int64_t index = index_of(&a->scenes.boxes, b, box);
  if (a->mask) {
    a->mask[row * mask_width(&a->scenes) + index] = true;
  } else if (a->first[row] < 0) {
    a->first[row] = index;
  }
}

static void mark_points(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const pcops_points_in_boxes_args* a = ((const job*)state)->args;
  const int64_t width = mask_width(&a->scenes);
  if (a->mask) {
    memset(a->mask + begin * width, 0, (end - begin) * width);
  } else {
    memset(a->first + begin, 0xff, (end - begin) * sizeof *a->first);
  }
  visit_points(state, begin, end, mark_point);
}

pcops_status PCOPS_VARIANT(pcops_points_in_boxes)(pcops_context* ctx,
                                                  const pcops_points_in_boxes_args* a) {
  return run(ctx, &a->scenes, a, false, mark_points);
}

static void query_boxes(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job* work = state;
  const pcops_box_query_args* a = work->args;
  const pcops_clouds* points = &a->scenes.points;
  for (int64_t box = begin; box < end; box++) {
    const int64_t b = cloud_of_row(&a->scenes.boxes, a->scenes.batch, box);
    const int64_t last = end_of_points(work, b), k = a->k;
    int64_t *out = a->out + box * k, found = 0;
    for (int64_t first = cloud_first_row(points, b); first < last && found < k; first += 64) {
      for (uint64_t bits = members(work, box, first, last); bits && found < k; bits &= bits - 1) {
        out[found++] = index_of(points, b, first + __builtin_ctzll(bits));
      }
    }
    for (int64_t i = found; i < k; i++) out[i] = a->repeat && found > 0 ? out[i - found] : -1;
  }
}

pcops_status PCOPS_VARIANT(pcops_box_query)(pcops_context* ctx, const pcops_box_query_args* a) {
  return run(ctx, &a->scenes, a, true, query_boxes);
}

// The cell, counted through all boxes, in which `box` holds `row`.
static int64_t cell_of(const job* work, int64_t box, int64_t row) {
  const pcops_roi_pool_args* a = work->args;
  return box * roi_cells(a) +
         frame_cell(work->frames + box * FRAME_FIELDS, point_at(work, row), a->cells);
}

static void pool_point(const job* work, int64_t b, int64_t box, int64_t row) {
  const pcops_roi_pool_args* a = work->args;
  const int64_t cell = cell_of(work, box, row), channels = a->channels;
  const int32_t index = (int32_t)index_of(&a->scenes.points, b, row);
  int32_t* list = a->lists + cell * (1 + a->max_points);
  if (a->max_points > 0 && list[0] == a->max_points) return;
  list[0]++;
  if (a->max_points > 0) list[list[0]] = index;
  const real* restrict from = (const real*)a->feats + row * channels;
  real* restrict to = (real*)a->pooled + cell * channels;
  if (a->mean) {
    for (int64_t c = 0; c < channels; c++) to[c] += from[c];
    return;
  }
  int32_t* restrict winners = a->winners + cell * channels;
  for (int64_t c = 0; c < channels; c++) {
    const bool beats = roi_beats(from[c], to[c], winners[c]);
    to[c] = beats ? from[c] : to[c];
    winners[c] = beats ? index : winners[c];
  }
}

static void pool_boxes(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job* work = state;
  const pcops_roi_pool_args* a = work->args;
  const int64_t cells = roi_cells(a), values = cells * a->channels, width = 1 + a->max_points;
  for (int64_t box = begin; box < end; box++) {
    const int64_t b = cloud_of_row(&a->scenes.boxes, a->scenes.batch, box);
    int32_t* lists = a->lists + box * cells * width;
    for (int64_t cell = 0; cell < cells; cell++) lists[cell * width] = 0;
    real* pooled = (real*)a->pooled + box * values;
    for (int64_t i = 0; i < values; i++) pooled[i] = 0;
    for (int64_t i = 0; !a->mean && i < values; i++) a->winners[box * values + i] = -1;
    visit_box(work, b, box, cloud_first_row(&a->scenes.points, b), end_of_points(work, b),
              pool_point);
    for (int64_t cell = 0; a->mean && cell < cells; cell++) {
      const real count = (real)lists[cell * width];
      for (int64_t c = 0; count > 1 && c < a->channels; c++)
        pooled[cell * a->channels + c] /= count;
    }
  }
}

pcops_status PCOPS_VARIANT(pcops_roi_pool)(pcops_context* ctx, const pcops_roi_pool_args* a) {
  const int64_t values =
      clouds_rows(&a->scenes.boxes, a->scenes.batch) * roi_cells(a) * a->channels;
  pcops_prefer_huge_pages(a->pooled, values * (int64_t)sizeof(real));
  if (!a->mean) pcops_prefer_huge_pages(a->winners, values * (int64_t)sizeof(int32_t));
  return run(ctx, &a->scenes, a, true, pool_boxes);
}

static void unpool_point(const job* work, int64_t b, int64_t box, int64_t row) {
  const pcops_roi_pool_args a = *(const pcops_roi_pool_args*)work->args;
  const int64_t cell = cell_of(work, box, row), index = index_of(&a.scenes.points, b, row);
  real* restrict to = (real*)a.feats + row * a.channels;
  for (int64_t c = 0; c < a.channels; c++) to[c] += roi_gradient(a.pooled, &a, cell, c, index);
}

static void unpool_points(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const pcops_roi_pool_args* a = ((const job*)state)->args;
  memset((real*)a->feats + begin * a->channels, 0, (end - begin) * a->channels * sizeof(real));
  visit_points(state, begin, end, unpool_point);
}

pcops_status PCOPS_VARIANT(pcops_roi_pool_backward)(pcops_context* ctx,
                                                    const pcops_roi_pool_args* a) {
  return run(ctx, &a->scenes, a, false, unpool_points);
}
