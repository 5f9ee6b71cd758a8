"""One submanifold 3x3x3 layer with its map prebuilt. Calls rotate over four inputs, so that none
finds its features in the cache.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from benchmarks import workloads
from benchmarks.rows import Call, Contest, Row, installed
from torch_pcops import _settings, sparse_conv
from torch_pcops.sparse import KernelMap, SparseTensor, conv3d, kernel_map

# A contender is a layer and its weight, in whichever layout it keeps that.
Layer = tuple[Callable[[Tensor], Tensor], Tensor]

_TYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "TF32": torch.float32,
    "float32": torch.float32,
    "float64": torch.float64,
}
# Forward, and forward with backward.
_TARGETS = {
    ("lidar", 32, "float16"): (0.048, 0.14),
    ("lidar", 64, "float16"): (0.08, 0.25),
    ("lidar", 128, "float16"): (0.19, 0.58),
    ("lidar", 256, "float16"): (0.53, 1.6),
    ("shell", 64, "float16"): (0.105, 0.32),
    ("shell", 256, "float16"): (1.05, 3.1),
    ("lidar", 64, "TF32"): (0.14, 0.45),
}


@functools.cache
def _voxels(cloud: str, device: torch.device) -> tuple[SparseTensor, KernelMap]:
    coords = (
        workloads.shell(256) if cloud == "shell" else workloads.voxels("semantickitti", 4, 0.05)
    )
    x = SparseTensor(torch.empty(len(coords), 0, device=device), coords.to(device))
    return x, kernel_map(x)[0]


def _pairs(table: Tensor) -> tuple[Tensor, Tensor]:
    offset, output = (table >= 0).nonzero().unbind(1)
    return torch.stack([table[offset, output], output.int()], 1), (table >= 0).sum(1).int().cpu()


def _ours(x: SparseTensor, weight: Tensor) -> Layer:
    return lambda feats: conv3d(x.with_feats(feats), weight).feats, weight


def _from_pairs(table: Tensor, weight: Tensor) -> Layer:
    pairs, counts = _pairs(table)
    return lambda feats: sparse_conv(feats, weight, pairs, counts, (len(feats), len(feats))), weight


def _plain(table: Tensor, weight: Tensor) -> Layer:
    pairs, counts = _pairs(table)
    lists = [part.long().T.contiguous() for part in pairs.split(counts.tolist())]

    def layer(feats: Tensor) -> Tensor:
        matrices = weight.unbind()
        out = feats @ matrices[13]
        for k, (inputs, outputs) in enumerate(lists):
            if k != 13:
                out.index_add_(0, outputs, feats.index_select(0, inputs) @ matrices[k])
        return out

    return layer, weight


def _outputs_first(weight: Tensor) -> Tensor:
    return weight.detach().permute(2, 0, 1).unflatten(1, (3, 3, 3)).contiguous()


def _flex_gemm(peer: ModuleType, coords: Tensor, weight: Tensor) -> Layer:
    weight = _outputs_first(weight).requires_grad_()
    batch, *extent = (coords.amax(0) + 1).tolist()
    shape = torch.Size([batch, weight.shape[-1], *extent])
    bias = weight.new_zeros(len(weight))  # its backward pass needs one
    cache = None

    def layer(feats: Tensor) -> Tensor:
        nonlocal cache
        out, cache = peer.sparse_submanifold_conv3d(feats, coords, shape, weight, bias, cache)
        return out

    return layer, weight


def _spconv(peer: ModuleType, coords: Tensor, weight: Tensor) -> Layer:
    module = peer.SubMConv3d(*weight.shape[1:], 3, bias=False, indice_key="map")
    module.weight = torch.nn.Parameter(_outputs_first(weight))
    batch, *extent = (coords.amax(0) + 1).tolist()
    feats = weight.new_zeros(len(coords), weight.shape[1])
    with_map = module(peer.SparseConvTensor(feats, coords, extent, batch))
    return lambda feats: module(with_map.replace_feature(feats)).features, module.weight


@contextmanager
def _settings_for(mode: str, baseline: bool) -> Iterator[None]:
    switches: list[tuple[Any, str]] = [(torch.backends.cuda.matmul, "allow_tf32")]
    if mode == "TF32" and (constants := installed("spconv_triton.constants")):
        switches.append((constants, "SPCONV_ALLOW_TF32"))
    for owner, name in switches:
        setattr(owner, name, mode == "TF32")
    _settings.set_cuda_baseline(baseline)
    try:
        yield
    finally:
        for owner, name in switches:
            setattr(owner, name, False)
        _settings.set_cuda_baseline(False)


def _timed(build: Callable[[], Layer], inputs: list[Tensor], grads: list[Tensor]) -> Call:
    """Builds its layer in the first call, so that a peer that fails is only left out."""
    built, turns = functools.cache(build), itertools.cycle(range(len(inputs)))

    def call() -> tuple[Tensor, ...]:
        (layer, weight), turn = built(), next(turns)
        with torch.set_grad_enabled(bool(grads)):
            out = layer(inputs[turn])
        if not grads:
            return (out,)
        # Waking autograd's thread can take longer than a layer, and a network pays for it once.
        with torch.autograd.set_multithreading_enabled(False):
            return out.detach(), *torch.autograd.grad(out, (inputs[turn], weight), grads[turn])

    return call


def _agree(ours: tuple[Tensor, ...], theirs: tuple[Tensor, ...]) -> None:
    for mine, other in zip(ours, theirs, strict=True):
        expected = _outputs_first(mine) if other.dim() == 5 else mine
        error = (other.double() - expected.double()).norm() / expected.double().norm()
        assert error < max(2e-3, 4 * torch.finfo(mine.dtype).eps), f"relative error {error:.1e}"


def _contest(
    device: torch.device,
    cloud: str,
    channels: tuple[int, int],
    mode: str,
    variant: str,
    backward: bool,
) -> Contest:
    x, neighbors = _voxels(cloud, device)
    table, rows = neighbors.table, neighbors.rows_out
    draw = partial(torch.randn, device=device, dtype=_TYPES[mode])
    inputs = [draw(rows, channels[0], requires_grad=backward) for _ in range(4)]
    grads = [draw(rows, channels[1]) for _ in range(4 * backward)]
    weight = (draw(27, *channels) / channels[0] ** 0.5).requires_grad_()

    def timed(build: Callable[..., Layer], *args: Any) -> Call:
        call = _timed(partial(build, *args, weight), inputs, grads)
        plain = mode != "TF32" and variant != "mma.sync"
        return call if plain else _settings_for(mode, variant == "mma.sync")(call)

    ours = timed(_from_pairs, table) if variant == "from pairs" else timed(_ours, x)
    contest = Contest(ours, {"PyTorch": timed(_plain, table)}, _agree)
    cuda = device.type == "cuda"
    if cuda and mode in ("float16", "TF32") and (peer := installed("flex_gemm.ops.spconv")):
        contest.peers["FlexGEMM"] = timed(_flex_gemm, peer, x.coords)
    name = "spconv_triton" if cuda else "spconv"
    if not variant and (peer := installed(f"{name}.pytorch")):
        contest.peers[name] = timed(_spconv, peer, x.coords)
    passes = 3 if backward else 1
    contest.flops = passes * 2 * int((table >= 0).sum()) * channels[0] * channels[1]
    contest.bytes = (
        rows * weight.itemsize * (sum(channels) * (1 + backward) + channels[0] * backward)
    )
    return contest


def _both_passes(
    device: torch.device,
    cloud: str,
    channels: int | tuple[int, int],
    mode: str,
    variant: str = "",
    targets: tuple[float | None, ...] = (None, None),
    extra: bool = False,
) -> Iterator[Row]:
    label = channels if isinstance(channels, int) else f"{channels[0]} to {channels[1]}"
    both = (channels, channels) if isinstance(channels, int) else channels
    name = ", ".join(filter(None, (f"sparse conv {cloud} {label}", mode, variant)))
    prepare = partial(_contest, device, cloud, both, mode, variant)
    yield Row(f"{name}, forward", partial(prepare, False), targets[0], extra=extra)
    yield Row(f"{name}, forward and backward", partial(prepare, True), targets[1], extra=extra)


def rows(device: torch.device) -> Iterator[Row]:
    cases = partial(_both_passes, device)
    if device.type == "cpu":
        for cloud, channels, mode in _TARGETS:
            if mode == "float16":
                yield from cases(cloud, channels, "float32", extra=channels == 256)
        yield from cases("lidar", (4, 32), "float32", extra=True)
        return
    for case, targets in _TARGETS.items():
        yield from cases(*case, targets=targets)
    yield from cases("lidar", 64, "float32", "from pairs", (0.55, 1.7))
    for case in _TARGETS:
        yield from cases(*case, "mma.sync", extra=True)
    for widths in ((4, 32), 96, (128, 96), 192, (384, 256)):
        yield from cases("lidar", widths, "float16", extra=True)
    for mode in ("bfloat16", "float32", "float64"):
        yield from cases("lidar", 64, mode, extra=True)
