"""Row features: segments, gathering and interpolation. A backward row times that pass alone."""

import functools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.rows import Contest, Row, installed
from benchmarks.rows._packed import packed
from torch_pcops import gather_rows, interpolate_rows, knn, segment_reduce, segment_softmax
from torch_pcops.compat import torch_scatter as drop_in

_CHANNELS = 64

# The features, our function of them, the peers', and the bytes that indices and results take.
Problem = tuple[Tensor, Callable[[Tensor], Tensor], dict[str, Callable[[Tensor], Tensor]], int]


@functools.cache
def _streets(device: torch.device) -> tuple[Tensor, ...]:
    points, ptr = packed("large")
    return points.to(device).split(ptr.diff().tolist())


@functools.cache
def _voxels(device: torch.device) -> Tensor:
    """Each point's voxel of 0.2 m."""
    cells = [
        torch.nn.functional.pad((cloud / 0.2).floor().long(), (1, 0), value=b)
        for b, cloud in enumerate(_streets(device))
    ]
    return torch.cat(cells).unique(dim=0, return_inverse=True)[1]


def _drawn(rows: int, size: int, device: torch.device) -> Tensor:
    return torch.randint(size, (rows,), device=device)


def _neighbors(device: torch.device, k: int, part: int) -> Tensor:
    """Each point's k nearest among the first 1 / `part` of its cloud, as rows of all those."""
    found, first = [], 0
    for cloud in _streets(device):
        found.append(knn(cloud[None], cloud[None, : len(cloud) // part], k)[1][0] + first)
        first += len(cloud) // part
    return torch.cat(found)


def _scatter_reduce(feats: Tensor, index: Tensor, size: int, reduce: str) -> Tensor:
    out, spread = feats.new_zeros(size, feats.shape[1]), index[:, None].expand_as(feats)
    if reduce == "sum":
        return out.scatter_add_(0, spread, feats)
    return out.scatter_reduce_(0, spread, feats, "amax", include_self=False)


def _plain_softmax(feats: Tensor, index: Tensor, size: int) -> Tensor:
    shares = (feats - _scatter_reduce(feats.detach(), index, size, "max")[index]).exp()
    return shares / _scatter_reduce(shares, index, size, "sum")[index]


def _segments(draw: Callable[[], Tensor], channels: int, reduce: str, ordered: bool) -> Problem:
    index = draw().sort().values if ordered else draw()
    ptr = torch.nn.functional.pad(index.bincount().cumsum(0), (1, 0))
    size, feats = len(ptr) - 1, torch.randn(len(index), channels, device=index.device)
    segments: dict[str, Any] = {"ptr": ptr} if ordered else {"index": index, "size": size}
    peers: dict[str, Callable[[Tensor], Tensor]] = {}
    ours: Callable[[Tensor], Tensor]
    if reduce == "softmax":
        ours, written = partial(segment_softmax, **segments), feats.nbytes
        peers["PyTorch"] = partial(_plain_softmax, index=index, size=size)
    else:
        ours, written = partial(segment_reduce, reduce=reduce, **segments), 4 * size * channels
        peers["PyTorch"] = partial(_scatter_reduce, index=index, size=size, reduce=reduce)
        if ordered:
            peers["PyTorch, offsets"] = lambda x: torch.segment_reduce(
                x, reduce, offsets=ptr, unsafe=True
            )

    def through(module: Any, x: Tensor) -> Tensor:
        if reduce == "softmax":
            return module.scatter_softmax(x, index, 0, size)
        if ordered:
            return module.segment_csr(x, ptr, reduce=reduce)
        return module.scatter(x, index, 0, dim_size=size, reduce=reduce)

    if (original := installed("torch_scatter")) not in (None, drop_in):
        peers["torch_scatter"] = partial(through, original)
    return feats, ours, peers, written + (ptr if ordered else index).nbytes


def _gathering(device: torch.device) -> Problem:
    idx = _neighbors(device, 16, 1)
    feats = torch.randn(len(idx), _CHANNELS, device=device)
    peers = {"PyTorch": lambda x: x.index_select(0, idx.flatten()).view(*idx.shape, -1)}
    return feats, partial(gather_rows, idx=idx), peers, idx.nbytes + 16 * feats.nbytes


def _interpolating(device: torch.device) -> Problem:
    idx = _neighbors(device, 3, 4)
    feats = torch.randn(len(idx) // 4, _CHANNELS, device=device)
    weight, bag = torch.rand(idx.shape, device=device), torch.nn.functional.embedding_bag
    peers = {"PyTorch": lambda x: bag(idx, x, mode="sum", per_sample_weights=weight)}
    moved = idx.nbytes + weight.nbytes + 4 * feats.nbytes
    return feats, partial(interpolate_rows, idx=idx, weight=weight), peers, moved


def _close(ours: Tensor, theirs: Tensor) -> None:
    """By the norm, since peers give the gradient of a tie to other rows."""
    assert (ours - theirs).norm() <= 2e-3 * ours.norm()


def _contest(problem: Callable[[], Problem], backward: bool) -> Contest:
    feats, ours, peers, moved = problem()
    grad = torch.randn_like(ours(feats))
    feats.requires_grad_(backward)

    def timed(function: Callable[[Tensor], Tensor]) -> Callable[[], Tensor]:
        if not backward:
            return partial(function, feats)
        out = function(feats)

        def call() -> Tensor:
            # Autograd would leave the capturing stream for that of the forward pass.
            if feats.is_cuda and torch.cuda.is_current_stream_capturing():
                with torch.no_grad():
                    return out.grad_fn.apply(grad)[0]  # type: ignore[union-attr]
            with torch.autograd.set_multithreading_enabled(False):
                return torch.autograd.grad(out, feats, grad, retain_graph=True)[0]

        return call

    return Contest(
        timed(ours),
        {name: timed(peer) for name, peer in peers.items()},
        _close,
        feats.nbytes + moved,
    )


def rows(device: torch.device) -> Iterator[Row]:
    voxels, none = partial(_voxels, device), (None, None)
    table: list[tuple[str, Callable[[], Problem], tuple[float | None, float | None], bool]] = [
        (
            "segment max voxels, C 64, sorted",
            partial(_segments, voxels, _CHANNELS, "max", True),
            (0.055, 0.05),
            False,
        ),
        (
            "segment max voxels, C 64, unsorted",
            partial(_segments, voxels, _CHANNELS, "max", False),
            (0.15, 0.07),
            False,
        ),
        (
            "segment softmax voxels, C 64, sorted",
            partial(_segments, voxels, _CHANNELS, "softmax", True),
            none,
            False,
        ),
        ("gather_rows streets, k 16, C 64", partial(_gathering, device), none, False),
        (
            "interpolate_rows streets, k 3, C 64",
            partial(_interpolating, device),
            (None, 0.10),
            False,
        ),
    ]
    for count, channels, size in [
        (260_000, 64, 1),
        (260_000, 64, 2600),
        (260_000, 64, 100_000),
        (260_000, 3, 100_000),
        (10**6, 1, 1),
        (10**6, 1, 10**5),
    ]:
        for ordered in (True, False):
            name = f"segment sum {count} x {channels} into {size}, {'' if ordered else 'un'}sorted"
            table.append(
                (
                    name,
                    partial(
                        _segments, partial(_drawn, count, size, device), channels, "sum", ordered
                    ),
                    none,
                    True,
                )
            )
    for name, problem, targets, extra in table:
        yield Row(f"{name}, forward", partial(_contest, problem, False), targets[0], extra=extra)
        yield Row(
            f"{name}, backward",
            partial(_contest, problem, True),
            targets[1],
            extra=extra,
        )
