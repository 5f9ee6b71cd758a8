"""Sweeps one size of each op at a time, and looks for cliffs.

python -m benchmarks.cliffs [FILTER] prints a line for each step of more than 2 times between
neighbouring sizes, each case more than 1.5 times slower than plain PyTorch, and each case more than
5 times slower in deterministic mode. A step between two far-apart sizes is located by bisection.
"""

import argparse
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import torch_pcops as ops
from benchmarks import timing
from benchmarks.rows import Call
from torch_pcops import nn, sparse

STEP, BEHIND_PYTORCH, DETERMINISTIC = 2, 1.5, 5
# Sizes this close, or one apart, are neighbours.
NEIGHBORS = 1.05


class Sweep(NamedTuple):
    name: str
    sizes: Sequence[int]
    # Our call at a size, and plain PyTorch's if there is one.
    calls: Callable[[int], tuple[Call, Call | None]]
    # Whether deterministic mode changes the kernels.
    scatters: bool = False


def _trained(function: Callable[..., Tensor], *leaves: Tensor) -> Call:
    def call() -> object:
        out = function(*leaves)
        return torch.autograd.grad(out, leaves, out)

    for leaf in leaves:
        leaf.requires_grad_()
    return call


def _plain_sampling(points: Tensor, count: int) -> None:
    nearest = points.new_full(points.shape[:2], torch.inf)
    last = points[:, :1]
    for _ in range(count):
        nearest = nearest.minimum((points - last).square().sum(2))
        last = points.take_along_dim(nearest.argmax(1)[:, None, None], 1)


def _point_sweeps(scale: int) -> Iterator[Sweep]:
    def sampling(n: int, dims: int, count: int) -> tuple[Call, Call]:
        points = torch.rand(2, n, dims)
        return lambda: ops.furthest_point_sample(points, count), lambda: _plain_sampling(
            points, count
        )

    def knn(m: int, n: int, dims: int, k: int) -> tuple[Call, Call]:
        query, points = torch.rand(1, m, dims), torch.rand(1, n, dims)
        return lambda: ops.knn(query, points, k), lambda: torch.cdist(query, points).topk(
            k, largest=False
        )

    def balls(m: int, n: int, k: int) -> tuple[Call, Call]:
        query, points, places = torch.rand(1, m, 3), torch.rand(1, n, 3), torch.arange(n)

        def plain() -> object:
            return places.where(torch.cdist(query, points) < 0.4, n).topk(k, largest=False)

        return lambda: ops.ball_query(query, points, 0.4, k), plain

    def group(batch: int, channels: int, n: int, m: int) -> tuple[Call, Call]:
        features, idx = torch.rand(batch, channels, n), torch.randint(n, (batch, m, 8))
        spread = idx.view(batch, 1, -1).expand(-1, channels, -1)
        ours = _trained(lambda x: ops.group_points(x, idx), features)
        return ours, _trained(lambda x: x.gather(2, spread), features)

    def chamfer(gap: int) -> tuple[Call, None]:
        a, b = torch.rand(2, 1, 4096 * scale, 3)
        return _trained(ops.chamfer_distance, a, b + gap / 4), None

    many = [4**i * scale for i in range(3, 8)]
    yield Sweep("sampling, points", many, lambda n: sampling(n, 3, 32))
    yield Sweep("sampling, dimensions", [1, 3, 4, 16, 128], lambda d: sampling(1024 * scale, d, 16))
    yield Sweep("knn, k", [1, 8, 64, 512, 4096], lambda k: knn(128 * scale, 4096, 3, k))
    yield Sweep("knn, k of one query", [1, 100, 10_000], lambda k: knn(1, 30_000 * scale, 3, k))
    yield Sweep("knn, k in 64 dimensions", [1, 32, 1024], lambda k: knn(128 * scale, 2048, 64, k))
    yield Sweep("knn, dimensions", [1, 3, 4, 16, 128], lambda d: knn(128 * scale, 4096, d, 8))
    yield Sweep("knn, queries", [1, 32, *many[:3]], lambda m: knn(m, 8192, 3, 8))
    yield Sweep("ball query, k", [1, 64, 4096], lambda k: balls(128 * scale, 4096, k))
    yield Sweep("ball query, k of few", [1, 100, 10_000], lambda k: balls(4, 30_000 * scale, k))
    yield Sweep("group, clouds", many[:4], lambda b: group(b, 8, 8, 4), True)
    yield Sweep("group, points", many, lambda n: group(2, 16, n, 128 * scale), True)
    yield Sweep("group, channels", [1, 3, 16, 64], lambda c: group(2, c, 4096, 128 * scale), True)
    yield Sweep("chamfer, quarters apart", [1, 4, 16], chamfer, True)


