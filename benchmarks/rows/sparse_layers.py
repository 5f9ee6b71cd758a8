"""Sparse batch norm and pooling, forward and backward, on the voxels of four LiDAR scans."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks import workloads
from benchmarks.rows import Call, Contest, Row
from torch_pcops import nn
from torch_pcops.sparse import SparseTensor, kernel_map

_SCANS = 4
_close = partial(torch.testing.assert_close, rtol=0.01, atol=0.01)


def _lidar(device: torch.device, channels: int) -> SparseTensor:
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    coords = workloads.voxels("semantickitti", _SCANS, 0.05).to(device)
    return SparseTensor(torch.randn(len(coords), channels, device=device, dtype=dtype), coords)


def _both_passes(forward: Callable[[Tensor], Tensor], feats: Tensor, rows_out: int) -> Call:
    grad = feats.new_empty(rows_out, feats.shape[1]).normal_()

    def call() -> Tensor:
        leaf = feats.detach().requires_grad_()
        out = forward(leaf)
        # A network wakes autograd's thread once a step, not once a layer.
        with torch.autograd.set_multithreading_enabled(False):
            torch.autograd.grad(out, leaf, grad)
        return out.detach()

    return call


def _norm(device: torch.device, channels: int) -> Contest:
    x, layer = _lidar(device, channels), nn.SparseBatchNorm(channels, relu=True).to(device)
    added = x.with_feats(torch.randn_like(x.feats))
    timed = partial(_both_passes, feats=x.feats, rows_out=len(x.feats))
    return Contest(
        timed(lambda feats: layer(x.with_feats(feats), residual=added).feats),
        {"PyTorch": timed(lambda feats: (layer.norm(feats) + added.feats).relu_())},
        _close,
        bytes=8 * x.feats.nbytes,
    )


def _window_pool(device: torch.device, largest: bool, size: int) -> Contest:
    x = _lidar(device, 64)
    layer = (nn.SparseMaxPool3d if largest else nn.SparseAvgPool3d)(size, 2)
    table = kernel_map(x, size, 2)[0].table
    rows_out = table.shape[1]
    sources, targets = table[table >= 0].long(), (table >= 0).nonzero()[:, 1:].expand(-1, 64)

    def plain(feats: Tensor) -> Tensor:
        out, terms = feats.new_zeros(rows_out, 64), feats.index_select(0, sources)
        reduce = "amax" if largest else "mean"
        return out.scatter_reduce(0, targets, terms, reduce, include_self=False)

    timed = partial(_both_passes, feats=x.feats, rows_out=rows_out)
    return Contest(
        timed(lambda feats: layer(x.with_feats(feats)).feats),
        {"PyTorch": timed(plain)},
        _close,
        bytes=2 * (len(x.feats) + rows_out) * x.feats[0].nbytes,
    )


def _global_pool(device: torch.device, largest: bool) -> Contest:
    x = _lidar(device, 64)
    layer = nn.SparseGlobalMaxPool() if largest else nn.SparseGlobalAvgPool()
    sizes = x.coords[:, 0].bincount().tolist()

    def plain(feats: Tensor) -> Tensor:
        """It is told that each cloud's rows are together, and how many they are."""
        parts = feats.split(sizes)
        return torch.stack([part.max(0).values if largest else part.mean(0) for part in parts])

    timed = partial(_both_passes, feats=x.feats, rows_out=_SCANS)
    return Contest(
        timed(lambda feats: layer(x.with_feats(feats), _SCANS)),
        {"PyTorch": timed(plain)},
        _close,
        bytes=2 * x.feats.nbytes,
    )


def rows(device: torch.device) -> Iterator[Row]:
    for channels in (32, 96, 256):
        name = f"sparse batch norm, residual and ReLU, lidar {channels}, forward and backward"
        yield Row(name, partial(_norm, device, channels), extra=channels != 96)
    for kind, largest in (("max", True), ("average", False)):
        for size in (2, 3):
            name = f"sparse {kind} pool, size {size}, stride 2, lidar 64, forward and backward"
            yield Row(name, partial(_window_pool, device, largest, size), extra=True)
        name = f"sparse global {kind} pool, lidar 64, forward and backward"
        yield Row(name, partial(_global_pool, device, largest), extra=True)
