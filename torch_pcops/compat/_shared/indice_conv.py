"""spconv 1's functions on lists of pairs, which mmcv and mmdetection3d 0.x carry.

Pairs are (K, 2, N) input and output rows, padded with -1, beside (K,) counts. Clients only hand
them back, so each carries the kernel map that it was made from; a copy is read as it is.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_pcops._core.arguments import integer, tensor
from torch_pcops.compat._shared.detection import attach, attached, buffer, given
from torch_pcops.sparse import _engine
from torch_pcops.sparse._engine import KernelMap

Sizes = Sequence[int]


def _listed(table: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """A kernel map's table as pairs and counts."""
    used = table >= 0
    # An entry that is no pair goes to a spare last column.
    places = used.cumsum(1).where(used, width + 1).sub_(1)[:, None].expand(-1, 2, -1)
    outputs = torch.arange(table.shape[1], dtype=torch.int32, device=table.device)
    pairs = table.new_full((len(table), 2, width + 1), -1)
    pairs.scatter_(2, places, torch.stack([table, outputs.expand_as(table)], 1))
    return pairs[..., :width].contiguous(), used.sum(1, dtype=torch.int32)


def get_indice_pairs(
    indices: Tensor,
    batch_size: int,
    out_shape: Sizes,
    spatial_shape: Sizes,
    ksize: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    out_padding: Sizes,
    subm: int,
    transpose: int,
) -> list[Tensor]:
    """The output voxels, the pairs and their counts, in two or three dimensions.

    The batch size, the input's grid and the output padding matter only through `out_shape`.
    """
    axes = integer("the axes of indices", tensor("indices", indices, "N", "4").shape[1] - 1, 2, 3)
    coords = buffer("indices", indices, torch.int32, len(indices), 1 + axes)
    coords = torch.nn.functional.pad(coords, (0, 3 - axes)).contiguous()
    if subm:
        stride, padding = [1] * axes, [size // 2 for size in ksize]
    ksize, stride, dilation, out_shape = (
        [*sizes, *[1] * (3 - axes)] for sizes in (ksize, stride, dilation, out_shape)
    )
    padding, up = [*padding, *[0] * (3 - axes)], bool(transpose and not subm)
    geometry = _engine.make_geometry(ksize, stride, padding, dilation, up, up)
    if subm:
        outputs, kernel_map = (
            indices,
            _engine.map_between(coords, None, geometry.window, duplicates=True),
        )
    else:
        coords, kernel_map, _ = _engine.map_to_new_voxels(
            coords, geometry, shape=out_shape, duplicates=True
        )
        outputs = coords[:, : 1 + axes].contiguous()
    pairs, counts = _listed(kernel_map.table, len(indices))
    attach(pairs, kernel_map)
    return [outputs, pairs, counts]


def _map(feats: Tensor, pairs: Tensor, counts: Tensor, rows_out: int, inverse: int) -> KernelMap:
    offsets, _, width = tensor("indice_pairs", pairs, "K", "2", "N").shape
    if (kernel_map := attached(pairs)) is not None:
        kernel_map = _engine.inverse_map(kernel_map) if inverse else kernel_map
        if (kernel_map.rows_in, kernel_map.rows_out) == (len(feats), rows_out):
            return kernel_map
    counts = buffer("indice_pair_num", counts, torch.int32, offsets)
    listed = pairs.mT[torch.arange(width, device=pairs.device) < counts.to(pairs.device)[:, None]]
    sizes = (rows_out, len(feats)) if inverse else (len(feats), rows_out)
    no_kernel = feats.new_empty(offsets, feats.shape[1], 0)
    return _engine.map_from_pairs(feats, no_kernel, listed, counts, sizes, bool(inverse))


def _kernel(filters: Tensor) -> Tensor:
    """(*kernel, Cin, Cout) as (K, Cin, Cout)."""
    if not isinstance(filters, Tensor) or filters.dim() < 3:
        tensor("filters", filters, "*kernel", "Cin", "Cout")
    return filters.detach().flatten(0, -3)


def indice_conv(
    features: Tensor,
    filters: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
    num_activate_out: int,
    inverse: int,
    subm: int,
) -> Tensor:
    """`subm` was a shortcut for the centre's pairs, which the lists hold anyway."""
    feats = given("features", features, "N", "Cin")
    kernel_map = _map(feats, indice_pairs, indice_pair_num, num_activate_out, inverse)
    with torch.autocast(feats.device.type, enabled=False):
        return _engine.convolve(feats, _kernel(filters).to(feats.dtype), kernel_map)


def fused_indice_conv(features: Tensor, filters: Tensor, bias: Tensor, *pairs: Tensor) -> Tensor:
    """:func:`indice_conv` with a bias."""
    return indice_conv(features, filters, *pairs).add_(given("bias", bias, "Cout"))  # type: ignore[arg-type]


def indice_conv_backward(
    features: Tensor,
    filters: Tensor,
    out_bp: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
    inverse: int,
    subm: int,
) -> list[Tensor]:
    """The gradients of the features and of the filters."""
    feats, grad = given("features", features, "N", "Cin"), given("out_bp", out_bp, "M", "Cout")
    kernel_map = _map(feats, indice_pairs, indice_pair_num, len(grad), inverse)
    kernel_map, rows = _engine.gradient_operands(kernel_map, grad.to(feats.dtype))
    grad_feats = _engine.feats_gradient(rows, _kernel(filters).to(feats.dtype), kernel_map)
    grad_kernel = _engine.weight_gradient(feats.contiguous(), rows, kernel_map, feats.dtype)
    return [grad_feats, grad_kernel.view(filters.shape).to(filters.dtype)]


def indice_maxpool(
    features: Tensor, indice_pairs: Tensor, indice_pair_num: Tensor, num_activate_out: int
) -> Tensor:
    """The maximum starts from 0, as the original's does."""
    feats = given("features", features, "N", "C")
    kernel_map = _map(feats, indice_pairs, indice_pair_num, num_activate_out, False)
    return _engine.pool_windows(feats, kernel_map, "max").relu_()


def indice_maxpool_backward(
    features: Tensor,
    out_features: Tensor,
    out_bp: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
) -> Tensor:
    """The gradient of a tied maximum goes to one input, where the original gave it to each."""
    feats = given("features", features, "N", "C").detach().requires_grad_()
    grad = given("out_bp", out_bp, "M", "C")
    positive = buffer("out_features", out_features, grad.dtype, *grad.shape) > 0
    kernel_map = _map(feats, indice_pairs, indice_pair_num, len(grad), False)
    with torch.enable_grad():
        pooled = _engine.pool_windows(feats, kernel_map, "max")
    return torch.autograd.grad(pooled, feats, grad.where(positive, 0))[0]
