// How a neighbour table and a weight are read, and the sizes of what a GPU derives from a table.
#ifndef PCOPS_COMMON_SPARSE_CONV_TABLE_H
#define PCOPS_COMMON_SPARSE_CONV_TABLE_H

#include "common/base.h"
#include "pcops/sparse_conv.h"

// The input row that output `o` reads at offset `k`, or -1.
PCOPS_INLINE int32_t sparse_neighbor(const pcops_neighbor_table* map, int64_t k, int64_t o,
                                     pcops_fault_flag flag) {
  const int32_t row = map->table[k * map->rows_out + o];
  if ((uint32_t)row < (uint32_t)map->rows_in) return row;
  if (row != -1) pcops_report(flag, PCOPS_FAULT_PAIR);
  return -1;
}

// Reads pair `p`, and tells whether both of its rows exist.
PCOPS_INLINE bool sparse_pair(const pcops_sparse_table_args* a, int64_t p, int64_t* in,
                              int64_t* out, pcops_fault_flag flag) {
  *in = pcops_index_at(a->pairs, 2 * p + a->swapped);
  *out = pcops_index_at(a->pairs, 2 * p + !a->swapped);
  if ((uint64_t)*in < (uint64_t)a->rows_in && (uint64_t)*out < (uint64_t)a->rows_out) return true;
  pcops_report(flag, PCOPS_FAULT_PAIR);
  return false;
}

// How many elements apart a weight's neighbours lie in memory, along each of its dimensions.
typedef struct {
  int64_t offset, in, out;
} weight_strides;

PCOPS_INLINE weight_strides layer_strides(int64_t offsets, int64_t in, int64_t out,
                                          bool outputs_first) {
  const weight_strides usual = {in * out, out, 1}, first = {in, 1, offsets * in};
  return outputs_first ? first : usual;
}

PCOPS_INLINE weight_strides strides_of_weight(const pcops_sparse_conv_args* a) {
  if (!a->adjoint)
    return layer_strides(a->map.offsets, a->channels_in, a->channels_out, a->outputs_first);
  const weight_strides layer =
      layer_strides(a->map.offsets, a->channels_out, a->channels_in, a->outputs_first);
  const weight_strides swapped = {layer.offset, layer.out, layer.in};
  return swapped;
}

// A plan is one record for each tile of rows, made of groups: see cuda/sparse_conv/plan.cuh.
enum { SPARSE_GROUP_ROWS = 32, SPARSE_TILE_GROUPS = 4, SPARSE_TILE_ROWS = 128 };

PCOPS_INLINE int64_t sparse_mask_words(int64_t offsets) { return (offsets + 31) / 32; }

PCOPS_INLINE int64_t sparse_tile_words(int64_t offsets) {
  return SPARSE_TILE_ROWS * (offsets + 1) + SPARSE_TILE_GROUPS * sparse_mask_words(offsets);
}

// The later offsets of a symmetric table have the pairs of the earlier ones, swapped.
PCOPS_INLINE int64_t sparse_pair_lists(const pcops_neighbor_table* map) {
  return map->symmetric ? (map->offsets + 1) / 2 : map->offsets;
}

#endif
