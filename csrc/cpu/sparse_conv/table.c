// Reverses a neighbour table, and builds one from lists of pairs.
//
// Variants: any
#include "common/sparse_conv/table.h"
#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"

enum { CHUNK_ENTRIES = 1 << 15 };

typedef struct {
  const pcops_sparse_derive_args* args;
  pcops_fault_flag fault;
} reverse_job;

typedef struct {
  const pcops_sparse_table_args* args;
  pcops_fault_flag fault;
} table_job;

static void clear(int32_t* table, int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; i++) table[i] = -1;
}

static void enter(int32_t* entry, int64_t row, pcops_fault_flag fault) {
  if (*entry != -1) pcops_report(fault, PCOPS_FAULT_REPEATED_PAIR);
  *entry = (int32_t)row;
}

static void reverse_offsets(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const reverse_job* job = state;
  const pcops_neighbor_table map = job->args->map;
  for (int64_t k = begin; k < end; k++) {
    clear(job->args->out, k * map.rows_in, (k + 1) * map.rows_in);
    for (int64_t o = 0; o < map.rows_out; o++) {
      const int32_t i = sparse_neighbor(&map, k, o, job->fault);
      if (i >= 0) enter(job->args->out + k * map.rows_in + i, o, job->fault);
    }
  }
}

static void enter_offsets(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const table_job* job = state;
  const pcops_sparse_table_args* a = job->args;
  int64_t p = 0;
  for (int64_t k = 0; k < begin; k++) p += pcops_index_at(a->counts, k);
  for (int64_t k = begin; k < end; k++) {
    clear(a->table, k * a->rows_out, (k + 1) * a->rows_out);
    for (const int64_t last = p + pcops_index_at(a->counts, k); p < last; p++) {
      int64_t i, o;
      if (sparse_pair(a, p, &i, &o, job->fault))
        enter(a->table + k * a->rows_out + o, i, job->fault);
    }
  }
}

pcops_status PCOPS_VARIANT(pcops_sparse_reverse)(pcops_context* ctx,
                                                 const pcops_sparse_derive_args* a) {
  reverse_job job = {a, ctx->fault};
  pcops_parallel(ctx, a->map.offsets, CHUNK_ENTRIES / (a->map.rows_out + 1) + 1, reverse_offsets,
                 &job);
  return PCOPS_OK;
}

pcops_status PCOPS_VARIANT(pcops_sparse_table)(pcops_context* ctx,
                                               const pcops_sparse_table_args* a) {
  table_job job = {a, ctx->fault};
  pcops_parallel(ctx, a->offsets, CHUNK_ENTRIES / (a->rows_out + 1) + 1, enter_offsets, &job);
  return PCOPS_OK;
}
