// Copies the rows that an index names. The output is one flat array of the widest units that divide
// a row, so that every store is coalesced and aligned whatever the number of channels.
#include "cuda/rows/packs.cuh"
#include "pcops/rows.h"

namespace pcops::rows {
namespace {

// Divides a number below 2^31 by a multiplication and a shift (Granlund and Montgomery).
struct Divisor {
  uint32_t shift, factor;
  explicit Divisor(int64_t by)
      : shift(by > 1 ? 64 - __builtin_clzll(by - 1) : 0),
        factor(by > 1 ? (uint64_t{1} << 32) * ((uint64_t{1} << shift) - by) / by + 1 : 0) {}
  __device__ uint32_t quotient(uint32_t x) const { return (__umulhi(x, factor) + x) >> shift; }
};

// Packs that a thread has in flight.
constexpr int kSteps = 4;

// A row has `units` units, and a thread stores N at a time, which come from at most two rows. A
// floating Unit is one element, from which the centre is subtracted.
template <typename Unit, int N, typename Index>
__global__ void __launch_bounds__(kThreads)
    copy_rows(const pcops_gather_rows_args a, uint32_t units, const Divisor by_units,
              const Divisor by_group, const pcops_fault_flag fault) {
  constexpr int kRows = N > 1 ? 2 : 1, kStride = kThreads * N;
  const int64_t first = int64_t{blockIdx.x} * (kSteps * kStride);
  const auto first_row =
      static_cast<uint32_t>(first < INT32_MAX ? by_units.quotient(first) : first / units);
  const uint32_t start = static_cast<uint32_t>(first) - first_row * units + threadIdx.x * N;
  const uint32_t last_row = a.rows_out - 1, width = a.centre_channels;
  uint32_t rows[kSteps], columns[kSteps];
  Index sources[kSteps][kRows];
#pragma unroll
  for (int u = 0; u < kSteps; u++) {
    const uint32_t further = by_units.quotient(start + u * kStride);
    rows[u] = first_row + further;
    columns[u] = start + u * kStride - further * units;
#pragma unroll
    for (int r = 0; r < kRows; r++)
      sources[u][r] = __ldg(static_cast<const Index*>(a.idx.data) + min(rows[u] + r, last_row));
  }
  const auto inside = [&](Index source) {
    return static_cast<std::make_unsigned_t<Index>>(source) < static_cast<uint32_t>(a.rows_in);
  };
  Pack<Unit, N> packs[kSteps] = {};
  [[maybe_unused]] Pack<Unit, N> centres[kSteps] = {};
  bool bad = false;
#pragma unroll
  for (int u = 0; u < kSteps; u++) {
    // Pointers to the pack's first unit, as if all of it lay in one of the rows.
    const Unit *from[kRows], *centre[kRows];
    bool present[kRows];
#pragma unroll
    for (int r = 0; r < kRows; r++) {
      const int32_t column = columns[u] - r * units;
      present[r] = inside(sources[u][r]);
      bad |= !present[r] && sources[u][r] != -1;
      from[r] = static_cast<const Unit*>(a.in) +
                uint64_t{static_cast<uint32_t>(sources[u][r])} * units + column;
      centre[r] = static_cast<const Unit*>(a.centres) +
                  uint64_t{by_group.quotient(min(rows[u] + r, last_row))} * width + column;
    }
#pragma unroll
    for (int j = 0; j < N; j++) {
      const bool next = j > 0 && columns[u] + j >= units,
                 named = next ? present[kRows - 1] : present[0];
      if (named) packs[u].at[j] = __ldg((next ? from[kRows - 1] : from[0]) + j);
      if constexpr (std::is_floating_point_v<Unit>) {
        if (named && columns[u] + j - (next ? units : 0) < width)
          centres[u].at[j] = __ldg((next ? centre[kRows - 1] : centre[0]) + j);
      }
    }
  }
  Unit* out = static_cast<Unit*>(a.out) + first + threadIdx.x * N;
  const int32_t left = pcops_min(a.rows_out * units - first, kSteps * kStride) - threadIdx.x * N;
#pragma unroll
  for (int u = 0; u < kSteps; u++) {
    if constexpr (std::is_floating_point_v<Unit>) {
#pragma unroll
      for (int j = 0; j < N; j++) packs[u].at[j] -= centres[u].at[j];
    }
    if constexpr (sizeof(Pack<Unit, N>) > 1) {
      if (u * kStride + N <= left) {
        store_streaming(reinterpret_cast<Pack<Unit, N>*>(out + u * kStride), packs[u]);
        continue;
      }
    }
#pragma unroll
    for (int j = 0; j < N; j++) {
      if (u * kStride + j < left) out[u * kStride + j] = packs[u].at[j];
    }
  }
  if (bad) pcops_report(fault, PCOPS_FAULT_INDEX);
}

template <typename Unit, int N = std::min<int>(16 / sizeof(Unit), 4)>
pcops_status copy(pcops_context* ctx, const pcops_gather_rows_args& a) {
  const int64_t units = a.channels * pcops_dtype_size(a.dtype) / sizeof(Unit);
  if constexpr (N > 1) {
    if (units < N - 1 || !aligned(a.out, N * sizeof(Unit))) return copy<Unit, 1>(ctx, a);
  }
  const auto kernel =
      a.idx.dtype == PCOPS_I64 ? copy_rows<Unit, N, int64_t> : copy_rows<Unit, N, int32_t>;
  const Shape shape = {blocks_for(a.rows_out * units, kSteps * kThreads * N), kThreads};
  return launch(ctx, kernel, shape, a, units, Divisor(units), Divisor(a.centres ? a.group : 1),
                ctx->fault);
}

}  // namespace

extern "C" pcops_status pcops_gather_rows_cuda(pcops_context* ctx,
                                               const pcops_gather_rows_args* a) {
  if (a->centres) return a->dtype == PCOPS_F32 ? copy<float>(ctx, *a) : copy<double>(ctx, *a);
  const auto fits = [&](int bytes) {
    return a->channels * pcops_dtype_size(a->dtype) % bytes == 0 && aligned(a->in, bytes) &&
           aligned(a->out, bytes);
  };
  if (fits(16)) return copy<uint4>(ctx, *a);
  if (fits(4)) return copy<uint32_t>(ctx, *a);
  return fits(2) ? copy<uint16_t>(ctx, *a) : copy<uint8_t>(ctx, *a);
}

}  // namespace pcops::rows
