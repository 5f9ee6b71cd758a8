"""Operators on voxel coordinates: (N, 4) int32, the batch index first."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_pcops import _settings
from torch_pcops._core.arguments import contiguous
from torch_pcops._core.operator import operator, raw
from torch_pcops._ops.rows.gather import gather_rows

Links = tuple[Tensor, Tensor, Tensor]

# The window in which a voxel meets only itself.
POINT = (1, 1, 1, 1, 1, 1, 0, 0, 0, 1, 1, 1)

MAX_ROWS = 2**31 - 2**16

_fill_box = raw("voxel_box")
_fill_sorted = raw("voxel_sort")
_fill_table = raw("voxel_table")
_fill_counts = raw("voxel_count")
_fill_links = raw("link_voxels")


def as_coords(name: str, value: Any) -> Tensor:
    """`value` as int32 coordinates."""
    coords = contiguous(name, value, "N", "4")
    if coords.shape[1] != 4:
        raise ValueError(
            f"{name} must have shape (N, 4) for (batch, x, y, z), got {tuple(coords.shape)}"
        )
    if coords.dtype == torch.int32:
        return coords
    if coords.dtype != torch.int64:
        raise TypeError(f"{name} must be int32 or int64, got {coords.dtype}")
    # Clamping keeps a value that is beyond the limits there, where a cast would wrap it around.
    return coords.clamp(-(2**31), 2**31 - 1).int()


@operator(
    "voxel_table(Tensor coords, Tensor? queries, int[] window, bool check_queries,"
    " bool duplicates=False, int[] shape=[]) -> Tensor"
)
def voxel_table(
    coords: Tensor,
    queries: Tensor | None,
    window: Sequence[int],
    check_queries: bool,
    duplicates: bool = False,
    shape: Sequence[int] = (),
) -> Tensor:
    """(K, Q): the row of `coords` that each query, by default each row itself, reads, or -1.

    `coords` must lie within the limits and any `shape`. Unless checked, a query is any four words.
    With `duplicates` a voxel is its first row, but by default a row reads itself at the centre.
    """
    coords, own = contiguous("coords", coords, "N", "4"), queries is None
    queries = coords if own else contiguous("queries", queries, "Q", "4")
    table = coords.new_empty(window[0] * window[1] * window[2], queries.shape[0])
    _fill_table(
        coords,
        queries,
        window,
        check_queries,
        duplicates,
        duplicates and own,
        shape,
        None,
        None,
        table,
    )
    return table


def padded_table(
    coords: Tensor,
    live: Tensor | None,
    queries: Tensor,
    live_queries: Tensor | None,
    window: Sequence[int],
) -> Tensor:
    """:func:`voxel_table` between the first `live` rows and the first `live_queries`."""
    table = coords.new_empty(window[0] * window[1] * window[2], queries.shape[0])
    _fill_table(coords, queries, window, True, False, False, (), live, live_queries, table)
    return table


def lookup_rows(coords: Tensor, queries: Tensor) -> Tensor:
    """(Q,) int32: the first row of `coords` that equals each query, or -1."""
    return voxel_table(coords, queries, POINT, False, True)[0]


def count_voxels(
    coords: Tensor, window: Sequence[int], transposed: bool, levels: int, shapes: Sequence[int] = ()
) -> list[int]:
    """How many voxels `coords` reaches, how many those reach, and so on. Synchronises.

    `shapes` has three sizes for each level, if the grids are bounded.
    """
    counts = coords.new_empty(levels)
    _fill_counts(coords, window, transposed, shapes, counts)
    return counts.tolist()


def link_counted_voxels(
    coords: Tensor,
    window: Sequence[int],
    transposed: bool,
    checked: bool,
    count: int,
    shape: Sequence[int] = (),
    duplicates: bool = False,
    lives: tuple[Tensor | None, Tensor | None] = (None, None),
) -> Links:
    """:func:`link_voxels` for contiguous `coords` that are known to reach `count` voxels.

    With `lives` both are padded: the first counts the rows of `coords` that are voxels, and the
    second gets the number that they reach, for which `count` is the room.
    """
    volume, new = window[0] * window[1] * window[2], coords.new_empty
    links = new(count, 4), new(volume, count), new(volume, coords.shape[0])
    _fill_links(coords, window, transposed, checked, shape, duplicates, *lives, *links)
    return links


def merge_by_sorting(coords: Tensor) -> Links | None:
    """:func:`link_voxels` through `POINT`, unless the voxels' box is empty or too large
    for a 64-bit key. Synchronises twice.
    """
    box = coords.new_empty(2, 4)
    _fill_box(coords, box)
    low, complements = box.tolist()
    high = [~word for word in complements]
    spans = [max(last - first + 1, 0) for first, last in zip(low, high, strict=True)]
    if not 0 < math.prod(spans) < 2**63:
        return None
    numbers, firsts = coords.new_empty(1, len(coords)), coords.new_empty(len(coords))
    count = coords.new_empty(1)
    _fill_sorted(coords, low, high, numbers[0], firsts, count)
    firsts = firsts[: int(count)].clone()
    return gather_rows(coords, firsts), firsts[None], numbers


@operator(
    "link_voxels(Tensor coords, int[] window, bool transposed, bool checked, int[] shape=[],"
    " bool duplicates=False) -> (Tensor, Tensor, Tensor)"
)
def link_voxels(
    coords: Tensor,
    window: Sequence[int],
    transposed: bool,
    checked: bool,
    shape: Sequence[int] = (),
    duplicates: bool = False,
) -> Links:
    """The voxels that read a row of `coords` or, if `transposed`, that a row reads.

    With a `shape`, only those within it. Unless `checked`, rows may repeat, and one beyond the
    limits reaches nothing. With `duplicates` they may repeat in any case.

    Returns:
        The (M, 4) sorted voxels, the (K, M) lowest row that reaches each by each offset, and the
        (K, N) voxel that each row reaches. -1 is none.
    """
    coords = contiguous("coords", coords, "N", "4")
    merges = not (checked or shape) and tuple(window) == POINT
    sorts = merges and _settings.voxel_sort_chosen(coords.is_cuda, len(coords))
    if sorts and (links := merge_by_sorting(coords)):
        return links
    (count,) = count_voxels(coords, window, transposed, 1, shape)
    return link_counted_voxels(coords, window, transposed, checked, count, shape, duplicates)


@link_voxels.fake
def _(coords: Tensor, window: Sequence[int], transposed: bool, checked: bool, *_: Any) -> Links:
    count: Any = torch.library.get_ctx().new_dynamic_size(max=MAX_ROWS)
    return link_counted_voxels(coords, window, transposed, checked, count)


def check_voxels(coords: Tensor) -> None:
    """Reports duplicates and coordinates beyond the limits."""
    voxel_table(coords, coords[:0], POINT, False)


def check_inside(coords: Tensor, shape: Sequence[int]) -> None:
    """Reports voxels outside a grid."""
    voxel_table(coords, coords[:0], POINT, False, True, shape)
