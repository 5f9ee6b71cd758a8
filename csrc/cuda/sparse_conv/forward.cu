// Picks a sparse convolution kernel, and lays the weights out for it.
#include "cuda/sparse_conv/forward.cuh"

#include "common/sparse_conv/kernels.h"
#include "cuda/sparse_conv/ptx/mma.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 256;

template <typename T>
__device__ Real<T> parameter(const void* data, pcops_dtype dtype, int64_t i) {
  if (sizeof(T) == 2 && dtype == PCOPS_F32) return static_cast<const float*>(data)[i];
  return static_cast<Real<T>>(static_cast<const T*>(data)[i]);
}

// Tensor cores would truncate.
__device__ float rounded_to_tf32(float x) {
  unsigned bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return __uint_as_float(bits);
}

// A thread makes one piece: blockIdx.y is the offset. Narrowing, transposing and mirroring happen
// here, so that the convolution itself meets one kind of weights.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    pack_weights(pcops_sparse_conv_args a, WeightLayout layout, Pack<T>* packed, Real<T>* bias,
                 unsigned* next_item) {
  const int64_t index = thread_index(),
                per_offset = int64_t{layout.chunks} * layout.columns * layout.pieces;
  if (blockIdx.y == 0 && index == 0) *next_item = 0;
  if (blockIdx.y == 0 && a.bias && index < layout.columns) {
    bias[index] = index < a.channels_out ? parameter<T>(a.bias, a.bias_dtype, index) : 0;
  }
  if (index >= per_offset) return;
  const int64_t line = index / layout.pieces;
  const int column = static_cast<int>(line % layout.columns), place = threadIdx.x % layout.pieces;
  const int piece = layout.for_panels ? swizzled(column, place) : place;
  const int64_t first_in = (line / layout.columns * layout.pieces + piece) * kPieceElements<T>;
  const int64_t out = layout.permuted ? output_column<T>(column) : column;
  const int64_t k = a.adjoint && a.map.symmetric ? a.map.offsets - 1 - blockIdx.y : blockIdx.y;
  const weight_strides strides = strides_of_weight(&a);
  const int64_t start = k * strides.offset + out * strides.out;
  Pack<T> values;
#pragma unroll
  for (int i = 0; i < kPieceElements<T>; i++) {
    const bool exists = first_in + i < a.channels_in && out < a.channels_out;
    Real<T> value =
        exists ? parameter<T>(a.weight, a.weight_dtype, start + (first_in + i) * strides.in) : 0;
    if constexpr (std::is_same_v<T, float>) value = a.tf32 ? rounded_to_tf32(value) : value;
    values.at[i] = static_cast<T>(value);
  }
  packed[blockIdx.y * per_offset + index] = values;
}

template <typename T>
pcops_status pack(pcops_context* ctx, const pcops_sparse_conv_args& a, Convolution& c) {
  const int64_t per_offset = int64_t{c.layout.chunks} * c.layout.columns * c.layout.pieces;
  const int64_t pieces = per_offset * c.offsets,
                bias_pieces = c.layout.columns / kPieceElements<Real<T>>;
  Pack<T>* packed;
  PCOPS_TRY_ALLOCATE(ctx, packed, pieces + bias_pieces + 1);
  auto* bias = reinterpret_cast<Real<T>*>(packed + pieces);
  c.weights = reinterpret_cast<const uint4*>(packed);
  c.bias = a.bias ? bias : nullptr;
  c.next_item = reinterpret_cast<unsigned*>(packed + pieces + bias_pieces);
  const dim3 grid(blocks_for(per_offset, kThreads), c.offsets);
  return launch(ctx, pack_weights<T>, {grid, kThreads}, a, c.layout, packed, bias, c.next_item);
}

bool uses_tensor_cores(const pcops_sparse_conv_args& a) {
  return pcops_dtype_size(a.dtype) == 2 || (a.dtype == PCOPS_F32 && a.tf32);
}

bool can_run(pcops_kernel kernel, const pcops_sparse_conv_args& a, bool, const DeviceInfo&) {
  return kernel == CUDA_SPARSE_CONV_WARP || a.dtype != PCOPS_F64;
}

// The choice rests on types and channels alone: the number of rows must not change a row's sums.
pcops_kernel fastest(const pcops_sparse_conv_args& a, bool whole_pieces, const DeviceInfo& device) {
  // Narrower layers leave most of a tile empty, which only wgmma makes up for. The crossover is an
  // H100's: `python -m benchmarks.kernels sparse_conv`.
  constexpr int64_t kMostWarpChannels = 32;
  const bool pays =
      a.channels_out > kMostWarpChannels || (whole_pieces && device.wgmma && uses_tensor_cores(a));
  return pays && can_run(CUDA_SPARSE_CONV_TILES, a, whole_pieces, device) ? CUDA_SPARSE_CONV_TILES
                                                                          : CUDA_SPARSE_CONV_WARP;
}

}  // namespace
}  // namespace pcops

extern "C" pcops_status pcops_sparse_conv_cuda(pcops_context* ctx,
                                               const pcops_sparse_conv_args* a) {
  using namespace pcops;
  const int64_t element = pcops_dtype_size(a->dtype), out_bytes = a->channels_out * element;
  Convolution c = {a->plan, static_cast<int>(a->map.offsets),
                   static_cast<int>(pcops_ceil_div(a->map.rows_out, kTileRows))};
  c.out = a->out;
  c.rows_out = static_cast<unsigned>(a->map.rows_out);
  c.channels_out = static_cast<int>(a->channels_out);
  c.whole_pieces = out_bytes % kPieceBytes == 0 && aligned(a->out, kPieceBytes);
  c.relu = a->relu;
  PCOPS_TRY(in_pieces(ctx, a->feats, a->map.rows_in, a->channels_in * element, &c.feats));
  if (a->residual) PCOPS_TRY(in_pieces(ctx, a->residual, a->map.rows_out, out_bytes, &c.residual));
  const DeviceInfo device = device_info(ctx);
  const pcops_kernel chosen = PCOPS_CHOOSE(fastest, can_run, *a, c.whole_pieces, device);
  pcops_note_kernel(chosen);
  // Tiles are stored in whole pieces, so other rows take a detour through a padded matrix.
  Rows padded = {nullptr, c.rows_out,
                 static_cast<unsigned>(pcops_round_up(out_bytes, kPieceBytes))};
  if (chosen == CUDA_SPARSE_CONV_TILES && !c.whole_pieces) {
    char* memory;
    PCOPS_TRY_ALLOCATE(ctx, memory, a->map.rows_out * padded.pitch);
    padded.data = memory;
    c.out = memory;
    c.channels_out = static_cast<int>(padded.pitch / element);
    c.whole_pieces = true;
  }
  const ConvolutionKernel kernel =
      chosen == CUDA_SPARSE_CONV_TILES
          ? tile_convolution(c, a->dtype, uses_tensor_cores(*a), device)
          : warp_convolution(c, a->dtype, uses_tensor_cores(*a));
  c.layout = kernel.layout;
  c.column_blocks = kernel.column_blocks;
  PCOPS_TRY(
      with_floating(ctx, a->dtype, [&](auto type) { return pack<decltype(type)>(ctx, *a, c); }));
  PCOPS_TRY(launch(ctx, kernel.function, kernel.shape, c));
  return padded.data ? from_pieces(ctx, padded, out_bytes, a->out) : PCOPS_OK;
}
