"""Ball query and nearest neighbours."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from torch_pcops._core.arguments import contiguous, integer, number
from torch_pcops._core.operator import operator, raw
from torch_pcops._core.torch_internals import is_deterministic
from torch_pcops._ops.clouds import cloud_of_rows, cloud_pairs, cloud_points
from torch_pcops._ops.gather import group_points

_fill_balls = raw("ball_query")
_fill_knn = raw("knn")
_fill_nearest = raw("nearest_neighbor")
_fill_gradients = raw("knn_backward")

_LENGTHS = "Tensor? query_lengths, Tensor? lengths"
_PTRS = "Tensor? query_ptr=None, Tensor? ptr=None"
_PACKED = f"{_PTRS}, SymInt? max_points=None"
_NAMES = "query", "points", "query_", ""


@operator(
    "ball_query(Tensor query, Tensor points, float radius, SymInt k, float min_radius, "
    f"{_LENGTHS}, bool keep_coincident, {_PACKED}) -> Tensor"
)
def _ball_query(
    query: Tensor,
    points: Tensor,
    radius: float,
    k: int,
    min_radius: float,
    query_lengths: Tensor | None,
    lengths: Tensor | None,
    keep_coincident: bool,
    *packing: Any,
) -> Tensor:
    """With `keep_coincident`, a point at the query counts whatever the radii."""
    k, radii = integer("k", k), (number("min_radius", min_radius), number("radius", radius))
    inputs = cloud_pairs(_NAMES, query, points, query_lengths, lengths, *packing)
    idx = query.new_empty(*query.shape[:-1], k, dtype=torch.int64)
    _fill_balls(*inputs, *radii, keep_coincident, idx)
    return idx


@operator(f"knn(Tensor query, Tensor points, SymInt k, {_LENGTHS}, {_PACKED}) -> (Tensor, Tensor)")
def _knn(query: Tensor, points: Tensor, k: int, *sizes: Any) -> tuple[Tensor, Tensor]:
    k = integer("k", k)
    inputs = cloud_pairs(_NAMES, query, points, *sizes)
    dist2 = inputs[0].new_empty(*query.shape[:-1], k)
    idx = torch.empty_like(dist2, dtype=torch.int64)
    _fill_knn(*inputs, dist2, idx)
    return dist2, idx


@operator(
    f"nearest_neighbor(Tensor query, Tensor points, {_LENGTHS}, {_PACKED}) -> (Tensor, Tensor)"
)
def _nearest(query: Tensor, points: Tensor, *sizes: Any) -> tuple[Tensor, Tensor]:
    inputs = cloud_pairs(_NAMES, query, points, *sizes)
    dist2 = inputs[0].new_empty(*query.shape[:-1])
    idx = torch.empty_like(dist2, dtype=torch.int64)
    _fill_nearest(*inputs, dist2, idx)
    return dist2, idx


@operator(
    "knn_backward(Tensor query, Tensor points, Tensor idx, Tensor grad, bool to_query, "
    f"bool to_points, {_PTRS}) -> (Tensor, Tensor)"
)
def _knn_backward(
    query: Tensor,
    points: Tensor,
    idx: Tensor,
    grad: Tensor,
    to_query: bool,
    to_points: bool,
    *ptrs: Any,
) -> tuple[Tensor, Tensor]:
    """A gradient that is not asked for comes back empty."""
    inputs = cloud_pairs(_NAMES, query, points, None, None, *ptrs)
    query, points = inputs[:2]
    grad_query = torch.empty_like(query) if to_query else query.new_empty(0)
    grad_points = torch.empty_like(points) if to_points else points.new_empty(0)
    _fill_gradients(
        *inputs,
        contiguous("idx", idx, *("B", "M", "k")[-query.dim() :]),
        grad.contiguous(),
        is_deterministic(),
        grad_query if to_query else None,
        grad_points if to_points else None,
    )
    return grad_query, grad_points


def distance_gradients(
    query: Tensor,
    points: Tensor,
    idx: Tensor,
    grad: Tensor | None,
    wanted: tuple[bool, ...],
    *ptrs: Tensor | None,
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of ``(grad * |query - points[idx]|²).sum()`` to `query` and `points`.

    `idx` is (B, M, k) or, with the two `ptrs` of packed clouds, (M, k); `grad` is the same or (B,).
    The first two flags of `wanted` say which gradients to compute; the other is None.
    """
    if grad is None or not (wanted[0] or wanted[1]):
        return None, None
    grad_query, grad_points = _knn_backward(query, points, idx, grad, wanted[0], wanted[1], *ptrs)
    return grad_query if wanted[0] else None, grad_points if wanted[1] else None


