// Sampling in rounds, so that threads can share a cloud and meet once for many samples.
//
// The candidates are all the points whose distance reaches some threshold. Distances only fall, so
// every other point stays below it, and a sample chosen among the candidates alone is the true one
// for as long as its own distance reaches the threshold. In a round, every thread finds that same
// run of samples, applies it to its partition of the tree, and selects its best points again.
//
// Variants: f32 f64
#include "cpu/sampling/tree.h"

enum {
  // Every thread samples among all the candidates, so more of them soon cost more than they save.
  USUAL_CANDIDATES = 128,
  LEAST_QUOTA = 16,  // that a partition may select
  CANDIDATES = MAX_PARTITIONS * LEAST_QUOTA,
  WORD = 64,   // candidates whose ties are found at once
  GROUPS = 8,  // the most parents in a partition: enough subtrees to even out the work
};

typedef struct {
  real nearest;
  int32_t index, slot;
  point at;
} candidate;

// Every point of a partition that reaches the threshold. A full list is a heap, with the last on
// top.
typedef struct {
  _Alignas(64) candidate threshold;
  int count;
  candidate list[USUAL_CANDIDATES / 2];
} selection;

// What the partitions of one cloud have in common.
typedef struct {
  int share_count, level, groups;
  int64_t round;
} job;

// Partition s of S owns nodes s, s + S, ... of one level, and gathers them under parents of its
// own.
typedef struct {
  selection selections[2];  // of alternate rounds
  _Alignas(64) node parents[GROUPS];
  summary summaries[GROUPS];
  job work;
  tree t;
  int s;
  sampled_cloud cloud;
  real window;  // how far below its top distance to look, as a fraction of it
  bool done;
} partition;

PCOPS_INLINE bool precedes(candidate a, candidate b) {
  return a.nearest > b.nearest || (a.nearest == b.nearest && a.index < b.index);
}

PCOPS_INLINE int64_t subtree_of(const job* work, int s, int group, int child) {
  return ((int64_t)group * NODE_CHILDREN + child) * work->share_count + s;
}

static void open_partition(const job* work, const tree* t, partition* own, int s) {
  const int64_t* level_start = t->index.level_start + work->level;
  for (int g = 0; g < work->groups; g++) {
    for (int c = 0; c < NODE_CHILDREN; c++) {
      const int64_t place = subtree_of(work, s, g, c);
      const bool exists = place < level_start[1] - level_start[0];
      const node* parent = t->index.nodes + level_start[1] + (exists ? place / NODE_CHILDREN : 0);
      for (int axis = 0; axis < 3; axis++) {
        own->parents[g].low[axis][c] = parent->low[axis][place % NODE_CHILDREN];
        own->parents[g].high[axis][c] = parent->high[axis][place % NODE_CHILDREN];
      }
      const furthest best = exists ? reset_node(t, work->level, place, own->cloud.is_start)
                                   : (furthest){UNAVAILABLE, 0};
      own->summaries[g].nearest[c] = best.nearest;
      own->summaries[g].slot[c] = best.slot;
    }
  }
}

// `slot` is as for lower_node.
static void lower_partition(const job* work, const tree* t, partition* own, int s, point p,
                            int32_t slot) {
  for (int g = 0; g < work->groups; g++) {
    summary* children = own->summaries + g;
    for (unsigned left = reached(own->parents + g, children, p, slot); left; left &= left - 1) {
      const int c = __builtin_ctz(left);
      const furthest best = lower_node(t, work->level, subtree_of(work, s, g, c), p, slot);
      children->nearest[c] = best.nearest;
      children->slot[c] = best.slot;
    }
  }
}

static void sift_down(selection* to, int at, candidate moved) {
  for (int child; (child = 2 * at + 1) < to->count; at = child) {
    child += child + 1 < to->count && precedes(to->list[child], to->list[child + 1]);
    if (!precedes(moved, to->list[child])) break;
    to->list[at] = to->list[child];
  }
  to->list[at] = moved;
}

static void add_candidate(selection* to, int quota, candidate next) {
  if (to->count == quota) {
    sift_down(to, 0, next);
  } else {
    to->list[to->count++] = next;
    if (to->count < quota) return;
    for (int at = quota / 2 - 1; at >= 0; at--) sift_down(to, at, to->list[at]);
  }
  to->threshold = to->list[0];
}

PCOPS_INLINE uint32_t reaching(const real* nearest, int count, real least) {
  uint32_t mask = 0;
  for (int i = 0; i < count; i += LANES) mask |= vbits(vle(vsplat(least), vload(nearest + i))) << i;
  return mask;
}

