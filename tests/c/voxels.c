// Neighbour tables and new voxels.
#include <math.h>
#include <string.h>

#include "harness.h"

enum { SIDE = 23, CELLS = SIDE * SIDE * SIDE };

// The row at each cell of a cube that starts at -SIDE / 2, or -1.
static int32_t row_at(const int32_t* rows, const int32_t* voxel, const pcops_window* w, int k) {
  const int j[3] = {k / w->size[2] / w->size[1], k / w->size[2] % w->size[1], k % w->size[2]};
  int cell = 0;
  for (int i = 0; i < 3; i++) {
    const int x = w->stride[i] * voxel[i + 1] - w->padding[i] + w->dilation[i] * j[i] + SIDE / 2;
    if (x < 0 || x >= SIDE) return -1;
    cell = cell * SIDE + x;
  }
  return rows[cell];
}

// Returns the number of pairs.
static int64_t check_table(pcops_context* ctx, pcops_voxel_table_args args, const int32_t* rows) {
  const int64_t volume = pcops_voxel_fanout(&args.window, true);
  args.table = ARRAY(int32_t, volume* args.query_rows);
  CHECK(pcops_voxel_table(ctx, &args) == PCOPS_OK && take_fault(ctx) == 0);
  int64_t pairs = 0;
  for (int64_t at = 0; at < volume * args.query_rows; at++) {
    const int32_t* query = args.queries + at % args.query_rows * 4;
    CHECK(args.table[at] == row_at(rows, query, &args.window, (int)(at / args.query_rows)));
    pairs += args.table[at] >= 0;
  }
  return pairs;
}

static void check_strided(pcops_context* ctx, const int32_t* coords, int n, const int32_t* rows) {
  const pcops_window window = {{2, 2, 1}, {2, 2, 1}, {0, 1, 0}, {1, 1, 1}};
  CHECK(pcops_voxel_fanout(&window, false) == 1);
  const pcops_voxel_source from = {n, window, false, coords, NULL};
  int32_t counts[2] = {0, 0};
  pcops_voxel_count_args counting = {from, 2, counts, NULL};
  CHECK(pcops_voxel_count(ctx, &counting) == PCOPS_OK);
  const int count = counts[0];
  int32_t *sorted = ARRAY(int32_t, 4 * count), *links = ARRAY(int32_t, 4 * count);
  pcops_link_voxels_args reach = {from, count, true, sorted, links, ARRAY(int32_t, 4 * n),
                                  NULL, false, NULL};
  CHECK(pcops_link_voxels(ctx, &reach) == PCOPS_OK && take_fault(ctx) == 0);
  for (const int32_t* v = sorted + 4; v < sorted + 4 * count; v += 4) {
    CHECK(((v[1] - v[-3]) * SIDE + v[2] - v[-2]) * SIDE + v[3] - v[-1] > 0);
  }
  for (int at = 0; at < 4 * count; at++) {
    CHECK(links[at] == row_at(rows, sorted + at % count * 4, &window, at / count));
    CHECK(links[at] < 0 || reach.reverse[at / count * n + links[at]] == at % count);
  }
  const pcops_voxel_table_args table = {n,    count, window, true, coords, sorted,
                                        NULL, false, false,  NULL, NULL,   NULL};
  CHECK(check_table(ctx, table, rows) == n);

  counting = (pcops_voxel_count_args){{count, window, false, sorted, NULL}, 1, counts, NULL};
  CHECK(pcops_voxel_count(ctx, &counting) == PCOPS_OK && counts[0] == counts[1]);
  reach.count = count / 2;
  CHECK(pcops_link_voxels(ctx, &reach) == PCOPS_OK && take_fault(ctx) == PCOPS_FAULT_INDEX);

  // Padded voxels that do not fit are only counted. Those of the first row alone do fit.
  int64_t made = 0, given = n;
  reach.live = &made, reach.from.live = &given;
  CHECK(pcops_link_voxels(ctx, &reach) == PCOPS_OK && take_fault(ctx) == 0);
  CHECK(made == count && sorted[0] == -1 && links[0] == -1);
  given = 1;
  CHECK(pcops_link_voxels(ctx, &reach) == PCOPS_OK && take_fault(ctx) == 0);
  CHECK(made == 1 && sorted[0] == 0 && sorted[4] == -1);
}

