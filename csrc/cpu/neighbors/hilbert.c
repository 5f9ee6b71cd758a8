// Orders each cloud's points along the Hilbert curve, by a radix sort.
//
// Variants: f32 f64
#include "common/neighbors/hilbert.h"
#include "cpu/base/parallel.h"
#include "cpu/neighbors/index.h"

enum { AXIS_BITS = 10, PASSES = 3, BLOCK = 64, CROWDED_CELL = 2 * LEAF_POINTS, MAX_DEPTH = 16 };

typedef struct {
  uint32_t key;
  int32_t index;
} item;

typedef struct {
  const real* data;
  int64_t dim;
} cloud;

// Coordinates are halved, so that no difference of two overflows.
typedef struct {
  real low[3], high[3];
} box;

// The side of the cube that holds the box.
static real extent_of(box around) {
  real extent = 0;
  for (int axis = 0; axis < 3; axis++) {
    const real side = around.high[axis] - around.low[axis];
    if (side > extent) extent = side;
  }
  return extent;
}

// Reads BLOCK points, of which those from `count` on repeat the last.
static void read_block(cloud from, const int32_t* order, int64_t count, real at[3][BLOCK]) {
  for (int i = 0; i < BLOCK; i++) {
    const point p = load_point(from.data + order[pcops_min(i, count - 1)] * from.dim, from.dim);
    at[0][i] = p.x / 2;
    at[1][i] = p.y / 2;
    at[2][i] = p.z / 2;
  }
}

static box enclose(cloud from, const int32_t* order, int64_t count) {
  vreal low[3], high[3];
  for (int axis = 0; axis < 3; axis++) high[axis] = -(low[axis] = vsplat(INFINITY));
  for (int64_t begin = 0; begin < count; begin += BLOCK) {
    real at[3][BLOCK];
    read_block(from, order + begin, count - begin, at);
    for (int axis = 0; axis < 3; axis++) {
      for (int i = 0; i < BLOCK; i += LANES) {
        low[axis] = vmin(low[axis], vload(at[axis] + i));
        high[axis] = vmax(high[axis], vload(at[axis] + i));
      }
    }
  }
  box around;
  for (int axis = 0; axis < 3; axis++) {
    around.low[axis] = vlowest(low[axis]);
    around.high[axis] = vhighest(high[axis]);
  }
  return around;
}

// Turns coordinates into cells, in place.
static void place_on_grid(real at[3][BLOCK], box around) {
  const real side = 1 << AXIS_BITS, scale = side / extent_of(around);
  for (int axis = 0; axis < 3; axis++) {
    for (int i = 0; i < BLOCK; i += LANES) {
      vstore(at[axis] + i,
             vmin((vload(at[axis] + i) - around.low[axis]) * scale, vsplat(side - 1)));
    }
  }
}

static void assign_keys(cloud from, const int32_t* order, int64_t count, box around, int key_bits,
                        item* items) {
  for (int64_t begin = 0; begin < count; begin += BLOCK) {
    real at[3][BLOCK];
    uint32_t keys[BLOCK];
    read_block(from, order + begin, count - begin, at);
    place_on_grid(at, around);
    for (int i = 0; i < BLOCK; i++) {
      uint32_t x = (int32_t)at[0][i], y = (int32_t)at[1][i], z = (int32_t)at[2][i];
      pcops_hilbert_digits(&x, &y, &z, AXIS_BITS);
      keys[i] = pcops_interleave(x, y, z) >> (3 * AXIS_BITS - key_bits);
    }
    for (int64_t i = 0; i < pcops_min(BLOCK, count - begin); i++) {
      items[begin + i] = (item){keys[i], order[begin + i]};
    }
  }
}

