import functools
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks import workloads
from benchmarks.rows import Contest, Row, installed
from benchmarks.rows._packed import packed
from torch_pcops import furthest_point_sample, nearest_neighbor

Points = Callable[[], Tensor]


def _plain_loop(points: Tensor, num_samples: int) -> Tensor:
    nearest = torch.full_like(points[..., 0], torch.inf)
    samples = [torch.zeros_like(nearest[:, :1], dtype=torch.int64)]
    for _ in range(num_samples - 1):
        last = points.take_along_dim(samples[-1][..., None], 1)
        nearest = nearest.minimum((points - last).square().sum(2))
        samples.append(nearest.argmax(1, keepdim=True))
    return torch.cat(samples, 1)


def _fpsample(peer: ModuleType, points: Tensor, num_samples: int, height: int) -> Tensor:
    sample = partial(peer.bucket_fps_kdline_sampling, n_samples=num_samples, h=height, start_idx=0)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return torch.from_numpy(np.stack(list(pool.map(sample, points.numpy()))).astype(np.int64))


def _cover_alike(points: Tensor, ours: Tensor, theirs: Tensor) -> None:
    """Peers start elsewhere or round otherwise, so only the radius of their cover can agree."""
    assert theirs.shape == ours.shape, f"shape {tuple(theirs.shape)}"
    radii = [
        nearest_neighbor(points, points.take_along_dim(idx.long()[..., None], 1))[0].amax(1).sqrt()
        for idx in (ours, theirs)
    ]
    torch.testing.assert_close(radii[1], radii[0], rtol=0.15, atol=0)


def _mmcv(ext: Any, points: Tensor, m: int) -> Tensor:
    b, n, _ = points.shape
    out = points.new_empty(b, m, dtype=torch.int32)
    ext.furthest_point_sampling_forward(points, points.new_full((b, n), 1e10), out, b, n, m)
    return out


def _contest(device: torch.device, make: Points, num_samples: int) -> Contest:
    points = make().to(device)
    batch, n, _ = points.shape
    contest = Contest(
        partial(furthest_point_sample, points, num_samples),
        agree=partial(_cover_alike, points),
        bytes=points.nbytes + 8 * batch * num_samples,
    )
    peers = contest.peers
    if (num_samples <= 4096) if device.type == "cuda" else (batch * n * num_samples < 3e7):
        peers["PyTorch"] = partial(_plain_loop, points, num_samples)
    if device.type == "cpu":
        if fpsample := installed("fpsample"):
            for height in range(max(n.bit_length() - 11, 2), n.bit_length() - 6):
                peers[f"fpsample h={height}"] = partial(
                    _fpsample, fpsample, points, num_samples, height
                )
    else:
        if original := installed("pointnet2_ops._ext"):
            peers["pointnet2_ops"] = partial(original.furthest_point_sampling, points, num_samples)
        if mmcv := installed("mmcv._ext"):
            peers["mmcv"] = partial(_mmcv, mmcv, points, num_samples)
        if n * num_samples > 1e9:  # the others would take seconds a call
            return contest
        if quick := installed("torch_quickfps"):
            peers["torch_quickfps"] = partial(quick.sample_idx, points, num_samples, start_idx=0)
        if triton := installed("torch_fps"):
            valid = torch.ones_like(points[..., 0], dtype=torch.bool)
            sample = partial(triton.farthest_point_sampling, random_start=False, validate=False)
            peers["torch_fps"] = partial(sample, points, valid, num_samples)
    return contest


def _sweep(device: torch.device, make: Points, num_samples: int) -> Contest:
    """Against the brute-force kernel alone, whatever it makes of ties and repeats."""
    points = make().to(device)
    contest = Contest(partial(furthest_point_sample, points, num_samples), agree=lambda *_: None)
    bearable = device.type == "cuda" and points.shape[1] * num_samples < 2e8
    if bearable and (original := installed("pointnet2_ops._ext")):
        brute_force = partial(original.furthest_point_sampling, points, num_samples)
        contest.peers["pointnet2_ops"] = brute_force
    return contest


