"""Networks on the spconv drop-in, beside the native layers and any real spconv."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from benchmarks import workloads
from benchmarks.rows import Call, Contest, Row, installed
from benchmarks.rows._sparse_clients import Layers, NativeLayers, Network, SpUNet, second
from torch_pcops.compat.spconv import pytorch as drop_in
from torch_pcops.sparse import convert_weight

_KITTI = (0.05, 0.05, 0.1), (0, -40, -3, 70.4, 40, 1)


class Cloud(NamedTuple):
    coords: Tensor
    shape: list[int]
    scans: int


def front_view(scans: int) -> Cloud:
    """The camera's field of view on KITTI's grid. Training keeps 16,000 voxels of each scan."""
    points, clouds = workloads.scan("semantickitti"), []
    points = points[points[:, 1].atan2(points[:, 0]).rad2deg().abs() < 40.5]
    size, low = torch.tensor(_KITTI[0]), torch.tensor(_KITTI[1][:3])
    for batch in range(scans):
        cells = ((points * (1 + 0.01 * batch) - low) / size).floor().int().flip(1).unique(dim=0)
        cells = cells[((cells >= 0) & (cells < torch.tensor([40, 1600, 1408]))).all(1)]
        order = torch.randperm(len(cells), generator=torch.Generator().manual_seed(batch))
        cells = cells[order[: None if scans == 1 else 16_000]]
        clouds.append(torch.nn.functional.pad(cells, (1, 0), value=batch))
    return Cloud(torch.cat(clouds), [41, 1600, 1408], scans)


def whole(name: str, scans: int, size: float) -> Cloud:
    coords = workloads.voxels(name, scans, size)
    return Cloud(coords, (coords[:, 1:].amax(0) + 96).tolist(), scans)


def _libraries() -> dict[str, Layers]:
    real = installed("spconv.pytorch")
    peers = {} if real in (None, drop_in) else {"spconv": Layers(real)}
    return {"ours": Layers(drop_in), **peers, "native layers": NativeLayers(None)}


def _with_weights_of(ours: Module, model: Module) -> Module:
    for source, target in zip(ours.parameters(), model.parameters(), strict=True):
        if source.dim() != target.dim():
            source = convert_weight(
                source, "spconv-2", source.shape[1:4], generative=True, bounded=True
            )[0]
        target.detach().copy_(source)
    return model


def _agree(ours: Any, theirs: Any) -> None:
    """Of features and their voxels, in any order."""
    a, b = (
        feats.float()[coords.unique(dim=0, return_inverse=True)[1].argsort()]
        for feats, coords in (ours, theirs)
    )
    error = (a - b).norm() / b.norm()
    assert error < 0.02, f"the results differ by {error:.1%}"


def _contest(
    device: torch.device,
    build: Network,
    cloud: Cloud,
    dtype: torch.dtype,
    train: bool,
    channels: int = 4,
    cached: bool = False,
) -> Contest:
    """Training in float16 is under autocast, unless the map is `cached`."""
    mixed = train and dtype is torch.float16 and not cached
    stored = torch.float32 if mixed else dtype
    coords = cloud.coords.to(device)
    feats = torch.randn(len(coords), channels, device=device, dtype=stored, requires_grad=cached)
    libraries = _libraries()
    first = build(libraries["ours"])

    def call(lib: Layers) -> Call:
        model = _with_weights_of(first, build(lib)).to(device, stored).train(train)
        source = partial(lib.tensor, feats, coords, cloud.shape, cloud.scans)
        if cached:
            source = partial(lib.replace, model(source()), feats)

        def run() -> tuple[Tensor, Tensor]:
            with torch.set_grad_enabled(train), torch.autocast(device.type, dtype, mixed):
                out = model(source())
            if train:
                lib.feats(out).backward(lib.feats(out).detach())
                model.zero_grad()
                feats.grad = None
            return lib.feats(out).detach(), lib.coords(out)

        return run

    calls = {name: call(lib) for name, lib in libraries.items()}
    return Contest(calls.pop("ours"), calls, _agree)


def _second(device: torch.device, dtype: torch.dtype, train: bool) -> Contest:
    return _contest(device, second, front_view(4 if train else 1), dtype, train)


def _spunet(device: torch.device, dtype: torch.dtype, train: bool) -> Contest:
    return _contest(device, SpUNet, whole("semantickitti", 4 if train else 1, 0.05), dtype, train)


def _layer(
    device: torch.device, cloud: Any, channels: int, dtype: torch.dtype, train: bool
) -> Contest:
    def build(lib: Layers) -> Module:
        return lib.near(channels, channels, 3, "near")

    return _contest(device, build, whole(*cloud), dtype, train, channels, cached=True)


def rows(device: torch.device) -> Iterator[Row]:
    half, single = torch.float16, torch.float32
    if device.type != "cuda":
        yield Row("spconv: SECOND inference, float32", partial(_second, device, single, False))
        return
    for network, prepare in (("SECOND", _second), ("SpUNet", _spunet)):
        for name, dtype, train in (
            ("inference, float16", half, False),
            ("inference, float32", single, False),
            ("AMP step", half, True),
            ("float32 step", single, True),
        )[: 4 if network == "SECOND" else 3]:
            yield Row(
                f"spconv: {network} {name}", partial(prepare, device, dtype, train), graph=False
            )
    lidar, coarse, fine = ("semantickitti", 4, 0.05), ("scannet", 1, 0.3), ("scannet", 2, 0.07)
    for name, cloud, channels, dtype, train in (
        *(("lidar, float16", lidar, c, half, False) for c in (32, 256)),
        *(("lidar, float16, with backward", lidar, c, half, True) for c in (32, 256)),
        *(("coarse room, float32", coarse, c, single, False) for c in (128, 256)),
        *(("fine room, float32", fine, c, single, False) for c in (256, 512)),
    ):
        layer = partial(_layer, device, cloud, channels, dtype, train)
        yield Row(f"spconv: one layer, {name}, C {channels}", layer, extra=True, profile=True)
