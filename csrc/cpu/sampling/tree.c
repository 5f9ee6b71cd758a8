// Sampling in the spatial index, a thread to a cloud unless there are threads to spare.
//
// Variants: f32 f64
#include "cpu/sampling/tree.h"

enum { POLL_SAMPLES = 1024 };

static void sample_cloud(const pcops_context* ctx, const tree* t, sampled_cloud cloud) {
  const int root = t->index.levels - 1;
  furthest next = reset_node(t, root, 0, cloud.is_start);
  for (int64_t m = 0; m < cloud.count; m++) {
    if ((m + 1) % POLL_SAMPLES == 0 && pcops_stopped(ctx)) return;
    next = lower_node(t, root, 0, start_point(&cloud, m), -1);
  }
  for (int64_t m = cloud.count; m < cloud.samples && next.nearest >= 0; m++) {
    if ((m + 1) % POLL_SAMPLES == 0 && pcops_stopped(ctx)) return;
    cloud.out[m] = cloud.base + index_in(t, next.slot);
    t->nearest[next.slot] = UNAVAILABLE;
    next = lower_node(t, root, 0, point_in(t, next.slot), next.nearest == 0 ? next.slot : -1);
  }
}

typedef struct {
  forest trees;
  summary* summaries;  // for each node
} job;

static void sample_clouds(void* state, int64_t begin, int64_t end, int worker) {
  const job* work = state;
  const forest* trees = &work->trees;
  for (int64_t b = begin; b < end; b++) {
    if (trees->threads && trees->threads[b]) continue;
    const int64_t at = first_place(&trees->space, b, worker);
    const spatial_index* index = trees->index.clouds + b;
    const tree t = {*index, trees->nearest + at,
                    work->summaries + (index->nodes - trees->index.nodes)};
    sample_cloud(trees->ctx, &t,
                 open_cloud(trees->args, b, trees->ctx->fault, trees->is_start + at));
  }
}

// Deals the threads to the clouds by their sizes, and returns how many clouds got none. Threads
// that are left over take a large cloud each, which then need not wait for the others.
static int64_t deal_threads(const forest* trees, int threads) {
  const sampling_args* a = trees->args;
  int spare = threads;
  for (int64_t b = 0; b < a->batch; b++) {
    const int earned = threads_for_cloud(a, cloud_rows(&trees->space.clouds, b), threads);
    const bool branches = trees->index.clouds[b].levels > 1;
    spare -= trees->threads[b] = (uint8_t)(earned > 1 && branches ? earned : 0);
  }
  int64_t alone = 0;
  for (int64_t b = 0; b < a->batch; b++) {
    const bool large = trees->index.clouds[b].leaf_count * LEAF_POINTS >= POINTS_PER_THREAD;
    if (!trees->threads[b] && large && spare > 0) spare -= trees->threads[b] = 1;
    alone += !trees->threads[b];
  }
  return alone;
}

pcops_status PCOPS_VARIANT(pcops_sample_in_tree)(pcops_context* ctx, const sampling_args* a,
                                                 bool share) {
  const int64_t workers = share ? a->batch : ctx->threads;
  job work = {.trees = {.ctx = ctx, .args = a, .space = plan_workspace(a, workers, LEAF_POINTS)}};
  forest* trees = &work.trees;
  const pcops_clouds* clouds = &trees->space.clouds;
  cloud_order order;
  PCOPS_TRY(PCOPS_VARIANT(pcops_order_clouds)(ctx, clouds, a->batch, a->dims, true, &order));
  PCOPS_TRY(
      PCOPS_VARIANT(pcops_index_clouds)(ctx, clouds, a->batch, a->dims, order, &trees->index));
  PCOPS_TRY_ALLOCATE(ctx, trees->nearest, trees->space.places);
  PCOPS_TRY_ALLOCATE(ctx, trees->is_start, trees->space.places);
  if (share) {
    PCOPS_TRY_ALLOCATE(ctx, trees->threads, a->batch);
    const int64_t alone = deal_threads(trees, ctx->threads);
    PCOPS_TRY(PCOPS_VARIANT(pcops_sample_in_rounds)(ctx, trees));
    if (alone == 0) return PCOPS_OK;
  }
  PCOPS_TRY_ALLOCATE(ctx, work.summaries, trees->index.clouds[a->batch].nodes - trees->index.nodes);
  pcops_parallel(ctx, a->batch, 1, sample_clouds, &work);
  return PCOPS_OK;
}
