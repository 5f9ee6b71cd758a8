// The device-wide radix sort, compiled once. It takes its scratch from the context.
#pragma once

#include "cuda/base/runtime.cuh"

namespace pcops {

// Stably sorts `count` pairs, below 2^31, by key bits [begin_bit, end_bit): each 8 bits are a pass.
// The inputs are left as they are, and overlap no output.
pcops_status sort_pairs(pcops_context* ctx, const uint32_t* keys, const int32_t* values,
                        uint32_t* sorted_keys, int32_t* sorted_values, int64_t count, int begin_bit,
                        int end_bit);

}  // namespace pcops
