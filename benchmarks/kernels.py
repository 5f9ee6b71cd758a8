"""Times each kernel of a family on the same calls, to check and refit the choice among them.

python -m benchmarks.kernels [FILTER] prints a line for each call: every kernel that can serve it,
and a star on the one that is chosen. On CUDA the times are the GPU's share, in microseconds.
"""

import argparse
import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

import torch_pcops as ops
from benchmarks import timing, workloads
from benchmarks.rows import Call
from torch_pcops._core import kernels
from torch_pcops._ops import gather
from torch_pcops.sparse import SparseTensor, _engine, kernel_map

# A family, a description of the call, and the call.
Trial = tuple[str, str, Call]
partial = functools.partial


@functools.cache
def _clouds(batch: int, n: int, device: torch.device) -> Tensor:
    return workloads.clouds("scannet" if n <= 40_000 else "semantickitti", batch, n).to(device)


def _samples(points: Tensor, count: int) -> Tensor:
    return ops.gather_points(points.mT, ops.furthest_point_sample(points, count)).mT.contiguous()


def _search_trials(device: torch.device) -> Iterator[Trial]:
    for batch, n in [(32, 512), (32, 2048), (16, 4096), (4, 16_384), (1, 120_000)]:
        points = _clouds(batch, n, device)
        for m in (16, 128, n // 4):
            yield "sampling", f"{batch} x {n} -> {m}", partial(ops.furthest_point_sample, points, m)
        for query in (_samples(points, 32), _samples(points, n // 4), points):
            name = f"{batch} x {query.shape[1]} in {n}"
            for k in (1, 8, 16):
                yield "knn", f"{name}, k {k}", partial(ops.knn, query, points, k)
            yield "ball_query", f"{name}, k 32", partial(ops.ball_query, query, points, 0.3, 32)


def _gradient(grad: Tensor, idx: Tensor, sums: Tensor, deterministic: bool, add: bool) -> None:
    gather.fill_group_sums(grad, idx, deterministic, sums, add)


def _gather_trials(device: torch.device) -> Iterator[Trial]:
    """The layers of PointNet++, VoteNet, DGCNN and PointRCNN: (batch, points, queries, k)."""
    layers = [
        *[(32, 1024, 512, 1), (32, 1024, 512, 32), (32, 512, 128, 64), (32, 1024, 1024, 20)],
        *[(8, 40_000, 2048, 1), (8, 40_000, 2048, 64), (8, 2048, 1024, 32), (8, 1024, 256, 1)],
        *[(4, 16_384, 4096, 1), (4, 16_384, 4096, 32), (1, 120_000, 30_000, 1)],
        (1, 120_000, 30_000, 16),
    ]
    for (batch, n, m, k), channels in itertools.product(layers, (3, 128)):
        points = _clouds(batch, n, device)
        query, name = _samples(points, m), f"{batch} x {n} -> {m} x {k}, C {channels}"
        idx, features = ops.knn(query, points, k)[1], points.new_ones(batch, channels, n).normal_()
        yield "gather", name, partial(ops.group_points, features, idx)
        grad = ops.group_points(features, idx)
        for mode, flags in {"": (0, 0), ", deterministic": (1, 0), ", adding": (0, 1)}.items():
            call = partial(_gradient, grad, idx, features, *map(bool, flags))
            yield "gather_backward", name + mode, call
        weight, three = ops.knn(points, query, 3)
        coarse = features[:, :, :m].contiguous()
        if k == 1:
            yield "interpolate", name, partial(ops.interpolate_points, coarse, three, weight)


def _convolution_trials(device: torch.device) -> Iterator[Trial]:
    coords = workloads.voxels("semantickitti", 1, 0.05).to(device)
    found = kernel_map(SparseTensor(coords.new_empty(len(coords), 0).float(), coords))[0]
    for dtype, width in itertools.product((torch.half, torch.float), (16, 32, 64, 96, 128)):
        feats = torch.randn(len(coords), width, device=device, dtype=dtype)
        weight, name = feats.new_ones(27, width, width).normal_(), f"{dtype}, C {width}"
        yield "sparse_conv", name, partial(_engine.convolve, feats, weight, found)
        yield "weight_grad", name, partial(_engine.weight_gradient, feats, feats, found, dtype)


def _compare(prefix: str, call: Call, device: torch.device) -> Iterator[str]:
    with kernels.recorded() as usual:
        call()
    for name in (name for name in kernels.NAMES if name.startswith(prefix)):
        with kernels.forced(name):
            with kernels.recorded() as ran:
                call()
            if name not in ran:
                continue
            if device.type == "cuda":
                time = timing.queued_milliseconds(call, device)
            else:
                time = timing.milliseconds(call, device, 0.05)
        yield f"{name.removeprefix(prefix)}{'*' * (name in usual)} {time * 1e3:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    add = parser.add_argument
    add("filter", nargs="?", default="", type=re.compile, help="a regular expression on families")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--scans", type=Path, help="a folder with semantickitti.bin and scannet.bin")
    args = parser.parse_args()
    device, workloads.scan_folder = torch.device(args.device), args.scans
    for trials in (_search_trials, _gather_trials, _convolution_trials):
        for family, name, call in trials(device):
            prefix = f"{device.type}.{family}."
            if args.filter.search(family) and any(x.startswith(prefix) for x in kernels.NAMES):
                print(f"{family} {name}:", ", ".join(_compare(prefix, call, device)), flush=True)


if __name__ == "__main__":
    main()