static void check_points(pcops_context* ctx) {
  enum { POINTS = 4099 };
  float* points = random_floats(3 * POINTS);
  points[0] = NAN;
  const pcops_grid_points grid = {POINTS, PCOPS_F32, {0.25, 0.25, 0.25}, {2, 2, 2}, points};
  const pcops_voxel_cells_args cells = {grid, {NULL, PCOPS_I32}, ARRAY(int32_t, 4 * POINTS), NULL};
  CHECK(pcops_voxel_cells(ctx, &cells) == PCOPS_OK && cells.cells[0] == -1);
  int32_t* corners = ARRAY(int32_t, 8 * POINTS);
  memset(corners, 0, sizeof(int32_t[8 * POINTS]));
  float *weights = ARRAY(float, 8 * POINTS), *grads = ARRAY(float, 3 * POINTS);
  pcops_voxel_weights_args args = {grid, false, corners, NULL, weights};
  CHECK(pcops_voxel_weights(ctx, &args) == PCOPS_OK);
  for (int p = 1; p < POINTS; p++) {
    CHECK(cells.cells[4 * p + 3] == floorf(points[3 * p + 2] * 2));
    float z = (float)cells.cells[4 * p + 3];
    for (int k = 1; k < 8; k += 2) z += weights[k * POINTS + p];
    CHECK(fabsf(z - points[3 * p + 2] * 2) < 1e-5F);
  }
  for (int at = 0; at < 8 * POINTS; at++) weights[at] = (float)(at / POINTS % 2);
  args.grad_weights = weights;
  args.out = grads;
  CHECK(pcops_voxel_weights(ctx, &args) == PCOPS_OK);
  for (int at = 3; at < 3 * POINTS; at++) CHECK(fabsf(grads[at] - (at % 3 == 2 ? 2 : 0)) < 1e-5F);
}