static void select_leaf(const tree* t, int64_t place, selection* to, int quota) {
  const int32_t first = (int32_t)(place * LEAF_POINTS);
  uint32_t left = reaching(t->nearest + first, LEAF_POINTS, to->threshold.nearest);
  for (; left; left &= left - 1) {
    const int32_t slot = first + __builtin_ctz(left);
    const candidate next = {t->nearest[slot], index_in(t, slot), slot, point_in(t, slot)};
    if (precedes(next, to->threshold)) add_candidate(to, quota, next);
  }
}

// The children lie on `level`, where -1 is the leaves, at `first`, `first + step`, ...
static void select_children(const tree* t, const summary* children, int level, int64_t first,
                            int64_t step, selection* to, int quota) {
  uint32_t left = reaching(children->nearest, NODE_CHILDREN, to->threshold.nearest);
  for (; left; left &= left - 1) {
    const int c = __builtin_ctz(left);
    const candidate best = {.nearest = children->nearest[c],
                            .index = index_in(t, children->slot[c])};
    if (!precedes(best, to->threshold)) continue;
    const int64_t place = first + c * step;
    if (level < 0) {
      select_leaf(t, place, to, quota);
    } else {
      select_children(t, t->summaries + t->index.level_start[level] + place, level - 1,
                      place * NODE_CHILDREN, 1, to, quota);
    }
  }
}

static void make_selection(const job* work, const tree* t, partition* own, int s) {
  real top = 0;
  for (int g = 0; g < work->groups; g++) {
    const real highest = best_in_node(t, own->summaries + g).nearest;
    if (highest > top) top = highest;
  }
  selection* to = own->selections + work->round % 2;
  to->count = 0;
  to->threshold = (candidate){.nearest = top * (1 - own->window), .index = PCOPS_NO_POINT};
  const int quota =
      (int)pcops_clamp(USUAL_CANDIDATES / work->share_count, LEAST_QUOTA, USUAL_CANDIDATES / 2);
  for (int g = 0; g < work->groups; g++) {
    select_children(t, own->summaries + g, work->level, subtree_of(work, s, g, 0),
                    work->share_count, to, quota);
  }
  // The next window aims to leave the list short of full, which spares the heap.
  const real spanned = to->threshold.nearest < top ? 1 - to->threshold.nearest / top : 0;
  const real window = spanned * (real)(0.7 * quota / (to->count + 1)) + (real)1e-5;
  own->window = window < (real)0.5 ? window : (real)0.5;
}

// The selected points that reach the highest threshold, padded to whole words.
typedef struct {
  _Alignas(64) real at[3][CANDIDATES], nearest[CANDIDATES];
  int32_t index[CANDIDATES], slot[CANDIDATES];
  uint8_t owner[CANDIDATES];
  int count;
  candidate threshold;
} pool;

static void gather_selections(const partition* partitions, int share_count, int parity, pool* to) {
  to->threshold = partitions->selections[parity].threshold;
  for (int s = 1; s < share_count; s++) {
    const candidate threshold = partitions[s].selections[parity].threshold;
    if (precedes(threshold, to->threshold)) to->threshold = threshold;
  }
  int count = 0;
  for (int s = 0; s < share_count; s++) {
    const selection* from = partitions[s].selections + parity;
    for (int i = 0; i < from->count; i++) {
      const candidate next = from->list[i];
      to->at[0][count] = next.at.x;
      to->at[1][count] = next.at.y;
      to->at[2][count] = next.at.z;
      to->nearest[count] = next.nearest;
      to->index[count] = next.index;
      to->slot[count] = next.slot;
      to->owner[count] = (uint8_t)s;
      count += !precedes(to->threshold, next);
    }
  }
  to->count = count;
  for (; count % WORD; count++) {
    to->at[0][count] = to->at[1][count] = to->at[2][count] = 0;
    to->nearest[count] = UNAVAILABLE;
  }
}

// Returns the largest distance that is left, or the threshold's. A NaN sample lowers nothing.
static real lower_pool(pool* in, point p) {
  vreal highest = vsplat(in->threshold.nearest);
  for (int i = 0; i < in->count; i += LANES) {
    const vreal d =
        vdist2(vload(in->at[0] + i) - p.x, vload(in->at[1] + i) - p.y, vload(in->at[2] + i) - p.z);
    const vreal lowered = vmin(d, vload(in->nearest + i));
    vstore(in->nearest + i, lowered);
    highest = vmax(highest, lowered);
  }
  return vhighest(highest);
}

PCOPS_INLINE uint64_t word_at(const real* nearest, real top) {
  uint64_t tied = 0;
  for (int i = 0; i < WORD; i += LANES) {
    tied |= (uint64_t)vbits(veq(vload(nearest + i), vsplat(top))) << i;
  }
  return tied;
}

