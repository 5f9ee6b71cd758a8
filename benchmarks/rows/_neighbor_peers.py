"""Other ways to search for neighbours. Each answers in its own form, which the checks here read."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.rows import Call, installed

# The most distances that plain PyTorch holds at once, and that it computes in a call.
_BLOCK = 2**27
_BUDGET = {"cuda": 2**34, "cpu": 2**26}


def _distances(query: Tensor, points: Tensor) -> Any:
    rows = max(_BLOCK // (points.shape[0] * points.shape[1]), 1)
    return (torch.cdist(block, points) for block in query.split(rows, 1))


def _plain_knn(query: Tensor, points: Tensor, k: int) -> Tensor:
    def nearest(block: Tensor) -> Tensor:
        return (block.min(2, keepdim=True) if k == 1 else block.topk(k, largest=False)).indices

    return torch.cat([nearest(block) for block in _distances(query, points)], 1)


def _plain_ball(query: Tensor, points: Tensor, radius: float, k: int) -> Tensor:
    n = points.shape[1]
    order = torch.arange(n, dtype=torch.int32, device=points.device)
    blocks = (order.where(block < radius, n) for block in _distances(query, points))
    idx = torch.cat([block.topk(k, largest=False).values for block in blocks], 1)
    return idx.where(idx < n, -1)


def _mmcv_knn(ext: Any, query: Tensor, points: Tensor, k: int) -> Tensor:
    (b, m, _), n = query.shape, points.shape[1]
    idx, dist2 = query.new_empty(b, m, k, dtype=torch.int32), query.new_empty(b, m, k)
    if k == 3:
        ext.three_nn_forward(query, points, dist2, idx, b=b, n=m, m=n)
    else:
        ext.knn_forward(points, query, idx, dist2, b=b, n=n, m=m, nsample=k)
    return idx


def _mmcv_ball(ext: Any, query: Tensor, points: Tensor, radius: float, k: int) -> Tensor:
    (b, m, _), n = query.shape, points.shape[1]
    idx = query.new_zeros(b, m, k, dtype=torch.int32)
    ext.ball_query_forward(query, points, idx, b, n, m, 0.0, radius, k)
    return idx


def _affordable(query: Tensor, points: Tensor) -> bool:
    return query.shape[:2].numel() * points.shape[1] <= _BUDGET[query.device.type]


def _each_cloud(search: Callable[..., Any], query: Tensor, points: Tensor) -> Call:
    return lambda: [search(q, p) for q, p in zip(query.numpy(), points.numpy(), strict=True)]


def knn_peers(query: Tensor, points: Tensor, k: int) -> dict[str, Call]:
    """Calls that give the indices."""
    peers: dict[str, Call] = {}
    if _affordable(query, points):
        peers["PyTorch"] = partial(_plain_knn, query, points, k)
    if query.shape[2] != 3:
        return peers
    if query.is_cuda:
        if k == 3 and (pointnet2 := installed("pointnet2_ops._ext")):
            peers["pointnet2_ops"] = lambda: pointnet2.three_nn(query, points)[1]
        if k <= 100 and _affordable(query, points) and (mmcv := installed("mmcv._ext")):
            peers["mmcv"] = partial(_mmcv_knn, mmcv, query, points, k)
        if k == len(query) == 1 and _affordable(query, points) and (ext := installed("ext_cuda")):
            peers["torchext"] = partial(ext.nn_cuda, query[0], points[0])
        return peers
    workers = torch.get_num_threads()
    if spatial := installed("scipy.spatial"):
        peers["cKDTree"] = _each_cloud(
            lambda q, p: spatial.cKDTree(p).query(q, k, workers=workers)[1], query, points
        )
    if kdtree := installed("pykdtree.kdtree"):
        peers["pykdtree"] = _each_cloud(lambda q, p: kdtree.KDTree(p).query(q, k)[1], query, points)
    return peers


def ball_peers(query: Tensor, points: Tensor, radius: float, k: int) -> dict[str, Call]:
    """Calls that give k slots for each ball. A tree fills them with the nearest points."""
    peers: dict[str, Call] = {}
    if _affordable(query, points):
        peers["PyTorch"] = partial(_plain_ball, query, points, radius, k)
    if query.is_cuda:
        if _affordable(query, points) and (pointnet2 := installed("pointnet2_ops._ext")):
            peers["pointnet2_ops"] = partial(pointnet2.ball_query, query, points, radius, k)
        if _affordable(query, points) and (mmcv := installed("mmcv._ext")):
            peers["mmcv"] = partial(_mmcv_ball, mmcv, query, points, radius, k)
        return peers
    limits = {"k": k, "distance_upper_bound": radius}
    workers = torch.get_num_threads()
    if spatial := installed("scipy.spatial"):
        peers["cKDTree"] = _each_cloud(
            lambda q, p: spatial.cKDTree(p).query(q, workers=workers, **limits)[1], query, points
        )
    if kdtree := installed("pykdtree.kdtree"):
        peers["pykdtree"] = _each_cloud(
            lambda q, p: kdtree.KDTree(p).query(q, **limits)[1], query, points
        )
    return peers


def _as_ours(theirs: Any, ours: Tensor) -> Tensor:
    if isinstance(theirs, list):
        theirs = torch.from_numpy(np.stack(theirs).astype(np.int64))
    return theirs.long().view(ours.shape)


def same_neighbors(query: Tensor, points: Tensor, ours: tuple[Tensor, Tensor], theirs: Any) -> None:
    """Their neighbours are as near as ours, whatever their tie order and rounding."""
    idx = _as_ours(theirs, ours[1]).view(*query.shape[:2], -1)
    clouds = torch.arange(len(idx), device=idx.device)[:, None, None]
    dist2 = (query[:, :, None] - points[clouds, idx]).square().sum(3).view(ours[0].shape)
    # cdist expands the square, and so rounds at the scale of the coordinates.
    torch.testing.assert_close(
        dist2, ours[0], rtol=1e-5, atol=1e-6 * points.square().sum(2).max().item()
    )


def same_balls(n: int, ours: Tensor, theirs: Any) -> None:
    """Nearly all their balls hold as many points as ours: rounding moves some across the rim."""
    idx = _as_ours(theirs, ours)
    filled = (idx >= 0) & (idx < n)
    filled[..., 1:] &= idx[..., 1:] != idx[..., :1]  # pointnet2_ops pads with the first hit
    equal = filled.sum(2).clamp(min=1) == (ours >= 0).sum(2).clamp(min=1)
    assert equal.float().mean() > 0.99, "the balls differ"
