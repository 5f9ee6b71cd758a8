// Wrappers of cp.async, ldmatrix and mma, which feed and drive the tensor cores. A float operand is
// TF32. Turing copies at once, has no TF32, and multiplies bfloat16 without its tensor cores.
#pragma once

#include "cuda/base/runtime.cuh"
#include "cuda/base/warp.cuh"

namespace pcops {

// Staged operands lie in panels of 128-byte rows. A row's 16-byte pieces are permuted, so that no
// access meets a bank conflict.
constexpr int kPanelRowBytes = 128;

__host__ __device__ inline int swizzled(int row, int piece) { return piece ^ (row & 7); }

__device__ inline unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// For whole warps. The shuffle keeps the compiler from deriving a shared address anew at each
// use, from a special register that is slow to read.
__device__ inline unsigned in_register(unsigned address) {
  return __shfl_sync(kFullWarp, address, 0);
}

template <typename T>
__device__ inline T load_shared(unsigned address) {
  static_assert(sizeof(T) == sizeof(uint4));
  uint4 bits;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "r"(address)
               : "memory");
  T value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

template <typename T>
__device__ inline void store_shared(unsigned address, const T& value) {
  static_assert(sizeof(T) == sizeof(uint4));
  uint4 bits;
  memcpy(&bits, &value, sizeof bits);
  asm volatile("st.shared.v4.u32 [%4], {%0, %1, %2, %3};" ::"r"(bits.x), "r"(bits.y), "r"(bits.z),
               "r"(bits.w), "r"(address)
               : "memory");
}

// The block's dynamic shared memory, which must have kAlignment bytes to spare.
template <int kAlignment>
__device__ inline unsigned aligned_shared_memory() {
  extern __shared__ int4 unaligned[];
  return in_register((shared_address(unaligned) + kAlignment - 1) / kAlignment * kAlignment);
}

// Starts a copy to shared memory, or writes zeros and reads nothing unless `exists`.
template <int kBytes = 16>
__device__ inline void copy_or_zero(unsigned to, const void* from, bool exists) {
  [[maybe_unused]] const int bytes = exists ? kBytes : 0;
  if constexpr (!kCompilingForAmpere) {
    using Words = Pack<unsigned, kBytes / 4>;
    *static_cast<Words*>(__cvta_shared_to_generic(to)) =
        exists ? *static_cast<const Words*>(from) : Words{};
  } else if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(kBytes),
                 "r"(bytes)
                 : "memory");
  }
}

__device__ inline void commit_copies() {
  if constexpr (kCompilingForAmpere) asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of this thread's groups of copies but the latest `kPending`.
template <int kPending>
__device__ inline void await_copies() {
  if constexpr (kCompilingForAmpere)
    asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ inline void await_all_copies() {
  if constexpr (kCompilingForAmpere) asm volatile("cp.async.wait_all;" ::: "memory");
}

// Four matrices of eight 16-byte rows. Lane i gives the address of row i % 8 of matrix i / 8.
__device__ inline uint4 load_matrices(unsigned row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(row)
               : "memory");
  return m;
}

// The same for 16-bit elements, with each matrix transposed.
__device__ inline uint4 load_transposed(unsigned row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(row)
               : "memory");
  return m;
}

// A float's bits, rounded to TF32. Tensor cores would truncate, which shrinks every sum.
__device__ inline unsigned rounded_to_tf32(unsigned bits) {
  if constexpr (kCompilingForAmpere)
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

// Features of type T, ready for the tensor cores.
template <typename T>
__device__ inline uint4 as_operand(uint4 a) {
  if constexpr (!std::is_same_v<T, float>) return a;
  return {rounded_to_tf32(a.x), rounded_to_tf32(a.y), rounded_to_tf32(a.z), rounded_to_tf32(a.w)};
}

// What an mma does with one register of each operand, for the types that Turing's lacks. `upper`
// and `lower` are of rows g and g + 8, and `add(sum, a, b)` adds the product of two registers.
template <typename Sum, typename Register, typename Add>
__device__ inline void mma_by_shuffles(Sum* d, Register upper, Register lower, Register b,
                                       Add add) {
#pragma unroll 1
  for (int t = 0; t < 4; t++) {
    const int row = lane_index() / 4 * 4 + t, column = lane_index() % 4 * 8 + t;
    const Register rows[2] = {from_lane(upper, row), from_lane(lower, row)};
    const Register columns[2] = {from_lane(b, column), from_lane(b, column + 4)};
#pragma unroll
    for (int i = 0; i < 4; i++) d[i] = add(d[i], rows[i / 2], columns[i % 2]);
  }
}

// Half of warp_mma's depth.
template <typename T>
__device__ inline void turing_mma(float* d, unsigned upper, unsigned lower, unsigned b) {
  if constexpr (std::is_same_v<T, __half>) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, "
        "%1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(upper), "r"(lower), "r"(b));
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    mma_by_shuffles(d, upper, lower, b, [](float sum, unsigned x, unsigned y) {
      sum = fmaf(from_bits(x << 16), from_bits(y << 16), sum);
      return fmaf(from_bits(x & 0xffff0000U), from_bits(y & 0xffff0000U), sum);
    });
  }
}

// d (16 x 8) += a (16 x 32 bytes) b (32 bytes x 8). Lane 4 g + t holds columns 2 t and 2 t + 1 of
// row g in d[0] and d[1], and those of row g + 8 in d[2] and d[3].
template <typename T>
__device__ inline void warp_mma(float* d, uint4 a, unsigned b0, unsigned b1) {
#define PCOPS_MMA(shape, type)                                               \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (!kCompilingForAmpere) {
    turing_mma<T>(d, a.x, a.y, b0);
    turing_mma<T>(d, a.z, a.w, b1);
  } else if constexpr (std::is_same_v<T, __half>) {
    PCOPS_MMA("m16n8k16", "f16");
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    PCOPS_MMA("m16n8k16", "bf16");
  } else {
    PCOPS_MMA("m16n8k8", "tf32");
  }
#undef PCOPS_MMA
}

}  // namespace pcops
