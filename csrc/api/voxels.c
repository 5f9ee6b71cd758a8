// Checks and dispatches the building of neighbour tables and new voxels.
#include "pcops/voxels.h"

#include "api/dispatch.h"
#include "common/voxels/kernels.h"
#include "common/voxels/link.h"
#include "pcops/voxel_sort.h"
#include "pcops/voxel_volume.h"

PCOPS_DISPATCHER(run_voxel_table, pcops_voxel_table, pcops_voxel_table_args)
PCOPS_DISPATCHER(run_link_voxels, pcops_link_voxels, pcops_link_voxels_args)
PCOPS_DISPATCHER(run_voxel_count, pcops_voxel_count, pcops_voxel_count_args)
PCOPS_DISPATCHER(run_voxel_box, pcops_voxel_box, pcops_voxel_box_args)
PCOPS_DISPATCHER(run_voxel_sort, pcops_voxel_sort, pcops_voxel_sort_args)
PCOPS_DISPATCHER(run_voxel_volume, pcops_voxel_volume, pcops_voxel_volume_args)

static const char bad_window[] = "kernel_size, stride, padding or dilation is beyond its limit";
static const char bad_count[] = "the number of voxels must be from 0 to 2^31 - 1";

static bool within(int64_t x, int64_t low, int64_t high) { return x >= low && x <= high; }

static bool window_valid(const pcops_window* w) {
  int64_t volume = 1;
  for (int i = 0; i < 3; i++) {
    volume *= w->size[i];
    if (!within(volume, 1, PCOPS_MAX_WINDOW_VOLUME) ||
        !within(w->stride[i], 1, PCOPS_MAX_WINDOW_STEP) ||
        !within(w->dilation[i], 1, PCOPS_MAX_WINDOW_STEP) ||
        !within(w->padding[i], 0, PCOPS_MAX_WINDOW_PADDING)) {
      return false;
    }
  }
  return true;
}

int64_t pcops_voxel_fanout(const pcops_window* window, bool transposed) {
  if (!window_valid(window)) return -1;
  int64_t fanout = 1;
  for (int i = 0; i < 3; i++) fanout *= link_axis_of(window, transposed, i).count;
  return fanout;
}

static pcops_status validate_shapes(pcops_context* ctx, const int32_t* shapes, int64_t count) {
  for (int64_t i = 0; shapes && i < 3 * count; i++) {
    PCOPS_REQUIRE(ctx, shapes[i] >= 0, "shape must not be negative");
  }
  return PCOPS_OK;
}

pcops_status pcops_voxel_table(pcops_context* ctx, const pcops_voxel_table_args* args) {
  PCOPS_TRY(validate_shapes(ctx, args->shape, 1));
  PCOPS_REQUIRE(
      ctx, !args->own_centre || (args->queries == args->coords && args->query_rows == args->rows),
      "own_centre needs the voxels themselves as queries");
  PCOPS_REQUIRE(ctx, !args->duplicates || !(args->live || args->live_queries),
                "padded voxels cannot have duplicates");
  PCOPS_REQUIRE(ctx, window_valid(&args->window), bad_window);
  PCOPS_REQUIRE(ctx, within(args->rows, 0, INT32_MAX), bad_count);
  PCOPS_REQUIRE(ctx, within(args->query_rows, 0, INT32_MAX), bad_count);
  return args->rows + args->query_rows == 0 ? PCOPS_OK : run_voxel_table(ctx, args, PCOPS_I32);
}

static pcops_status validate_source(pcops_context* ctx, const pcops_voxel_source* from) {
  const int64_t fanout = pcops_voxel_fanout(&from->window, from->transposed);
  PCOPS_REQUIRE(ctx, fanout > 0, bad_window);
  PCOPS_REQUIRE(ctx, within(from->rows, 0, INT32_MAX / fanout),
                "the voxels times the outputs that each reaches must be fewer than 2^31");
  return PCOPS_OK;
}

