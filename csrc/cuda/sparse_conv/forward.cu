// Picks a sparse convolution kernel, and lays the weights out for it.
#include "cuda/sparse_conv/forward.cuh"

#include "common/sparse_conv/kernels.h"
#include "cuda/sparse_conv/ptx/mma.cuh"
#include "cuda/sparse_conv/split.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 256;

template <typename T>
__device__ Real<T> parameter(const void* data, pcops_dtype dtype, int64_t i) {
  if (sizeof(T) == 2 && dtype == PCOPS_F32) return static_cast<const float*>(data)[i];
  return static_cast<Real<T>>(static_cast<const T*>(data)[i]);
}

// A thread makes one piece, or one of each part if `kSplit`: blockIdx.y is the offset. Narrowing,
// transposing and mirroring happen here, so that the convolution itself meets one kind of weights.
template <typename T, bool kSplit>
__global__ void __launch_bounds__(kThreads)
    pack_weights(pcops_sparse_conv_args a, WeightLayout layout, Pack<T>* packed, Real<T>* bias,
                 unsigned* next_item) {
  constexpr int kChannels = kSplit ? 8 : kPieceElements<T>;
  const int pieces = layout.pieces / (kSplit ? kParts : 1);
  const int64_t index = thread_index(), lines = int64_t{layout.chunks} * layout.columns;
  if (blockIdx.y == 0 && index == 0) *next_item = 0;
  if (blockIdx.y == 0 && a.bias && index < layout.columns) {
    bias[index] = index < a.channels_out ? parameter<T>(a.bias, a.bias_dtype, index) : 0;
  }
  const int64_t line = index / pieces;
  if (line >= lines) return;
  const int column = static_cast<int>(line % layout.columns), place = threadIdx.x % pieces;
  const int piece = layout.for_panels && !kSplit ? swizzled(column, place) : place;
  const int64_t first_in = (line / layout.columns * pieces + piece) * kChannels;
  const int64_t out = layout.permuted ? output_column<T>(column) : column;
  const int64_t k = a.adjoint && a.map.symmetric ? a.map.offsets - 1 - blockIdx.y : blockIdx.y;
  const weight_strides strides = strides_of_weight(&a);
  const int64_t start = k * strides.offset + out * strides.out;
  Pack<T, kChannels> values;
#pragma unroll
  for (int i = 0; i < kChannels; i++) {
    const bool exists = first_in + i < a.channels_in && out < a.channels_out;
    Real<T> value =
        exists ? parameter<T>(a.weight, a.weight_dtype, start + (first_in + i) * strides.in) : 0;
    if constexpr (std::is_same_v<T, float>) {
      if (a.tf32) value = __uint_as_float(rounded_to_tf32(__float_as_uint(value)));
    }
    values.at[i] = static_cast<T>(value);
  }
  packed += blockIdx.y * lines * layout.pieces;
  if constexpr (kSplit) {
    auto* group = reinterpret_cast<uint4*>(packed) + (line - column % 8) * layout.pieces;
    store_split_weights(values.at, column % 8, piece, group);
  } else {
    packed[index] = values;
  }
}

template <typename T, bool kSplit = false>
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
  const dim3 grid(blocks_for(per_offset / (kSplit ? kParts : 1), kThreads), c.offsets);
  return launch(ctx, pack_weights<T, kSplit>, {grid, kThreads}, a, c.layout, packed, bias,
                c.next_item);
}

bool uses_tensor_cores(const pcops_sparse_conv_args& a) {
  return pcops_dtype_size(a.dtype) == 2 || (a.dtype == PCOPS_F32 && a.tf32);
}

bool can_run(pcops_kernel kernel, const pcops_sparse_conv_args& a, bool, const DeviceInfo& device) {
  if (kernel == CUDA_SPARSE_CONV_SPLIT) return a.dtype == PCOPS_F32 && !a.tf32 && device.wgmma;
  return kernel == CUDA_SPARSE_CONV_WARP || (a.dtype != PCOPS_F64 && device.ampere);
}

// The choice rests on types and channels alone: the number of rows must not change a row's sums.
pcops_kernel fastest(const pcops_sparse_conv_args& a, bool whole_pieces, const DeviceInfo& device) {
  // With fewer terms in a sum, plain float32 rounds less than the tensor cores truncate.
  constexpr int64_t kLeastSplitChannels = 16;
  if (a.channels_in >= kLeastSplitChannels &&
      can_run(CUDA_SPARSE_CONV_SPLIT, a, whole_pieces, device))
    return CUDA_SPARSE_CONV_SPLIT;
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
                                               const pcops_sparse_conv_args* given) {
  using namespace pcops;
  const DeviceInfo device = device_info(ctx);
  pcops_sparse_conv_args copy = *given, *a = &copy;
  a->tf32 &= device.ampere;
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
  const pcops_kernel chosen = PCOPS_CHOOSE(fastest, can_run, *a, c.whole_pieces, device);
  pcops_note_kernel(chosen);
  // Tiles are stored in whole pieces, so other rows take a detour through a padded matrix.
  Rows padded = {nullptr, c.rows_out,
                 static_cast<unsigned>(pcops_round_up(out_bytes, kPieceBytes))};
  if (chosen != CUDA_SPARSE_CONV_WARP && !c.whole_pieces) {
    char* memory;
    PCOPS_TRY_ALLOCATE(ctx, memory, a->map.rows_out * padded.pitch);
    padded.data = memory;
    c.out = memory;
    c.channels_out = static_cast<int>(padded.pitch / element);
    c.whole_pieces = true;
  }
  const bool split = chosen == CUDA_SPARSE_CONV_SPLIT;
  const ConvolutionKernel kernel =
      split ? split_convolution(c, device)
      : chosen == CUDA_SPARSE_CONV_TILES
          ? tile_convolution(c, a->dtype, uses_tensor_cores(*a), device)
          : warp_convolution(c, a->dtype, uses_tensor_cores(*a));
  c.layout = kernel.layout;
  c.column_blocks = kernel.column_blocks;
  PCOPS_TRY(with_floating(ctx, a->dtype, [&](auto type) {
    return split ? pack<float, true>(ctx, *a, c) : pack<decltype(type)>(ctx, *a, c);
  }));
  PCOPS_TRY(launch(ctx, kernel.function, kernel.shape, c));
  return padded.data ? from_pieces(ctx, padded, out_bytes, a->out) : PCOPS_OK;
}
