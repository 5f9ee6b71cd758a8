"""Output shapes. The functions on lists of pairs can be imported, but not called."""

from collections.abc import Sequence

from torch_pcops.compat._shared.unserved import unserved
from torch_pcops.compat.spconv import ConvAlgo as ConvAlgo

Sizes = Sequence[int]


def get_conv_output_size(
    input_size: Sizes, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> list[int]:
    axes = zip(input_size, kernel_size, stride, padding, dilation, strict=True)
    return [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]


def get_deconv_output_size(
    input_size: Sizes,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    output_padding: Sizes,
) -> list[int]:
    """Unlike a dense layer's, this shape does not grow with the dilation."""
    axes = zip(input_size, kernel_size, stride, padding, output_padding, strict=True)
    return [(n - 1) * s - 2 * p + k + extra for n, k, s, p, extra in axes]


get_indice_pairs = unserved("spconv.pytorch.ops.get_indice_pairs")
get_indice_pairs_implicit_gemm = unserved("spconv.pytorch.ops.get_indice_pairs_implicit_gemm")
indice_conv = unserved("spconv.pytorch.ops.indice_conv")
implicit_gemm = unserved("spconv.pytorch.ops.implicit_gemm")
indice_maxpool = unserved("spconv.pytorch.ops.indice_maxpool")
