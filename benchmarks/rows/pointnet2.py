"""A whole PointNet++ training step, beside the same network and weights on pointnet2_ops."""

import copy
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import workloads
from benchmarks.rows import Contest, Row, installed
from torch_pcops import nn
from torch_pcops.models import PointNet2Classifier, PointNet2Segmenter


def _convolve(mlp: Any, x: Tensor) -> Tensor:
    """The MLP on (B, C, ...) features, as pointnet2_ops' own modules run it."""
    convolution = functional.conv2d if x.dim() == 4 else functional.conv1d
    for linear, norm in zip(mlp.linears, mlp.norms, strict=True):
        x = convolution(x, linear.weight.view(*linear.weight.shape, *[1] * (x.dim() - 2)))
        running = norm.running_mean, norm.running_var
        x = functional.batch_norm(x, *running, norm.weight, norm.bias, training=True).relu_()
    return x


def _fused(mlp: Any, x: Tensor) -> Tensor:
    x = x.movedim(1, -1)
    return mlp(x, x.new_ones(x.shape[:-1], dtype=torch.bool)).movedim(-1, 1)


def _abstract(
    ops: Any, run: Callable, layer: Any, points: Tensor, features: Tensor
) -> tuple[Tensor, Tensor]:
    xyz, mlp = points.mT.contiguous(), layer.mlps[0]
    if layer.num_samples is None:
        return points[:, :1], run(mlp, torch.cat([xyz, features], 1)).max(2, keepdim=True).values
    centres = ops.gather_operation(xyz, ops.furthest_point_sample(points, layer.num_samples))
    queries = centres.mT.contiguous()
    idx = ops.ball_query(layer.radius[0], layer.k[0], points, queries)
    offsets = ops.grouping_operation(xyz, idx) - centres[..., None]
    x = torch.cat([offsets, ops.grouping_operation(features, idx)], 1)
    return queries, run(mlp, x).max(3).values.contiguous()


def _on_peer(ops: Any, run: Callable, points: Tensor, features: Tensor, model: Any) -> Tensor:
    finer = []
    for layer in model.encoder:
        finer.append((points, features))
        points, features = _abstract(ops, run, layer, points, features)
    for layer in getattr(model, "decoder", ()):
        fine, skip = finer.pop()
        distance, idx = ops.three_nn(fine, points)
        weight = 1 / (distance + 1e-8)
        weight /= weight.sum(2, keepdim=True)
        carried = ops.three_interpolate(features.contiguous(), idx, weight)
        points, features = fine, run(layer.mlp, torch.cat([carried, skip], 1))
    return model.head.logits(run(model.head.mlp, features).mT).mT.squeeze(2)


def _trainer(model: torch.nn.Module, forward: Callable, labels: Tensor) -> Callable[[], Tensor]:
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def step() -> Tensor:
        optimizer.zero_grad()
        logits = forward(model)
        functional.cross_entropy(logits, labels).backward()
        optimizer.step()
        return logits.detach()

    return step


def _close(ours: Tensor, theirs: Tensor) -> None:
    assert (ours - theirs).norm() <= 0.05 * ours.norm()


def _points(kind: Any, b: int, n: int, seed: int = 0) -> Tensor:
    points = workloads.clouds("scannet", b, n, seed)
    if kind is PointNet2Classifier:
        points -= points.mean(1, keepdim=True)
        points /= points.norm(dim=2).max()
        # The peer never samples near the origin.
        points += 1
    return points


def _training(device: torch.device, kind: Any, b: int, n: int, padded: bool) -> Contest:
    points = _points(kind, b, n).to(device)
    features = torch.rand(b, 3, n, device=device)
    labels = torch.randint(20, (b,) if kind is PointNet2Classifier else (b, n), device=device)
    lengths = torch.full((b,), n, device=device) if padded else None
    model = kind(3, 20, dropout=0).to(device)
    ours = _trainer(model, lambda net: net(points, features, lengths=lengths), labels)
    contest = Contest(ours, agree=_close)
    if device.type == "cuda" and installed("pointnet2_ops._ext"):
        ops = installed("pointnet2_ops.pointnet2_utils")
        for name, run in {
            "pointnet2_ops": _convolve,
            "pointnet2_ops with our MLPs": _fused,
        }.items():
            theirs = partial(_on_peer, ops, run, points, features)
            contest.peers[name] = _trainer(model, theirs, labels)
    return contest


def _on_new_clouds(
    device: torch.device, kind: Any, b: int, n: int, narrow: bool, graphed: bool
) -> Contest:
    features, model = torch.rand(b, 3, n, device=device), kind(3, 20).to(device)
    clouds = itertools.cycle([_points(kind, b, n, seed).to(device) for seed in range(4)])
    labels = torch.randint(20, (b,) if kind is PointNet2Classifier else (b, n), device=device)

    def forward(net: torch.nn.Module) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, narrow):
            return net(next(clouds), features).float()

    model = nn.graphed(model, (next(clouds), features)) if graphed else model
    return Contest(_trainer(model, forward, labels))


def rows(device: torch.device) -> Iterator[Row]:
    b = 16 if device.type == "cuda" else 2
    for name, kind, batch, n, narrow_target in [
        (f"segmenter {b} x 8192", PointNet2Segmenter, b, 8192, 4.5),
        (f"classifier {2 * b} x 1024", PointNet2Classifier, 2 * b, 1024, 4.2),
    ]:
        prepare = partial(_training, device, kind, batch, n, False)
        yield Row(f"PointNet++ training step, {name}", prepare, graph=False)
        if device.type != "cuda":
            continue
        for dtype, target in ("float32", 7.5), ("bfloat16", narrow_target):
            prepare = partial(_on_new_clouds, device, kind, batch, n, dtype == "bfloat16")
            title = f"PointNet++ on new clouds: {name}, {dtype}"
            yield Row(f"{title}, eager", partial(prepare, False), profile=True, extra=True)
            yield Row(f"{title}, graphed", partial(prepare, True), target, profile=True)
    prepare = partial(_training, device, PointNet2Segmenter, b, 8192, True)
    name = f"PointNet++ training step, segmenter {b} x 8192, with lengths"
    yield Row(name, prepare, graph=False, extra=True)
