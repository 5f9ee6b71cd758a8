"""Rotated boxes and detectors' voxels, beside OpenPCDet's extensions, mmcv and spconv."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.rows import Contest, Row, installed
from benchmarks.rows import _detection as data
from torch_pcops import boxes, sparse
from torch_pcops.compat import mmcv_ext, roiaware_pool3d_cuda, roipoint_pool3d_cuda


def _nearly(ours: Tensor, theirs: Tensor) -> None:
    """OpenPCDet counts a corner within 1 cm of a box as inside, which moves a few answers."""
    assert ours.shape == theirs.shape
    assert ((ours - theirs.to(ours)).abs() > 0.02).float().mean() < 2e-3


def _mmcv_voxels(ext: Any, points: Tensor, size: Any, box: Any, each: int, most: int) -> Any:
    voxels, count = (
        points.new_zeros(most, each, points.shape[1]),
        torch.zeros((), dtype=torch.int64),
    )
    tables = (points.new_zeros(most, *shape, dtype=torch.int32) for shape in ([3], []))
    grid = torch.tensor(size), torch.tensor(box, dtype=torch.float32)
    ext.hard_voxelize_forward(points, *grid, voxels, *tables, count, each, most, 3, True)
    return (voxels[:count],)


def _voxelize(device: torch.device, name: str) -> Contest:
    points, grid = data.sweep().to(device), data.GRIDS[name]
    contest = Contest(partial(sparse.hard_voxelize, points, *grid))
    # spconv's CUDA generator keeps other points in each run.
    if device.type == "cpu" and (peer := installed("spconv.pytorch.utils")):
        generator = peer.PointToVoxel(grid[0], grid[1], 4, grid[3], grid[2])
        contest.peers["spconv"] = partial(generator, points)
    if points.is_cuda and (mmcv := installed("mmcv._ext")):
        contest.peers["mmcv"] = partial(_mmcv_voxels, mmcv, points, *grid)
    contest.agree = lambda ours, theirs: torch.testing.assert_close(ours[0], theirs[0])
    return contest


def _iou(device: torch.device, anchors: bool, bev: bool) -> Contest:
    pair = (data.anchors(), data.truths()) if anchors else [data.proposals(4096)[0]] * 2
    a, b = (x.to(device) for x in pair)
    contest = Contest(partial(boxes.iou, a, b, bev=bev), agree=_nearly, bytes=4 * len(a) * len(b))
    if bev and (peer := installed("iou3d_nms_cuda")):
        fill = peer.boxes_iou_bev_gpu if a.is_cuda else peer.boxes_iou_bev_cpu

        def theirs() -> Tensor:
            fill(a, b, out := a.new_zeros(len(a), len(b)))
            return out

        contest.peers["OpenPCDet"] = theirs
    return contest


def _or_backward(call: Callable[[], Tensor], leaves: list[Tensor], backward: bool) -> Contest:
    if not backward:
        return Contest(call)
    out = call()
    return Contest(partial(torch.autograd.grad, out, leaves, torch.rand_like(out), True))


def _aligned(device: torch.device, backward: bool) -> Contest:
    targets = data.proposals(4096)[0]
    leaves = [x.to(device).requires_grad_() for x in (data.jitter(targets), targets)]
    return _or_backward(partial(boxes.iou, *leaves, aligned=True), leaves, backward)


def _nms(device: torch.device, n: int, threshold: float) -> Contest:
    found, scores = (x.to(device) for x in data.proposals(n))
    contest = Contest(partial(boxes.nms, found, scores, threshold, bev=True))
    if found.is_cuda and (peer := installed("iou3d_nms_cuda")):

        def theirs() -> Tensor:
            order, keep = scores.argsort(descending=True), torch.empty(n, dtype=torch.int64)
            return order[keep[: peer.nms_gpu(found[order], keep, threshold)].to(device)]

        def agree(ours: Tensor, theirs: Tensor) -> None:
            assert len(set(ours.tolist()) ^ set(theirs.tolist())) <= 0.02 * len(ours)

        contest.peers["OpenPCDet"], contest.agree = theirs, agree
    return contest


def _scene(device: torch.device, n: int | None, rois: Tensor, channels: int) -> list[Tensor]:
    points = data.front(n) if n else data.sweep()[:, :3].contiguous()
    return [x.to(device) for x in (points, torch.randn(len(points), channels), rois)]


def _points_in_boxes(device: torch.device) -> Contest:
    points, _, rois = _scene(device, None, data.truths(200), 0)

    @cache
    def mask_of(_: Any) -> Tensor:
        return points.new_zeros(len(rois), len(points), dtype=torch.int32)

    def through(module: Any) -> Tensor:
        if points.is_cuda:
            first = points.new_full((1, len(points)), -1, dtype=torch.int32)
            module.points_in_boxes_gpu(rois[None], points[None], first)
            return first[0]
        module.points_in_boxes_cpu(rois, points, mask := mask_of(module))
        return mask

    def agree(ours: Tensor, theirs: Tensor) -> None:
        """Point by point, since any two masks agree on nearly all of their zeros."""
        _nearly(ours, theirs) if ours.is_cuda else _nearly(ours.amax(0), theirs.amax(0))

    # OpenPCDet's CPU function has another margin and result, which only the drop-in shares.
    native = partial(boxes.points_in_boxes, points, rois)
    contest = Contest(native if points.is_cuda else partial(through, roiaware_pool3d_cuda))
    if peer := installed("roiaware_pool3d_cuda"):
        contest.peers["OpenPCDet"], contest.agree = partial(through, peer), agree
    return contest


def _beside(contest: Contest, name: str, module: str, call: Callable[[Any], Any]) -> Contest:
    if peer := installed(module):
        contest.peers[name], contest.agree = partial(call, peer), _nearly
    return contest


def _roi_pool(device: torch.device, n: int | None, backward: bool) -> Contest:
    points, feats, rois = _scene(device, n, data.proposals(128)[0], 16)
    call = partial(boxes.roi_pool, points, feats.requires_grad_(backward), rois, 12)

    def theirs(module: Any) -> Tensor:
        out = feats.new_zeros(128, 12, 12, 12, 16)
        members = out.new_zeros(*out.shape[:4], 128, dtype=torch.int32)
        module.forward(
            rois, points, feats, torch.zeros_like(out, dtype=torch.int32), members, out, 0
        )
        return out

    contest = _or_backward(call, [feats], backward)
    if backward or not feats.is_cuda:
        return contest
    return _beside(contest, "OpenPCDet", "roiaware_pool3d_cuda", theirs)


def _roi_points(device: torch.device, n: int | None) -> Contest:
    points, feats, rois = (x[None] for x in _scene(device, n, data.proposals(128)[0], 130))
    empty = feats.new_zeros(1, 128, dtype=torch.int32)

    @cache
    def out_of(_: Any) -> Tensor:
        return feats.new_zeros(1, 128, 512, 133)

    def through(module: Any) -> Tensor:
        module.forward(points, rois, feats, out := out_of(module), empty)
        return out

    contest = Contest(partial(through, roipoint_pool3d_cuda), bytes=4 * 128 * 512 * 133)
    return (
        _beside(contest, "OpenPCDet", "roipoint_pool3d_cuda", through) if feats.is_cuda else contest
    )


def _dynamic_scatter(device: torch.device, backward: bool) -> Contest:
    points = data.sweep().to(device)
    feats, cells = points.new_empty(len(points), 64).normal_(), points[:, :3].int()
    grid = (torch.tensor(x) for x in data.GRIDS["pillars"][:2])
    mmcv_ext.dynamic_voxelize_forward(points, next(grid), next(grid), cells)
    pooled, _, voxel, counts = mmcv_ext.dynamic_point_to_voxel_forward(feats, cells, "max")
    given = torch.rand_like(pooled), feats, pooled, voxel, counts

    def through(module: Any) -> Tensor:
        if not backward:
            return module.dynamic_point_to_voxel_forward(feats, cells, "max")[0]
        module.dynamic_point_to_voxel_backward(grad := torch.empty_like(feats), *given, "max")
        return grad

    contest = Contest(partial(through, mmcv_ext))
    return _beside(contest, "mmcv", "mmcv._ext", through) if feats.is_cuda else contest


def rows(device: torch.device) -> Iterator[Row]:
    def row(name: str, target: float | None, prepare: Any, *args: Any, graph: bool = True) -> Row:
        return Row(f"boxes: {name}", partial(prepare, device, *args), target, graph)

    for name in data.GRIDS:
        yield row(f"hard_voxelize scan, {name}", 0.25, _voxelize, name, graph=False)
    for view, bev in ("BEV", True), ("3D", False):
        yield row(f"{view} IoU, 211,200 anchors x 40", 0.08, _iou, True, bev)
        yield row(f"{view} IoU, 4096 x 4096 proposals", 0.15, _iou, False, bev)
    yield row("aligned 3D IoU, 4096", 0.04, _aligned, False)
    yield row("aligned 3D IoU, 4096, backward", None, _aligned, True, graph=False)
    yield row("NMS, 4096 at 0.7", 0.3, _nms, 4096, 0.7, graph=False)
    yield row("NMS, 9000 at 0.8", 0.7, _nms, 9000, 0.8, graph=False)
    yield row("points_in_boxes scan, 200 boxes", 0.06, _points_in_boxes)
    for name, n, target in ("16,384 points", 16384, 0.15), ("scan", None, 0.3):
        yield row(f"roi_pool {name}, 128 boxes", target, _roi_pool, n, False)
        yield row(f"roi_pool {name}, 128 boxes, backward", None, _roi_pool, n, True, graph=False)
        yield row(f"RoI-point {name}, 128 x 512, C 130", 0.12 if n else 0.3, _roi_points, n)
    yield row("dynamic scatter, pillars, max, C 64", 0.28, _dynamic_scatter, False, graph=False)
    yield row("dynamic scatter, pillars, max, C 64, backward", None, _dynamic_scatter, True)