def _to_a_quarter(device: torch.device, make: Callable[[], tuple[Tensor, Tensor]]) -> Contest:
    points, ptr = make()
    sample_ptr = (ptr.diff(prepend=ptr[:1]) // 4).cumsum(0)
    total, ptr, sample_ptr = int(sample_ptr[-1]), ptr.to(device), sample_ptr.to(device)
    points = points.to(device)
    contest = Contest(
        partial(furthest_point_sample, points, total, ptr=ptr, sample_ptr=sample_ptr),
        agree=lambda ours, theirs: _cover_alike(points[None], ours[None], theirs[None]),
        bytes=points.nbytes + 8 * total,
    )
    if device.type == "cuda" and (peer := installed("pointops")):
        contest.peers["pointops"] = partial(
            peer.farthest_point_sampling, points, ptr[1:], sample_ptr[1:]
        )
    return contest


def _skewed(others: int) -> tuple[Tensor, Tensor]:
    ptr = torch.tensor([0, 10**6, *[100, 0] * (others // 2)]).cumsum(0)
    return torch.rand(int(ptr[-1]), 3), ptr


def _features(device: torch.device, n: int, dims: int, num_samples: int) -> Contest:
    points = torch.rand(1, n, dims, device=device)
    return Contest(
        partial(furthest_point_sample, points, num_samples),
        {"PyTorch": partial(_plain_loop, points, num_samples)},
        partial(_cover_alike, points),
        bytes=points.nbytes,
    )


@functools.lru_cache(1)
def _shapes(n: int) -> dict[str, Tensor]:
    cube = torch.rand(1, n, 3)
    side = torch.arange(round(n ** (1 / 3)) + 1.0)
    return {
        "shuffled": cube,
        "sorted": cube[:, cube[0, :, 0].argsort()],
        "lattice": torch.cartesian_prod(side, side, side)[None, :n],
        "plane": cube * torch.tensor([1, 1, 0]),
        "line": torch.linspace(1, 2, n)[None, :, None] * torch.tensor([1, 0, 0]),
        "all equal": torch.ones(1, n, 3),
        "outlier": cube.index_fill(1, torch.tensor(n // 2), 1e6),
    }


def _shape(n: int, name: str) -> Tensor:
    return _shapes(n)[name]


def rows(device: torch.device) -> Iterator[Row]:
    cases: list[tuple[str, Points, int, float]] = [
        ("small", partial(workloads.clouds, "scannet", 32, 1024), 512, 0.11),
        ("room", partial(workloads.clouds, "scannet", 8, 40000), 2048, 0.5),
        ("lidar", partial(workloads.clouds, "semantickitti", 4, 16384), 4096, 0.7),
        ("scan", lambda: workloads.scan("semantickitti")[None], 16384, 3.2),
    ]
    for name, make, m, target in cases:
        yield Row(f"FPS {name} → {m}", partial(_contest, device, make, m), target)
    for name, target in ("large", 2.8), ("small", 0.24):
        yield Row(
            f"FPS packed {name} → a quarter",
            partial(_to_a_quarter, device, partial(packed, name)),
            target,
        )
    for others in 0, 1000:
        prepare = partial(_to_a_quarter, device, partial(_skewed, others))
        yield Row(
            f"FPS packed 1,000,000 beside {others} tiny clouds → a quarter", prepare, extra=True
        )
    for n, dims, m in (16_384, 64, 128), (50_000, 512, 16), (10**6, 4, 64):
        yield Row(f"FPS {n} in {dims} dimensions → {m}", partial(_features, device, n, dims, m))

    def uniform(b: int, n: int, m: int) -> Callable[[], Contest]:
        return partial(_sweep, device, partial(torch.rand, b, n, 3, device=device), m)

    yield Row("FPS 1,000,000 → 100,000", uniform(1, 10**6, 10**5), 60, extra=device.type == "cpu")
    yield Row("FPS 10,000,000 → 1,000,000", uniform(1, 10**7, 10**6), extra=True)
    for b, n in itertools.product((1, 16, 256), (64, 512, 4096, 8192, 32768, 2**20)):
        for m in (8, min(n // 4, 1024)):
            if device.type == "cuda" or b * n <= 2**24:
                yield Row(f"FPS sweep {b} x {n} → {m}", uniform(b, n, m), extra=True)
    for n, name in itertools.product((1024, 4096, 65536, 2**20), _shapes(2)):
        m = min(n // 2, 1024)
        sweep = partial(_sweep, device, partial(_shape, n, name), m)
        yield Row(f"FPS sweep {name} {n} → {m}", sweep, extra=True)