pcops_status pcops_voxel_count(pcops_context* ctx, const pcops_voxel_count_args* args) {
  PCOPS_TRY(validate_source(ctx, &args->from));
  const bool chains = pcops_voxel_fanout(&args->from.window, args->from.transposed) == 1;
  PCOPS_REQUIRE(ctx, within(args->levels, 1, chains ? PCOPS_MAX_COUNTED_LEVELS : 1),
                "levels must be 1, or up to 8 where a voxel reaches at most one other");
  PCOPS_TRY(validate_shapes(ctx, args->shapes, args->levels));
  return run_voxel_count(ctx, args, PCOPS_I32);
}

pcops_status pcops_link_voxels(pcops_context* ctx, const pcops_link_voxels_args* args) {
  const pcops_voxel_source* from = &args->from;
  PCOPS_TRY(validate_source(ctx, from));
  const int64_t most = from->rows * pcops_voxel_fanout(&from->window, from->transposed);
  PCOPS_REQUIRE(ctx, within(args->count, 0, args->live ? INT32_MAX : most),
                "count must come from pcops_voxel_count");
  PCOPS_REQUIRE(ctx, !args->live || from->rows > 0, "padded voxels must have a row");
  PCOPS_TRY(validate_shapes(ctx, args->shape, 1));
  return from->rows == 0 ? PCOPS_OK : run_link_voxels(ctx, args, PCOPS_I32);
}

// Where sorting overtakes the hash set: between 300 and 1000 rows on an EPYC core, and on an H100.
enum { CPU_LEAST_SORTED_ROWS = 500, CUDA_LEAST_SORTED_ROWS = 500000 };

static pcops_kernel fastest_merge(bool cuda, int64_t rows) {
  if (!cuda)
    return rows < CPU_LEAST_SORTED_ROWS ? CPU_MERGE_VOXELS_HASHED : CPU_MERGE_VOXELS_SORTED;
  return rows < CUDA_LEAST_SORTED_ROWS ? CUDA_MERGE_VOXELS_HASHED : CUDA_MERGE_VOXELS_SORTED;
}

static bool merge_can_run(pcops_kernel kernel, bool cuda, int64_t rows) {
  return rows > 0 || kernel == (cuda ? CUDA_MERGE_VOXELS_HASHED : CPU_MERGE_VOXELS_HASHED);
}

bool pcops_voxel_sort_chosen(bool cuda, int64_t rows) {
  const pcops_kernel kernel = PCOPS_CHOOSE(fastest_merge, merge_can_run, cuda, rows);
  pcops_note_kernel(kernel);
  return kernel == CPU_MERGE_VOXELS_SORTED || kernel == CUDA_MERGE_VOXELS_SORTED;
}

pcops_status pcops_voxel_box(pcops_context* ctx, const pcops_voxel_box_args* args) {
  PCOPS_REQUIRE(ctx, within(args->rows, 0, INT32_MAX), bad_count);
  return run_voxel_box(ctx, args, PCOPS_I32);
}

pcops_status pcops_voxel_sort(pcops_context* ctx, const pcops_voxel_sort_args* args) {
  PCOPS_REQUIRE(ctx, within(args->rows, 0, INT32_MAX), bad_count);
  int64_t cells = 1;
  for (int i = 0; i < 4; i++) {
    const int64_t span = (int64_t)args->high[i] - args->low[i] + 1;
    PCOPS_REQUIRE(ctx, within(span, 1, INT64_MAX / cells),
                  "the box must have from 1 to 2^63 - 1 cells");
    cells *= span;
  }
  return run_voxel_sort(ctx, args, PCOPS_I32);
}

pcops_status pcops_voxel_volume(pcops_context* ctx, const pcops_voxel_volume_args* args) {
  PCOPS_REQUIRE(ctx, within(args->rows, 0, INT32_MAX), bad_count);
  PCOPS_REQUIRE(ctx, args->channels >= 0, "channels must not be negative");
  for (int i = 0; i < 4; i++) PCOPS_REQUIRE(ctx, args->box[i] >= 0, "shape must not be negative");
  return args->rows == 0 || args->channels == 0 ? PCOPS_OK : run_voxel_volume(ctx, args, PCOPS_I32);
}
