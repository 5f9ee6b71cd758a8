// What the chamfer distance makes of its sums, and of points that are not finite.
#ifndef PCOPS_COMMON_NEIGHBORS_CHAMFER_H
#define PCOPS_COMMON_NEIGHBORS_CHAMFER_H

#include "common/generic.h"
#include "common/neighbors/search.h"

enum { POINT_FINITE = 1, POINT_MISSING = 2, POINT_INFINITE = 4 };

// Of one cloud's points.
typedef struct {
  double sum;  // of the distances of those that have a neighbour
  int count;   // and their number
  int seen;    // the kinds of the others
} chamfer_tally;

PCOPS_GENERIC int kind_of_point(const real* row, int64_t dim) {
  int kind = POINT_FINITE;
  for (int64_t d = 0; d < dim; d++) {
    if (isinf(row[d])) return POINT_INFINITE;
    if (isnan(row[d])) kind = POINT_MISSING;
  }
  return kind;
}

// Leaving such a cloud's points out would give a diverged network a better loss than a sound one.
PCOPS_INLINE bool has_diverged(chamfer_tally tally) {
  return (tally.seen & POINT_INFINITE) || (tally.count == 0 && tally.seen == POINT_MISSING);
}

// The two weights lie `batch` apart.
PCOPS_GENERIC void write_chamfer(const chamfer_tally sides[2], int64_t batch, real* distance,
                                 real* weights) {
  const bool diverged = has_diverged(sides[0]) || has_diverged(sides[1]);
  double total = 0;
  for (int side = 0; side < 2; side++) {
    const double share = sides[side].count > 0 ? 1.0 / sides[side].count : 0;
    const double weight = diverged ? NAN : share;
    weights[side * batch] = (real)weight;
    total += sides[side].sum * weight;
  }
  *distance = (real)total;
}

#endif
