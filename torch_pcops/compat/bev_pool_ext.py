"""BEVFusion's `bev_pool_ext`, as OpenPCDet has it. Cells are (h, w, d, b), and runs ascend."""

import torch
from torch import Tensor

from torch_pcops._core.arguments import integer, tensor
from torch_pcops._ops.rows.gather import gather_rows
from torch_pcops._ops.rows.segments import segment_reduce
from torch_pcops.compat._shared.detection import buffer, given


def _places(cells: Tensor, lengths: Tensor, starts: Tensor, grid: tuple[int, ...]) -> Tensor:
    """Each row's place in the flat grid, which is that of its run's first row; or -1."""
    size, runs = len(tensor("geom_feats", cells, "N", "4")), len(tensor("starts", starts, "R"))
    cells, starts = buffer("geom_feats", cells, torch.int32, size, 4), starts.contiguous()
    rows = torch.arange(size, dtype=torch.int32, device=cells.device)
    ends = buffer("lengths", lengths, torch.int32, runs) + buffer(
        "starts", starts, torch.int32, runs
    )
    h, w, d, b = gather_rows(cells, starts).long().unbind(1)
    place, inside = torch.zeros_like(b), torch.ones_like(b, dtype=torch.bool)
    for index, count in zip((b, d, h, w), grid, strict=True):
        place, inside = place * count + index, inside & (index >= 0) & (index < count)
    # -2 is no index, so that a cell outside the grid raises.
    by_run = torch.stack([torch.where(inside, place, -2), ends], 1)
    place, end = gather_rows(by_run, torch.searchsorted(starts, rows, right=True) - 1).unbind(1)
    return place.where(rows < end, -1)


def bev_pool_forward(
    x: Tensor, geom_feats: Tensor, lengths: Tensor, starts: Tensor, b: int, d: int, h: int, w: int
) -> Tensor:
    """(b, d, h, w, C): the sum of each run of rows of `x`, in its cell."""
    x = given("x", x, "N", "C")
    b, d, h, w = grid = tuple(map(integer, "bdhw", (b, d, h, w)))
    places = _places(geom_feats, lengths, starts, grid)
    return segment_reduce(x, places, size=b * d * h * w).view(*grid, x.shape[1])


def bev_pool_backward(
    out_grad: Tensor, geom_feats: Tensor, lengths: Tensor, starts: Tensor, *grid: int
) -> Tensor:
    """(N, C): each row's gradient. `grid` is b, d, h and w."""
    grad = given("out_grad", out_grad, "B", "D", "H", "W", "C")
    grad = buffer("out_grad", grad, grad.dtype, *grid, grad.shape[4])
    return gather_rows(grad.flatten(0, 3), _places(geom_feats, lengths, starts, grid))
