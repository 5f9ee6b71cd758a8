// The candidates' coordinates are first split into planes, so that neighbours fill a vector.
// Points whose patches lie side by side are searched together, a lane each; any other point has
// the lanes to itself, for a row of its patch.
//
// Variants: f32 f64
#include "common/stereo/proj_nn.h"

#include "cpu/base/parallel.h"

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

// LANES points of a row, and their patches. `shifts` is a patch's column less the point's lane.
typedef struct {
  vreal x, y, z;
  vint shifts, tops, found;
} point_run;

PCOPS_INLINE point_run project_run(const pcops_proj_nn_args* a, const real* camera,
                                   const real* points) {
  real axes[3][LANES];
  lane_int shifts[LANES], tops[LANES], found[LANES];
#pragma GCC unroll 1  // which leaves the loop to the vectoriser
  FOR_LANES(i) {
    proj_corner corner;
    found[i] = find_patch(a, camera, points + 3 * i, &corner);
    shifts[i] = corner.u - i;
    tops[i] = corner.v;
    for (int axis = 0; axis < 3; axis++) axes[axis][i] = points[3 * i + axis];
  }
  point_run run = {.x = vload(axes[0]), .y = vload(axes[1]), .z = vload(axes[2])};
  FOR_LANES(i) run.shifts[i] = shifts[i], run.tops[i] = tops[i], run.found[i] = found[i];
  return run;
}

// Searches, for each lane, the patch that lies that many columns after the one at `corner`.
PCOPS_INLINE nearest search_together(const job* j, const pcops_proj_nn_args* a, int64_t b,
                                     const point_run* run, proj_corner corner) {
  const proj_patch patch = clip_patch(a, corner);
  vint lanes = {0};
  FOR_LANES(i) lanes[i] = i;
  nearest n = {vsplat(proj_ceiling(a)), as_lanes(-1), as_lanes(0)};
  for (int v = patch.top; v < patch.bottom; v++) {
    const int64_t row = ((b - j->first) * a->height + v) * a->width;
    for (int u = (int)pcops_max(corner.u, 1 - LANES); u < patch.right; u++) {
      vreal distance =
          vdist2(run->x - vload(j->axes[0] + row + u), run->y - vload(j->axes[1] + row + u),
                 run->z - vload(j->axes[2] + row + u));
      if (u < 0 || u + LANES > a->width) {  // all bits set are a NaN
        distance = (vreal)((vint)distance | (lanes + u < 0) | (lanes + u >= (lane_int)a->width));
      }
      const vmask nearer = vlt(distance, n.least);
      n = (nearest){vmin(distance, n.least), vselect(nearer, as_lanes(v), n.v),
                    vselect(nearer, as_lanes(u), n.u)};
    }
  }
  return n;
}

PCOPS_INLINE unsigned lanes_where(vint mask) {
  return ~vbits(veq((vreal)mask, (vreal)mask)) & ((1U << LANES) - 1);
}

// Matches the first `count` of LANES points.
PCOPS_INLINE void match_run(const job* j, const pcops_proj_nn_args* a, int64_t b,
                            const real* points, int64_t count, int64_t* out) {
  const real* camera = (const real*)a->cameras + (a->camera_per_image ? b * 9 : 0);
  const point_run run = project_run(a, camera, points);
  for (int64_t i = 0; i < count; i++) out[i] = -1;
  for (unsigned waiting = lanes_where(run.found != 0) & ((1U << count) - 1); waiting;) {
    const int first = __builtin_ctz(waiting);
    const proj_corner corner = {(int)run.shifts[first], (int)run.tops[first]};
    unsigned alike = waiting & lanes_where((run.shifts == corner.u) & (run.tops == corner.v));
    if (2 * __builtin_popcount(alike) <= pcops_min(a->patch, LANES)) {
      out[first] = search(j, a, b, points + 3 * first, (proj_corner){corner.u + first, corner.v});
      waiting &= waiting - 1;
      continue;
    }
    const nearest n = search_together(j, a, b, &run, corner);
    for (waiting &= ~alike; alike; alike &= alike - 1) {
      const int i = __builtin_ctz(alike), v = (int)((vint)n.v)[i];
      if (v >= 0) out[i] = proj_index(a, b, v, (int)((vint)n.u)[i] + i);
    }
  }
}

static void match_rows(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job* j = state;
  const pcops_proj_nn_args a = *j->a;
  real last[3 * LANES] = {0};
  for (int64_t row = j->first * a.height + begin; row < j->first * a.height + end; row++) {
    for (int64_t x = 0; x < a.width; x += LANES) {
      const int64_t count = pcops_min(LANES, a.width - x), first = row * a.width + x;
      const real* points = (const real*)a.xyz0 + first * 3;
      if (count < LANES) points = memcpy(last, points, 3 * count * sizeof(real));
      match_run(j, &a, row / a.height, points, count, a.out + first);
    }
  }
}

pcops_status PCOPS_VARIANT(pcops_proj_nn)(pcops_context* ctx, const pcops_proj_nn_args* a) {
  const int64_t area = a->height * a->width, group = pcops_clamp(GROUP_PIXELS / area, 1, a->batch);
  job j = {.a = a};
  for (int axis = 0; axis < 3; axis++) {
    PCOPS_TRY_ALLOCATE(ctx, j.axes[axis], LANES + group * area + LANES);
    j.axes[axis] += LANES;
    vstore(j.axes[axis] - LANES, vsplat(0));
    vstore(j.axes[axis] + group * area, vsplat(0));
  }
  for (; j.first < a->batch; j.first += group) {
    const int64_t images = pcops_min(group, a->batch - j.first);
    pcops_parallel(ctx, images * area, CHUNK_PIXELS, split_axes, &j);
    pcops_parallel(ctx, images * a->height, CHUNK_PIXELS / a->patch / a->width, match_rows, &j);
  }
  return PCOPS_OK;
}
