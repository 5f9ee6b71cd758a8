// Builds the leaves and boxes of the spatial index, from points that are already in order.
//
// Variants: f32 f64
#include "cpu/neighbors/index.h"

#include "cpu/base/parallel.h"

enum { NODE_POINTS = NODE_CHILDREN * LEAF_POINTS };

typedef struct {
  pcops_clouds clouds;
  int64_t batch, dim;
  cloud_order order;
  spatial_index* each;
} job;

static void set_empty(node* parent, int child) {
  for (int axis = 0; axis < 3; axis++) {
    parent->low[axis][child] = INFINITY;
    parent->high[axis][child] = -INFINITY;
  }
  parent->first[child] = PCOPS_NO_POINT;
}

// Bounds `count` boxes, given axis by axis; NaN is passed over.
PCOPS_INLINE void set_child(node* parent, int child, const real* lows, const real* highs,
                            const int32_t* firsts, ptrdiff_t count) {
  for (int axis = 0; axis < 3; axis++) {
    vreal low = vsplat(INFINITY), high = -low;
    for (int i = 0; i < count; i += LANES) {
      low = vmin(vload(lows + axis * count + i), low);
      high = vmax(vload(highs + axis * count + i), high);
    }
    parent->low[axis][child] = vlowest(low);
    parent->high[axis][child] = vhighest(high);
  }
  int32_t first = PCOPS_NO_POINT;
  for (int i = 0; i < count; i++) first = firsts[i] < first ? firsts[i] : first;
  parent->first[child] = first;
}

static void fill_leaf(leaf* to, const real* data, int64_t dim, const int32_t* order,
                      int64_t count) {
  for (int i = 0; i < LEAF_POINTS; i++) {
    const point p = i < count ? load_point(data + order[i] * dim, dim) : (point){NAN, NAN, NAN};
    to->at[0][i] = p.x;
    to->at[1][i] = p.y;
    to->at[2][i] = p.z;
    to->index[i] = i < count ? order[i] : PCOPS_NO_POINT;
  }
}

// A task is one node of level 0, with its leaves.
static void fill_lowest_nodes(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job* work = state;
  for (int64_t task = begin; task < end; task++) {
    const int64_t b = cloud_of_tile(&work->clouds, work->batch, task, NODE_POINTS);
    const int64_t i = task - cloud_first_tile(&work->clouds, b, NODE_POINTS);
    const spatial_index* index = work->each + b;
    if (i >= index->level_start[1]) continue;
    const real* data = CLOUD_POINTS(real, &work->clouds, b, work->dim);
    node* parent = (node*)index->nodes + i;
    for (int child = 0; child < NODE_CHILDREN; child++) {
      const int64_t place = i * NODE_CHILDREN + child, start = place * LEAF_POINTS;
      if (start >= work->order.usable[b]) {
        set_empty(parent, child);
        continue;
      }
      leaf* to = (leaf*)index->leaves + place;
      fill_leaf(to, data, work->dim, work->order.order + cloud_first_row(&work->clouds, b) + start,
                work->order.usable[b] - start);
      set_child(parent, child, (const real*)to->at, (const real*)to->at, to->index, LEAF_POINTS);
    }
  }
}

static void fill_upper_nodes(const spatial_index* index) {
  node* nodes = (node*)index->nodes;
  for (int level = 1; level < index->levels; level++) {
    const int64_t below = index->level_start[level - 1], start = index->level_start[level];
    for (int64_t i = 0; i < pcops_round_up(start - below, NODE_CHILDREN); i++) {
      node* parent = nodes + start + i / NODE_CHILDREN;
      const int child = (int)(i % NODE_CHILDREN);
      if (below + i >= start) {
        set_empty(parent, child);
        continue;
      }
      const node* from = nodes + below + i;
      set_child(parent, child, (const real*)from->low, (const real*)from->high, from->first,
                NODE_CHILDREN);
    }
  }
}

static spatial_index plan_levels(int64_t size) {
  spatial_index index = {.leaf_count = pcops_max(pcops_ceil_div(size, LEAF_POINTS), 1)};
  int64_t width = index.leaf_count;
  do {
    width = pcops_ceil_div(width, NODE_CHILDREN);
    index.node_count += width;
    index.level_start[++index.levels] = index.node_count;
  } while (width > 1);
  return index;
}

pcops_status PCOPS_VARIANT(pcops_index_clouds)(pcops_context* ctx, const pcops_clouds* clouds,
                                               int64_t batch, int64_t dim, cloud_order order,
                                               spatial_index* result) {
  job work = {.clouds = *clouds, .batch = batch, .dim = dim, .order = order};
  PCOPS_TRY_ALLOCATE(ctx, work.each, batch + 1);
  int64_t leaves = 0, nodes = 0;
  for (int64_t b = 0; b < batch; b++) {
    work.each[b] = plan_levels(cloud_rows(clouds, b));
    leaves += work.each[b].leaf_count;
    nodes += work.each[b].node_count;
  }
  work.each[batch] = (spatial_index){0};
  PCOPS_TRY_ALLOCATE(ctx, work.each->leaves, leaves);
  PCOPS_TRY_ALLOCATE(ctx, work.each->nodes, nodes);
  for (spatial_index* index = work.each; index < work.each + batch; index++) {
    index[1].leaves = index->leaves + index->leaf_count;
    index[1].nodes = index->nodes + index->node_count;
  }
  pcops_parallel(ctx, clouds_tiles(clouds, batch, NODE_POINTS), 16, fill_lowest_nodes, &work);
  for (int64_t b = 0; b < batch; b++) fill_upper_nodes(work.each + b);
  *result = plan_levels(clouds->size);
  result->leaves = work.each->leaves;
  result->nodes = work.each->nodes;
  result->clouds = work.each;
  return PCOPS_OK;
}
