"""Output shapes. The functions on lists of pairs can be imported, but not called."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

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


def _unserved(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"spconv.pytorch.{name} is not served: use a layer, or torch_pcops.sparse.kernel_map"
        )

    return refuse


get_indice_pairs = _unserved("ops.get_indice_pairs")
get_indice_pairs_implicit_gemm = _unserved("ops.get_indice_pairs_implicit_gemm")
indice_conv = _unserved("ops.indice_conv")
implicit_gemm = _unserved("ops.implicit_gemm")
indice_maxpool = _unserved("ops.indice_maxpool")