// Stable. The passes are odd in number, so the result is in `to`.
static void radix_sort(item* from, item* to, int64_t count, int digit_bits) {
  const uint32_t mask = (1U << digit_bits) - 1;
  uint32_t next[PASSES][1 << AXIS_BITS];
  for (int pass = 0; pass < PASSES; pass++) memset(next[pass], 0, sizeof(uint32_t) << digit_bits);
  for (int64_t i = 0; i < count; i++) {
    for (int pass = 0; pass < PASSES; pass++) next[pass][from[i].key >> pass * digit_bits & mask]++;
  }
  for (int pass = 0; pass < PASSES; pass++) {
    for (uint32_t digit = 0, sum = 0; digit <= mask; digit++) {
      const uint32_t size = next[pass][digit];
      next[pass][digit] = sum;
      sum += size;
    }
    for (int64_t i = 0; i < count; i++) {
      to[next[pass][from[i].key >> pass * digit_bits & mask]++] = from[i];
    }
    item* const spent = from;
    from = to;
    to = spent;
  }
}

static void sort_along_curve(cloud from, int32_t* order, int64_t count, item* items, item* sorted,
                             int depth);

// A crowded cell is sorted again within its own cube, so that outliers and far-apart clusters cost
// one more round rather than the whole resolution.
static void sort_by_key(cloud from, int32_t* order, int64_t count, item* items, item* sorted,
                        int digit_bits, int depth) {
  radix_sort(items, sorted, count, digit_bits);
  for (int64_t i = 0; i < count; i++) order[i] = sorted[i].index;
  if (depth == MAX_DEPTH) return;
  for (int64_t begin = 0; begin + CROWDED_CELL < count; begin++) {
    int64_t end = begin + CROWDED_CELL;
    if (sorted[end].key != sorted[begin].key) continue;
    while (end < count && sorted[end].key == sorted[begin].key) end++;
    sort_along_curve(from, order + begin, end - begin, items + begin, sorted + begin, depth + 1);
    begin = end - 1;
  }
}

static void sort_along_curve(cloud from, int32_t* order, int64_t count, item* items, item* sorted,
                             int depth) {
  const box around = enclose(from, order, count);
  if (extent_of(around) == 0) return;
  const int digit_bits = (int)pcops_clamp(60 - __builtin_clzll((uint64_t)count), 3, AXIS_BITS);
  assign_keys(from, order, count, around, PASSES * digit_bits, items);
  sort_by_key(from, order, count, items, sorted, digit_bits, depth);
}

enum { MAX_PARTS = 16, PART_POINTS = 8192, PROBES = 1024 };

// One cloud, sorted by several threads. Each finds the keys of a run of points, and then picks out
// and sorts one range of keys.
typedef struct {
  cloud from;
  int32_t* order;
  int64_t count, parts;
  item* items;  // (3, count)
  box around, boxes[MAX_PARTS];
  uint32_t cuts[MAX_PARTS + 1];
} shared_sort;

static void enclose_parts(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  shared_sort* s = state;
  for (int64_t part = begin; part < end; part++) {
    const int64_t first = s->count * part / s->parts, last = s->count * (part + 1) / s->parts;
    s->boxes[part] = enclose(s->from, s->order + first, last - first);
  }
}

static void assign_some_keys(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const shared_sort* s = state;
  assign_keys(s->from, s->order + begin, end - begin, s->around, PASSES * AXIS_BITS,
              s->items + begin);
}

static void sort_parts(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const shared_sort* s = state;
  for (int64_t part = begin; part < end; part++) {
    const uint32_t low = s->cuts[part], span = s->cuts[part + 1] - low;
    const item* all = s->items;
    uint32_t first = 0, count = 0;
    for (int64_t i = 0; i < s->count; i++) {
      first += all[i].key < low;
      count += all[i].key - low < span;
    }
    item* own = s->items + s->count + first;
    for (uint32_t found = 0; found < count; all++) {
      own[found] = *all;
      found += all->key - low < span;
    }
    sort_by_key(s->from, s->order + first, count, own, own + s->count, AXIS_BITS, 0);
  }
}

