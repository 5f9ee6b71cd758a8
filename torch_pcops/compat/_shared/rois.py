"""Points in boxes and RoI pooling into the caller's buffers. Boxes come in the native layout."""

import torch
from torch import Tensor

from torch_pcops._core.arguments import constant, integer, tensor
from torch_pcops._ops.boxes.points import box_query, points_in_boxes
from torch_pcops._ops.boxes.pool import fill_pool
from torch_pcops._ops.rows.gather import gather_rows
from torch_pcops._ops.rows.segments import segment_reduce
from torch_pcops.compat._shared.detection import buffer, given, store

# How far OpenPCDet's GPU kernels move a box's sides outwards. mmcv's do not.
OPENPCDET_MARGIN = 1e-5
_MAX = 0


def centred(boxes: Tensor) -> Tensor:
    """Boxes whose z is their bottom, as OpenMMLab has them, about their centre."""
    boxes = boxes.to(torch.promote_types(boxes.dtype, torch.float32), copy=True)
    boxes[..., 2].add_(boxes[..., 5], alpha=0.5)
    return boxes


def openpcdet_boxes(name: str, value: Tensor, *dims: str) -> Tensor:
    """OpenPCDet's margin lets even a box of size 0 hold points, so that size becomes positive."""
    boxes = given(name, value, *dims, "7").clone()
    boxes[..., 3:6].add_(1e-30)
    return boxes


def fill_first(boxes: Tensor, points: Tensor, out: Tensor, margin: float = 0.0) -> int:
    """(B, N): each point's lowest box, or -1."""
    first = points_in_boxes(given("points", points, "B", "N", "3"), boxes, margin=margin)
    store("out", out, first, torch.int32)
    return 1


def fill_masks(boxes: Tensor, points: Tensor, out: Tensor) -> int:
    """(B, N, T): 1 where a box holds a point, and else 0."""
    mask = points_in_boxes(given("points", points, "B", "N", "3"), boxes, mask=True)
    store("out", out, mask, torch.int32)
    return 1


def fill_mask_by_box(boxes: Tensor, points: Tensor, out: Tensor, margin: float = 0.0) -> int:
    """The same for one cloud, as (T, N)."""
    points = given("points", points, "N", "3")
    out = buffer("out", out, torch.int32, len(boxes), len(points))
    # Few points are in any box, and transposing the whole mask would cost more than the tests.
    held = (points_in_boxes(points, boxes, margin=margin) >= 0).nonzero()[:, 0]
    mask = points_in_boxes(points[held], boxes, margin=margin, mask=True)
    point, box = mask.nonzero().unbind(1)
    out.zero_()[box, held[point]] = 1
    return 1


def fill_samples(
    points: Tensor, boxes: Tensor, feats: Tensor, out: Tensor, empty: Tensor, margin: float = 0.0
) -> int:
    """(B, T, S, 3 + C): each box's first S points with their features, repeated; or zeros."""
    points, feats = given("points", points, "B", "N", "3"), given("feats", feats, "B", "N", "C")
    (batch, size, channels), samples = feats.shape, tensor("out", out, "B", "T", "S", "C").shape[2]
    buffer("points", points, feats.dtype, batch, size, 3)
    idx = box_query(
        points, boxes, integer("the number of samples", samples, 1), margin=margin, repeat=True
    )
    out = buffer("out", out, feats.dtype, *idx.shape, 3 + channels)
    store("empty", empty, idx[..., 0] < 0, torch.int32)
    if batch > 1:
        idx = idx.where(idx < 0, idx + size * torch.arange(batch, device=idx.device).view(-1, 1, 1))
    torch.cat([gather_rows(x.flatten(0, 1), idx) for x in (points, feats)], 3, out=out)
    return 1


def fill_cells(
    rois: Tensor,
    points: Tensor,
    feats: Tensor,
    argmax: Tensor,
    lists: Tensor,
    out: Tensor,
    method: int,
    margin: float = 0.0,
) -> int:
    """RoI-aware pooling: the maximum (method 0) or the mean (1) of each cell's first points.

    `lists` is (T, X, Y, Z, P), and gets each cell's count and then up to P - 1 points.
    """
    points, feats = given("points", points, "N", "3"), given("feats", feats, "N", "C")
    *cells, width = tensor("lists", lists, "T", "X", "Y", "Z", "P").shape
    integer("the last size of lists", width, 2)
    out = buffer("out", out, feats.dtype, *cells, feats.shape[1])
    wide = torch.float64 if torch.float64 in (rois.dtype, feats.dtype) else torch.float32
    points, rois, feats = (x.to(wide).contiguous() for x in (points, rois, feats))
    pooled = out if out.dtype == wide else torch.empty_like(out, dtype=wide)
    winners = argmax if integer("pool_method", method, 0, 1) == _MAX else None
    fill_pool(points, rois, None, None, None, margin, feats, pooled, lists, winners)
    if pooled is not out:
        out.copy_(pooled)
    return 1


def add_cell_gradients(
    lists: Tensor, argmax: Tensor, grad_out: Tensor, grad_in: Tensor, pool_method: int
) -> int:
    """Adds the gradient of `fill_cells` to `grad_in`, (N, C). It synchronises."""
    grad = given("grad_out", grad_out, "T", "X", "Y", "Z", "C")
    size, channels = constant("grad_in", grad_in, "N", "C").shape[0], grad.shape[4]
    width = tensor("lists", lists, "T", "X", "Y", "Z", "P").shape[4]
    lists = buffer("lists", lists, torch.int32, *grad.shape[:4], width).flatten(0, 3)
    occupied = lists[:, 0].nonzero()[:, 0]
    terms = grad.flatten(0, 3)[occupied]
    if integer("pool_method", pool_method, 0, 1) == _MAX:
        winners = buffer("argmax", argmax, torch.int32, *grad.shape).flatten(0, 3)[occupied].long()
        places = winners * channels + torch.arange(channels, device=grad.device)
        sums = segment_reduce(terms.view(-1, 1), places.flatten(), size=size * channels)
    else:
        counts, members = lists[occupied].tensor_split([1], 1)
        cell, slot = (torch.arange(width - 1, device=grad.device) < counts).nonzero().unbind(1)
        sums = segment_reduce((terms / counts)[cell], members[cell, slot], size=size)
    buffer("grad_in", grad_in, grad.dtype, size, channels).add_(sums.view(size, channels))
    return 1
