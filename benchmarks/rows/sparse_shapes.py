"""Sparse ops at shapes off the beaten path: odd and grouped channels, wide windows, huge clouds."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks import workloads
from benchmarks.rows import Call, Contest, Row
from torch_pcops import nn, sparse
from torch_pcops.sparse import SparseTensor

_close = partial(torch.testing.assert_close, rtol=0.02, atol=0.02)


def _lidar(device: torch.device, channels: int, dtype: torch.dtype, scans: int = 4) -> SparseTensor:
    coords = workloads.voxels("semantickitti", scans if device.type == "cuda" else 1, 0.05)
    feats = torch.randn(len(coords), channels, device=device, dtype=dtype)
    return SparseTensor(feats, coords.to(device))


def _passes(
    layer: Callable[[Tensor, Tensor], Tensor], operands: list[Tensor], backward: bool
) -> Call:
    def call() -> Tensor:
        feats, weight = (x.detach().requires_grad_(backward) for x in operands)
        out = layer(feats, weight)
        if backward:
            with torch.autograd.set_multithreading_enabled(False):
                torch.autograd.grad(out, (feats, weight), out.detach())
        return out.detach()

    return call


def _convolution(
    device: torch.device, channels: int, groups: int, dtype: torch.dtype, backward: bool
) -> Contest:
    x, width = (
        _lidar(device, channels, dtype, 1 if dtype == torch.float64 else 4),
        channels // groups,
    )
    weight = torch.randn(27, width, channels, device=device, dtype=dtype) / (27 * width) ** 0.5
    table = sparse.kernel_map(x)[0].table
    pairs = [(row[row >= 0].long(), (row >= 0).nonzero()[:, 0]) for row in table]

    def product(rows: Tensor, matrix: Tensor) -> Tensor:
        if width == 1:
            return rows * matrix
        if groups == 1:
            return rows @ matrix
        parts = rows.unflatten(1, (groups, width)), matrix.unflatten(1, (groups, width))
        return torch.einsum("ngi,igo->ngo", *parts).flatten(1)

    def plain(feats: Tensor, weight: Tensor) -> Tensor:
        matrices = weight.unbind()
        out = product(feats, matrices[13]).contiguous()
        for k, (inputs, outputs) in enumerate(pairs):
            if k != 13:
                out.index_add_(0, outputs, product(feats.index_select(0, inputs), matrices[k]))
        return out

    def ours(feats: Tensor, weight: Tensor) -> Tensor:
        return sparse.conv3d(x.with_feats(feats), weight, groups=groups).feats

    timed = partial(_passes, operands=[x.feats, weight], backward=backward)
    return Contest(timed(ours), {"PyTorch": timed(plain)}, _close)


def _distinct(cells: Tensor) -> tuple[int, Tensor]:
    """The number of distinct rows, and each row's. It is told that a column fits in 15 bits."""
    keys = (
        (cells.long() + 2**14) << torch.arange(cells.shape[1] - 1, -1, -1, device=cells.device) * 15
    ).sum(1)
    found, inverse = keys.unique(return_inverse=True)
    return len(found), inverse


def _wide_pool(device: torch.device) -> Contest:
    x, layer = _lidar(device, 32, torch.float32), nn.SparseMaxPool3d(16, padding=0)
    window = x.coords.new_tensor([1, 16, 16, 16])

    def plain() -> Tensor:
        count, inverse = _distinct(x.coords // window)
        out, index = x.feats.new_zeros(count, 32), inverse[:, None].expand(-1, 32)
        return out.scatter_reduce_(0, index, x.feats, "amax", include_self=False)

    return Contest(lambda: layer(SparseTensor(x.feats, x.coords)).feats, {"PyTorch": plain}, _close)


def _voxelize(device: torch.device, count: int) -> Contest:
    points = torch.rand(count, 3, device=device) * torch.tensor([100, 100, 10], device=device)
    feats, size = torch.randn(count, 4, device=device), 0.0625

    def plain() -> Tensor:
        voxels, inverse = _distinct((points / size).floor())
        return (
            feats.new_zeros(voxels, 4).index_add_(0, inverse, feats) / inverse.bincount()[:, None]
        )

    return Contest(
        lambda: sparse.voxelize(points, feats, size)[0].feats, {"PyTorch": plain}, _close
    )


def _crop(device: torch.device) -> Contest:
    x = sparse.from_dense(torch.rand(1, 32, 72, 72, 72, device=device))

    def plain() -> Tensor:
        inside, volume = (x.coords < 48).all(1), x.feats.new_zeros(1, 32, 48, 48, 48)
        volume.movedim(1, -1)[x.coords[inside].unbind(1)] = x.feats[inside]
        return volume

    return Contest(lambda: x.dense(48, batch_size=1), {"PyTorch": plain}, _close)


def rows(device: torch.device) -> Iterator[Row]:
    on_gpu = device.type == "cuda"
    usual = torch.float16 if on_gpu else torch.float32
    layers = [(channels, 1, usual) for channels in (100, 104, 250, 256)]
    layers += [(128, groups, usual) for groups in (128, 32, 16, 8, 4)]
    for channels, groups, dtype in [*layers, (512, 1, torch.float64)]:
        for backward in (False, True):
            name = f"sparse shapes, convolution of {channels} in {groups} group{'s' * (groups > 1)}"
            name += f", {str(dtype).removeprefix('torch.')}, forward{' and backward' * backward}"
            yield Row(
                name, partial(_convolution, device, channels, groups, dtype, backward), extra=True
            )
    yield Row(
        "sparse shapes, max pool by 16, with its map", partial(_wide_pool, device), extra=True
    )
    yield Row("sparse shapes, dense() cropping 72³ to 48³", partial(_crop, device), extra=True)
    for millions in (1, 10, 50) if on_gpu else (1,):
        name = f"sparse shapes, voxelize {millions}M points"
        yield Row(name, partial(_voxelize, device, millions * 10**6), extra=True)
