// The candidates' coordinates are first split into planes, so that a row of a patch is a vector.
// Variants: f32 f64
#include "common/proj_nn.h"

#include "cpu/parallel.h"

enum { CHUNK_PIXELS = 1 << 12, GROUP_PIXELS = 1 << 18 };

// A group of images.
typedef struct {
  const pcops_proj_nn_args* a;
  int64_t first;
  real* axes[3];
} job;

static void split_axes(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job* j = state;
  const real* points = (const real*)j->a->xyz1 + j->first * j->a->height * j->a->width * 3;
  for (int axis = 0; axis < 3; axis++) {
    for (int64_t i = begin; i < end; i++) j->axes[axis][i] = points[3 * i + axis];
  }
}

// Each lane's nearest candidate so far: its squared distance, its row and its vector's column.
typedef struct {
  vreal least, v, u;
} nearest;

PCOPS_INLINE vreal as_lanes(lane_int x) { return (vreal)(x + (vint){0}); }

PCOPS_INLINE int64_t lowest_of(const pcops_proj_nn_args* a, int64_t b, nearest n, int lanes) {
  real least = n.least[0];
  for (int i = 1; i < lanes; i++) least = n.least[i] < least ? n.least[i] : least;
  if (least == proj_ceiling(a)) return -1;
  int64_t lowest = INT64_MAX;
  for (unsigned tied = vbits(veq(n.least, vsplat(least))); tied; tied &= tied - 1) {
    const int i = __builtin_ctz(tied);
    lowest = pcops_min(lowest, proj_index(a, b, (int)((vint)n.v)[i], (int)((vint)n.u)[i] + i));
  }
  return lowest;
}

PCOPS_INLINE int64_t search(const job* j, const pcops_proj_nn_args* a, int64_t b, const real* point,
                            proj_corner corner) {
  const proj_patch patch = clip_patch(a, corner);
  vreal lanes = vsplat(0);
  FOR_LANES(i) lanes[i] = (real)i;
  nearest n = {vsplat(proj_ceiling(a)), lanes, lanes};
  for (int v = patch.top; v < patch.bottom; v++) {
    const int64_t row = ((b - j->first) * a->height + v) * a->width;
    for (int u = patch.left; u < patch.right; u += LANES) {
      const vreal distance =
          vdist2(point[0] - vload(j->axes[0] + row + u), point[1] - vload(j->axes[1] + row + u),
                 point[2] - vload(j->axes[2] + row + u));
      const vmask nearer = vlt(distance, n.least) & vlt(lanes, vsplat((real)(patch.right - u)));
      n = (nearest){vselect(nearer, distance, n.least), vselect(nearer, as_lanes(v), n.v),
                    vselect(nearer, as_lanes(u), n.u)};
    }
  }
  return lowest_of(a, b, n, (int)pcops_min(a->patch, LANES));
}

// Projecting a run of points before searching lets the divisions overlap.
static void match_rows(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  enum { RUN = 64 };
  const job* j = state;
  const pcops_proj_nn_args a = *j->a;
  for (int64_t row = j->first * a.height + begin; row < j->first * a.height + end; row++) {
    const int64_t b = row / a.height;
    const real* camera = (const real*)a.cameras + (a.camera_per_image ? b * 9 : 0);
    for (int64_t x = 0; x < a.width; x += RUN) {
      const int64_t count = pcops_min(RUN, a.width - x), first = row * a.width + x;
      const real* points = (const real*)a.xyz0 + first * 3;
      proj_corner corners[RUN];
      bool found[RUN];
      for (int64_t i = 0; i < count; i++)
        found[i] = find_patch(&a, camera, points + 3 * i, &corners[i]);
      for (int64_t i = 0; i < count; i++)
        a.out[first + i] = found[i] ? search(j, &a, b, points + 3 * i, corners[i]) : -1;
    }
  }
}

pcops_status PCOPS_VARIANT(pcops_proj_nn)(pcops_context* ctx, const pcops_proj_nn_args* a) {
  const int64_t area = a->height * a->width, group = pcops_clamp(GROUP_PIXELS / area, 1, a->batch);
  job j = {.a = a};
  for (int axis = 0; axis < 3; axis++) {
    PCOPS_SCRATCH(ctx, j.axes[axis], group * area + LANES);
    vstore(j.axes[axis] + group * area, vsplat(0));
  }
  for (; j.first < a->batch; j.first += group) {
    const int64_t images = pcops_min(group, a->batch - j.first);
    pcops_parallel(ctx, images * area, CHUNK_PIXELS, split_axes, &j);
    pcops_parallel(ctx, images * a->height, CHUNK_PIXELS / a->patch / a->width, match_rows, &j);
  }
  return PCOPS_OK;
}
