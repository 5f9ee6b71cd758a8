// Copies the rows that an index names.
//
// Variants: any
#include "cpu/base/pages.h"
#include "cpu/base/parallel.h"
#include "cpu/rows/channels.h"
#include "pcops/rows.h"

enum { CHUNK_BYTES = 1 << 18, PREFETCH_ROWS = 8, SHORT_BYTES = 32 };

typedef struct {
  pcops_gather_rows_args a;
  pcops_fault_flag fault;
  int64_t bytes;  // of a row
} job;

// Moves `step` bytes at a time, and the last `step` again if they do not divide the row.
PCOPS_INLINE void copy_by(size_t step, char* to, const char* from, size_t bytes) {
  for (size_t at = 0; at + step < bytes; at += step) memcpy(to + at, from + at, step);
  memcpy(to + bytes - step, from + bytes - step, step);
}

PCOPS_INLINE void copy_row(char* to, const char* from, size_t bytes) {
  if (bytes >= VECTOR_BYTES && bytes <= 2048) {
    copy_by(VECTOR_BYTES, to, from, bytes);
  } else if (bytes >= 4 && bytes < VECTOR_BYTES) {
    copy_by(4, to, from, bytes);
  } else {
    memcpy(to, from, bytes);
  }
}

PCOPS_INLINE void subtract_centre(const pcops_gather_rows_args* a, int64_t row, int64_t source) {
  const int64_t to = row * a->channels, from = source * a->channels;
  const int64_t centre = (int64_t)((uint32_t)row / (uint32_t)a->group) * a->centre_channels;
  for (int64_t c = 0; c < a->centre_channels; c++) {
    if (a->dtype == PCOPS_F32) {
      ((float*)a->out)[to + c] =
          ((const float*)a->in)[from + c] - ((const float*)a->centres)[centre + c];
    } else {
      ((double*)a->out)[to + c] =
          ((const double*)a->in)[from + c] - ((const double*)a->centres)[centre + c];
    }
  }
}

static void copy_chunk(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job w = *(const job*)state;
  const char* in = w.a.in;
  for (int64_t row = begin; row < end; row++) {
    const int64_t coming = pcops_index_at(w.a.idx, pcops_min(row + PREFETCH_ROWS, end - 1));
    if ((uint64_t)coming < (uint64_t)w.a.rows_in) prefetch_row(in + coming * w.bytes, w.bytes);
    const int64_t source = pcops_checked_index(pcops_index_at(w.a.idx, row), w.a.rows_in, w.fault);
    char* to = (char*)w.a.out + row * w.bytes;
    if (source < 0) {
      memset(to, 0, (size_t)w.bytes);
      continue;
    }
    copy_row(to, in + source * w.bytes, (size_t)w.bytes);
    if (w.a.centres) subtract_centre(&w.a, row, source);
  }
}

// A row of `step` to 2 `step` bytes is two moves, from `zeros` if it is missing. Nothing branches
// on the index, whose -1s come at random in padded lists.
PCOPS_INLINE void copy_short_rows(size_t step, pcops_dtype index_type, const job* w, int64_t begin,
                                  int64_t end) {
  static const char zeros[SHORT_BYTES];
  const char* const bases[] = {zeros, w->a.in};
  const pcops_indices idx = {w->a.idx.data, index_type};
  const uint64_t bytes = w->bytes, rows = w->a.rows_in;
  char* to = (char*)w->a.out + begin * bytes;
  uint64_t highest = 0;
  for (int64_t row = begin; row < end; row++, to += bytes) {
    const uint64_t source = pcops_index_at(idx, row), present = source < rows;
    highest = source + 1 > highest ? source + 1 : highest;
    const char* from = bases[present] + (source * bytes & -present);
    memcpy(to, from, step);
    if (bytes > step) memcpy(to + bytes - step, from + bytes - step, step);
  }
  if (highest > rows) pcops_report(w->fault, PCOPS_FAULT_INDEX);
}

PCOPS_INLINE void copy_short_by(size_t step, const job* w, int64_t begin, int64_t end) {
  if (w->a.idx.dtype == PCOPS_I64) {
    copy_short_rows(step, PCOPS_I64, w, begin, end);
  } else {
    copy_short_rows(step, PCOPS_I32, w, begin, end);
  }
}

static void copy_short_chunk(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job* w = state;
  if (w->bytes >= 16) {
    copy_short_by(16, w, begin, end);
  } else if (w->bytes >= 8) {
    copy_short_by(8, w, begin, end);
  } else {
    copy_short_by(4, w, begin, end);
  }
}

pcops_status PCOPS_VARIANT(pcops_gather_rows)(pcops_context* ctx, const pcops_gather_rows_args* a) {
  job work = {*a, ctx->fault, a->channels * pcops_dtype_size(a->dtype)};
  pcops_prefer_huge_pages(a->out, a->rows_out * work.bytes);
  const bool is_short = work.bytes >= 4 && work.bytes <= SHORT_BYTES && !a->centres;
  pcops_parallel(ctx, a->rows_out, CHUNK_BYTES / (work.bytes + 32),
                 is_short ? copy_short_chunk : copy_chunk, &work);
  return PCOPS_OK;
}
