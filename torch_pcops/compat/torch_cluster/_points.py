"""The functions that return int64 indices of points or of cells."""

import torch
from torch import Tensor

from torch_pcops._core.arguments import number
from torch_pcops._ops.neighbors import nearest_neighbor
from torch_pcops.compat._shared import packed
from torch_pcops.compat.torch_cluster._batches import pair, ptrs, rows_of


def fps(
    src: Tensor,
    batch: Tensor | None = None,
    ratio: Tensor | float | None = None,
    random_start: bool = True,
    batch_size: int | None = None,
    ptr: Tensor | list[int] | None = None,
) -> Tensor:
    """The furthest point samples of each cloud: `ratio` of its points, by default half, rounded up.

    `ptr` takes the place of `batch`.
    """
    points = rows_of("src", src)
    if ptr is None:
        (ptr,) = ptrs(batch_size, batch=(batch, points))
    elif not isinstance(ptr, Tensor):
        ptr = torch.tensor(ptr, device=points.device)
    sizes = packed.indices("ptr", ptr, "B + 1").diff()
    real = torch.promote_types(points.dtype, torch.float32)
    if not isinstance(ratio, Tensor):
        ratio = 0.5 if ratio is None else packed.radius_of("ratio", number("ratio", ratio))
    elif ratio.dim() > 1 or ratio.numel() not in (1, len(sizes)):
        raise ValueError(
            f"ratio must be one number or one for each cloud, got {tuple(ratio.shape)}"
        )
    else:
        real = torch.promote_types(ratio.dtype, torch.float32)
        ratio = ratio.to(sizes.device)
    sample_ptr = packed.ptr_of_counts("ratio", (sizes.to(real) * ratio).ceil_().long())
    starts = None
    if random_start:
        starts = ptr[:-1] + (torch.rand_like(sizes, dtype=torch.float64) * sizes).long()
    return packed.sample(points, ptr, sample_ptr, int(sample_ptr[-1]), starts, True).long()


def nearest(
    x: Tensor, y: Tensor, batch_x: Tensor | None = None, batch_y: Tensor | None = None
) -> Tensor:
    """For each of `x`, the nearest of `y` in its cloud."""
    x, y, ptr_x, ptr_y = pair(x, y, batch_x, batch_y, None)
    if ptr_x is None or ptr_y is None:
        stranded = len(x) > 0 and len(y) == 0
    else:
        stranded = bool(((ptr_x.diff() > 0) & (ptr_y.diff() == 0)).any())
    if stranded:
        raise ValueError("y must have a point in every cloud in which x has one")
    return nearest_neighbor(x, y, query_ptr=ptr_x, ptr=ptr_y)[1]


def grid_cluster(
    pos: Tensor, size: Tensor, start: Tensor | None = None, end: Tensor | None = None
) -> Tensor:
    """Each point's cell in a grid from `start` to `end`, numbered with the first axis fastest."""
    pos = rows_of("pos", pos)
    for name, value in {"size": size, "start": start, "end": end}.items():
        if value is not None or name == "size":
            if not isinstance(value, Tensor):
                raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
            if value.numel() != pos.shape[1] or value.device != pos.device:
                raise ValueError(f"{name} must have {pos.shape[1]} entries on {pos.device}")
    if len(pos) == 0:
        return pos.new_empty(0, dtype=torch.int64)
    start = pos.amin(0) if start is None else start.flatten()
    end = pos.amax(0) if end is None else end.flatten()
    cells, last = (
        torch.div(x - start, size.flatten(), rounding_mode="trunc").long() for x in (pos, end)
    )
    return (cells * torch.constant_pad_nd(last[:-1] + 1, (1, 0), 1).cumprod(0)).sum(1)