def _offsets(query: Tensor, points: Tensor, idx: Tensor) -> Tensor:
    """``query - points[idx]`` as (B, D, M, k) or (D, M, k), and 0 where there is no neighbour."""
    if query.dim() == 2:
        return _offsets(query[None], points[None], idx[None])[0]
    offsets = cloud_points("query", query, False).mT[..., None] - group_points(points.mT, idx)
    return offsets.masked_fill(idx[:, None] < 0, 0)


def _sum_by_cloud(terms: Tensor, ptr: Tensor | None) -> Tensor:
    """The (B,) sums of terms (B, M, k), or of packed ones (M, k)."""
    if ptr is None:
        return terms.sum((-2, -1)).view(-1)
    cloud = cloud_of_rows(ptr, terms.shape[0])
    return terms.new_zeros(ptr.shape[0] - 1).index_add(0, cloud, terms.sum(1))


@_knn_backward.gradient
class _KnnBackwardFunction(Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, points: Tensor, idx: Tensor, grad: Tensor, *rest: Any
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(query, points, idx, grad, *rest[2:])
        ctx.sides = rest[:2]
        return _knn_backward(query, points, idx, grad, *rest)

    @staticmethod
    def backward(ctx: Any, on_query: Tensor, on_points: Tensor) -> tuple[Tensor | None, ...]:
        query, points, idx, grad, *ptrs = ctx.saved_tensors
        on_query = on_query if ctx.sides[0] else grad.new_zeros(query.shape)
        on_points = on_points if ctx.sides[1] else grad.new_zeros(points.shape)
        # The operator is linear and symmetric in the coordinates, and so is its own derivative.
        to_clouds = distance_gradients(on_query, on_points, idx, grad, ctx.needs_input_grad, *ptrs)
        to_grad = None
        if ctx.needs_input_grad[3]:
            products = _offsets(query, points, idx) * _offsets(on_query, on_points, idx)
            to_grad = 2 * products.sum(-3)
            if grad.dim() == 1:
                to_grad = _sum_by_cloud(to_grad, ptrs[0] if ptrs else None)
        return *to_clouds, None, to_grad, None, None, None, None


class BallQueryFunction(Function):
    """:func:`ball_query` as ``apply(query, points, radius, k, ...)``, its keywords in order."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        points: Tensor,
        radius: float,
        k: int,
        min_radius: float = 0.0,
        query_lengths: Tensor | None = None,
        lengths: Tensor | None = None,
        query_ptr: Tensor | None = None,
        ptr: Tensor | None = None,
        max_points: int | None = None,
    ) -> Tensor:
        idx = _ball_query(
            query,
            points,
            radius,
            k,
            min_radius,
            query_lengths,
            lengths,
            False,
            query_ptr,
            ptr,
            max_points,
        )
        ctx.mark_non_differentiable(idx)
        return idx

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * 10


def _save_search(
    ctx: Any, query: Tensor, points: Tensor, idx: Tensor, *ptrs: Tensor | None
) -> None:
    ctx.mark_non_differentiable(idx)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(query, points, idx, *ptrs)


@_knn.gradient
class KnnFunction(Function):
    """:func:`knn` as ``apply(query, points, k, ...)``, its keywords in order."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        points: Tensor,
        k: int,
        query_lengths: Tensor | None = None,
        lengths: Tensor | None = None,
        query_ptr: Tensor | None = None,
        ptr: Tensor | None = None,
        max_points: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        dist2, idx = _knn(query, points, k, query_lengths, lengths, query_ptr, ptr, max_points)
        _save_search(ctx, query, points, idx, query_ptr, ptr)
        return dist2, idx

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        query, points, idx, *ptrs = ctx.saved_tensors
        grads = distance_gradients(query, points, idx, grad, ctx.needs_input_grad, *ptrs)
        return *grads, *(None,) * 6


@_nearest.gradient
class NearestNeighborFunction(Function):
    """:func:`nearest_neighbor` as ``apply(query, points, ...)``, its keywords in order."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        points: Tensor,
        query_lengths: Tensor | None = None,
        lengths: Tensor | None = None,
        query_ptr: Tensor | None = None,
        ptr: Tensor | None = None,
        max_points: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        dist2, idx = _nearest(query, points, query_lengths, lengths, query_ptr, ptr, max_points)
        _save_search(ctx, query, points, idx, query_ptr, ptr)
        return dist2, idx

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        query, points, idx, *ptrs = ctx.saved_tensors
        grad = None if grad is None else grad.unsqueeze(-1)
        grads = distance_gradients(
            query, points, idx.unsqueeze(-1), grad, ctx.needs_input_grad, *ptrs
        )
        return *grads, *(None,) * 5


def ball_query(
    query: Tensor,
    points: Tensor,
    radius: float,
    k: int,
    *,
    min_radius: float = 0,
    query_lengths: Tensor | None = None,
    lengths: Tensor | None = None,
    query_ptr: Tensor | None = None,
    ptr: Tensor | None = None,
    max_points: int | None = None,
) -> Tensor:
    """Finds the first `k` points around each query: those with ``min_radius² <= d² < radius²``.

    A point with a NaN or infinite coordinate is in no ball, and as a query it finds nothing.

    Args:
        query: (B, M, D) centres, or (M, D) packed end to end.
        points: (B, N, D) or (N, D), of the same floating type.
        radius: the balls' radius, which is rounded to the points' type before it is squared.
        k: the number of slots in each ball.
        min_radius: from 0 to `radius`; nearer points are left out.
        query_lengths: (B,) the number of valid queries in each padded cloud.
        lengths: (B,) the number of valid points.
        query_ptr: (B + 1,) the row at which each packed cloud of queries starts, and then M.
        ptr: (B + 1,) the same for the points.
        max_points: a bound on the largest packed cloud of `points`, which may buy speed.

    Returns:
        (B, M, k) int64: each ball's lowest indices, ascending, padded with -1. For packed clouds it
        is (M, k), and holds rows of `points`.

    Example:
        >>> points = torch.tensor([[[0.0, 0, 0], [9, 0, 0], [0.05, 0, 0]]])
        >>> ball_query(points[:, :1], points, 0.1, 4)
        tensor([[[ 0,  2, -1, -1]]])
    """
    return _ball_query(
        query,
        points,
        radius,
        k,
        min_radius,
        query_lengths,
        lengths,
        False,
        query_ptr,
        ptr,
        max_points,
    )


def knn(
    query: Tensor,
    points: Tensor,
    k: int,
    *,
    query_lengths: Tensor | None = None,
    lengths: Tensor | None = None,
    query_ptr: Tensor | None = None,
    ptr: Tensor | None = None,
    max_points: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Finds each query's `k` nearest points, exactly.

    Ties go to the lowest index. A point with a NaN or infinite coordinate is no neighbour, and as
    a query it finds none.

    Args:
        query: (B, M, D), or (M, D) packed end to end. Up to three dimensions are searched through a
            spatial index.
        points: (B, N, D) or (N, D), of the same floating type. Half precision is widened to
        float32. k: the number of neighbours, which may exceed N.
        query_lengths: (B,) the number of valid queries in each padded cloud.
        lengths: (B,) the number of valid points.
        query_ptr: (B + 1,) the row at which each packed cloud of queries starts, and then M.
        ptr: (B + 1,) the same for the points.
        max_points: a bound on the largest packed cloud of `points`, which may buy speed.

    Returns:
        `dist2` and `idx`, each (B, M, k), nearest first: squared distances, differentiable in both
        clouds, and int64 indices. A missing neighbour is inf and -1. For packed clouds they
        are (M, k), and `idx` holds rows of `points`.

    Example:
        >>> points = torch.tensor([[[3.0, 0, 0], [0, 1, 0]]])
        >>> knn(torch.zeros(1, 1, 3), points, 3)
        (tensor([[[1., 9., inf]]]), tensor([[[ 1,  0, -1]]]))
    """
    return _knn(query, points, k, query_lengths, lengths, query_ptr, ptr, max_points)


def nearest_neighbor(
    query: Tensor,
    points: Tensor,
    *,
    query_lengths: Tensor | None = None,
    lengths: Tensor | None = None,
    query_ptr: Tensor | None = None,
    ptr: Tensor | None = None,
    max_points: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Finds each query's nearest point: :func:`knn` with k = 1 and without its last axis.

    Args:
        query: (B, M, D), or (M, D) packed end to end.
        points: (B, N, D) or (N, D), of the same floating type.
        query_lengths: (B,) the number of valid queries in each padded cloud.
        lengths: (B,) the number of valid points.
        query_ptr: (B + 1,) the row at which each packed cloud of queries starts, and then M.
        ptr: (B + 1,) the same for the points.
        max_points: a bound on the largest packed cloud of `points`, which may buy speed.

    Returns:
        `dist2` and `idx`, each (B, M) or (M,); inf and -1 for a query that has no neighbour.

    Example:
        >>> points = torch.tensor([[[3.0, 0, 0], [0, 1, 0]]])
        >>> nearest_neighbor(torch.zeros(1, 1, 3), points)
        (tensor([[1.]]), tensor([[1]]))
    """
    return _nearest(query, points, query_lengths, lengths, query_ptr, ptr, max_points)
