// Box overlap and its gradient. Threads share out one operand's rows, so sums have a fixed order.
//
// Variants: f64
#include "cpu/base/pages.h"
#include "cpu/base/parallel.h"
#include "cpu/boxes/pairs.h"

enum { CHUNK_PAIRS = 32768, CHUNK_ALIGNED = 512 };

typedef struct {
  const pcops_box_iou_args* args;
  iou_side side;
  circles others;
  double* sums;  // (rows, BOX_FIELDS) in the backward pass, else NULL
} job;

static int64_t place_of(const job* work, const pair_lanes* lanes, int lane) {
  return lanes->row[lane] * work->side.stride + lanes->column[lane] * work->side.other_stride;
}

static void store_overlaps(const job* work, const pair_lanes* lanes) {
  const pcops_box_iou_args* a = work->args;
  const wide values = box_overlap(lanes->a, lanes->b, a->normalize, NULL);
  for (int i = 0; i < lanes->count; i++) {
    store_element(a->out, a->format.dtype, place_of(work, lanes, i), values[i]);
  }
}

static void add_gradients(const job* work, const pair_lanes* lanes) {
  const pcops_box_iou_args* a = work->args;
  wide gradient[BOX_FIELDS];
  const wide values = box_overlap(lanes->a, lanes->b, a->normalize, gradient);
  for (int i = 0; i < lanes->count; i++) {
    if (values[i] == 0) continue;
    double upstream;
    load_element(&upstream, a->grad_out, a->format.dtype, place_of(work, lanes, i));
    double* sums = work->sums + lanes->row[i] * BOX_FIELDS;
    for (int field = 0; field < BOX_FIELDS; field++) sums[field] += upstream * gradient[field][i];
  }
}

static void flush(const job* work, pair_lanes* lanes) {
  (work->sums ? add_gradients : store_overlaps)(work, lanes);
  lanes->count = 0;
}

PCOPS_INLINE void visit(const job* work, pair_lanes* lanes, const double* box, int64_t row,
                        int64_t column) {
  double other[BOX_FIELDS];
  read_box(work->args->format, work->side.other_boxes, column, other);
  lanes->row[lanes->count] = row;
  lanes->column[lanes->count] = column;
  if (add_pair(lanes, box, other)) flush(work, lanes);
}

static void walk_rows(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job* work = state;
  const pcops_box_iou_args* a = work->args;
  const int64_t others = work->side.others, row_bytes = others * pcops_dtype_size(a->format.dtype);
  if (work->sums) {
    memset(work->sums + begin * BOX_FIELDS, 0, (end - begin) * BOX_FIELDS * sizeof(double));
  } else if (!a->aligned) {
    memset((char*)a->out + begin * row_bytes, 0, (end - begin) * row_bytes);
  }
  pair_lanes lanes = {0};
  for (int64_t row = begin; row < end; row++) {
    double box[BOX_FIELDS];
    read_box(a->format, work->side.boxes, row, box);
    if (a->aligned) {
      visit(work, &lanes, box, row, row);
      continue;
    }
    const double radius = box_radius(box);
    for (int64_t first = 0; first < others; first += 64) {
      uint64_t near = meeting_circles(work->others, first, others, box, radius);
      for (; near; near &= near - 1) visit(work, &lanes, box, row, first + __builtin_ctzll(near));
    }
  }
  if (lanes.count > 0) flush(work, &lanes);
  for (int64_t row = begin; work->sums && row < end; row++) {
    store_box_gradient(a->format, work->side.grad, row, work->sums + row * BOX_FIELDS);
  }
}

static pcops_status walk(pcops_context* ctx, job* work) {
  const pcops_box_iou_args* a = work->args;
  const int64_t others = work->side.others;
  if (!a->aligned) PCOPS_TRY(allocate_circles(ctx, &work->others, others));
  for (int64_t i = 0; !a->aligned && i < others; i++) {
    double box[BOX_FIELDS];
    read_box(a->format, work->side.other_boxes, i, box);
    set_circle(work->others, i, box);
  }
  const int64_t grain = a->aligned ? CHUNK_ALIGNED : CHUNK_PAIRS / (others + 16);
  pcops_parallel(ctx, work->side.count, grain, walk_rows, work);
  return PCOPS_OK;
}

pcops_status PCOPS_VARIANT(pcops_box_iou)(pcops_context* ctx, const pcops_box_iou_args* a) {
  if (!a->aligned) pcops_prefer_huge_pages(a->out, a->n * a->m * pcops_dtype_size(a->format.dtype));
  return walk(ctx, &(job){.args = a, .side = iou_side_of(a, false)});
}

pcops_status PCOPS_VARIANT(pcops_box_iou_backward)(pcops_context* ctx,
                                                   const pcops_box_iou_args* a) {
  for (int second = 0; second < 2; second++) {
    job work = {.args = a, .side = iou_side_of(a, second)};
    if (!work.side.grad) continue;
    PCOPS_TRY_ALLOCATE(ctx, work.sums, work.side.count * BOX_FIELDS);
    PCOPS_TRY(walk(ctx, &work));
  }
  return PCOPS_OK;
}
