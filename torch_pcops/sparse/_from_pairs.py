"""Sparse convolution from lists of pairs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from torch_pcops._core.arguments import contiguous, integer, tensor
from torch_pcops._core.operator import operator, raw
from torch_pcops.sparse._convolve import (
    autocast_operands,
    convolve,
    feats_gradient,
    weight_gradient,
)
from torch_pcops.sparse._map import KernelMap

_fill_table = raw("sparse_table")


@operator(
    "sparse_table(Tensor neighbor_map, Tensor neighbor_offset, SymInt rows_in, SymInt rows_out, "
    "bool swapped) -> Tensor"
)
def _table(
    neighbor_map: Tensor, neighbor_offset: Tensor, rows_in: int, rows_out: int, swapped: bool
) -> Tensor:
    pairs = contiguous("neighbor_map", neighbor_map, "P", "2")
    counts = contiguous("neighbor_offset", neighbor_offset, "K").to(
        "meta" if pairs.is_meta else "cpu"
    )
    table = _empty_table(pairs, counts, rows_in, rows_out, swapped)
    _fill_table(pairs, counts, rows_in, swapped, table)
    return table


@_table.fake
def _empty_table(
    neighbor_map: Tensor, neighbor_offset: Tensor, rows_in: int, rows_out: int, swapped: bool
) -> Tensor:
    shape = neighbor_offset.shape[0], integer("rows_out", rows_out)
    return neighbor_map.new_empty(shape, dtype=torch.int32)


def map_from_pairs(
    features: Tensor,
    kernel: Tensor,
    neighbor_map: Tensor,
    neighbor_offset: Tensor,
    sizes: Sequence[int],
    transposed: bool,
) -> KernelMap:
    rows, channels = tensor("features", features, "rows", "Cin").shape
    offsets = tensor("neighbor_offset", neighbor_offset, "K").shape[0]
    if not features.is_floating_point():
        raise TypeError(f"features must be of a floating type, got {features.dtype}")
    if tensor("kernel", kernel, "K", "Cin", "Cout").shape[:2] != (offsets, channels):
        raise ValueError(
            f"kernel must have shape (K={offsets}, Cin={channels}, Cout) to match neighbor_offset "
            f"and features, got {tuple(kernel.shape)}"
        )
    tensor("neighbor_map", neighbor_map, "P", "2")
    for name, other in (("kernel", kernel), ("neighbor_map", neighbor_map)):
        if other.device != features.device:
            raise ValueError(
                f"{name} must be on {features.device} like features, got {other.device}"
            )
    if neighbor_offset.is_meta and not features.is_meta:
        raise ValueError("neighbor_offset must be on the CPU or a GPU, got meta")
    if not isinstance(sizes, Sequence | Tensor) or len(sizes) != 2:
        raise TypeError(f"sizes must be (input rows, output rows), got {sizes!r}")
    rows_in, rows_out = integer("sizes[0]", sizes[0]), integer("sizes[1]", sizes[1])
    if transposed:
        rows_in, rows_out = rows_out, rows_in
    if rows != rows_in:
        raise ValueError(f"features must have the {rows_in} rows that sizes gives, got {rows}")
    return KernelMap(_table(neighbor_map, neighbor_offset, rows, rows_out, bool(transposed)), rows)


class SparseConvFunction(Function):
    """:func:`sparse_conv` as ``apply(features, kernel, neighbor_map, neighbor_offset, sizes,
    transposed=False)``.
    """

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        kernel: Tensor,
        neighbor_map: Tensor,
        neighbor_offset: Tensor,
        sizes: Sequence[int],
        transposed: bool = False,
    ) -> Tensor:
        ctx.kernel_map = map_from_pairs(
            features, kernel, neighbor_map, neighbor_offset, sizes, transposed
        )
        ctx.save_for_backward(features, kernel)
        return convolve(*autocast_operands(features, kernel, "kernel"), ctx.kernel_map)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        features, kernel = ctx.saved_tensors
        if kernel.dtype != torch.float32:
            kernel = kernel.to(grad.dtype)
        grad_features = grad_kernel = None
        if ctx.needs_input_grad[0]:
            grad_features = feats_gradient(grad, kernel, ctx.kernel_map)
        if ctx.needs_input_grad[1]:
            grad_kernel = weight_gradient(
                features.to(grad.dtype), grad, ctx.kernel_map, kernel.dtype
            )
        return grad_features, grad_kernel, None, None, None, None


def sparse_conv(
    features: Tensor,
    kernel: Tensor,
    neighbor_map: Tensor,
    neighbor_offset: Tensor,
    sizes: Sequence[int],
    transposed: bool = False,
) -> Tensor:
    """Sparse convolution over pairs of rows: (i, o) of offset k adds ``features[i] @ kernel[k]`` to
    output row o.

    Every call rearranges the pairs for the kernels. Layers that share a geometry are faster with
    one :class:`torch_pcops.sparse.KernelMap`. float32 follows PyTorch's TF32 matmul switch.

    Args:
        features: (rows, Cin), floating.
        kernel: (K, Cin, Cout), of the same type unless autocast is on.
        neighbor_map: (P, 2) int32 or int64 pairs (input row, output row): those of offset 0, then
            those of offset 1, and so on. Within an offset a row appears at most once per column.
        neighbor_offset: (K,) int32 or int64, the number of pairs of each offset. Keep it on the
            CPU: reading it from a GPU synchronises.
        sizes: (input rows, output rows) of the map as given, whatever `transposed` is.
        transposed: swaps the roles of the two columns. The kernel is used as it is.

    Returns:
        (sizes[1], Cout), or (sizes[0], Cout) if transposed.

    Example:
        >>> features, kernel = torch.tensor([[1.0], [10.0]]), torch.tensor([[[2.0]], [[3.0]]])
        >>> pairs, counts = torch.tensor([[0, 0], [1, 1], [1, 0]]), torch.tensor([2, 1])
        >>> sparse_conv(features, kernel, pairs, counts, (2, 2))
        tensor([[32.],
                [20.]])
    """
    kernel_map = map_from_pairs(features, kernel, neighbor_map, neighbor_offset, sizes, transposed)
    return convolve(*autocast_operands(features, kernel, "kernel"), kernel_map)
