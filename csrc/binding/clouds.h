// Unwraps the two batches of clouds that a neighbour search takes.
#pragma once

#include "binding/call.h"
#include "pcops/neighbors.h"

namespace pcops {

struct Names {
  const char *query, *points, *query_lengths, *lengths;
};
inline constexpr Names kSearchNames = {"query", "points", "query_lengths", "lengths"};

struct Pairs {
  Dim b{"B"}, m{"M"}, n{"N"}, d{"D"};
  pcops_cloud_pairs args{};

  Pairs(Call& call, const Tensor& query, const Tensor& points, const MaybeTensor& query_lengths,
        const MaybeTensor& lengths, const Names& names = kSearchNames, bool spatial = false) {
    const Extent dim = spatial ? Extent(3) : Extent(d);
    const Array from = call.in(names.query, query, kReals, {b, m, dim});
    const Array to = call.in(names.points, points, from.dtype, {b, n, dim});
    const Array from_lengths = call.in(names.query_lengths, query_lengths, kIndices, {b});
    const Array to_lengths = call.in(names.lengths, lengths, kIndices, {b});
    args = {b,
            spatial ? 3 : d.size,
            from.dtype,
            {m, from.data, from_lengths.indices()},
            {n, to.data, to_lengths.indices()}};
  }
};

}  // namespace pcops
