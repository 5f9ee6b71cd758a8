"""Sums, means and maxima of feature rows, through a table that links one set of rows to another.

Gathering and scattering through one table are each other's transpose, and so each other's gradient.
Scattering sorts the table; given the reverse of a kernel map's table, pooling's gradient gathers.
"""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import Function

from torch_pcops._core.arguments import contiguous, integer, optional_contiguous, tensor
from torch_pcops._core.operator import is_eager, operator, raw
from torch_pcops._core.torch_internals import is_deterministic

_fill = raw("reduce_rows")
_fill_row_major = raw("interpolate_rows")
_fill_products = raw("row_products")
_SUM, _MEAN, _MAX, _MEAN_BACKWARD, _MAX_BACKWARD, _MAX_REVERSED, _MIN = range(7)
MODES = {"sum": _SUM, "mean": _MEAN, "min": _MIN, "max": _MAX}


def wide_type(feats: Tensor) -> torch.dtype:
    """The type of weights, and of sums."""
    return torch.float64 if feats.dtype is torch.float64 else torch.float32


def _operands(feats: Tensor, table: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    feats, table = contiguous("feats", feats, "N", "C"), contiguous("table", table, "K", "R")
    return feats, table, feats.new_empty(integer("rows", rows), feats.shape[1])


@operator(
    "sum_rows(Tensor feats, Tensor table, Tensor? weights, SymInt rows, bool scatter,"
    " bool row_major=False) -> Tensor"
)
def sum_rows(
    feats: Tensor,
    table: Tensor,
    weights: Tensor | None,
    rows: int,
    scatter: bool,
    row_major: bool = False,
) -> Tensor:
    """Weighted sums. With `row_major`, `table` and `weights` are (R, K)."""
    feats, table, out = _operands(feats, table, rows)
    weights = optional_contiguous("weights", weights, "K", "R")
    if row_major:
        _fill_row_major(feats, table, weights, scatter, False, out)
    else:
        _fill(feats, table, weights, scatter, _SUM, None, out)
    return out


@operator("row_products(Tensor named, Tensor own, Tensor table, bool row_major) -> Tensor")
def _products(named: Tensor, own: Tensor, table: Tensor, row_major: bool) -> Tensor:
    """Each entry's dot product of the row that it names with its own row."""
    named, own = contiguous("named", named, "N", "C"), contiguous("own", own, "R", "C")
    table = contiguous("table", table, "K", "R")
    out = named.new_empty(table.shape, dtype=wide_type(named))
    _fill_products(named, own, table, row_major, out)
    return out


@operator(
    "pool_rows(Tensor feats, Tensor table, Tensor? reverse, SymInt rows, bool scatter,"
    " bool largest) -> (Tensor, Tensor)"
)
def pool_rows(
    feats: Tensor, table: Tensor, reverse: Tensor | None, rows: int, scatter: bool, largest: bool
) -> tuple[Tensor, Tensor]:
    """The maxima and their winning entries, or the means and their numbers of terms."""
    feats, table, out = _operands(feats, table, rows)
    record = out.new_empty(out.shape if largest else (rows,), dtype=torch.int32)
    _fill(feats, table, None, scatter, _MAX if largest else _MEAN, record, out)
    return out, record


@operator(
    "pool_rows_backward(Tensor grad, Tensor table, Tensor? reverse, Tensor record, SymInt rows,"
    " bool scatter) -> Tensor"
)
def unpool_rows(
    grad: Tensor, table: Tensor, reverse: Tensor | None, record: Tensor, rows: int, scatter: bool
) -> Tensor:
    largest = _MAX_BACKWARD
    if scatter and reverse is not None:
        table, scatter, largest = reverse, False, _MAX_REVERSED
    grad, table, out = _operands(grad, table, rows)
    mode = largest if record.dim() == 2 else _MEAN_BACKWARD
    _fill(grad, table, None, scatter, mode, record.contiguous(), out)
    return out


@sum_rows.gradient
class SumRowsFunction(Function):
    @staticmethod
    def forward(
        ctx: Any,
        feats: Tensor,
        table: Tensor,
        weights: Tensor | None,
        rows: int,
        scatter: bool,
        row_major: bool = False,
    ) -> Tensor:
        out = sum_rows(feats, table, weights, rows, scatter, row_major)
        weighed = ctx.needs_input_grad[2]
        ctx.save_for_backward(feats if weighed else None, table, weights)
        ctx.rows_in, ctx.scatter, ctx.row_major = feats.shape[0], scatter, row_major
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        feats, table, weights = ctx.saved_tensors
        grad_feats = grad_weights = None
        if ctx.needs_input_grad[0]:
            grad_feats = sum_rows(grad, table, weights, ctx.rows_in, not ctx.scatter, ctx.row_major)
        if feats is not None:
            named, own = (grad, feats) if ctx.scatter else (feats, grad)
            grad_weights = _products(named, own, table, ctx.row_major)
        return grad_feats, None, grad_weights, None, None, None


class _UnorderedGradient(SumRowsFunction):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if is_grad_enabled() or ctx.needs_input_grad[2] or is_deterministic() or not is_eager(grad):
            return SumRowsFunction.backward(ctx, grad)
        _, table, weights = ctx.saved_tensors
        out = grad.new_empty(ctx.rows_in, grad.shape[1])
        _fill_row_major(
            grad.contiguous(), table.contiguous(), weights.contiguous(), True, True, out
        )
        return out, None, None, None, None, None


def interpolate_unordered(feats: Tensor, table: Tensor, weights: Tensor) -> Tensor:
    """`sum_rows` through an (R, K) table, whose gradient repeats only in deterministic mode."""
    args = feats, table, weights.to(wide_type(feats)), table.shape[0], False, True
    return (
        _UnorderedGradient.apply(*args)
        if is_eager(feats) and feats.requires_grad
        else sum_rows(*args)
    )


@_products.gradient
class _ProductsFunction(Function):
    @staticmethod
    def forward(ctx: Any, named: Tensor, own: Tensor, table: Tensor, row_major: bool) -> Tensor:
        ctx.save_for_backward(named, own, table)
        ctx.row_major = row_major
        return _products(named, own, table, row_major)

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        named, own, table = ctx.saved_tensors
        needs, row_major = ctx.needs_input_grad, ctx.row_major
        return (
            sum_rows(own, table, weights, named.shape[0], True, row_major) if needs[0] else None,
            sum_rows(named, table, weights, own.shape[0], False, row_major) if needs[1] else None,
            None,
            None,
        )


@pool_rows.gradient
class _PoolFunction(Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        out, record = pool_rows(*args)
        feats, table, reverse, _, ctx.scatter, _ = args
        ctx.save_for_backward(table, reverse, record)
        ctx.set_materialize_grads(False)
        ctx.rows_in = feats.shape[0]
        return out, record

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is not None:
            grad = unpool_rows(grad, *ctx.saved_tensors, ctx.rows_in, not ctx.scatter)
        return grad, None, None, None, None, None


@unpool_rows.gradient
class _UnpoolFunction(Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        _, table, reverse, record, _, scatter = args
        ctx.save_for_backward(table, reverse, record)
        ctx.pooled_by_scatter = not scatter
        return unpool_rows(*args)

    @staticmethod
    def backward(ctx: Any, feats: Tensor) -> tuple[Tensor | None, ...]:
        table, reverse, record = ctx.saved_tensors
        if record.dim() == 1:
            out = pool_rows(feats, table, reverse, record.shape[0], ctx.pooled_by_scatter, False)[0]
        elif table.numel() == 0 or feats.numel() == 0:
            out = feats.new_zeros(record.shape)
        else:
            entries = record.clamp(0, table.numel() - 1).long()
            sources = entries % table.shape[1] if ctx.pooled_by_scatter else table.take(entries)
            out = torch.where(record >= 0, feats.gather(0, sources.clamp(min=0).long()), 0)
        return out, None, None, None, None, None


def _reduce(
    feats: Tensor, table: Tensor, weights: Tensor | None, rows: int, scatter: bool, reduce: str
) -> Tensor:
    if reduce not in ("sum", "mean", "max"):
        raise ValueError(f"reduce must be 'sum', 'mean' or 'max', got {reduce!r}")
    if weights is not None:
        if reduce != "sum":
            raise ValueError(f"weights need reduce='sum', got {reduce!r}")
        if not tensor("weights", weights, "K", "R").is_floating_point():
            raise TypeError(f"weights must be of a floating type, got {weights.dtype}")
        weights = weights.to(wide_type(tensor("feats", feats, "N", "C")))
    if reduce == "sum":
        return sum_rows(feats, table, weights, rows, scatter)
    return pool_rows(feats, table, None, rows, scatter, reduce == "max")[0]


def reduce_gathered(
    feats: Tensor, table: Tensor, weights: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    """(R, C): row r reduces ``weights[k, r] * feats[table[k, r]]`` over k, skipping -1.

    `feats` is (N, C); `table` and `weights` are (K, R). A row with no terms is 0.
    """
    return _reduce(feats, table, weights, tensor("table", table, "K", "R").shape[1], False, reduce)


def reduce_scattered(
    feats: Tensor, table: Tensor, rows: int, weights: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    """(rows, C): row i reduces ``weights[k, r] * feats[r]`` wherever ``table[k, r]`` is i.

    `feats` is (R, C); `table` and `weights` are (K, R). A row with no terms is 0.
    """
    return _reduce(feats, table, weights, rows, True, reduce)
