"""What pointops computes from neighbours' features. Results are float32, or float64 if given it."""

from typing import Any

import torch
from torch import Tensor

from torch_pcops._core.arguments import integer, tensor
from torch_pcops._ops.rows.gather import gather_rows, group_rows
from torch_pcops._ops.rows.reduce import interpolate_unordered
from torch_pcops._ops.rows.segments import segment_reduce
from torch_pcops.compat._shared import packed
from torch_pcops.compat.pointops._search import nearest, search


def _wide(name: str, value: Any, *dims: str) -> Tensor:
    if tensor(name, value, *dims).is_complex():
        raise TypeError(f"{name} must be real, got {value.dtype}")
    return value if value.dtype is torch.float64 else value.float()


def _shaped(name: str, value: Any, dims: str, *sizes: int | None) -> Tensor:
    """As `_wide`, and of the `sizes` that are not None."""
    value = _wide(name, value, *dims.split(", "))
    if any(n is not None and n != actual for n, actual in zip(sizes, value.shape, strict=True)):
        raise ValueError(f"{name} must have shape ({dims}) = {sizes}, got {tuple(value.shape)}")
    return value


def grouping(
    idx: Tensor, feat: Tensor, xyz: Tensor, new_xyz: Tensor | None = None, with_xyz: bool = False
) -> Tensor:
    """(M, nsample, C), after each neighbour's offset from its centre if `with_xyz`. -1 gives 0."""
    feat, idx = _wide("feat", feat, "N", "C"), packed.indices("idx", idx, "M", "nsample")
    if not with_xyz:
        return gather_rows(feat, idx)
    xyz = _shaped("xyz", xyz, "N, 3", feat.shape[0], 3)
    if xyz.device != feat.device:
        raise ValueError(f"xyz must be on {feat.device} like feat, got {xyz.device}")
    table = torch.cat([xyz, feat], 1)
    centres = _shaped("new_xyz", xyz if new_xyz is None else new_xyz, "M, 3", idx.shape[0], 3)
    return group_rows(table, idx, centres.to(table.dtype))


def grouping2(input: Tensor, idx: Tensor) -> Tensor:
    """(N, C), (M, nsample) -> (M, nsample, C)."""
    return gather_rows(_wide("input", input, "N", "C"), packed.indices("idx", idx, "M", "nsample"))


def interpolation(
    xyz: Tensor, new_xyz: Tensor, feat: Tensor, offset: Tensor, new_offset: Tensor, k: int = 3
) -> Tensor:
    """The features of `xyz` at `new_xyz`, from `k` neighbours weighted by inverse distance.

    A missing neighbour is the batch's last row, at a distance of 1e5.
    """
    dist2, idx = nearest(integer("k", k), search(xyz, offset, new_xyz, new_offset))
    feat = _shaped("feat", feat, "N, C", xyz.shape[0], None)
    weight = dist2.sqrt_().add_(1e-8).reciprocal_()
    if torch.compiler.is_exporting():
        weight.clamp_(max=1e8)  # the ONNX optimiser removes the sum with 1e-8
    weight /= weight.sum(1, keepdim=True)
    if feat.shape[0] > 0:
        idx.remainder_(feat.shape[0])
    return interpolate_unordered(feat, idx, weight.to(feat.dtype))


def interpolation2(
    xyz: Tensor, new_xyz: Tensor, input: Tensor, offset: Tensor, new_offset: Tensor, k: int = 3
) -> Tensor:
    """The same as `interpolation`."""
    return interpolation(xyz, new_xyz, input, offset, new_offset, k)


def subtraction(input1: Tensor, input2: Tensor, idx: Tensor) -> Tensor:
    """(N, nsample, C): each row of `input1`, less its neighbours in `input2`."""
    idx = packed.indices("idx", idx, "N", "nsample")
    grouped = gather_rows(_wide("input2", input2, "N", "C"), idx)
    return _shaped("input1", input1, "N, C", len(idx), grouped.shape[2])[:, None] - grouped


def aggregation(input: Tensor, position: Tensor, weight: Tensor, idx: Tensor) -> Tensor:
    """(N, C): the weighted sum of `input[idx] + position`. Channel c takes weight c mod W."""
    grouped = grouping2(input, idx)
    n, k, c = grouped.shape
    weight = _shaped("weight", weight, "N, nsample, W", n, k, None)
    if (shared := weight.shape[2]) == 0:
        raise ValueError("weight must have at least one channel")
    terms = grouped + _shaped("position", position, "N, nsample, C", n, k, c)
    if c % shared:
        return (terms * weight.repeat(1, 1, c // shared + 1)[..., :c]).sum(1)
    return (terms.view(n, k, c // shared, shared) * weight[:, :, None]).sum(1).flatten(1)


def _heads(name: str, value: Tensor, index_name: str, index: Tensor) -> Tensor:
    """The (M, G, C) rows of an (N, G, C) tensor."""
    value, index = _wide(name, value, "N", "G", "C"), packed.indices(index_name, index, "M")
    return gather_rows(value.flatten(1), index).unflatten(1, value.shape[1:])


def attention_relation_step(
    query: Tensor, key: Tensor, weight: Tensor, index_target: Tensor, index_refer: Tensor
) -> Tensor:
    """(M, G): for each pair and head, the dot product of query and key with `weight` (C,)."""
    queries = _heads("query", query, "index_target", index_target)
    keys = _shaped(
        "key[index_refer]",
        _heads("key", key, "index_refer", index_refer),
        "M, G, C",
        *queries.shape,
    )
    return (queries * keys * _shaped("weight", weight, "C", keys.shape[2])).sum(2)


def attention_fusion_step(
    weight: Tensor, value: Tensor, index_target: Tensor, index_refer: Tensor
) -> Tensor:
    """(N, G, C): each target's sum of the values that it refers to, times `weight` (M, G)."""
    values = _heads("value", value, "index_refer", index_refer)
    terms = values * _shaped("weight", weight, "M, G", *values.shape[:2])[..., None]
    targets = packed.indices("index_target", index_target, "M")
    return segment_reduce(terms.flatten(1), targets, size=len(value)).view(value.shape)
