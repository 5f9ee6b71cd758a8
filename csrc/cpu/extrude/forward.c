// Extrusion only moves labels, so their size is all that matters.
//
// Variants: any
#include "common/extrude/columns.h"

#include "cpu/base/pages.h"
#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"

enum { CHUNK_BYTES = 1 << 20 };

// `size` is a constant at each call, which turns the copies into vector stores.
PCOPS_INLINE void fill_columns(const pcops_extrude_args* a, int64_t begin, int64_t end,
                               int64_t size) {
  const int64_t depth = a->depth;
  for (int64_t pixel = begin; pixel < end; pixel++) {
    const int64_t levels = extrude_levels(a, pixel);
    char label[sizeof(uint64_t)];
    memcpy(label, (const char*)a->in + pixel * size, size);
    char* column = (char*)a->out + pixel * depth * size;
    for (int64_t z = 0; z < levels; z++) memcpy(column + z * size, label, size);
    memset(column + levels * size, 0, (depth - levels) * size);
  }
}

static void fill_chunk(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const pcops_extrude_args* a = state;
  switch (pcops_dtype_size(a->dtype)) {
    case 1:
      fill_columns(a, begin, end, 1);
      break;
    case 2:
      fill_columns(a, begin, end, 2);
      break;
    case 4:
      fill_columns(a, begin, end, 4);
      break;
    default:
      fill_columns(a, begin, end, 8);
  }
}

pcops_status PCOPS_VARIANT(pcops_extrude)(pcops_context* ctx, const pcops_extrude_args* a) {
  const int64_t column_bytes = a->depth * pcops_dtype_size(a->dtype);
  pcops_prefer_huge_pages(a->out, a->pixels * column_bytes);
  pcops_parallel(ctx, a->pixels, CHUNK_BYTES / column_bytes, fill_chunk, (void*)a);
  return PCOPS_OK;
}
