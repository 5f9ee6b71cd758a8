// The steps that the drop-ins for packed clouds cannot compose from native operators at a fair
// cost.
#ifndef PCOPS_COMPAT_PACKED_H
#define PCOPS_COMPAT_PACKED_H

#include "pcops/core.h"

// pointops' choice of k points from each ball. A candidate counts if its squared distance is at
// most 1e-5, or lies in [min_radius^2, radius^2). The first k are taken, unless `spread`: then they
// are shuffled as the original's incomplete heap sort does, and taken at even steps. Rows are
// padded with -1 at a squared distance of 1e10.
typedef struct {
  int64_t n, m, width, k;
  double min_radius, radius;
  bool spread;
  const float* points;        // (n, 3)
  const float* centres;       // (m, 3)
  const int64_t* candidates;  // (m, width): a row ends at its first -1
  int32_t* idx;               // (m, k)
  float* dist2;               // (m, k)
} pcops_pointops_thin_args;

PCOPS_API pcops_status pcops_pointops_thin(pcops_context* ctx,
                                           const pcops_pointops_thin_args* args);

// A table of neighbours as a list of edges, in two calls. Without `edges`, each row's number of
// edges goes to `ends`. With it, `ends` must hold their running sum.
typedef struct {
  int64_t m, k, count;
  int64_t most;          // the edges of a row after so many are left out
  bool loops;            // whether a row may be its own neighbour
  bool neighbors_first;  // otherwise the first row of `edges` holds the table's rows
  const int64_t* table;  // (m, k), negative for none
  int64_t* ends;         // (m)
  int64_t* edges;        // (2, count), optional
} pcops_list_edges_args;

PCOPS_API pcops_status pcops_list_edges(pcops_context* ctx, const pcops_list_edges_args* args);

// OpenPCDet's voxel query: the first k points with d^2 <= radius^2 in a window of a dense table,
// x fastest, padded with the first. An empty row gets -1 in its first place and keeps the rest.
typedef struct {
  int64_t n, m, k, batch;
  int64_t shape[3], reach[3];  // z, y, x; the window reaches that far to either side
  double radius;
  const float* points;   // (n, 3)
  const float* centres;  // (m, 3)
  const int32_t* cells;  // (m, 4): each centre's cloud, z, y and x
  const int32_t* table;  // (batch, *shape): a row of `points`, or negative for none
  int32_t* idx;          // (m, k)
} pcops_voxel_query_args;

PCOPS_API pcops_status pcops_voxel_query(pcops_context* ctx, const pcops_voxel_query_args* args);

// PointGroup's clusters, on the CPU only: the connected components of one label that have at least
// `least` points. They are seeded in index order and listed breadth first.
typedef struct {
  int64_t n, edges, least;
  const int32_t* labels;     // (n)
  const int32_t* neighbors;  // (edges)
  const int32_t* spans;      // (n, 2): where each point's neighbours start, and how many they are
  int32_t* members;          // (n): the clusters' points, end to end
  int32_t* ptr;              // (n + 1): where each cluster starts, and after the last one -1
} pcops_pointgroup_cluster_args;

PCOPS_API pcops_status pcops_pointgroup_cluster(pcops_context* ctx,
                                                const pcops_pointgroup_cluster_args* args);

#endif
