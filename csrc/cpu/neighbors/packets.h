// kNN for a small k, with one query to each vector lane. For the variants f32 and f64.
#ifndef PCOPS_CPU_NEIGHBORS_PACKETS_H
#define PCOPS_CPU_NEIGHBORS_PACKETS_H

#include "cpu/neighbors/index.h"

// An insertion takes k steps for the whole packet: above this k, lone queries are faster.
enum { PACKET_MAX_K = LANES + 4 };

// Fastest when `queries` follows the curve and is about as dense as the points.
void PCOPS_VARIANT(pcops_search_packets)(const pcops_context* ctx, const pcops_knn_args* args,
                                         const spatial_index* index, cloud_order queries);

#endif
