// Which blocks sample which cloud. The blocks that share a cloud are a team.
//
// Padded clouds get teams of one size, which the host chooses. The sizes of packed clouds are known
// only on the device, so a first kernel deals the blocks out in proportion to them. A cloud that
// earns less than two waits in a queue for a free block. Small clouds are left to another launch,
// with a light block for each.
#pragma once

#include "cuda/sampling/sampling.cuh"

namespace pcops::sampling {

// A block's place in its team, whose blocks are adjacent.
struct Team {
  int cloud, rank, size;
};

constexpr int kMostDealtBlocks = 256;

struct DealRules {
  // A cloud is small up to `small_limit` points, and up to `brief_limit` if it needs few samples.
  int small_limit, brief_limit, few_samples;
  int least_points;  // for each block of a team
  int most_blocks;   // in a team

  __device__ bool is_small(const Job& job, int64_t b) const {
    const bool brief = cloud_rows(&job.outputs, b) <= few_samples;
    return cloud_rows(&job.clouds, b) <= (brief ? brief_limit : small_limit);
  }
};

struct Deal {
  DealRules rules;
  bool together;  // the small clouds are in the queue too
  int dealt;      // the number of blocks that are in teams
  int queued, taken;
  Team teams[kMostDealtBlocks];

  __device__ int* queue() { return reinterpret_cast<int*>(this + 1); }
};

inline int dealt_blocks(const DeviceInfo& device) {
  return static_cast<int>(pcops_min(device.multiprocessors, kMostDealtBlocks));
}

// Sets `job.deal`, unless the packed clouds are sure to be small.
pcops_status deal_blocks(pcops_context* ctx, Job& job, const DealRules& rules);

// Whether a launch that goes by the cloud, and not by the deal, must pass over cloud `b`.
__device__ inline bool is_dealt(const Job& job, int b) {
  return job.deal && (job.deal->together || !job.deal->rules.is_small(job, b));
}

// As a team size: follow the deal.
constexpr int kAsDealt = 0;

// Calls `sample` with each team that this block is in. Only the first can have other blocks.
// `next` is a word of shared memory.
template <typename Sample>
__device__ void for_each_team(const Job& job, int size, int& next, Sample sample) {
  const int block = blockIdx.x;
  Team team = {};
  if (size != kAsDealt) {
    team = {block / size, block % size, size};
    if (is_dealt(job, team.cloud)) return;
  } else if (block < job.deal->dealt) {
    team = job.deal->teams[block];
  }
  while (true) {
    team = {uniform(team.cloud), uniform(team.rank), uniform(team.size)};
    if (team.size > 0) sample(team);
    if (size != kAsDealt) return;
    __syncthreads();
    if (threadIdx.x == 0) {
      const int at = atomicAdd(&job.deal->taken, 1);
      next = at < job.deal->queued ? job.deal->queue()[at] : -1;
    }
    __syncthreads();
    team = {uniform(next), 0, 1};
    if (team.cloud < 0) return;
  }
}

}  // namespace pcops::sampling
