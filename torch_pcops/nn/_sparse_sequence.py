"""Runs a ``Sequential`` of sparse layers, joining each convolution to the norm after it."""

from collections.abc import Sequence
from typing import Any

from torch.nn import BatchNorm1d, Identity, Module, Sequential

from torch_pcops._core.torch_internals import is_watched
from torch_pcops.nn._sparse_conv import SparseConv3d
from torch_pcops.nn._sparse_norm import SparseBatchNorm
from torch_pcops.sparse._convolve_norm import can_normalize, convolve_and_normalize
from torch_pcops.sparse._map_cache import find_map
from torch_pcops.sparse._tensor import SparseTensor, require_same_voxels


def layers_of(module: Module) -> list[Module]:
    """The layers whose calls in turn do what a call of `module` does."""
    kind = type(module)
    if (kind is not Sequential and kind is not Identity) or is_watched(module):
        return [module]
    layers: list[Module] = []
    for child in module if isinstance(module, Sequential) else ():
        layers += layers_of(child)
    return layers


def _joined(conv: Any, layer: Any, x: Any, residual: SparseTensor | None) -> SparseTensor | None:
    """The result of both layers, if one call can give it."""
    if type(conv) is not SparseConv3d or type(layer) is not SparseBatchNorm:
        return None
    norm, plain = layer.norm, conv.groups == 1 and conv.bias is None and not conv._is_pointwise
    if not (plain and type(x) is SparseTensor and type(norm) is BatchNorm1d):
        return None
    if not can_normalize(norm, x.feats, conv.out_channels) or x.feats.shape[-1] != conv.in_channels:
        return None
    if is_watched(conv) or is_watched(layer):
        return None
    kernel_map, level = find_map(x, conv._geometry)
    out, added = x._on(level, x.feats), None
    if residual is not None:
        require_same_voxels("residual", out, residual)
        added = residual.feats
    relu = layer.relu or added is not None
    out.feats = convolve_and_normalize(
        x.feats, conv.weight, kernel_map, norm, relu, added, level.live
    )
    return out


def run_layers(layers: Sequence[Module], x: Any, residual: SparseTensor | None = None) -> Any:
    """Calls each on the result of the one before. The last adds any `residual`, and rectifies."""
    place, last = 0, len(layers) - 1
    while place < last:
        both = _joined(layers[place], layers[place + 1], x, residual if place + 1 == last else None)
        x, place = (layers[place](x), place + 1) if both is None else (both, place + 2)
    if place > last:
        return x
    return layers[last](x) if residual is None else layers[last](x, residual=residual, relu=True)
