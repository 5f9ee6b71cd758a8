"""The drop-ins for packed clouds, each beside its original if that is installed."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from benchmarks.rows import Call, Contest, Row, installed
from benchmarks.rows._detection import front, proposals
from benchmarks.rows._packed import million, packed, quarter
from torch_pcops.compat import pointnet2_stack_cuda, pointops, torch_cluster
from torch_pcops.compat.simple_knn import _C as simple_knn

# Readies a call on our module or on the original.
Use = Callable[[Any], Call]
_CHANNELS = 64


def _alike(ours: Any, theirs: Any) -> None:
    """Ties, and which neighbours a full ball keeps, may differ; how many there are may not."""
    ours, theirs = (x[0] if isinstance(x, tuple) else x for x in (ours, theirs))
    if ours.is_floating_point():
        assert torch.isclose(ours, theirs, 1e-4, 1e-4).float().mean() > 0.99
    else:
        assert abs(ours.numel() - theirs.numel()) <= ours.numel() / 1000


def _contest(device: torch.device, ours: ModuleType, name: str, use: Use) -> Contest:
    original = installed(name) if device.type == "cuda" or name == "torch_cluster" else None
    return Contest(use(ours), {name: use(original)} if original else {}, _alike)


@cache
def _clouds(device: torch.device, name: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """All points and a quarter of them, each with its offsets."""
    (xyz, ptr), (coarse, coarse_ptr) = packed(name), quarter(name)
    return (
        xyz.to(device),
        ptr[1:].int().to(device),
        coarse.to(device),
        coarse_ptr[1:].int().to(device),
    )


def _search(device: torch.device, name: str, function: str, ops: Any) -> Call:
    xyz, offset, coarse, coarse_offset = _clouds(device, name)
    arguments = {
        "farthest_point_sampling": (xyz, offset, coarse_offset),
        "knn_query": (16, xyz, offset),
        "ball_query": (32, 0.4, 0.0, xyz, offset, coarse, coarse_offset),
    }
    return partial(getattr(ops, function), *arguments[function])


def _features(device: torch.device, function: str, backward: bool, ops: Any) -> Call:
    xyz, offset, coarse, coarse_offset = _clouds(device, "large")
    torch.manual_seed(0)
    feat = torch.randn(len(xyz if function == "grouping" else coarse), _CHANNELS, device=device)
    if function == "grouping":
        call = partial(ops.grouping, pointops.knn_query(16, xyz, offset)[0], feat, xyz, xyz, True)
    else:
        call = partial(getattr(ops, function), coarse, xyz, feat, coarse_offset, offset)
    if not backward:
        return call
    feat.requires_grad_()
    out = call()
    return partial(torch.autograd.grad, out, feat, torch.randn_like(out), retain_graph=True)


def _cluster(device: torch.device, name: str, function: str, ops: Any) -> Call:
    xyz, offset, _, _ = _clouds(device, name)
    batch = pointops.offset2batch(offset)
    arguments = {"fps": (batch, 0.25), "knn_graph": (16, batch), "radius_graph": (0.4, batch)}
    return partial(getattr(ops, function), xyz, *arguments[function])


def _splat_sizes(device: torch.device, ops: Any) -> Call:
    return partial(ops.distCUDA2, million().to(device))


def _voxel_query(device: torch.device, ops: Any) -> Call:
    """Voxel R-CNN's pooling at stride 2: a grid of 6 x 6 x 6 centres in each of 128 proposals."""
    size, low, shape = torch.tensor([0.1, 0.1, 0.2]), torch.tensor([0, -40, -3]), (21, 800, 704)
    cells = ((front().double() - low) / size).floor().long().unique(dim=0)
    table = torch.full((1, *shape), -1, dtype=torch.int32)
    table[0, cells[:, 2], cells[:, 1], cells[:, 0]] = torch.arange(len(cells)).int()
    boxes = proposals(128)[0][:, None]
    x, y, z = (torch.cartesian_prod(*[(torch.arange(6) - 2.5) / 6] * 3) * boxes[..., 3:6]).unbind(2)
    cos, sin = boxes[..., 6].cos(), boxes[..., 6].sin()
    grid = (torch.stack([cos * x - sin * y, sin * x + cos * y, z], 2) + boxes[..., :3]).flatten(
        0, 1
    )
    coords = torch.nn.functional.pad(((grid - low) / size).floor().int().flip(1), (1, 0))
    inputs = [x.to(device) for x in (grid, (cells + 0.5) * size + low, coords, table)]

    def query() -> Tensor:
        idx = inputs[2].new_zeros(len(grid), 16)
        ops.voxel_query_wrapper(len(grid), *shape, 16, 0.4, 4, 4, 4, *inputs, idx)
        return idx

    return query


def rows(device: torch.device) -> Iterator[Row]:
    def row(title: str, ours: ModuleType, name: str, use: Use, target: float | None = None) -> Row:
        return Row(
            f"{name}.{title}", partial(_contest, device, ours, name, use), target, graph=False
        )

    for size in "large", "small":
        for function in "farthest_point_sampling", "knn_query", "ball_query":
            yield row(
                f"{function} {size}", pointops, "pointops", partial(_search, device, size, function)
            )
        for function in "fps", "knn_graph", "radius_graph":
            target = 0.8 if (function, size) == ("radius_graph", "large") else None
            use = partial(_cluster, device, size, function)
            yield row(f"{function} {size}", torch_cluster, "torch_cluster", use, target)
    # The original's interpolation is plain PyTorch, and interpolation2 has its kernels.
    for function, targets in {"grouping": (0.6, 0.7), "interpolation2": (0.4, 0.1)}.items():
        for backward, suffix in enumerate(["", ", backward"]):
            use = partial(_features, device, function, bool(backward))
            yield row(f"{function} large{suffix}", pointops, "pointops", use, targets[backward])
    yield row(
        "distCUDA2 of a million", simple_knn, "simple_knn._C", partial(_splat_sizes, device), 1.0
    )
    use = partial(_voxel_query, device)
    yield row("voxel_query", pointnet2_stack_cuda, "pointnet2_stack_cuda", use, 0.1)
