"""SparseResUNet42 as a whole. Rows build their maps in every call, unless they are given them."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import Identity, Module, ReLU, Sequential

from benchmarks import workloads
from benchmarks.rows import Call, Contest, Row
from torch_pcops import nn
from torch_pcops.models import SparseResUNet42
from torch_pcops.sparse import KernelMap, SparseTensor, kernel_map

_CLASSES = 19
_PLAIN = "PyTorch, maps given"

Source = Callable[[], SparseTensor]
Cloud = tuple[str, int, float]  # the scan, its copies, and the size of a voxel
Pairs = list[tuple[Tensor, Tensor]]


def _pairs(found: KernelMap) -> Pairs:
    return [(row[row >= 0].long(), (row >= 0).nonzero()[:, 0]) for row in found.table]


class _PlainConv(Module):
    """Gather, ``mm`` and ``index_add_`` for each offset."""

    def __init__(self, conv: nn.SparseConv3d, pairs: Callable[[KernelMap], Pairs]) -> None:
        super().__init__()
        self.conv, self.pairs = conv, pairs

    def forward(self, x: SparseTensor) -> SparseTensor:
        conv = self.conv
        found, y = kernel_map(x, conv.kernel_size, conv.stride, transposed=conv.transposed)
        device = x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        out = x.feats.new_zeros(found.rows_out, conv.out_channels, dtype=dtype)
        for matrix, (sources, targets) in zip(conv.weight, self.pairs(found), strict=True):
            out.index_add_(0, targets, x.feats.index_select(0, sources) @ matrix)
        return y.with_feats(out)


def _in_plain_pytorch(model: Module) -> Module:
    model, pairs = copy.deepcopy(model), functools.cache(_pairs)
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if isinstance(layer, nn.SparseConv3d) and layer.kernel_size != (1, 1, 1):
                setattr(parent, name, _PlainConv(layer, pairs))
            elif isinstance(layer, nn.SparseBatchNorm):
                after = ReLU(inplace=True) if layer.relu else Identity()
                setattr(parent, name, nn.SparsePointwise(Sequential(layer.norm, after)))
    return model


def _sources(device: torch.device, scans: int, dtype: torch.dtype) -> tuple[Source, Source]:
    """Of one cloud without its maps, and with them."""
    coords = workloads.voxels("semantickitti", scans, 0.05).to(device)
    fresh = partial(SparseTensor, torch.randn(len(coords), 4, device=device, dtype=dtype), coords)
    ready = SparseResUNet42.build_maps(fresh())
    return fresh, lambda: ready


def _agree(ours: Tensor, theirs: Tensor) -> None:
    error = (ours.float() - theirs).norm() / theirs.float().norm()
    assert error < 0.02, f"the results differ by {error:.1%}"


def _inference(device: torch.device, fused: bool, given_maps: bool = False) -> Contest:
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    with device:
        model = SparseResUNet42().eval()
    fresh, ready = _sources(device, 1, dtype)

    @torch.no_grad()
    def infer(model: Module, source: Source) -> Tensor:
        return model(source()).feats

    peers: dict[str, Call] = {}
    if fused and not given_maps:
        peers[_PLAIN] = partial(infer, _in_plain_pytorch(model).to(dtype), ready)
    model = (nn.fuse_for_inference(model) if fused else model).to(dtype)
    return Contest(partial(infer, model, ready if given_maps else fresh), peers, _agree)


def _stepper(model: Module, source: Source, targets: Tensor) -> Call:
    device = targets.device.type
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=True)
    scaler = torch.amp.GradScaler(device)

    def step() -> Tensor:
        with torch.autocast(device, cache_enabled=False):
            logits = model(source()).feats
            loss = torch.nn.functional.cross_entropy(logits, targets[: len(logits)])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _training(device: torch.device, given_maps: bool = False) -> Contest:
    with device:
        model = SparseResUNet42(4, _CLASSES)
    fresh, ready = _sources(device, 4, torch.float32)
    targets = torch.randint(_CLASSES, ready().coords.shape[:1], device=device)
    peers = {} if given_maps else {_PLAIN: _stepper(_in_plain_pytorch(model), ready, targets)}
    return Contest(_stepper(model, ready if given_maps else fresh, targets), peers, _agree)


def _new_clouds(device: torch.device, cloud: Cloud, dtype: torch.dtype) -> Source:
    """Another one in each call, without maps: the scans, turned by other angles."""
    voxels = [workloads.voxels(*cloud, seed).to(device) for seed in range(4)]
    turns = itertools.cycle(
        [(torch.randn(len(x), 4, device=device, dtype=dtype), x) for x in voxels]
    )
    return lambda: SparseTensor(*next(turns))


def _on_new_clouds(
    device: torch.device, cloud: Cloud, dtype: torch.dtype, train: bool, graphed: bool
) -> Contest:
    source = _new_clouds(device, cloud, dtype)
    with device:
        model: Module = SparseResUNet42(4, _CLASSES if train else None)
    model = model if train else nn.fuse_for_inference(model).to(dtype)
    model = nn.graphed(model, source()) if graphed else model
    if train:
        return Contest(_stepper(model, source, torch.randint(_CLASSES, (2**19,), device=device)))
    return Contest(torch.no_grad()(lambda: model(source()).feats))


def rows(device: torch.device) -> Iterator[Row]:
    cuda = device.type == "cuda"
    for fused in (True, False):
        name = "SparseResUNet42 inference, one scan, " + ("fused" if fused else "not fused")
        prepare = partial(_inference, device, fused)
        yield Row(name, prepare, 5.0 if fused else None, graph=False, extra=not cuda)
        if cuda:
            yield Row(f"{name}, maps given", partial(prepare, given_maps=True), extra=True)
    if not cuda:
        return
    name = "SparseResUNet42 AMP step, four scans"
    yield Row(name, partial(_training, device), 40.0, graph=False)
    yield Row(f"{name}, maps given", partial(_training, device, given_maps=True), extra=True)
    street, streets = (("semantickitti", scans, 0.05) for scans in (1, 4))
    for name, cloud, dtype, train, targets in [
        ("inference, float16, fused", street, torch.float16, False, (None, 2.0)),
        ("inference, float32, fused", street, torch.float32, False, (9.0, None)),
        ("AMP step, four rooms", ("scannet", 4, 0.02), torch.float32, True, (None, 13.0)),
        ("AMP step, four streets", streets, torch.float32, True, (None, 20.0)),
    ]:
        for graphed, mode in enumerate(["eager", "graphed"]):
            prepare = partial(_on_new_clouds, device, cloud, dtype, train, bool(graphed))
            yield Row(
                f"U-Net on new clouds: {name}, {mode}", prepare, targets[graphed], profile=True
            )
