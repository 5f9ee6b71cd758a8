// Copies the rows that an index names. The output is one flat array of the widest units that divide
// a row, so that every store is coalesced and aligned whatever the number of channels.
#include "cuda/rows/packs.cuh"
#include "pcops/rows.h"

namespace pcops::rows {
namespace {

// Units that a thread has in flight.
template <typename Unit>
constexpr int kSteps = sizeof(Unit) == 16 ? 4 : 8;

// Divides a number below 2^31 by a multiplication.
struct Divisor {
  uint64_t inverse;
  explicit Divisor(int64_t by) : inverse(UINT64_MAX / pcops_max(by, 1)) {}
  __device__ uint32_t quotient(uint32_t x) const { return __umul64hi(x + 1, inverse); }
};

// A row has `units` units. A floating Unit is one element, from which the centre is subtracted.
template <typename Unit, typename Index>
__global__ void __launch_bounds__(kThreads)
    copy_rows(const pcops_gather_rows_args a, uint32_t units, const Divisor by_units,
              const Divisor by_group, const pcops_fault_flag fault) {
  constexpr int kCount = kSteps<Unit>;
  const int64_t first = int64_t{blockIdx.x} * (kCount * kThreads);
  const auto first_row =
      static_cast<uint32_t>(first < INT32_MAX ? by_units.quotient(first) : first / units);
  const uint32_t start = static_cast<uint32_t>(first) - first_row * units + threadIdx.x;
  const uint32_t last_row = a.rows_out - 1;
  uint32_t rows[kCount], columns[kCount];
  Index sources[kCount];
#pragma unroll
  for (int u = 0; u < kCount; u++) {
    const uint32_t further = by_units.quotient(start + u * kThreads);
    rows[u] = first_row + further;
    columns[u] = start + u * kThreads - further * units;
    sources[u] = __ldg(static_cast<const Index*>(a.idx.data) + min(rows[u], last_row));
  }
  Unit values[kCount] = {};
  [[maybe_unused]] Unit centres[kCount] = {};
  bool bad = false;
#pragma unroll
  for (int u = 0; u < kCount; u++) {
    const bool inside =
        static_cast<std::make_unsigned_t<Index>>(sources[u]) < static_cast<uint32_t>(a.rows_in);
    bad |= !inside && sources[u] != -1;
    if (inside)
      values[u] = __ldg(static_cast<const Unit*>(a.in) +
                        uint64_t{static_cast<uint32_t>(sources[u])} * units + columns[u]);
    if constexpr (std::is_floating_point_v<Unit>) {
      const uint32_t width = a.centre_channels;
      if (inside && columns[u] < width) {
        centres[u] =
            __ldg(static_cast<const Unit*>(a.centres) +
                  uint64_t{by_group.quotient(min(rows[u], last_row))} * width + columns[u]);
      }
    }
  }
  Unit* out = static_cast<Unit*>(a.out) + first + threadIdx.x;
#pragma unroll
  for (int u = 0; u < kCount; u++) {
    if constexpr (std::is_floating_point_v<Unit>) values[u] -= centres[u];
    if (rows[u] <= last_row) __stcs(out + u * kThreads, values[u]);
  }
  if (bad) pcops_report(fault, PCOPS_FAULT_INDEX);
}

template <typename Unit>
pcops_status copy(pcops_context* ctx, const pcops_gather_rows_args& a) {
  const int64_t units = a.channels * pcops_dtype_size(a.dtype) / sizeof(Unit);
  const auto kernel =
      a.idx.dtype == PCOPS_I64 ? copy_rows<Unit, int64_t> : copy_rows<Unit, int32_t>;
  const Shape shape = {blocks_for(a.rows_out * units, kSteps<Unit> * kThreads), kThreads};
  return launch(ctx, kernel, shape, a, units, Divisor(units), Divisor(a.group), ctx->fault);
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
  if (fits(8)) return copy<uint2>(ctx, *a);
  if (fits(4)) return copy<uint32_t>(ctx, *a);
  return fits(2) ? copy<uint16_t>(ctx, *a) : copy<uint8_t>(ctx, *a);
}

}  // namespace pcops::rows
