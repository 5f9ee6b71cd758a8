"""Building kernel maps and voxels. Every call starts from bare coordinates."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks import workloads
from benchmarks.rows import Contest, Row
from torch_pcops.models import SparseResUNet42
from torch_pcops.sparse import SparseTensor, devoxelize, kernel_map, voxelize

# Plain PyTorch packs a voxel into one integer, which is enough for these grids.
_PLACES = 2**48, 2**32, 2**16, 1


def _coords(device: torch.device, cloud: str, scans: int = 4) -> Tensor:
    lidar = cloud == "lidar"
    made = workloads.voxels("semantickitti", scans, 0.05) if lidar else workloads.shell(256)
    return made.to(device)


def _bare(coords: Tensor) -> SparseTensor:
    return SparseTensor(coords[:, :0], coords)


def _plain_table(coords: Tensor, size: int) -> Tensor:
    places = torch.tensor(_PLACES, device=coords.device)
    offsets = torch.tensor(list(itertools.product(range(size), repeat=3))).to(places) - size // 2
    keys = (coords * places).sum(1)
    wanted = keys + (offsets * places[1:]).sum(1, keepdim=True)
    ordered, rows = keys.sort()
    at = torch.searchsorted(ordered, wanted).clamp_(max=len(keys) - 1)
    return rows.int()[at].where(ordered[at] == wanted, -1)


def _submanifold(device: torch.device, cloud: str, size: int, training: bool) -> Contest:
    coords = _coords(device, cloud)
    feats = coords[:, :0]

    def build() -> Tensor:
        """With all that a GPU derives from the table in its first convolution."""
        found = kernel_map(SparseTensor(feats, coords), size)[0]
        found._plan()
        if training:
            found._pairs()
        return found.table

    peers = {"PyTorch": partial(_plain_table, coords, size)}
    return Contest(build, dict(peers), bytes=len(coords) * 4 * (4 + size**3))


def _plain_distinct(cells: Tensor) -> tuple[Tensor, Tensor]:
    places = torch.tensor(_PLACES, device=cells.device)
    keys, inverse = (cells * places).sum(1).unique(return_inverse=True)
    return keys[:, None] // places % 2**16, inverse


def _strided(device: torch.device, size: int) -> Contest:
    coords = _coords(device, "lidar")
    contest = Contest(lambda: kernel_map(_bare(coords), size, 2)[1].coords)
    if size == 2:
        halves = torch.tensor([1, 2, 2, 2], device=device)
        contest.peers["PyTorch, voxels only"] = lambda: _plain_distinct(coords // halves)[0]
    return contest


def _unet(device: torch.device, scans: int) -> Contest:
    coords = _coords(device, "lidar", scans)
    return Contest(lambda: SparseResUNet42.build_maps(_bare(coords)))


def _scan(device: torch.device) -> Tensor:
    points = workloads.scan("semantickitti")
    return (points - points.amin(0)).to(device)


def _voxelize(device: torch.device) -> Contest:
    points, size = _scan(device), torch.full((3,), 0.05, device=device)
    feats = torch.randn(len(points), 4, device=device)

    def plain() -> Tensor:
        cells = torch.nn.functional.pad((points / size).floor().long(), (1, 0))
        voxels, inverse = _plain_distinct(cells)
        sums = feats.new_zeros(len(voxels), 4).index_add_(0, inverse, feats)
        return sums / inverse.bincount(minlength=len(voxels))[:, None]

    return Contest(lambda: voxelize(points, feats, 0.05)[0].feats, {"PyTorch": plain})


def _devoxelize(device: torch.device) -> Contest:
    points = _scan(device)
    x = voxelize(points, torch.randn(len(points), 32, device=device), 0.05)[0]
    return Contest(partial(devoxelize, x, points, 0.05), bytes=x.feats.nbytes + len(points) * 140)


def rows(device: torch.device) -> Iterator[Row]:
    submanifold = partial(_submanifold, device)
    if device.type == "cuda":
        yield Row("sparse map lidar, inference", partial(submanifold, "lidar", 3, False), 0.2)
        yield Row("sparse map lidar, training", partial(submanifold, "lidar", 3, True), 0.3)
    else:
        yield Row("sparse map lidar", partial(submanifold, "lidar", 3, False))
    yield Row("sparse map shell", partial(submanifold, "shell", 3, False), extra=True)
    yield Row("sparse map lidar, kernel 5", partial(submanifold, "lidar", 5, False), extra=True)
    counted = partial(Row, graph=False, extra=True)
    for size in (2, 3):
        yield counted(f"sparse map lidar, kernel {size}, stride 2", partial(_strided, device, size))
    for scans, label in ((1, "one scan"), (4, "four scans")):
        yield counted(f"sparse maps of a U-Net, {label}", partial(_unet, device, scans))
    yield Row("voxelize scan", partial(_voxelize, device), graph=False)
    yield Row("devoxelize scan, C 32", partial(_devoxelize, device), extra=True)
