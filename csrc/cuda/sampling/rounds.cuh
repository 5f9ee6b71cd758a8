// The sizes that all steps of sampling in rounds agree on. rounds.cu explains the algorithm.
#pragma once

#include "cuda/sampling/sampling.cuh"

namespace pcops::sampling {

constexpr int kThreads = 512;  // in a block
constexpr int kWarps = kThreads / 32;
constexpr int kCandidates = 128;   // the points among which a round seeks its samples
constexpr int kListed = kThreads;  // messages from all of a cloud's blocks, thresholds included

}  // namespace pcops::sampling
