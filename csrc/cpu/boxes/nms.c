// Non-maximum suppression, a batch of boxes at a time: all threads test them against the boxes kept
// so far, and one then settles the survivors among themselves.
//
// Variants: f64
#include "cpu/base/parallel.h"
#include "cpu/boxes/pairs.h"

enum { BATCH = 256, CHUNK_PAIRS = 16384 };

typedef struct {
  const pcops_box_nms_args* args;
  circles kept;
  int64_t count;        // of the boxes kept before this batch
  int64_t rows[BATCH];  // -1 once suppressed
} job;

static bool any_suppresses(const pcops_box_nms_args* a, pair_lanes* lanes) {
  const wide values = box_overlap(lanes->a, lanes->b, true, NULL);
  bool any = false;
  for (int i = 0; i < lanes->count; i++) any |= nms_suppresses(a, values[i]);
  lanes->count = 0;
  return any;
}

// Whether one of the kept boxes from `begin` to `end` suppresses `row`.
static bool is_suppressed(const job* work, pair_lanes* lanes, int64_t row, int64_t begin,
                          int64_t end) {
  const pcops_box_nms_args* a = work->args;
  double box[BOX_FIELDS], better[BOX_FIELDS];
  read_box(a->format, a->boxes, row, box);
  const double radius = box_radius(box);
  for (int64_t first = begin; first < end; first += 64) {
    uint64_t near = meeting_circles(work->kept, first, end, box, radius);
    for (; near; near &= near - 1) {
      const int64_t other = a->keep[first + __builtin_ctzll(near)];
      if (!nms_same_group(a, row, other)) continue;
      read_box(a->format, a->boxes, other, better);
      if (add_pair(lanes, better, box) && any_suppresses(a, lanes)) return true;
    }
  }
  return lanes->count > 0 && any_suppresses(a, lanes);
}

static void test_against_kept(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  job* work = state;
  pair_lanes lanes = {0};
  for (int64_t i = begin; i < end; i++) {
    const int64_t row = work->rows[i];
    if (row >= 0 && is_suppressed(work, &lanes, row, 0, work->count)) work->rows[i] = -1;
  }
}

pcops_status PCOPS_VARIANT(pcops_box_nms)(pcops_context* ctx, const pcops_box_nms_args* a) {
  job work = {.args = a};
  PCOPS_TRY(allocate_circles(ctx, &work.kept, pcops_min(a->n, a->max_keep)));
  pair_lanes lanes = {0};
  int64_t count = 0;
  for (int64_t first = 0; first < a->n && count < a->max_keep; first += BATCH) {
    const int64_t size = pcops_min(a->n - first, BATCH);
    for (int64_t i = 0; i < size; i++) work.rows[i] = nms_row(a, first + i, ctx->fault);
    work.count = count;
    pcops_parallel(ctx, size, CHUNK_PAIRS / (count + 1), test_against_kept, &work);
    for (int64_t i = 0; i < size && count < a->max_keep; i++) {
      const int64_t row = work.rows[i];
      if (row < 0 || is_suppressed(&work, &lanes, row, work.count, count)) continue;
      double box[BOX_FIELDS];
      read_box(a->format, a->boxes, row, box);
      set_circle(work.kept, count, box);
      a->keep[count++] = row;
    }
  }
  *a->count = count;
  for (int64_t i = count; i < a->max_keep; i++) a->keep[i] = -1;
  return PCOPS_OK;
}
