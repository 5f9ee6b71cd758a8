#include "pcops/legacy.h"

#include "binding/call.h"

namespace pcops {
namespace {

int thread_limit(const Call& call, int64_t threads) {
  return static_cast<int>(call.within("threads", threads, 1, 1024));
}

void legacy_rank(const Tensor& xyz, int64_t threads, bool skip_origin, const Tensor& ranked) {
  Call call("furthest_point_sample");
  Dim b{"B"}, n{"N"};
  const Array in = call.in("xyz", xyz, kReals, {b, n, 3});
  const Array out = call.out("ranked", ranked, in.dtype, {b, n, 3});
  call.run(pcops_legacy_rank, {b, n, 0, thread_limit(call, threads), skip_origin, in.dtype, in.data,
                               out.data, nullptr, nullptr});
}

void legacy_unrank(const Tensor& ranked, const Tensor& picks, int64_t threads, bool skip_origin,
                   const Tensor& idx) {
  Call call("furthest_point_sample");
  Dim b{"B"}, n{"N"}, m{"M"};
  const Array cloud = call.in("xyz", ranked, kReals, {b, n, 3});
  const Array in = call.in("picks", picks, PCOPS_I64, {b, m});
  const Array out = call.out("idx", idx, PCOPS_I32, {b, m});
  call.run(pcops_legacy_unrank, {b, n, m, thread_limit(call, threads), skip_origin, cloud.dtype,
                                 nullptr, cloud.data, in.as<int64_t>(), out.as<int32_t>()});
}

void legacy_pad(const Tensor& neighbors, int64_t padding, const Tensor& idx) {
  Call call("neighbour search");
  Dim b{"B"}, m{"M"}, k{"K"};
  const Array in = call.in("the points", neighbors, PCOPS_I64, {b, m, k});
  const Array out = call.out("idx", idx, PCOPS_I32, {b, m, k});
  const auto mode = static_cast<pcops_padding>(
      call.within("padding", padding, PCOPS_PAD_ZERO, PCOPS_PAD_FIRST_OR_KEEP));
  call.run(pcops_legacy_pad, {k == 0 ? 0 : b * m, k, mode, in.as<int64_t>(), out.as<int32_t>()});
}

void legacy_hash(const Tensor& coords, const MaybeTensor& offsets, const Tensor& hashes) {
  Call call("sphash");
  Dim n{"N"}, k{"K", offsets ? -1 : 1};
  const Array in = call.in("coords", coords, PCOPS_I32, {n, 4});
  const Array moves = call.in("offsets", offsets, PCOPS_I32, {k, 3});
  const Array out = call.out("hashes", hashes, PCOPS_I64, offsets ? Shape{k, n} : Shape{n});
  call.run(pcops_legacy_hash, {n, k, in.as<int32_t>(), moves.as<int32_t>(), out.as<int64_t>()});
}

void legacy_find(const Tensor& queries, const Tensor& references, const MaybeTensor& values,
                 const Tensor& found) {
  Call call("sphashquery");
  Dim n{"N"}, m{"M"};
  const Array in = call.in("queries", queries, PCOPS_I64, {m});
  const Array keys = call.in("references", references, PCOPS_I64, {n});
  const Array held = call.in("values", values, PCOPS_I64, {n});
  const Array out = call.out("found", found, PCOPS_I64, {m});
  // An empty tensor has no address, but must still count as given.
  const int64_t unread = 0;
  const int64_t* given = values && n == 0 ? &unread : held.as<int64_t>();
  call.run(pcops_legacy_find,
           {n, m, keys.as<int64_t>(), given, in.as<int64_t>(), out.as<int64_t>()});
}

void legacy_count(const Tensor& idx, const Tensor& counts) {
  Call call("spcount");
  Dim n{"N"}, v{"V"};
  const Array in = call.in("idx", idx, kIndices, {n});
  const Array out = call.out("counts", counts, PCOPS_I32, {v});
  call.run(pcops_legacy_count, {n, v, in.indices(), out.as<int32_t>(), PCOPS_F32, nullptr});
}

void legacy_share(const Tensor& idx, const Tensor& counts, const Tensor& shares) {
  Call call("spvoxelize");
  Dim n{"N"}, v{"V"};
  const Array in = call.in("idx", idx, kIndices, {n});
  const Array sizes = call.in("counts", counts, PCOPS_I32, {v});
  const Array out = call.out("shares", shares, kReals, {1, n});
  call.run(pcops_legacy_share, {n, v, in.indices(), sizes.as<int32_t>(), out.dtype, out.data});
}

void legacy_pairs(const Tensor& nmap, const Tensor& idx_batch, const Tensor& idx_point,
                  const Tensor& pairs) {
  Call call("convert_map_forward");
  Dim k{"K"}, n{"N"}, p{"P"};
  const Array table = call.in("nmap", nmap, PCOPS_I32, {k, n});
  const Array offsets = call.in("idx_batch", idx_batch, PCOPS_I32, {p});
  const Array rows = call.in("idx_point", idx_point, PCOPS_I32, {p});
  const Array out = call.out("pairs", pairs, PCOPS_I32, {p, 2});
  call.run(pcops_legacy_pairs, {k, n, p, table.as<int32_t>(), offsets.as<int32_t>(),
                                rows.as<int32_t>(), out.as<int32_t>()});
}

}  // namespace

PCOPS_BIND(legacy_rank, "Tensor xyz, int threads, bool skip_origin, Tensor(a!) ranked")
PCOPS_BIND(legacy_unrank,
           "Tensor ranked, Tensor picks, int threads, bool skip_origin, Tensor(a!) idx")
PCOPS_BIND(legacy_pad, "Tensor neighbors, int padding, Tensor(a!) idx")
PCOPS_BIND(legacy_hash, "Tensor coords, Tensor? offsets, Tensor(a!) hashes")
PCOPS_BIND(legacy_find, "Tensor queries, Tensor references, Tensor? values, Tensor(a!) found")
PCOPS_BIND(legacy_count, "Tensor idx, Tensor(a!) counts")
PCOPS_BIND(legacy_share, "Tensor idx, Tensor counts, Tensor(a!) shares")
PCOPS_BIND(legacy_pairs, "Tensor nmap, Tensor idx_batch, Tensor idx_point, Tensor(a!) pairs")

}  // namespace pcops
