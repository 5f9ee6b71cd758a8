import functools
import math

import torch

from tests.cases import Case
from tests.support import REALS
from torch_pcops import boxes as ops


def in_space(boxes, bev=False):
    """Seven columns, with a box in the plane as one of height 1, and a void box as zeros."""
    if boxes.shape[-1] == 5 or bev:
        x, y, dx, dy, yaw = (boxes if boxes.shape[-1] == 5 else boxes[..., [0, 1, 3, 4, 6]]).unbind(
            -1
        )
        boxes = torch.stack([x, y, torch.zeros_like(x), dx, dy, torch.ones_like(x), yaw], -1)
    sound = (
        boxes.isfinite().all(-1) & (boxes[..., 3:6] > 0).all(-1) & (boxes[..., 6].abs() <= 2**31)
    )
    return boxes.where(sound[..., None], 0)


def corners(boxes):
    """(..., 4) complex, counter-clockwise."""
    signs = torch.tensor([[1, 1], [-1, 1], [-1, -1], [1, -1]]) / 2
    local = torch.view_as_complex((signs * boxes[..., None, 3:5]).contiguous())
    return torch.complex(boxes[..., :1], boxes[..., 1:2]) + local * (1j * boxes[..., 6:]).exp()


def cross(p, q):
    return (p.conj() * q).imag


def boundary_inside(a, b):
    """The shoelace terms of the parts of polygon a's edges that lie in b, for general position."""
    start, step, sides = a[..., None], (a.roll(-1, -1) - a)[..., None], (b.roll(-1, -1) - b)
    depth, rate = (
        cross(sides[..., None, :], start - b[..., None, :]),
        cross(sides[..., None, :], step),
    )
    meeting = -depth / rate.where(rate != 0, 1)
    enter = meeting.where(rate > 0, 0).amax(-1).clamp(min=0)
    leave = meeting.where(rate < 0, 1).amin(-1).clamp(max=1)
    outside = ((rate == 0) & (depth <= 0)).any(-1)
    return ((leave - enter).clamp(min=0) * cross(start, step)[..., 0]).where(~outside, 0).sum(
        -1
    ) / 2


def iou_reference(a, b, aligned=False, bev=False, normalize=True):
    a, b = in_space(a, bev), in_space(b, bev)
    a, b = torch.broadcast_tensors(*((a, b) if aligned else (a[:, None], b)))
    p, q = corners(a), corners(b)
    p, q = p - q[..., :1], q - q[..., :1]
    same = (a == b)[..., [0, 1, 3, 4, 6]].all(-1)
    area = (boundary_inside(p, q) + boundary_inside(q, p)).where(~same, a[..., 3] * a[..., 4])
    top = torch.minimum(a[..., 2] + a[..., 5] / 2, b[..., 2] + b[..., 5] / 2)
    bottom = torch.maximum(a[..., 2] - a[..., 5] / 2, b[..., 2] - b[..., 5] / 2)
    shared = area * (top - bottom).clamp(min=0)
    union = a[..., 3:6].prod(-1) + b[..., 3:6].prod(-1) - shared
    return shared / union.where(union > 0, 1) if normalize else shared


def random_boxes(*shape, spread=3.0, columns=7):
    low, high = [-spread, -spread, -0.5, 1, 1, 1, -7], [spread, spread, 0.5, 4, 3, 2, 7]
    low, high = torch.tensor([low, high], dtype=torch.float64)
    boxes = low + (high - low) * torch.rand(*shape, 7, dtype=torch.float64)
    return boxes if columns == 7 else boxes[..., [0, 1, 3, 4, 6]]


def iou_case(name, columns=7, **options):
    def inputs(n):
        m, spread = (n, 0.7) if options.get("aligned") else (n + 2, math.sqrt(n) / 2)
        a, b = (random_boxes(size, spread=spread, columns=columns) for size in (n, m))
        return {"a": a, "b": b}

    def function(a, b):
        return ops.iou(a, b, **options)

    reference = functools.partial(iou_reference, **options)
    return Case(name, function, inputs, reference, ("a", "b"), dtypes=tuple(REALS), terms=1024)


def greedy(overlaps, scores, threshold, groups=None, max_keep=None):
    """NMS on a matrix of IoUs."""
    beats = overlaps > threshold
    beats = beats if groups is None else beats & (groups[:, None] == groups)
    keep, removed = [], torch.zeros(len(scores), dtype=torch.bool)
    for row in scores.sort(stable=True, descending=True).indices.tolist():
        if not removed[row]:
            keep.append(row)
            removed |= beats[row]
    keep = keep if max_keep is None else (keep + [-1] * max_keep)[:max_keep]
    return torch.tensor(keep, dtype=torch.int64)


def nms_reference(boxes, scores, threshold, groups=None, max_keep=None, bev=False):
    return greedy(iou_reference(boxes, boxes, bev=bev), scores, threshold, groups, max_keep)


def nms_inputs(n):
    return {"boxes": random_boxes(2 * n), "scores": torch.randn(2 * n).double(), "threshold": 0.1}


