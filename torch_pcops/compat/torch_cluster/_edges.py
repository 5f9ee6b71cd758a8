"""Neighbour searches that return (2, E) int64 edges. `num_workers` is left to PyTorch's threads."""

import torch
from torch import Tensor

from torch_pcops._core.arguments import coordinates, integer
from torch_pcops._core.operator import raw
from torch_pcops._ops import neighbors
from torch_pcops.compat._shared.packed import radius_of, refuse_tracing
from torch_pcops.compat.torch_cluster._batches import pair

_fill_edges = raw("list_edges")

_FLOWS = ("source_to_target", "target_to_source")


def _edges(table: Tensor, most: int, loops: bool, flow: str) -> Tensor:
    """The first `most` neighbours of each row of `table`. Counting them synchronises."""
    if flow not in _FLOWS:
        raise ValueError(f"flow must be one of {_FLOWS}, got {flow!r}")
    refuse_tracing("the number of edges")
    ends = table.new_empty(len(table))
    _fill_edges(table, most, loops, False, ends, None)
    edges = table.new_empty(2, int(ends.cumsum_(0)[-1]) if len(table) else 0)
    _fill_edges(table, most, loops, flow == _FLOWS[0], ends, edges)
    return edges


def _unit(name: str, points: Tensor) -> Tensor:
    points = coordinates(name, points, "N", "D")
    return points / torch.linalg.vector_norm(points, dim=1, keepdim=True)


def _nearest(
    x: Tensor,
    y: Tensor,
    k: int,
    batches: tuple[Tensor | None, Tensor | None, int | None],
    cosine: bool,
) -> Tensor:
    x, y, ptr_x, ptr_y = pair(x, y, *batches)
    if cosine:
        x, y = _unit("x", x), _unit("y", y)
    return neighbors.knn(y, x, min(k, len(x)), query_ptr=ptr_y, ptr=ptr_x)[1]


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Edges from each of `y` to its `k` nearest of `x`, nearest first.

    `batch_size` is the number of clouds, by default as many as the batches name.
    """
    # PyG passes `batch_size` only if the docstring above names it.
    k = integer("k", k)
    return _edges(_nearest(x, y, k, (batch_x, batch_y, batch_size), cosine), k, True, _FLOWS[1])


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Edges to each point from its `k` nearest. One with k + 1 twins may get k + 1 edges."""
    k = integer("k", k) + (not loop)
    return _edges(_nearest(x, x, k, (batch, batch, batch_size), cosine), k, bool(loop), flow)


def _within(
    x: Tensor,
    y: Tensor,
    r: float,
    batches: tuple[Tensor | None, Tensor | None, int | None],
    most: int,
    loops: bool,
    flow: str,
) -> Tensor:
    x, y, ptr_x, ptr_y = pair(x, y, *batches)
    most = integer("max_num_neighbors", most, high=2**63 - 2)
    r = radius_of("r", r.item() if isinstance(r, Tensor) and r.numel() == 1 else r)
    table = neighbors.ball_query(
        y, x, r, min(most + (not loops), len(x)), query_ptr=ptr_y, ptr=ptr_x
    )
    return _edges(table, most, loops, flow)


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
    ignore_same_index: bool = False,
) -> Tensor:
    """Edges from each of `y` to the first of `x` that are nearer than `r`."""
    return _within(
        x, y, r, (batch_x, batch_y, batch_size), max_num_neighbors, not ignore_same_index, _FLOWS[1]
    )


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Edges to each point from the first ones that are nearer than `r`."""
    return _within(x, x, r, (batch, batch, batch_size), max_num_neighbors, bool(loop), flow)
