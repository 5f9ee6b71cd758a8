// Hopper's warpgroup matrix instructions. Code may call them only if kCompilingForWgmma.
#pragma once

#include "cuda/sparse_conv/ptx/mma.cuh"

namespace pcops {

// They take panels that start at a multiple of this.
constexpr int kPanelAlignment = 1024;

// Orders ordinary accesses to shared memory before those of the tensor cores and of bulk copies.
__device__ inline void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Describes the operand that starts at `address`. Only a transposed one spans several panels.
// This is the lower word. The upper one is the layout: PCOPS_LAYOUT is a panel, swizzled in 8 rows.
// PCOPS_SPLIT_LAYOUT has rows of 64 bytes, whose swizzled groups of 8 lie 1536 bytes apart.
__device__ inline unsigned describe_operand(unsigned address, unsigned panel_bytes = 16) {
  return (panel_bytes / 16 << 16) + address / 16;
}
#define PCOPS_LAYOUT "0x40000040"
#define PCOPS_SPLIT_LAYOUT "0x80000060"

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for the committed products, and keeps the compiler from reading their sums any earlier.
template <int kSums>
__device__ inline void await_products(float (&d)[kSums]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (int i = 0; i < kSums; i++) asm volatile("" : "+f"(d[i])::"memory");
}

// Keeps the compiler from computing an operand in registers any later, as after begin_products.
__device__ inline void settle(uint4& a) {
  asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)::"memory");
}

// The descriptors are declared as in-out operands and listed first, so that the accumulators have
// the same asm operand numbers at every width.
#define PCOPS_NAMES_32 "%2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17"
#define PCOPS_NAMES_64                                                            \
  PCOPS_NAMES_32                                                                  \
  ", %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, " \
  "%33"
#define PCOPS_NAMES_96                                                            \
  PCOPS_NAMES_64                                                                  \
  ", %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, " \
  "%49"
#define PCOPS_NAMES_128                                                           \
  PCOPS_NAMES_96                                                                  \
  ", %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, " \
  "%65"
#define PCOPS_NAMES_192                                                              \
  PCOPS_NAMES_128                                                                    \
  ", %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81" \
  ", %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97"
#define PCOPS_NAMES_256                                                \
  PCOPS_NAMES_192                                                      \
  ", %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108"   \
  ", %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119" \
  ", %120, %121, %122, %123, %124, %125, %126, %127, %128, %129"
#define PCOPS_SUMS_8(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define PCOPS_SUMS_32(i) \
  PCOPS_SUMS_8(i), PCOPS_SUMS_8((i) + 4), PCOPS_SUMS_8((i) + 8), PCOPS_SUMS_8((i) + 12)
#define PCOPS_SUMS_64(i) PCOPS_SUMS_32(i), PCOPS_SUMS_32((i) + 16)
#define PCOPS_SUMS_96(i) PCOPS_SUMS_64(i), PCOPS_SUMS_32((i) + 32)
#define PCOPS_SUMS_128(i) PCOPS_SUMS_64(i), PCOPS_SUMS_64((i) + 32)
#define PCOPS_SUMS_192(i) PCOPS_SUMS_128(i), PCOPS_SUMS_64((i) + 64)
#define PCOPS_SUMS_256(i) PCOPS_SUMS_128(i), PCOPS_SUMS_128((i) + 64)
#define PCOPS_WGMMA(n, types, transposes)                                        \
  asm volatile("{ .reg .b64 a, b; mov.b64 a, {%0, " PCOPS_LAYOUT                 \
               "}; mov.b64 b, {%1, " PCOPS_LAYOUT                                \
               "};"                                                              \
               "wgmma.mma_async.sync.aligned.m64n" #n types " {" PCOPS_NAMES_##n \
               "}, a, b, 1, 1, 1" transposes "; }"                               \
               : "+r"(a), "+r"(b), PCOPS_SUMS_##n(0))
#define PCOPS_WGMMA_TYPES(n)                                                                     \
  if constexpr (2 * kSums == (n)) {                                                              \
    constexpr bool kHalf = std::is_same_v<T, __half>, kBrain = std::is_same_v<T, __nv_bfloat16>; \
    if constexpr (kHalf && !kTransposed) PCOPS_WGMMA(n, "k16.f32.f16.f16", ", 0, 0");            \
    if constexpr (kHalf && kTransposed) PCOPS_WGMMA(n, "k16.f32.f16.f16", ", 1, 1");             \
    if constexpr (kBrain && !kTransposed) PCOPS_WGMMA(n, "k16.f32.bf16.bf16", ", 0, 0");         \
    if constexpr (kBrain && kTransposed) PCOPS_WGMMA(n, "k16.f32.bf16.bf16", ", 1, 1");          \
  }

// d (64 x 2 kSums) += a (64 x 32 bytes) b (32 bytes x 2 kSums), asynchronously. Each warp holds 16
// rows, as warp_mma's tiles side by side. The summed axis runs along the rows of both operands'
// panels, or, if `kTransposed`, across them.
template <typename T, bool kTransposed, int kSums>
__device__ inline void warpgroup_mma(float (&d)[kSums], unsigned a, unsigned b) {
  static_assert(sizeof(T) == 2);
  PCOPS_WGMMA_TYPES(32)
  PCOPS_WGMMA_TYPES(64)
  PCOPS_WGMMA_TYPES(96)
  PCOPS_WGMMA_TYPES(128)
  PCOPS_WGMMA_TYPES(192)
  PCOPS_WGMMA_TYPES(256)
}

// `operands` numbers the four registers of a, which follow the accumulators.
#define PCOPS_WGMMA_REGISTERS(n, operands, layout, types, transposes)            \
  asm volatile("{ .reg .b64 b; .reg .pred p; mov.b64 b, {%0, " layout            \
               "}; setp.ne.b32 p, %1, 0;"                                        \
               "wgmma.mma_async.sync.aligned.m64n" #n types " {" PCOPS_NAMES_##n \
               "}, {" operands "}, b, p, 1, 1" transposes "; }"                  \
               : "+r"(b), "+r"(adds), PCOPS_SUMS_##n(0)                          \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w))
#define PCOPS_WGMMA_REGISTER_TYPES(n, operands)                               \
  if constexpr (2 * kSums == (n) && std::is_same_v<T, float>)                 \
    PCOPS_WGMMA_REGISTERS(n, operands, PCOPS_LAYOUT, "k8.f32.tf32.tf32", ""); \
  if constexpr (2 * kSums == (n) && std::is_same_v<T, __nv_bfloat16>)         \
    PCOPS_WGMMA_REGISTERS(n, operands, PCOPS_SPLIT_LAYOUT, "k16.f32.bf16.bf16", ", 0");

// The same with each warp's rows of a in registers, as warp_mma takes them. b is TF32 in a panel,
// or bfloat16 in the split layout. Unless it `adds`, the product replaces d.
template <typename T, int kSums>
__device__ inline void warpgroup_mma(float (&d)[kSums], uint4 a, unsigned b, int adds = 1) {
  PCOPS_WGMMA_REGISTER_TYPES(32, "%18, %19, %20, %21")
  PCOPS_WGMMA_REGISTER_TYPES(64, "%34, %35, %36, %37")
  PCOPS_WGMMA_REGISTER_TYPES(96, "%50, %51, %52, %53")
  PCOPS_WGMMA_REGISTER_TYPES(128, "%66, %67, %68, %69")
  PCOPS_WGMMA_REGISTER_TYPES(192, "%98, %99, %100, %101")
  PCOPS_WGMMA_REGISTER_TYPES(256, "%130, %131, %132, %133")
}

}  // namespace pcops
