"""Gathering, interpolating, reducing and normalising features in ONNX."""

import math

import torch
from torch import Tensor

from torch_pcops._onnx.parts import checked, counting, form_of, padded, segment_of_rows, widened
from torch_pcops._ops.rows.reduce import MODES


def _or_added_row(idx: Tensor, rows: int) -> Tensor:
    """`idx`, with one past the last row for -1."""
    idx = idx.long()
    return checked(idx.where(idx >= 0, rows), (idx >= -1) & (idx < rows))


@form_of("gather_rows")
def _gather_rows(feats: Tensor, idx: Tensor, centres: Tensor | None = None) -> Tensor:
    out = padded(feats, 0, 1, 0)[_or_added_row(idx, feats.shape[0])]
    if centres is None:
        return out
    centres = padded(centres, 1, feats.shape[1] - centres.shape[1], 0)
    return (out - centres[:, None]).where(idx[..., None] >= 0, 0)


@form_of("gather_points", "group_points")
def _gather_points(features: Tensor, idx: Tensor) -> Tensor:
    batch, _, size = features.shape
    first = (counting(batch, idx) * (size + 1)).reshape(-1, *[1] * (idx.dim() - 1))
    rows = padded(features, 2, 1, 0).mT.flatten(0, 1)
    return rows[first + _or_added_row(idx, size)].movedim(-1, 1).contiguous()


@form_of("interpolate_points")
def _interpolate_points(features: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
    terms = widened(_gather_points(features, idx))
    return (terms * weight.to(terms.dtype).where(idx >= 0, 0)[:, None]).sum(3).to(features.dtype)


@form_of("sum_rows")
def _sum_rows(
    feats: Tensor,
    table: Tensor,
    weights: Tensor | None,
    rows: int,
    scatter: bool,
    row_major: bool = False,
) -> Tensor:
    if scatter:
        raise NotImplementedError("sum_rows cannot be exported to ONNX where it scatters")
    terms = widened(_gather_rows(feats, table))
    if weights is not None:
        terms = terms * weights.where(table >= 0, 0)[..., None]
    return terms.sum(int(row_major)).to(feats.dtype)


def _places(
    feats: Tensor, index: Tensor | None, ptr: Tensor | None, size: int, partial: bool
) -> Tensor:
    """For each element of `feats`, its segment, or `size` if it has none."""
    if index is None:
        assert ptr is not None
        index = segment_of_rows(ptr, feats.shape[0], partial)
    return _or_added_row(index, size)[:, None].expand_as(feats)


def _sums(values: Tensor, places: Tensor, size: int) -> Tensor:
    return values.new_zeros(size + 1, values.shape[1]).scatter_add(0, places, values)


def _extremes(values: Tensor, places: Tensor, size: int, largest: bool) -> Tensor:
    if values.is_floating_point():
        bound = -math.inf if largest else math.inf
    else:
        bound = -(2**63) if largest else 2**63 - 1
    bounds = values.new_full((size + 1, values.shape[1]), bound)
    return bounds.scatter_reduce(0, places, values, "amax" if largest else "amin")


@form_of("segment_reduce_recorded")
def _recorded(
    feats: Tensor, index: Tensor | None, ptr: Tensor | None, size: int, mode: int, partial: bool
) -> tuple[Tensor, Tensor]:
    values = widened(feats) if feats.is_floating_point() else feats.long()
    places = _places(feats, index, ptr, size, partial)
    if mode in (MODES["min"], MODES["max"]):
        # Runtimes differ in what an extreme makes of NaN, so the winners are found by comparing.
        is_nan = values != values
        has_nan = _sums(is_nan.long(), places, size).gather(0, places) > 0
        best = _extremes(values.where(~is_nan, 0), places, size, mode == MODES["max"])
        wins = is_nan | (~has_nan & (values == best.gather(0, places)))
        rows = feats.shape[0]
        candidates = counting(rows, feats)[:, None].where(wins, rows)
        winners = _extremes(candidates, places, size, False)[:size].clamp(max=rows)
        out = padded(values, 0, 1, 0).gather(0, winners)
        return out.to(feats.dtype), winners.where(winners < rows, -1).int()
    out = _sums(values, places, size)[:size]
    counts = _sums(torch.ones_like(places[:, :1]), places[:, :1], size)[:size]
    if mode == MODES["mean"]:
        divisor = counts.clamp(min=1).to(out.dtype)
        out = out / divisor if out.is_floating_point() else out // divisor
    return out.to(feats.dtype), counts[:, 0].int()


@form_of("segment_reduce")
def _reduce(
    feats: Tensor, index: Tensor | None, ptr: Tensor | None, size: int, mode: int, partial: bool
) -> Tensor:
    return _recorded(feats, index, ptr, size, mode, partial)[0]


@form_of("segment_softmax")
def _softmax(feats: Tensor, index: Tensor | None, ptr: Tensor | None, size: int) -> Tensor:
    values, places = widened(feats), _places(feats, index, ptr, size, False)
    powers = (values - _extremes(values, places, size, True).gather(0, places)).exp()
    shares = powers / _sums(powers, places, size).gather(0, places)
    return shares.where(places < size, 0).to(feats.dtype)


@form_of("batch_norm")
def _normalize(
    feats: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    relu: bool,
    own_statistics: bool,
    valid: Tensor | None,
    count: Tensor | None,
) -> Tensor:
    scale = (variance + eps).rsqrt()
    out = (widened(feats) - mean) * (scale if weight is None else scale * weight)
    for term in (bias, residual):
        out = out if term is None else out + term
    out = out.relu() if relu else out
    return (out if valid is None else out.where(valid[:, None], 0)).to(feats.dtype)
