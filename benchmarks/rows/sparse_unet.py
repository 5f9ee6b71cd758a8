"""SparseResUNet42 as a whole. Rows build their maps in every call, unless they are given them."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks import workloads
from benchmarks.rows import Contest, Row
from torch_pcops.models import SparseResUNet42
from torch_pcops.nn import SparseBatchNorm, fuse_for_inference
from torch_pcops.sparse import SparseTensor

_CLASSES = 19


def _source(
    device: torch.device, scans: int, dtype: torch.dtype, given_maps: bool
) -> Callable[[], SparseTensor]:
    coords = workloads.voxels("semantickitti", scans, 0.05).to(device)
    fresh = partial(SparseTensor, torch.randn(len(coords), 4, device=device, dtype=dtype), coords)
    if not given_maps:
        return fresh
    x = SparseResUNet42.build_maps(fresh())
    return lambda: x


def _inference(device: torch.device, fused: bool, given_maps: bool = False) -> Contest:
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    with device:
        model = SparseResUNet42().eval()
    model = (fuse_for_inference(model) if fused else model).to(dtype)
    source = _source(device, 1, dtype, given_maps)

    @torch.no_grad()
    def infer() -> Tensor:
        return model(source()).feats

    return Contest(infer)


def _training(device: torch.device, given_maps: bool = False) -> Contest:
    with device:
        model = SparseResUNet42(4, _CLASSES)
    source = _source(device, 4, torch.float32, given_maps)
    targets = torch.randint(_CLASSES, source().coords.shape[:1], device=device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=True)
    scaler = torch.amp.GradScaler(device.type)

    def step() -> None:
        with torch.autocast(device.type, cache_enabled=False):
            loss = torch.nn.functional.cross_entropy(model(source()).feats, targets)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return Contest(step)


def _norm(device: torch.device, channels: int) -> Contest:
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    coords = workloads.voxels("semantickitti", 4, 0.05).to(device)
    feats, added, grad = torch.randn(3, len(coords), channels, device=device, dtype=dtype)
    x, residual = SparseTensor(feats, coords), SparseTensor(added, coords)
    layer = SparseBatchNorm(channels, relu=True).to(device)

    def both_passes(forward: Callable[[Tensor], Tensor]) -> Tensor:
        leaf = feats.detach().requires_grad_()
        out = forward(leaf)
        torch.autograd.grad(out, leaf, grad)
        return out.detach()

    return Contest(
        partial(both_passes, lambda f: layer(x.with_feats(f), residual=residual).feats),
        {"PyTorch": partial(both_passes, lambda f: (layer.norm(f) + added).relu_())},
        partial(torch.testing.assert_close, rtol=0.01, atol=0.01),
        bytes=8 * feats.nbytes,
    )


def rows(device: torch.device) -> Iterator[Row]:
    cuda = device.type == "cuda"
    for fused in (True, False):
        name = "SparseResUNet42 inference, one scan, " + ("fused" if fused else "not fused")
        prepare = partial(_inference, device, fused)
        yield Row(name, prepare, 5.0 if fused else None, graph=False, extra=not cuda)
        if cuda:
            yield Row(f"{name}, maps given", partial(prepare, given_maps=True))
    if cuda:
        name = "SparseResUNet42 AMP step, four scans"
        yield Row(name, partial(_training, device), 40.0, graph=False)
        yield Row(f"{name}, maps given", partial(_training, device, given_maps=True))
    for channels in (32, 96):
        name = f"sparse batch norm, residual and ReLU, lidar {channels}, forward and backward"
        yield Row(name, partial(_norm, device, channels), extra=channels == 32)
