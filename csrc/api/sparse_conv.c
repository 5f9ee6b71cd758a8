// Checks and dispatches sparse convolution, and what is derived from its maps.
#include "common/sparse_conv/table.h"

#include "api/dispatch.h"
#include "pcops/grouped_conv.h"

PCOPS_DISPATCHER(run_sparse_conv, pcops_sparse_conv, pcops_sparse_conv_args)
PCOPS_DISPATCHER(run_sparse_weight_grad, pcops_sparse_weight_grad, pcops_sparse_weight_grad_args)
PCOPS_DISPATCHER(run_sparse_reverse, pcops_sparse_reverse, pcops_sparse_derive_args)
PCOPS_DISPATCHER(run_sparse_plan, pcops_sparse_plan, pcops_sparse_derive_args)
PCOPS_DISPATCHER(run_sparse_pairs, pcops_sparse_pairs, pcops_sparse_derive_args)
PCOPS_DISPATCHER(run_sparse_table, pcops_sparse_table, pcops_sparse_table_args)
PCOPS_DISPATCHER(run_grouped_conv, pcops_grouped_conv, pcops_grouped_conv_args)
PCOPS_DISPATCHER(run_grouped_weight_grad, pcops_grouped_weight_grad, pcops_grouped_weight_grad_args)

static bool within(int64_t x, int64_t low, int64_t high) { return x >= low && x <= high; }

static pcops_status validate_map(pcops_context* ctx, const pcops_neighbor_table* map) {
  PCOPS_REQUIRE(ctx, within(map->offsets, 1, PCOPS_MAX_OFFSETS),
                "a kernel must have from 1 to 32768 offsets");
  PCOPS_REQUIRE(ctx,
                within(map->rows_in, 0, PCOPS_MAX_ROWS) && within(map->rows_out, 0, PCOPS_MAX_ROWS),
                "there must be at most 2^31 - 2^16 rows");
  PCOPS_REQUIRE(ctx, !map->symmetric || map->rows_in == map->rows_out,
                "a symmetric map must have as many input rows as output rows");
  return PCOPS_OK;
}

static pcops_status validate_channels(pcops_context* ctx, int64_t in, int64_t out) {
  PCOPS_REQUIRE(ctx, within(in, 0, PCOPS_MAX_CHANNELS) && within(out, 0, PCOPS_MAX_CHANNELS),
                "there must be at most 2^20 channels");
  return PCOPS_OK;
}

static pcops_status validate_parameter(pcops_context* ctx, pcops_dtype parameter,
                                       pcops_dtype dtype) {
  const bool half = dtype == PCOPS_F16 || dtype == PCOPS_BF16;
  if (parameter == dtype || (half && parameter == PCOPS_F32)) return PCOPS_OK;
  return pcops_fail(ctx, PCOPS_INVALID_TYPE, "weight and bias must have the features' dtype");
}

static pcops_status validate_derived(pcops_context* ctx, const int32_t* words) {
  PCOPS_REQUIRE(ctx, ctx->device == PCOPS_CPU || (words && (uintptr_t)words % 16 == 0),
                "a GPU needs the map's plan or pairs, aligned to 16 bytes");
  return PCOPS_OK;
}

pcops_status pcops_sparse_conv(pcops_context* ctx, const pcops_sparse_conv_args* args) {
  PCOPS_TRY(validate_map(ctx, &args->map));
  PCOPS_TRY(validate_channels(ctx, args->channels_in, args->channels_out));
  PCOPS_TRY(validate_parameter(ctx, args->weight_dtype, args->dtype));
  if (args->bias) PCOPS_TRY(validate_parameter(ctx, args->bias_dtype, args->dtype));
  if (args->map.rows_out == 0 || args->channels_out == 0) return PCOPS_OK;
  PCOPS_TRY(validate_derived(ctx, args->plan));
  return run_sparse_conv(ctx, args, args->dtype);
}

