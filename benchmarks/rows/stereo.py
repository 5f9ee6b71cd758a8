"""The stereo ops. A backward row times each side's gradient operator by itself."""

import functools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from benchmarks import workloads
from benchmarks.rows import Contest, Row, installed
from torch_pcops import photometric_loss, proj_nn, xcorrvol
from torch_pcops._ops.stereo.photometric import KINDS, photometric_gradients

_DISPS, _EPS = 128, 0.5


def _original(device: torch.device, name: str) -> Callable[..., Any] | None:
    """A function of torchext's compiled module for this device, if that is installed."""
    module = installed(f"ext_{device.type}")
    return getattr(module, name.format(device.type)) if module else None


@functools.cache
def _pair(
    device: torch.device, batch: int, repeats: tuple[int, int] = (1, 1)
) -> tuple[Tensor, Tensor]:
    left, right = (image.repeat(1, 1, *repeats) for image in workloads.stereo_pair(batch))
    return left.to(device), right.to(device)


def _nearly(ours: Any, theirs: Any) -> None:
    """On average: a peer's rounding errors are large in nearly flat windows, and at ties."""
    assert (ours - theirs).abs().mean() <= 1e-3 * ours.abs().mean()


def _padded(image: Tensor, block: int, margin: int = 0) -> Tensor:
    return pad(image, (block // 2 + margin, block // 2, block // 2, block // 2), "replicate")


def _box_sums(image: Tensor, block: int) -> Tensor:
    """A reduction is the faster way down the columns, and shifted views along the rows."""
    columns, width = image.unfold(-2, block, 1).sum(-1), image.shape[-1] - block + 1
    first, second, *others = (columns[..., x : x + width] for x in range(block))
    return functools.reduce(Tensor.add_, others, first + second)


def _plain_volume(left: Tensor, right: Tensor, block: int) -> Tensor:
    """Separable sums for each disparity, in the float64 that accuracy demands of them."""
    w, n = left.shape[-1], block * block
    a, b = _padded(left.double(), block), _padded(right.double(), block, _DISPS)
    sum_a, sum_b = _box_sums(a, block), _box_sums(b, block)
    norm_a = (_box_sums(a * a, block) - sum_a * sum_a / n).clamp_min(0).sqrt()
    norm_b = (_box_sums(b * b, block) - sum_b * sum_b / n).clamp_min(0).sqrt()
    volume = left.new_empty(len(left), _DISPS, *left.shape[2:])
    for d in range(_DISPS):
        shifted = partial(torch.narrow, dim=-1, start=_DISPS - d)
        dot = _box_sums(a * shifted(b, length=a.shape[-1]), block)
        dot = dot.addcmul_(sum_a, shifted(sum_b, length=w), value=-1 / n)
        volume[:, d] = (dot / (norm_a * shifted(norm_b, length=w) + 1e-8))[:, 0]
    return volume


def _volume(
    device: torch.device, block: int, peers: bool = False, repeats: tuple[int, int] = (1, 1)
) -> Contest:
    left, right = _pair(device, 1, repeats)
    contest = Contest(partial(xcorrvol, left, right, _DISPS, block), agree=_nearly)
    contest.bytes = (_DISPS + 2) * left.nbytes
    if peers:
        contest.peers["PyTorch"] = partial(_plain_volume, left, right, block)
        if original := _original(device, "xcorrvol_{}"):
            contest.peers["torchext"] = lambda: original(left[0], right[0], _DISPS, block)[None]
    return contest


def _volume_backward(
    device: torch.device, block: int, repeats: tuple[int, int] = (1, 1)
) -> Contest:
    left, right = _pair(device, 1, repeats)
    grad = torch.randn(1, _DISPS, *left.shape[2:], device=device)
    backward = torch.ops.torch_pcops.xcorrvol_backward.default
    return Contest(
        partial(backward, grad, left, right, block, True, True), bytes=(_DISPS + 4) * left.nbytes
    )


def _plain_loss(estimate: Tensor, target: Tensor, block: int, kind: str) -> Tensor:
    """Separable sums for mse and sad; for census, one shifted view for each place in the window."""
    penalty = torch.square if kind.endswith("mse") else torch.abs
    if not kind.startswith("census"):
        return _box_sums(_padded(penalty(estimate - target), block), block) / block**2
    images = torch.cat([estimate, target], 1)
    padded, total = _padded(images, block), torch.zeros_like(estimate)
    h, w = estimate.shape[2:]
    for y in range(block):
        for x in range(block):
            t = padded[..., y : y + h, x : x + w] - images
            step = t * (t * t + _EPS).rsqrt()
            total = total + penalty((step[:, :1] - step[:, 1:]) / 2)
    return total / block**2


def _loss(
    device: torch.device, kind: str, block: int = 9, repeats: tuple[int, int] = (1, 1)
) -> Contest:
    images = _pair(device, 8, repeats)
    contest = Contest(partial(photometric_loss, *images, block, kind, _EPS), agree=_nearly)
    contest.bytes = 3 * images[0].nbytes
    if block == 9 and repeats == (1, 1):
        contest.peers["PyTorch"] = partial(_plain_loss, *images, block, kind)
        if original := _original(device, "photometric_loss_forward"):
            contest.peers["torchext"] = partial(original, *images, block, KINDS.index(kind), _EPS)
    return contest


def _loss_backward(device: torch.device, kind: str) -> Contest:
    estimate, target = _pair(device, 8)
    grad = torch.rand_like(estimate)

    @functools.cache
    def graph() -> tuple[Tensor, Tensor]:
        leaf = estimate.detach().requires_grad_()
        return _plain_loss(leaf, target, 9, kind), leaf

    contest = Contest(
        lambda: photometric_gradients(grad, estimate, target, 9, kind, _EPS, True, False)[0],
        {"PyTorch": lambda: torch.autograd.grad(*graph(), grad, retain_graph=True)[0]},
        _nearly,
        4 * estimate.nbytes,
    )
    if original := _original(device, "photometric_loss_backward"):
        contest.peers["torchext"] = partial(
            original, estimate, target, grad, 9, KINDS.index(kind), _EPS
        )
    return contest


def _plain_matches(xyz0: Tensor, xyz1: Tensor, camera: Tensor, patch: int) -> Tensor:
    _, h, w, _ = xyz0.shape
    projected = xyz0 @ camera.T
    u, v = ((projected[..., :2] / projected[..., 2:] + 0.5).floor().long() - patch // 2).unbind(-1)
    least, best = torch.full_like(u, torch.inf, dtype=xyz0.dtype), torch.full_like(u, -1)
    for place in range(patch * patch):
        idx = (v + place // patch).clamp(0, h - 1) * w + (u + place % patch).clamp(0, w - 1)
        found = xyz1.flatten(1, 2).take_along_dim(idx.flatten(1)[..., None], 1).view_as(xyz0)
        dist2 = (found - xyz0).square().sum(-1)
        least, best = least.minimum(dist2), idx.where(dist2 < least, best)
    return best


def _matches(device: torch.device, batch: int = 8) -> Contest:
    xyz0, xyz1, camera = (x.to(device) for x in workloads.depth_pair(batch))
    inputs, pixels = (xyz0, xyz1, camera), xyz0[0, ..., 0].numel()

    def agree(ours: Tensor, theirs: Tensor) -> None:
        assert (ours != theirs % pixels).float().mean() < 0.01

    contest = Contest(partial(proj_nn, *inputs, 5), agree=agree, bytes=32 * batch * pixels)
    if batch == 8:
        contest.peers["PyTorch"] = partial(_plain_matches, *inputs, 5)
        if original := _original(device, "proj_nn_{}"):
            contest.peers["torchext"] = partial(original, *inputs, 5)
    return contest


def rows(device: torch.device) -> Iterator[Row]:
    volume, tenfold = f"xcorrvol 480×640, {_DISPS} disparities, block", (5, 2)
    yield Row(f"{volume} 9", partial(_volume, device, 9, True), 0.25)
    yield Row(f"{volume} 9, backward", partial(_volume_backward, device, 9))
    for kind, targets in {
        "census_sad": (0.15, 0.25),
        "mse": (0.04, 0.05),
        "census_mse": None,
        "sad": None,
    }.items():
        name, (forward, backward) = f"photometric {kind} 8×480×640", targets or (None, None)
        yield Row(f"{name}, block 9", partial(_loss, device, kind), forward, extra=not targets)
        yield Row(
            f"{name}, block 9, backward",
            partial(_loss_backward, device, kind),
            backward,
            extra=not targets,
        )
    yield Row("proj_nn 8×480×640, patch 5", partial(_matches, device), 0.09)

    extra = partial(Row, extra=True)
    for block in (5, 21):
        yield extra(f"{volume} {block}", partial(_volume, device, block))
        yield extra(f"{volume} {block}, backward", partial(_volume_backward, device, block))
    yield extra("xcorrvol, 10× the pixels", partial(_volume, device, 9, False, tenfold))
    yield extra("xcorrvol, 10× the pixels, backward", partial(_volume_backward, device, 9, tenfold))
    for kind in ("census_sad", "mse"):
        yield extra(f"photometric {kind} 8×480×640, block 21", partial(_loss, device, kind, 21))
        yield extra(f"photometric {kind}, 10× the pixels", partial(_loss, device, kind, 9, tenfold))
    yield extra("proj_nn, 10× the pixels", partial(_matches, device, 80))