def grouped_nms_inputs(n):
    return nms_inputs(n) | {"groups": torch.randint(2, (2 * n,)), "max_keep": n, "bev": True}


def scenes(points, boxes, lengths=None, ptr=None, box_ptr=None, margin=0.0):
    """Whether each box holds each point, (..., T, N), and where in it, from 0 to 1 on each axis."""
    boxes = in_space(boxes)[..., None, :]
    offset = points[..., None, :, :] - boxes[..., :3]
    flat = torch.complex(offset[..., 0], offset[..., 1]) * (-1j * boxes[..., 6]).exp()
    half = boxes[..., 3:6] / 2
    inside = (flat.real.abs() < half[..., 0] + margin) & (flat.imag.abs() < half[..., 1] + margin)
    inside &= (offset[..., 2].abs() <= half[..., 2]) & (half[..., 2] > 0)
    rows = torch.arange(points.shape[-2])
    if lengths is not None:
        inside &= rows < lengths[:, None, None]
    if ptr is not None:
        inside &= (
            torch.block_diag(*map(torch.ones, box_ptr.diff().tolist(), ptr.diff().tolist())) > 0
        )
    return inside, torch.stack([flat.real, flat.imag, offset[..., 2]], -1) / half / 2 + 0.5


def first_true(mask, k):
    """The first k places along the last axis at which `mask` holds, padded with -1."""
    size = mask.shape[-1]
    places = torch.nn.functional.pad(torch.arange(size).where(mask, size), (0, k), value=size)
    places = places.sort().values[..., :k]
    return places.where(places < size, -1)


def points_in_boxes_reference(mask=False, **given):
    inside = scenes(**given)[0].mT
    return inside if mask else first_true(inside, 1)[..., 0]


def box_query_reference(k, repeat=False, **given):
    members = first_true(scenes(**given)[0], k)
    counts = (members >= 0).sum(-1, keepdim=True).clamp(min=1)
    return members.gather(-1, torch.arange(k) % counts) if repeat else members


def roi_pool_reference(feats, cells, reduce="max", **given):
    inside, place = scenes(**given)
    sizes = torch.tensor([cells] * 3 if isinstance(cells, int) else cells)
    x, y, z = (place.nan_to_num(0, 0, 0) * sizes).long().clamp(min=0).minimum(sizes - 1).unbind(-1)
    cell = ((x * sizes[1] + y) * sizes[2] + z).where(inside, -1)
    member = (cell[..., None, :] == torch.arange(sizes.prod())[:, None])[..., None]
    feats, count = feats[..., None, None, :, :], member.sum(-2)
    if reduce == "mean" or not feats.numel():
        pooled = feats.where(member, 0).sum(-2) / count.clamp(min=1)
    else:
        pooled = feats.where(member, -math.inf).max(-2).values.where(count > 0, 0)
    return pooled.unflatten(-2, sizes.tolist())


def padded(n):
    points = (torch.rand(2, 5 * n, 3, dtype=torch.float64) - 0.5) * torch.tensor([4, 4, 2])
    boxes = random_boxes(2, n // 4 + 2, spread=1.5)
    return {"points": points, "boxes": boxes, "lengths": torch.tensor([5 * n, 4 * n - 1])}


def packed(n):
    points, boxes = (padded(n)[name].flatten(0, 1) for name in ("points", "boxes"))
    ptr, box_ptr = [0, 3 * n, 3 * n, 4 * n, len(points)], [0, 1, 2, 2, len(boxes)]
    sizes = {"ptr": torch.tensor(ptr), "box_ptr": torch.tensor(box_ptr)}
    return {"points": points, "boxes": boxes, "margin": 0.125} | sizes


def scene_case(name, layout, function, reference, **options):
    def inputs(n):
        given = layout(n) | options
        if "cells" in options:
            given["feats"] = torch.randn(*given["points"].shape[:-1], 3, dtype=torch.float64)
        return given

    differentiable = ("feats",) if "cells" in options else ()
    return Case(name, function, inputs, reference, differentiable, ("points", "boxes"))


HOLDERS = ops.points_in_boxes, points_in_boxes_reference
MEMBERS = ops.box_query, box_query_reference
POOL = ops.roi_pool, roi_pool_reference

CASES = [
    iou_case("iou"),
    iou_case("iou_aligned_plane", 5, aligned=True),
    iou_case("iou_bev_area", bev=True, normalize=False),
    Case("nms", ops.nms, nms_inputs, nms_reference, coordinates=("boxes",), static_shape=False),
    Case("nms_grouped", ops.nms, grouped_nms_inputs, nms_reference, coordinates=("boxes",)),
    scene_case("points_in_boxes", padded, *HOLDERS),
    scene_case("points_in_boxes_packed_mask", packed, *HOLDERS, mask=True),
    scene_case("box_query", padded, *MEMBERS, k=25, repeat=True),
    scene_case("box_query_packed", packed, *MEMBERS, k=9),
    scene_case("roi_pool_max", padded, *POOL, cells=(2, 3, 2)),
    scene_case("roi_pool_packed_mean", packed, *POOL, cells=(2, 1, 2), reduce="mean"),
]
