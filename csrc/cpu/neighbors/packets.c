// kNN for a small k, with one query to each vector lane.
// Queries that are close on the curve reach the same leaves, so a packet of them shares one walk
// and its mispredicted branches.
//
// Variants: f32 f64
#include "cpu/neighbors/packets.h"

#include "cpu/base/parallel.h"

typedef struct {
  const pcops_knn_args* args;
  const spatial_index* index;
  cloud_order queries;
} job;

// A neighbour for each lane.
typedef struct {
  vreal dist2;
  vint index;
} entries;

typedef struct {
  vreal at[3];
  entries best[PACKET_MAX_K];  // ascending
  real low[3], high[3], middle[3];
  int64_t k;
  const int64_t* level_start;
  const leaf* leaves;
  const node* nodes;
} packet;

PCOPS_INLINE vint splat_index(int32_t index) { return index + (vint){0}; }

PCOPS_INLINE vmask index_below(vint a, vint b) {
#ifdef __AVX512F__
  return BY_REAL(_mm512_cmplt_epi32_mask, _mm512_cmplt_epi64_mask)((__m512i)a, (__m512i)b);
#else
  return a < b;
#endif
}

PCOPS_INLINE vint select_index(vmask mask, vint a, vint b) {
  return (vint)vselect(mask, (vreal)a, (vreal)b);
}

PCOPS_INLINE vint lower_index(vint a, vint b) {
#if defined(__AVX512F__) && defined(PCOPS_TYPE_F32)
  return (vint)_mm512_min_epi32((__m512i)a, (__m512i)b);
#else
  return select_index(index_below(a, b), a, b);
#endif
}

PCOPS_INLINE vmask precede(entries a, entries b) {
  return vlt(a.dist2, b.dist2) | (veq(a.dist2, b.dist2) & index_below(a.index, b.index));
}

PCOPS_INLINE entries select_entries(vmask mask, entries a, entries b) {
  return (entries){vselect(mask, a.dist2, b.dist2), select_index(mask, a.index, b.index)};
}

PCOPS_INLINE void insert(entries* best, int64_t k, entries added) {
  entries kept = best[k - 1];
  vmask displaced = precede(added, kept);
  for (int64_t i = k - 1; i > 0; i--) {
    const entries before = best[i - 1];
    const vmask shifted = precede(added, before);
    best[i] = select_entries(shifted, before, select_entries(displaced, added, kept));
    kept = before;
    displaced = shifted;
  }
  best[0] = select_entries(displaced, added, kept);
}

PCOPS_INLINE vreal measure_point(const vreal at[3], const leaf* points, int i) {
  return vdist2(at[0] - points->at[0][i], at[1] - points->at[1][i], at[2] - points->at[2][i]);
}

PCOPS_INLINE void scan_for_one(packet* p, const leaf* points) {
  vreal distances[LEAF_POINTS], least = vsplat(INFINITY);
#pragma GCC unroll 8
  for (int i = 0; i < LEAF_POINTS; i++) {
    distances[i] = measure_point(p->at, points, i);
    least = vmin(distances[i], least);
  }
  entries nearest = {least, splat_index(PCOPS_NO_POINT)};
  if (!vbits(vle(nearest.dist2, p->best[0].dist2))) return;
#pragma GCC unroll 8
  for (int i = 0; i < LEAF_POINTS; i++) {
    const vint index = splat_index(points->index[i]);
    nearest.index = lower_index(
        select_index(veq(distances[i], nearest.dist2), index, splat_index(PCOPS_NO_POINT)),
        nearest.index);
  }
  insert(p->best, 1, nearest);
}

PCOPS_INLINE void scan_for_several(packet* p, const leaf* points) {
  const int64_t k = p->k;
  const vreal bound = p->best[k - 1].dist2;
  vreal distances[LEAF_POINTS];
  unsigned wanted = 0;
#pragma GCC unroll 8
  for (int i = LEAF_POINTS - 1; i >= 0; i--) {
    distances[i] = measure_point(p->at, points, i);
    wanted = 2 * wanted + (vbits(vle(distances[i], bound)) != 0);
  }
  for (; wanted; wanted &= wanted - 1) {
    const int i = __builtin_ctz(wanted);
    insert(p->best, k, (entries){distances[i], splat_index(points->index[i])});
  }
}

// Along one axis, between the spans from `low` to `high` and from `from` to `to`.
PCOPS_INLINE vreal gap(vreal low, vreal high, vreal from, vreal to) {
  return vmax(vmax(low - to, from - high), vsplat(0));
}

// Returns the children that are within reach of the packet's box, and stores the order in which to
// visit them: the nearer to the packet's middle, the lower.
PCOPS_INLINE unsigned survey(const packet* p, const node* boxes, real* turns) {
  const vreal max_dist2 = vsplat(vhighest(p->best[p->k - 1].dist2));
  unsigned near = 0;
  for (int i = 0; i < NODE_CHILDREN; i += LANES) {
    vreal apart[3], inner[3], outer[3];
    for (int axis = 0; axis < 3; axis++) {
      const vreal low = vload(boxes->low[axis] + i), high = vload(boxes->high[axis] + i);
      const vreal middle = vsplat(p->middle[axis]);
      apart[axis] = gap(low, high, vsplat(p->low[axis]), vsplat(p->high[axis]));
      inner[axis] = gap(low, high, middle, middle);
      outer[axis] = vmax(middle - low, high - middle);
    }
    near |= vbits(vle(vdist2(apart[0], apart[1], apart[2]), max_dist2)) << i;
    vstore(turns + i, vdist2(inner[0], inner[1], inner[2]) +
                          vdist2(outer[0], outer[1], outer[2]) * (real)0.02);
  }
  return near;
}

