// Numbers distinct voxels by a radix sort of their places in the bounding box.
//
// An item holds a row in its low bits, and above them as much of the row's key as fits. A longer
// key is sorted by one such word at a time, the lowest first.
//
// Variants: any
#include "common/voxels/radix.h"
#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"

enum { MOST_DIGIT_BITS = 11, PART_ROWS = 1 << 15, LOOKAHEAD = 16 };

pcops_status PCOPS_VARIANT(pcops_voxel_box)(pcops_context* ctx, const pcops_voxel_box_args* a) {
  (void)ctx;
  int32_t box[8];
  for (int i = 0; i < 8; i++) box[i] = INT32_MAX;
  for (int64_t row = 0; row < a->rows; row++) {
    const voxel v = voxel_load(a->coords, row);
    if (!voxel_valid(v)) continue;
    for (int i = 0; i < 4; i++) {
      box[i] = v.at[i] < box[i] ? v.at[i] : box[i];
      box[4 + i] = ~v.at[i] < box[4 + i] ? ~v.at[i] : box[4 + i];
    }
  }
  memcpy(a->box, box, sizeof box);
  return PCOPS_OK;
}

// Each part of the items is counted and moved by one thread.
typedef struct {
  pcops_voxel_sort_args a;
  uint64_t cells;  // of the box, and the key of a row outside it
  int64_t part_rows;
  int row_bits, sorted_bits, shift, digit_bits;
  uint64_t *items, *spare;
  int32_t* places;  // (parts, 2^digit_bits)
} sorter;

static int bit_length(uint64_t x) { return 64 - __builtin_clzll(x | 1); }

PCOPS_INLINE int32_t row_of(const sorter* s, uint64_t item) {
  return (int32_t)(item & ((1ULL << s->row_bits) - 1));
}

PCOPS_INLINE uint64_t key_of(const sorter* s, int64_t row) {
  return place_in_box(&s->a, s->cells, row);
}

static void list_words(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const sorter s = *(const sorter*)state;
  for (int64_t i = begin; i < end; i++) {
    const int64_t row = s.sorted_bits ? row_of(&s, s.items[i]) : i;
    s.items[i] = key_of(&s, row) >> s.sorted_bits << s.row_bits | row;
  }
}

PCOPS_INLINE void visit_parts(const sorter s, int64_t begin, int64_t end, bool move) {
  const uint64_t mask = (1U << s.digit_bits) - 1;
  for (int64_t part = begin; part < end; part++) {
    int32_t* places = s.places + (part << s.digit_bits);
    const int64_t last = pcops_min((part + 1) * s.part_rows, s.a.rows);
    for (int64_t i = part * s.part_rows; i < last; i++) {
      const int32_t place = places[s.items[i] >> s.shift & mask]++;
      if (move) s.spare[place] = s.items[i];
    }
  }
}

static void count_digits(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  visit_parts(*(const sorter*)state, begin, end, false);
}

static void move_items(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  visit_parts(*(const sorter*)state, begin, end, true);
}

static void sort_by_digit(const pcops_context* ctx, sorter* s, int64_t parts) {
  memset(s->places, 0, parts * sizeof *s->places << s->digit_bits);
  pcops_parallel(ctx, parts, 1, count_digits, s);
  int32_t total = 0;
  for (int digit = 0; digit < 1 << s->digit_bits; digit++) {
    for (int64_t part = 0; part < parts; part++) {
      int32_t* place = s->places + (part << s->digit_bits) + digit;
      const int32_t count = *place;
      *place = total;
      total += count;
    }
  }
  pcops_parallel(ctx, parts, 1, move_items, s);
  uint64_t* sorted = s->spare;
  s->spare = s->items;
  s->items = sorted;
}

static void number_runs(const sorter s, bool whole_keys) {
  int32_t count = 0;
  uint64_t previous = s.cells;
  for (int64_t i = 0; i < s.a.rows; i++) {
    __builtin_prefetch(s.a.numbers + row_of(&s, s.items[pcops_min(i + LOOKAHEAD, s.a.rows - 1)]));
    const int32_t row = row_of(&s, s.items[i]);
    const uint64_t key = whole_keys ? s.items[i] >> s.row_bits : key_of(&s, row);
    s.a.firsts[count] = row;  // kept if a run starts here
    count += key != previous && key != s.cells;
    s.a.numbers[row] = key == s.cells ? -1 : count - 1;
    previous = key;
  }
  *s.a.count = count;
}

pcops_status PCOPS_VARIANT(pcops_voxel_sort)(pcops_context* ctx, const pcops_voxel_sort_args* a) {
  const int64_t parts = pcops_min(ctx->threads, a->rows / pcops_chunk_size(PART_ROWS) + 1);
  sorter s = {.a = *a, .cells = 1, .part_rows = pcops_ceil_div(a->rows, parts)};
  for (int i = 0; i < 4; i++) s.cells *= (int64_t)a->high[i] - a->low[i] + 1;
  s.row_bits = bit_length(a->rows);
  PCOPS_TRY_ALLOCATE(ctx, s.items, a->rows);
  PCOPS_TRY_ALLOCATE(ctx, s.spare, a->rows);
  PCOPS_TRY_ALLOCATE(ctx, s.places, parts << MOST_DIGIT_BITS);
  const int key_bits = bit_length(s.cells), word_bits = 64 - s.row_bits;
  for (; s.sorted_bits < key_bits; s.sorted_bits += word_bits) {
    pcops_parallel(ctx, a->rows, PART_ROWS, list_words, &s);
    const int64_t bits = pcops_min(key_bits - s.sorted_bits, word_bits);
    const int64_t passes = pcops_ceil_div(bits, pcops_min(s.row_bits, MOST_DIGIT_BITS));
    s.digit_bits = (int)pcops_ceil_div(bits, passes);
    for (s.shift = s.row_bits; s.shift < s.row_bits + bits; s.shift += s.digit_bits) {
      sort_by_digit(ctx, &s, parts);
    }
  }
  number_runs(s, key_bits <= word_bits);
  return PCOPS_OK;
}