// Each voxel twice, through a window that keeps it in place, in a grid that starts at 0.
static void check_twins_and_grids(pcops_context* ctx, const int32_t* coords, int n) {
  int32_t* twice = ARRAY(int32_t, 8 * n);
  for (int at = 0; at < 8 * n; at++) twice[at] = coords[at % (4 * n)];
  const pcops_window line = {{1, 1, 3}, {1, 1, 1}, {0, 0, 1}, {1, 1, 1}};
  const pcops_voxel_table_args args = {
      2 * n, 2 * n, line, false, twice, twice, ARRAY(int32_t, 6 * n), true, true, NULL, NULL, NULL};
  CHECK(pcops_voxel_table(ctx, &args) == PCOPS_OK && take_fault(ctx) == 0);
  for (int row = 0; row < n; row++) {
    CHECK(args.table[2 * n + row] == row && args.table[3 * n + row] == n + row);
    for (int at = row; at < 6 * n; at += 4 * n)
      CHECK(args.table[at] < n && args.table[at] == args.table[at + n]);
  }

  const int32_t shape[3] = {5, 7, 9};
  const pcops_voxel_source from = {
      2 * n, {{1, 1, 1}, {1, 1, 1}, {0, 0, 0}, {1, 1, 1}}, false, twice, NULL};
  int32_t count = 0;
  CHECK(pcops_voxel_count(ctx, &(pcops_voxel_count_args){from, 1, &count, shape}) == PCOPS_OK);
  const pcops_link_voxels_args link = {
      from,  count, true, ARRAY(int32_t, 4 * count), ARRAY(int32_t, count), ARRAY(int32_t, 2 * n),
      shape, true,  NULL};
  CHECK(pcops_link_voxels(ctx, &link) == PCOPS_OK && take_fault(ctx) == 0);

  // Sorting in the grid's box, and in one whose keys take two words, finds the same voxels.
  int32_t box[8];
  CHECK(pcops_voxel_box(ctx, &(pcops_voxel_box_args){2 * n, twice, box}) == PCOPS_OK);
  for (int at = 0; at < 4 * n; at++)
    CHECK(coords[at] >= box[at % 4] && coords[at] <= ~box[4 + at % 4]);
  for (int wide = 0; wide < 2; wide++) {
    int32_t sorted = 0;
    const pcops_voxel_sort_args sort = {2 * n,
                                        {wide ? -(1 << 30) : 0, 0, 0, 0},
                                        {wide ? 1 << 30 : 0, wide ? 1 << 24 : 4, 6, 8},
                                        twice,
                                        ARRAY(int32_t, 2 * n),
                                        ARRAY(int32_t, 2 * n),
                                        &sorted};
    CHECK(pcops_voxel_sort(ctx, &sort) == PCOPS_OK && (wide ? sorted >= count : sorted == count));
    CHECK(memcmp(sort.firsts, link.table, count * sizeof(int32_t)) == 0);
    for (int row = 0; row < 2 * n; row++) {
      CHECK(link.reverse[row] == (sort.numbers[row] < count ? sort.numbers[row] : -1));
    }
  }

  // Row numbers, through the same grid as a volume and back.
  int32_t *numbers = ARRAY(int32_t, n), *volume = ARRAY(int32_t, 5 * 7 * 9);
  for (int row = 0; row < n; row++) numbers[row] = row + 1;
  pcops_voxel_volume_args copy = {n,      1,       {1, 5, 7, 9}, {0, 0, 0}, PCOPS_I32,
                                  coords, numbers, volume,       false};
  CHECK(pcops_voxel_volume(ctx, &copy) == PCOPS_OK && take_fault(ctx) == 0);
  copy.gather = true;
  CHECK(pcops_voxel_volume(ctx, &copy) == PCOPS_OK && count > 0);
  for (int row = 0; row < n; row++) {
    CHECK(link.reverse[row] == link.reverse[n + row]);
    CHECK(numbers[row] == (link.reverse[row] < 0 ? 0 : link.table[link.reverse[row]] + 1));
  }
  copy.gather = false, copy.box[0] = 0;
  CHECK(pcops_voxel_volume(ctx, &copy) == PCOPS_OK && take_fault(ctx) == PCOPS_FAULT_COORDINATE);
}

void test_voxels(pcops_context* ctx) {
  int32_t* rows = ARRAY(int32_t, CELLS);
  int n = 0;
  for (int cell = 0; cell < CELLS; cell++) rows[cell] = random_below(3) == 0 ? n++ : -1;
  int32_t* coords = ARRAY(int32_t, 4 * n);
  for (int cell = 0; cell < CELLS; cell++) {
    const int32_t voxel[4] = {0, cell / SIDE / SIDE - SIDE / 2, cell / SIDE % SIDE - SIDE / 2,
                              cell % SIDE - SIDE / 2};
    if (rows[cell] >= 0) memcpy(coords + 4 * rows[cell], voxel, sizeof voxel);
  }
  const pcops_window window = {{3, 1, 5}, {1, 1, 1}, {2, 0, 2}, {2, 1, 1}};
  pcops_voxel_table_args args = {n,    n,     window, false, coords, coords,
                                 NULL, false, false,  NULL,  NULL,   NULL};
  CHECK(check_table(ctx, args, rows) > n);
  check_strided(ctx, coords, n, rows);
  check_points(ctx);
  check_twins_and_grids(ctx, coords, n);

  args.table = ARRAY(int32_t, 15 * n);
  coords[1] = INT32_MIN;
  CHECK(pcops_voxel_table(ctx, &args) == PCOPS_OK && take_fault(ctx) == PCOPS_FAULT_COORDINATE);
  memcpy(coords, coords + 4, sizeof(int32_t[4]));
  CHECK(pcops_voxel_table(ctx, &args) == PCOPS_OK);
  CHECK(take_fault(ctx) == PCOPS_FAULT_DUPLICATE_VOXEL);
  args.window.stride[1] = 0;
  CHECK(pcops_voxel_table(ctx, &args) == PCOPS_INVALID_ARGUMENT);
}