PCOPS_INLINE bool could_improve(const packet* p, const node* boxes, int child) {
  vreal apart[3];
  for (int axis = 0; axis < 3; axis++) {
    apart[axis] = gap(vsplat(boxes->low[axis][child]), vsplat(boxes->high[axis][child]),
                      p->at[axis], p->at[axis]);
  }
  const entries least = {vdist2(apart[0], apart[1], apart[2]), splat_index(boxes->first[child])};
  return vbits(precede(least, p->best[p->k - 1])) != 0;
}

static void descend(packet* p, int level, int64_t place) {
  const node* boxes = p->nodes + p->level_start[level] + place;
  real turns[NODE_CHILDREN];
  unsigned pending = survey(p, boxes, turns);
  while (pending) {
    int child = __builtin_ctz(pending);
    for (unsigned rest = pending & (pending - 1); rest; rest &= rest - 1) {
      const int i = __builtin_ctz(rest);
      child = turns[i] < turns[child] ? i : child;
    }
    const int64_t below = place * NODE_CHILDREN + child;
    if (could_improve(p, boxes, child)) {
      if (level > 0) {
        descend(p, level - 1, below);
      } else if (p->k == 1) {
        scan_for_one(p, p->leaves + below);
      } else {
        scan_for_several(p, p->leaves + below);
      }
    }
    unsigned rest = pending & ~(1U << child);
    for (pending = 0; rest; rest &= rest - 1) {
      const int i = __builtin_ctz(rest);
      pending |= (unsigned)could_improve(p, boxes, i) << i;
    }
  }
}

// Spare lanes repeat the last of the `count` queries.
static void load_queries(packet* p, const real* cloud, int64_t dim, const int32_t* order,
                         int64_t count) {
  real at[3][LANES];
  FOR_LANES(i) {
    const point q = load_point(cloud + order[pcops_min(i, count - 1)] * dim, dim);
    at[0][i] = q.x;
    at[1][i] = q.y;
    at[2][i] = q.z;
  }
  for (int axis = 0; axis < 3; axis++) {
    p->at[axis] = vload(at[axis]);
    p->low[axis] = vlowest(p->at[axis]);
    p->high[axis] = vhighest(p->at[axis]);
    p->middle[axis] = at[axis][LANES / 2];
  }
}

static void write_lane(const packet* p, int64_t lane, bool usable, const pcops_knn_args* args,
                       int64_t row, int64_t first) {
  real* distances = (real*)args->dist2 + row * p->k;
  int64_t* idx = args->idx + row * p->k;
  for (int64_t i = 0, k = p->k; i < k; i++) {
    const int64_t index = p->best[i].index[lane];
    distances[i] = usable ? p->best[i].dist2[lane] : INFINITY;
    idx[i] = usable && index != PCOPS_NO_POINT ? first + index : -1;
  }
}

static void search_packets(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job* work = state;
  const pcops_cloud_pairs* pairs = &work->args->pairs;
  packet p = {.k = work->args->k};
  for (int64_t task = begin; task < end; task++) {
    const int64_t b = cloud_of_tile(&pairs->query, pairs->batch, task, LANES);
    const int64_t first = (task - cloud_first_tile(&pairs->query, b, LANES)) * LANES;
    const int64_t first_row = cloud_first_row(&pairs->query, b), m = cloud_rows(&pairs->query, b);
    const int64_t first_index = cloud_first_index(&pairs->points, b);
    const spatial_index* index = work->index->clouds + b;
    const int32_t* order = work->queries.order + first_row + first;
    const int64_t usable = work->queries.usable[b] - first;
    for (int64_t i = 0; i < p.k; i++) {
      p.best[i] = (entries){vsplat(INFINITY), splat_index(PCOPS_NO_POINT)};
    }
    if (usable > 0) {
      p.level_start = index->level_start;
      p.leaves = index->leaves;
      p.nodes = index->nodes;
      load_queries(&p, CLOUD_POINTS(real, &pairs->query, b, pairs->dim), pairs->dim, order, usable);
      descend(&p, index->levels - 1, 0);
    }
    for (int64_t lane = 0; lane < pcops_min(LANES, m - first); lane++) {
      write_lane(&p, lane, lane < usable, work->args, first_row + order[lane], first_index);
    }
  }
}

void PCOPS_VARIANT(pcops_search_packets)(const pcops_context* ctx, const pcops_knn_args* args,
                                         const spatial_index* index, cloud_order queries) {
  job work = {args, index, queries};
  const int64_t packets = clouds_tiles(&args->pairs.query, args->pairs.batch, LANES);
  pcops_parallel(ctx, packets, 256 / (args->k + 4), search_packets, &work);
}
