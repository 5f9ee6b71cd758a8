// The kernels among which this family chooses: see common/kernels.h.
#ifndef PCOPS_COMMON_NEIGHBORS_KERNELS_H
#define PCOPS_COMMON_NEIGHBORS_KERNELS_H

#include "common/kernels.h"

#define PCOPS_NEIGHBORS_KERNELS(X)                              \
  X(CPU_KNN_UNSORTED, "cpu.knn.unsorted")                       \
  X(CPU_KNN_SORTED, "cpu.knn.sorted")                           \
  X(CPU_KNN_PACKETS, "cpu.knn.packets")                         \
  X(CPU_KNN_FEATURES, "cpu.knn.features")                       \
  X(CPU_BALL_QUERY_UNSORTED, "cpu.ball_query.unsorted")         \
  X(CPU_BALL_QUERY_SORTED, "cpu.ball_query.sorted")             \
  X(CUDA_KNN_WARP_SCAN, "cuda.knn.warp_scan")                   \
  X(CUDA_KNN_WARP_WALK, "cuda.knn.warp_walk")                   \
  X(CUDA_KNN_PACKET_SCAN, "cuda.knn.packet_scan")               \
  X(CUDA_KNN_PACKET_WALK, "cuda.knn.packet_walk")               \
  X(CUDA_KNN_SELECT, "cuda.knn.select")                         \
  X(CUDA_KNN_FEATURES, "cuda.knn.features")                     \
  X(CUDA_BALL_QUERY_WARP_SCAN, "cuda.ball_query.warp_scan")     \
  X(CUDA_BALL_QUERY_WARP_WALK, "cuda.ball_query.warp_walk")     \
  X(CUDA_BALL_QUERY_PACKET_SCAN, "cuda.ball_query.packet_scan") \
  X(CUDA_BALL_QUERY_PACKET_WALK, "cuda.ball_query.packet_walk") \
  X(CUDA_BALL_QUERY_SELECT, "cuda.ball_query.select")

PCOPS_NUMBER_KERNELS(PCOPS_NEIGHBORS_KERNELS, 2);

#endif
