"""Gather, group and interpolate. A backward row times each side's gradient operator by itself."""

import functools
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from benchmarks import workloads
from benchmarks.rows import Contest, Row, installed
from torch_pcops import (
    ball_query,
    furthest_point_sample,
    gather_points,
    group_points,
    interpolate_points,
    knn,
)
from torch_pcops._ops import gather

# What each op's autograd Function calls, and pointnet2_ops' name for the same.
_BACKWARDS: dict[Callable, tuple[Callable, str]] = {
    gather_points: (gather.gather_backward, "gather_points_grad"),
    group_points: (gather.group_backward, "group_points_grad"),
    interpolate_points: (gather.interpolate_backward, "three_interpolate_grad"),
}

# Features, indices with no -1 among them (the peers take none), and weights or None.
Inputs = tuple[Tensor, Tensor, Tensor | None]


@functools.cache
def _sampled(device: torch.device, scan: str, b: int, n: int, m: int) -> tuple[Tensor, ...]:
    points = workloads.clouds(scan, b, n).to(device)
    idx = furthest_point_sample(points, m)
    return points, idx, points.take_along_dim(idx[..., None], 1)


def _room_samples(device: torch.device) -> Inputs:
    return (
        torch.randn(8, 128, 40000, device=device),
        _sampled(device, "scannet", 8, 40000, 2048)[1],
        None,
    )


def _room_balls(device: torch.device) -> Inputs:
    points = _sampled(device, "scannet", 8, 40000, 2048)[2]
    idx = ball_query(points[:, :1024], points, 0.4, 32)
    return torch.randn(8, 128, 2048, device=device), idx.where(idx >= 0, idx[..., :1]), None


def _lidar_triples(device: torch.device) -> Inputs:
    points, _, samples = _sampled(device, "semantickitti", 4, 16384, 4096)
    dist2, idx = knn(points, samples, 3)
    weight = 1 / (dist2.sqrt() + 1e-8)
    return torch.randn(4, 256, 4096, device=device), idx, weight / weight.sum(2, keepdim=True)


def _random(device: torch.device, b: int, c: int, n: int, m: int, k: int, used: int) -> Inputs:
    idx = torch.randint(used, (b, m, k), device=device)
    weight = torch.rand(idx.shape, device=device) if k == 3 else None
    return torch.randn(b, c, n, device=device), idx[..., 0] if k == 1 else idx, weight


def _halved(inputs: Callable[[], Inputs]) -> Inputs:
    features, idx, weight = inputs()
    return features.half(), idx, weight


def _close(ours: Tensor, theirs: Tensor) -> None:
    tolerance = max(1e-4, 16 * torch.finfo(ours.dtype).eps)
    assert (ours - theirs).abs().max() <= tolerance * ours.abs().max()


def _spread(idx: Tensor, channels: int) -> Tensor:
    return idx.flatten(1)[:, None].expand(-1, channels, -1)


def _plain_forward(features: Tensor, idx: Tensor, weight: Tensor | None) -> Tensor:
    b, c, _ = features.shape
    out = features.gather(2, _spread(idx, c)).view(b, c, *idx.shape[1:])
    return out if weight is None else (out * weight[:, None]).sum(3)


def _selected(features: Tensor, idx: Tensor, weight: Tensor | None) -> Tensor:
    """Cloud by cloud, with the kernels that PyTorch has for a single index list."""
    b, c, _ = features.shape
    if weight is not None:
        bag = partial(torch.nn.functional.embedding_bag, mode="sum")
        clouds = zip(idx, features.mT.contiguous(), weight.to(features.dtype), strict=True)
        return torch.stack([bag(i, f, per_sample_weights=w).T for i, f, w in clouds])
    out = features.new_empty(b, c, idx[0].numel())
    for i in range(b):
        torch.index_select(features[i], 1, idx[i].flatten(), out=out[i])
    return out.view(b, c, *idx.shape[1:])


def _plain_backward(grad: Tensor, idx: Tensor, weight: Tensor | None, n: int) -> Tensor:
    b, c = grad.shape[:2]
    sums = grad.new_zeros(b, c, n)
    if weight is None:
        return sums.scatter_add_(2, _spread(idx, c), grad.flatten(2))
    for k in range(idx.shape[2]):
        sums.scatter_add_(2, _spread(idx[..., k], c), grad * weight[:, None, :, k].to(grad.dtype))
    return sums


def _op_for(idx: Tensor, weight: Tensor | None) -> Callable[..., Tensor]:
    if weight is not None:
        return interpolate_points
    return gather_points if idx.dim() == 2 else group_points


def _original(features: Tensor) -> ModuleType | None:
    serves = features.is_cuda and features.dtype == torch.float32
    return installed("pointnet2_ops._ext") if serves else None


