// Chooses a neighbour search. The limits are crossovers on x86-64: `python -m benchmarks.kernels
// knn`.
//
//   unsorted  indexes the points as they come, which prunes little and costs no sort
//   sorted    indexes them along the Hilbert curve, and walks the tree once for each query
//   packets   walks that tree once for a vector of queries
#ifndef PCOPS_CPU_NEIGHBORS_CHOOSE_H
#define PCOPS_CPU_NEIGHBORS_CHOOSE_H

#include "common/neighbors/kernels.h"
#include "cpu/neighbors/packets.h"

// Sorting a cloud costs about as much as reading all of it for this many queries.
enum { FEW_QUERIES = 48 };
// Queries that are this many times fewer than the points lie too far apart to share a walk.
enum { SPARSE_QUERIES = 8 };

static inline bool many_queries(const pcops_cloud_pairs* pairs) {
  return pairs->query.size > FEW_QUERIES;
}

static inline bool knn_can_run(pcops_kernel kernel, const pcops_knn_args* a) {
  return kernel == CPU_KNN_PACKETS ? a->k <= PACKET_MAX_K : kernel != CPU_KNN_FEATURES;
}

static inline pcops_kernel fastest_knn(const pcops_knn_args* a) {
  if (!many_queries(&a->pairs)) return CPU_KNN_UNSORTED;
  const bool dense = SPARSE_QUERIES * clouds_rows(&a->pairs.query, a->pairs.batch) >=
                     clouds_rows(&a->pairs.points, a->pairs.batch);
  return dense && knn_can_run(CPU_KNN_PACKETS, a) ? CPU_KNN_PACKETS : CPU_KNN_SORTED;
}

static inline pcops_kernel fastest_ball_query(const pcops_ball_query_args* a) {
  return many_queries(&a->pairs) ? CPU_BALL_QUERY_SORTED : CPU_BALL_QUERY_UNSORTED;
}

#endif