def _voxel_sweeps(scale: int) -> Iterator[Sweep]:
    def cloud(channels: int, dtype: torch.dtype = torch.float32) -> sparse.SparseTensor:
        points = torch.rand(4000 * scale, 3) * torch.tensor([1, 1, 0.03])
        return sparse.voxelize(
            points, points.new_ones(len(points), channels, dtype=dtype), 0.02 / scale**0.4
        )[0]

    def convolution(channels: int, dtype: torch.dtype) -> tuple[Call, None]:
        x, layer = cloud(channels, dtype), nn.SparseConv3d(channels, channels).to(dtype)
        return _trained(
            lambda feats, _: layer(x.with_feats(feats)).feats, x.feats, layer.weight
        ), None

    def pooling(size: int) -> tuple[Call, None]:
        x, layer = cloud(16), nn.SparseMaxPool3d(size)
        return lambda: layer(sparse.SparseTensor(x.feats, x.coords)), None

    def voxelize(n: int) -> tuple[Call, Call]:
        points = torch.rand(n, 3)

        def plain() -> object:
            cells = (points * 100).long()
            keys, inverse = (cells[:, 0] << 40 | cells[:, 1] << 20 | cells[:, 2]).unique(
                False, True
            )
            return points.new_zeros(len(keys), 3).index_add_(0, inverse, points)

        return lambda: sparse.voxelize(points, points, 0.01), plain

    def crop(side: int) -> tuple[Call, None]:
        x = cloud(8)
        return _trained(
            lambda feats: x.with_feats(feats).dense((side, side, 4), batch_size=1), x.feats
        ), None

    for dtype in (torch.float16, torch.float32):
        sizes = [8, 9, 32, 33, 100, 104]
        yield Sweep(
            f"convolution, {dtype} channels", sizes, functools.partial(convolution, dtype=dtype)
        )
    yield Sweep("max pooling, window", [2, 4, 8, 16], pooling)
    yield Sweep("voxelize, points", [10**i * scale for i in range(3, 6)], voxelize)
    yield Sweep("dense, side", [8, 32, 128], crop, True)


def _image_sweeps(scale: int) -> Iterator[Sweep]:
    left, right = torch.rand(2, 1 + scale // 4, 1, 240, 320)

    def loss(block: int, kind: str) -> tuple[Call, None]:
        return _trained(lambda x: ops.photometric_loss(x, right, block, kind), left), None

    def volume(block: int) -> tuple[Call, None]:
        return lambda: ops.xcorrvol(left.detach(), right, 16, block), None

    yield Sweep("mse, block", [1, 9, 81, 401], lambda block: loss(block, "mse"))
    yield Sweep("census, block", [2, 9, 8 + 4 * scale], lambda block: loss(block, "census_sad"))
    yield Sweep("xcorrvol, block", [1, 9, 81, 255], volume)


def _steps(time: Callable[[int], float], low: int, high: int) -> Iterator[str]:
    """Follows the half with the larger ratio, for as long as that is a step."""

    def ratio(a: int, b: int) -> float:
        return max(time(a) / time(b), time(b) / time(a))

    while ratio(low, high) > STEP:
        if high <= max(low + 1, low * NEIGHBORS):
            # The work itself grows with the size, which matters between small neighbours.
            if ratio(low, high) > STEP * (high / low if time(high) > time(low) else 1):
                yield f"step from {time(low):.3g} ms at {low} to {time(high):.3g} at {high}"
            return
        middle = min(max(round((low * high) ** 0.5), low + 1), high - 1)
        low, high = max((low, middle), (middle, high), key=lambda half: ratio(*half))


def findings(sweep: Sweep, measure: Callable[[Call], float]) -> Iterator[str]:
    time = functools.cache(lambda size: measure(sweep.calls(size)[0]))
    for size in sweep.sizes:
        ours, plain = sweep.calls(size)
        if plain and time(size) > BEHIND_PYTORCH * (theirs := measure(plain)):
            yield f"at {size}, {time(size):.3g} ms against PyTorch's {theirs:.3g}"
        if sweep.scatters:
            usual = time(size)
            torch.use_deterministic_algorithms(True)
            repeatable = measure(ours)
            torch.use_deterministic_algorithms(False)
            if repeatable > DETERMINISTIC * usual:
                yield f"at {size}, {repeatable:.3g} ms if deterministic against {usual:.3g}"
    for low, high in itertools.pairwise(sweep.sizes):
        yield from _steps(time, low, high)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cliffs", description=__doc__)
    add = parser.add_argument
    add("filter", nargs="?", default="", type=re.compile, help="a regular expression on names")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--seconds", type=float, default=0.01, help="time spent on each figure")
    args = parser.parse_args()
    device = torch.device(args.device)

    def measure(call: Call) -> float:
        call()
        return timing.milliseconds(call, device, args.seconds)

    timing.ceilings(device)  # which brings an idle device up to speed
    scale = 32 if args.device == "cuda" else 1
    for family in (_point_sweeps, _voxel_sweeps, _image_sweeps):
        with device:
            sweeps = [sweep for sweep in family(scale) if args.filter.search(sweep.name)]
        for sweep in sweeps:
            # Only the inputs are made on the default device: that mode slows every call.
            placed = sweep._replace(calls=functools.partial(_made_on, device, sweep.calls))
            print(f"{sweep.name}:", "; ".join(findings(placed, measure)) or "none", flush=True)


def _made_on(
    device: torch.device, calls: Callable[[int], tuple[Call, Call | None]], size: int
) -> tuple[Call, Call | None]:
    with device:
        return calls(size)


if __name__ == "__main__":
    main()