// The place of the next sample, or -1 if the pool cannot tell.
static int best_in_pool(const pool* from, real top) {
  // Without ties, no branch depends on where it is.
  int best = 0, ties = 0;
  for (int first = 0; first < from->count; first += WORD) {
    const uint64_t tied = word_at(from->nearest + first, top);
    const int count = __builtin_popcountll(tied);
    best += count * (first + __builtin_ctzll(tied | 1ULL << (WORD - 1)));
    ties += count;
  }
  if (ties == 1 && top > from->threshold.nearest) return best;
  best = -1;
  int32_t last = top == from->threshold.nearest ? from->threshold.index : PCOPS_NO_POINT;
  for (int first = 0; first < from->count; first += WORD) {
    for (uint64_t tied = word_at(from->nearest + first, top); tied; tied &= tied - 1) {
      const int i = first + __builtin_ctzll(tied);
      if (from->index[i] <= last) last = from->index[best = i];
    }
  }
  return best;
}

static void take_samples(const job* work, const tree* t, partition* own, int s) {
  pool candidates;
  gather_selections(own - s, work->share_count, (int)((work->round - 1) % 2), &candidates);
  sampled_cloud* cloud = &own->cloud;
  own->done = candidates.count == 0;
  int i = best_in_pool(&candidates, lower_pool(&candidates, (point){NAN, NAN, NAN}));
  for (; i >= 0 && cloud->count < cloud->samples; cloud->count++) {
    const point p = {candidates.at[0][i], candidates.at[1][i], candidates.at[2][i]};
    const int32_t slot_at_zero = candidates.nearest[i] == 0 ? candidates.slot[i] : -1;
    if (s == 0) cloud->out[cloud->count] = cloud->base + candidates.index[i];
    if (s == candidates.owner[i]) t->nearest[candidates.slot[i]] = UNAVAILABLE;
    // A sample lowers itself to 0, which is out of the way of any other threshold.
    if (candidates.threshold.nearest == 0) candidates.nearest[i] = UNAVAILABLE;
    i = best_in_pool(&candidates, lower_pool(&candidates, p));
    lower_partition(work, t, own, s, p, slot_at_zero);
  }
}

static void play_round(int64_t begin, int64_t end, void* state) {
  for (partition* own = (partition*)state + begin; own < (partition*)state + end; own++) {
    if (own->done) continue;
    const job work = own->work;
    const tree t = own->t;
    if (work.round > 0) {
      take_samples(&work, &t, own, own->s);
    } else {
      open_partition(&work, &t, own, own->s);
      for (int64_t m = 0; m < own->cloud.count; m++) {
        lower_partition(&work, &t, own, own->s, start_point(&own->cloud, m), -1);
      }
    }
    own->done |= own->cloud.count == own->cloud.samples;
    if (!own->done) make_selection(&work, &t, own, own->s);
    own->work.round++;
  }
}

static job divide(const spatial_index* index, int partitions) {
  job work = {.share_count = partitions};
  const int64_t* level_start = index->level_start;
  const int64_t per_group = (int64_t)partitions * NODE_CHILDREN;
  for (; level_start[1] - level_start[0] > GROUPS * per_group; level_start++) work.level++;
  work.groups = (int)pcops_ceil_div(level_start[1] - level_start[0], per_group);
  return work;
}

pcops_status PCOPS_VARIANT(pcops_sample_in_rounds)(pcops_context* ctx, const forest* trees) {
  const sampling_args* a = trees->args;
  int64_t count = 0, nodes = 0;
  for (int64_t b = 0; b < a->batch; b++) {
    count += trees->threads[b];
    nodes += trees->threads[b] * trees->index.clouds[b].node_count;
  }
  // Each partition has its own summaries: side by side, prefetching would bounce them between
  // cores.
  summary* summaries;
  partition *partitions, *next;
  PCOPS_TRY_ALLOCATE(ctx, summaries, nodes);
  PCOPS_TRY_ALLOCATE(ctx, partitions, count);
  next = partitions;
  for (int64_t b = 0; b < a->batch; b++) {
    if (!trees->threads[b]) continue;
    const int64_t at = first_place(&trees->space, b, 0);
    const spatial_index* index = trees->index.clouds + b;
    const sampled_cloud cloud = open_cloud(a, b, ctx->fault, trees->is_start + at);
    for (int s = 0; s < trees->threads[b]; s++, summaries += index->node_count) {
      *next++ = (partition){.work = divide(index, trees->threads[b]),
                            .t = {*index, trees->nearest + at, summaries},
                            .s = s,
                            .cloud = cloud};
    }
  }
  for (bool done = count == 0; !done;) {
    // Without a queue of tasks in between, a partition stays with one thread and in its cache.
    ctx->parallel_for(count, play_round, partitions);
    pcops_leave_if_stopped(ctx);
    done = true;
    for (int64_t i = 0; i < count; i += partitions[i].work.share_count) done &= partitions[i].done;
  }
  return PCOPS_OK;
}