def _forward(inputs: Callable[[], Inputs]) -> Contest:
    features, idx, weight = given = inputs()
    weights = () if weight is None else (weight,)
    op = _op_for(idx, weight)
    peers = {
        "PyTorch": partial(_plain_forward, *given),
        "PyTorch, by cloud": partial(_selected, *given),
    }
    contest = Contest(partial(op, features, idx, *weights), dict(peers), _close)
    written = contest.ours().nbytes
    # A read brings in a 32-byte sector, unless its row has been read whole by then.
    contest.bytes = written + min(features.nbytes, 32 * idx.numel() * features.shape[1])
    if peer := _original(features):
        theirs = peer.three_interpolate if weights else getattr(peer, op.__name__)
        contest.peers["pointnet2_ops"] = partial(theirs, features, idx.int(), *weights)
    return contest


def _backward(inputs: Callable[[], Inputs], deterministic: bool = False) -> Contest:
    features, idx, weight = inputs()
    weights = () if weight is None else (weight,)
    b, c, n = features.shape
    grad = torch.randn(b, c, *idx.shape[1 : 2 if weights else 3], device=idx.device).to(
        features.dtype
    )
    backward, peer_name = _BACKWARDS[_op_for(idx, weight)]
    ours = partial(backward, grad, idx, *weights, n)
    peers = {"PyTorch": partial(_plain_backward, grad, idx, weight, n)}
    contest = Contest(partial(_repeatably, ours) if deterministic else ours, dict(peers), _close)
    contest.bytes = grad.nbytes + features.nbytes
    if peer := _original(features):
        theirs = getattr(peer, peer_name)
        contest.peers["pointnet2_ops"] = partial(theirs, grad, idx.int(), *weights, n)
    return contest


def _repeatably(call: Callable[[], Tensor]) -> Tensor:
    torch.use_deterministic_algorithms(True)
    try:
        return call()
    finally:
        torch.use_deterministic_algorithms(False)


def weight_backward(device: torch.device) -> Contest:
    features, idx, _ = _lidar_triples(device)
    grad = torch.randn(4, 256, 16384, device=device)
    ours = partial(gather.weight_backward, grad, features, idx)
    peers = {"PyTorch": lambda: (_plain_forward(features, idx, None) * grad[..., None]).sum(1)}
    return Contest(ours, dict(peers), _close, grad.nbytes + features.nbytes)


# (B, C, N, M, K), with weights where K is 3.
_SWEEP = [
    (70_000, 16, 8, 8, 4),
    (70_000, 16, 8, 16, 3),
    (256, 64, 64, 16, 16),
    (32, 128, 512, 128, 64),
    (8, 4, 40000, 2048, 64),
    (8, 64, 40000, 2048, 32),
    (1, 32, 1_000_000, 100_000, 1),
    (1, 16, 1_000_000, 100_000, 16),
    (32, 256, 128, 512, 3),
    (1, 32, 100_000, 1_000_000, 3),
]


def rows(device: torch.device) -> Iterator[Row]:
    for name, inputs, targets in [
        ("gather room, C 128", _room_samples, (0.05, 0.08)),
        ("group room 1024 x 32, C 128", _room_balls, (0.065, 0.14)),
        ("interpolate lidar, C 256", _lidar_triples, (0.05, 0.13)),
    ]:
        yield Row(f"{name}, forward", partial(_forward, partial(inputs, device)), targets[0])
        yield Row(f"{name}, backward", partial(_backward, partial(inputs, device)), targets[1])
        halved = partial(_halved, partial(inputs, device))
        yield Row(f"{name}, float16, forward", partial(_forward, halved), extra=True)
        yield Row(f"{name}, float16, backward", partial(_backward, halved), extra=True)
    yield Row(
        "interpolate lidar, C 256, weight gradient",
        partial(weight_backward, device),
        extra=device.type == "cpu",
    )

    for b, c, n, m, k in _SWEEP:
        op = {1: "gather", 3: "interpolate"}.get(k, "group")
        name, drawn = (
            f"{op} {b} x {c} x {n} at {m} x {k}",
            partial(_random, device, b, c, n, m, k, n),
        )
        yield Row(f"{name}, forward", partial(_forward, drawn), extra=True)
        yield Row(f"{name}, backward", partial(_backward, drawn), extra=True)
    for used, spread in [(100_000, "all points"), (1, "one point")]:
        drawn = partial(_random, device, 1, 64, 100_000, 100_000, 1, used)
        name = f"gather 100000 times from {spread}, deterministic backward"
        yield Row(name, partial(_backward, drawn, True), extra=True)
