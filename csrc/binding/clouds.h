// Unwraps a batch of clouds, and the two that a neighbour search takes.
#pragma once

#include "binding/call.h"
#include "pcops/neighbors.h"

namespace pcops {

// A batch as an operator takes it: (B, N, D) padded, or (N, D) packed, which without `ptr` is one
// cloud. A negative `max_points` is none.
struct CloudArguments {
  const char* name;
  Tensor points;
  const char* lengths_name = "";
  MaybeTensor lengths = std::nullopt;
  const char* ptr_name = "";
  MaybeTensor ptr = std::nullopt;
  int64_t max_points = -1;
};

// Checks a `ptr` against the batch size `b`, or sets that from it.
inline pcops_indices unwrap_ptr(Call& call, const char* name, const Tensor& ptr, Dim& b) {
  Dim ends{"B + 1", b.size < 0 ? -1 : b.size + 1};
  const Array array = call.in(name, ptr, kIndices, {ends});
  b.size = call.within(name, ends, 1, INT32_MAX) - 1;
  return array.indices();
}

struct Clouds {
  Dim& b;
  Dim n;
  bool flat;  // the tensors have no batch axis
  pcops_dtype dtype;
  pcops_clouds args{};

  // Packed clouds are refused unless `packable`.
  Clouds(Call& call, const CloudArguments& given, Types types, Dim& batch, const char* size,
         Extent dim, bool packable = true)
      : b(batch), n{size}, flat(packable && (given.ptr || given.points.dim() == 2)) {
    const Array points = in(call, given.name, given.points, types, dim);
    dtype = points.dtype;
    args.size = args.rows = n;
    args.data = points.data;
    if (given.ptr) {
      args.ptr = unwrap_ptr(call, given.ptr_name, *given.ptr, b);
      if (given.max_points >= 0) args.size = given.max_points;
    } else {
      if (flat) b.size = call.within("B", b.size < 0 ? 1 : b.size, 1, 1);
      if (given.max_points >= 0) call.within("max_points", given.max_points, n, INT64_MAX);
    }
    args.lengths = call.in(given.lengths_name, given.lengths, kIndices, {b}).indices();
  }

  // A tensor with a row for each point, whose shape goes on with `rest`.
  template <typename T, typename... Rest>
  Array in(Call& call, const char* name, const T& tensor, Types types, Rest&&... rest) {
    return flat ? call.in(name, tensor, types, {n, rest...})
                : call.in(name, tensor, types, {b, n, rest...});
  }
  template <typename T, typename... Rest>
  Array out(Call& call, const char* name, const T& tensor, Types types, Rest&&... rest) {
    return flat ? call.out(name, tensor, types, {n, rest...})
                : call.out(name, tensor, types, {b, n, rest...});
  }
};

struct Names {
  const char *query, *points, *query_lengths, *lengths;
};

struct Pairs {
  Dim b{"B"}, d{"D"};
  Clouds query, points;
  pcops_cloud_pairs args;

  Pairs(Call& call, const CloudArguments& from, const CloudArguments& to, bool packable = true)
      : query(call, from, kReals, b, "M", d, packable),
        points(call, to, query.dtype, b, "N", d, query.flat),
        args{b, d, query.dtype, query.args, points.args} {}

  // For padded clouds only.
  Pairs(Call& call, const Tensor& from, const Tensor& to, const MaybeTensor& from_lengths,
        const MaybeTensor& to_lengths, const Names& names)
      : Pairs(call, {names.query, from, names.query_lengths, from_lengths},
              {names.points, to, names.lengths, to_lengths}, false) {}
};

}  // namespace pcops