pcops_status pcops_sparse_weight_grad(pcops_context* ctx,
                                      const pcops_sparse_weight_grad_args* args) {
  PCOPS_TRY(validate_map(ctx, &args->map));
  PCOPS_TRY(validate_channels(ctx, args->channels_in, args->channels_out));
  PCOPS_TRY(validate_parameter(ctx, args->weight_dtype, args->dtype));
  if (args->channels_in == 0 || args->channels_out == 0) return PCOPS_OK;
  PCOPS_TRY(validate_derived(ctx, args->pairs));
  return run_sparse_weight_grad(ctx, args, args->dtype);
}

static pcops_status validate_groups(pcops_context* ctx, const pcops_grouped_layer* layer) {
  PCOPS_TRY(validate_map(ctx, &layer->map));
  PCOPS_REQUIRE(ctx,
                within(layer->groups, 1, PCOPS_MAX_CHANNELS) &&
                    within(layer->width_in, 1, PCOPS_MAX_CHANNELS) &&
                    within(layer->width_out, 1, PCOPS_MAX_CHANNELS),
                "groups and their widths must be from 1 to 2^20");
  return validate_channels(ctx, layer->groups * layer->width_in, layer->groups * layer->width_out);
}

pcops_status pcops_grouped_conv(pcops_context* ctx, const pcops_grouped_conv_args* args) {
  PCOPS_TRY(validate_groups(ctx, &args->layer));
  return args->layer.map.rows_out == 0 ? PCOPS_OK : run_grouped_conv(ctx, args, args->layer.dtype);
}

pcops_status pcops_grouped_weight_grad(pcops_context* ctx,
                                       const pcops_grouped_weight_grad_args* args) {
  PCOPS_TRY(validate_groups(ctx, &args->layer));
  return run_grouped_weight_grad(ctx, args, args->layer.dtype);
}

pcops_status pcops_sparse_reverse(pcops_context* ctx, const pcops_sparse_derive_args* args) {
  PCOPS_TRY(validate_map(ctx, &args->map));
  return run_sparse_reverse(ctx, args, PCOPS_I32);
}

pcops_status pcops_sparse_plan(pcops_context* ctx, const pcops_sparse_derive_args* args) {
  PCOPS_TRY(validate_map(ctx, &args->map));
  if (args->map.rows_out == 0) return PCOPS_OK;
  PCOPS_TRY(validate_derived(ctx, args->out));
  return run_sparse_plan(ctx, args, PCOPS_I32);
}

pcops_status pcops_sparse_pairs(pcops_context* ctx, const pcops_sparse_derive_args* args) {
  PCOPS_TRY(validate_map(ctx, &args->map));
  PCOPS_TRY(validate_derived(ctx, args->out));
  return run_sparse_pairs(ctx, args, PCOPS_I32);
}

int64_t pcops_sparse_plan_size(const pcops_neighbor_table* map) {
  return pcops_ceil_div(map->rows_out, SPARSE_TILE_ROWS) * sparse_tile_words(map->offsets);
}

int64_t pcops_sparse_pairs_size(const pcops_neighbor_table* map) {
  return sparse_pair_lists(map) * 2 * (map->rows_out + 1);
}

pcops_status pcops_sparse_table(pcops_context* ctx, const pcops_sparse_table_args* args) {
  const pcops_neighbor_table map = {args->offsets, args->rows_in, args->rows_out, NULL, false};
  PCOPS_TRY(validate_map(ctx, &map));
  const char* const bad_counts =
      "neighbor_offset must hold the number of pairs of each offset, adding up to neighbor_map's "
      "rows";
  int64_t left = args->pair_count;
  for (int64_t k = 0; k < args->offsets; k++) {
    const int64_t count = pcops_index_at(args->counts, k);
    PCOPS_REQUIRE(ctx, within(count, 0, left), bad_counts);
    left -= count;
  }
  PCOPS_REQUIRE(ctx, left == 0, bad_counts);
  return run_sparse_table(ctx, args, PCOPS_I32);
}