static void sort_with_threads(const pcops_context* ctx, shared_sort s) {
  pcops_parallel(ctx, s.parts, 1, enclose_parts, &s);
  s.around = s.boxes[0];
  for (int64_t part = 1; part < s.parts; part++) {
    for (int axis = 0; axis < 3; axis++) {
      const real low = s.boxes[part].low[axis], high = s.boxes[part].high[axis];
      if (low < s.around.low[axis]) s.around.low[axis] = low;
      if (high > s.around.high[axis]) s.around.high[axis] = high;
    }
  }
  if (extent_of(s.around) == 0) return;
  pcops_parallel(ctx, s.count, PART_POINTS, assign_some_keys, &s);
  item probes[PROBES], sorted[PROBES];
  for (int64_t i = 0; i < PROBES; i++) probes[i] = s.items[s.count * i / PROBES];
  radix_sort(probes, sorted, PROBES, AXIS_BITS);
  for (int64_t part = 1; part < s.parts; part++) s.cuts[part] = sorted[PROBES * part / s.parts].key;
  s.cuts[s.parts] = UINT32_MAX;
  pcops_parallel(ctx, s.parts, 1, sort_parts, &s);
}

typedef struct {
  pcops_clouds clouds;
  int64_t dim, rows;
  int threads;
  pcops_fault_flag fault;
  item* items;     // 2 for each row, or NULL to leave the points in their order
  bool by_worker;  // `items` is (workers, 2, size) instead, which is less
  cloud_order result;
} job;

// How many threads share the sort of a cloud. That gains less than its threads, so it pays only for
// a cloud that holds much of the batch.
static int64_t sorting_threads(const job* work, int64_t rows) {
  const int64_t parts = pcops_min(pcops_min(work->threads, rows / PART_POINTS), MAX_PARTS);
  const bool shared = 4 * rows > 3 * work->rows || (parts >= 8 && 5 * rows >= 2 * work->rows);
  return shared && parts >= 2 ? parts : 1;
}

static void order_range(void* state, int64_t begin, int64_t end, int worker) {
  const job* work = state;
  const int64_t dim = work->dim;
  for (int64_t b = begin; b < end; b++) {
    const cloud from = {CLOUD_POINTS(real, &work->clouds, b, dim), dim};
    const int64_t length = cloud_length(&work->clouds, b, work->fault);
    const int64_t first = cloud_first_row(&work->clouds, b), rows = cloud_rows(&work->clouds, b);
    int32_t* order = work->result.order + first;
    int32_t usable = 0;
    for (int64_t i = 0, last = rows; i < rows; i++) {
      order[i < length && all_finite(from.data + i * dim, dim) ? usable++ : --last] = (int32_t)i;
    }
    work->result.usable[b] = usable;
    if (work->items && usable > LEAF_POINTS && sorting_threads(work, rows) == 1) {
      item* items = work->items + 2 * (work->by_worker ? work->clouds.size * worker : first);
      sort_along_curve(from, order, usable, items, items + rows, 0);
    }
  }
}

pcops_status PCOPS_VARIANT(pcops_order_clouds)(pcops_context* ctx, const pcops_clouds* clouds,
                                               int64_t batch, int64_t dim, bool along_curve,
                                               cloud_order* result) {
  const int64_t rows = clouds_rows(clouds, batch), size = clouds->size;
  job work = {
      .clouds = *clouds, .dim = dim, .rows = rows, .threads = ctx->threads, .fault = ctx->fault};
  PCOPS_TRY_ALLOCATE(ctx, result->usable, batch + rows);
  result->order = result->usable + batch;
  work.result = *result;
  const bool shared = along_curve && sorting_threads(&work, size) > 1;
  if (along_curve) {
    work.by_worker = ctx->threads * size < rows;
    const int64_t alone = 2 * (work.by_worker ? ctx->threads * size : rows);
    PCOPS_TRY_ALLOCATE(ctx, work.items, pcops_max(alone, shared ? 3 * size : 0));
  }
  pcops_parallel(ctx, batch, 1024 / pcops_max(size, 1), order_range, &work);
  for (int64_t b = 0; shared && b < batch; b++) {
    const int64_t parts = sorting_threads(&work, cloud_rows(clouds, b));
    if (parts == 1 || result->usable[b] <= LEAF_POINTS) continue;
    sort_with_threads(ctx, (shared_sort){.from = {CLOUD_POINTS(real, clouds, b, dim), dim},
                                         .order = result->order + cloud_first_row(clouds, b),
                                         .count = result->usable[b],
                                         .parts = parts,
                                         .items = work.items});
  }
  return PCOPS_OK;
}
