"""The per-point MLP inside the point layers, with batch statistics that leave padding out."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from torch_pcops._arguments import integer


def _normalize_valid(norm: nn.Module, x: Tensor, valid: Tensor) -> Tensor:
    """What `norm` would do in training, were the valid columns all there is. Never synchronises."""
    if not isinstance(norm, nn.BatchNorm1d):
        raise NotImplementedError(f"{type(norm).__name__} cannot be trained on padded clouds")
    mask = valid.to(torch.promote_types(x.dtype, torch.float32))
    count = valid.sum().to(mask.dtype)
    divisor = count.clamp(min=1)
    mean = (x * mask).sum((0, 2)) / divisor
    centred = (x - mean[:, None]) * mask
    squares = (centred * centred).sum((0, 2))
    scale = norm.weight * (squares / divisor + norm.eps).rsqrt()
    if norm.track_running_stats:
        _track(norm, mean.detach(), squares.detach(), count)
    return torch.addcmul(norm.bias[:, None], centred, scale[:, None]).to(x.dtype)


def _track(norm: nn.BatchNorm1d, mean: Tensor, squares: Tensor, count: Tensor) -> None:
    running_mean, running_var, batches = (
        norm.running_mean,
        norm.running_var,
        norm.num_batches_tracked,
    )
    assert running_mean is not None and running_var is not None and batches is not None
    # Fewer than two points say nothing about a variance.
    counts = count > 1
    batches.add_(counts)
    momentum = 1 / batches.clamp(min=1) if norm.momentum is None else norm.momentum
    dtype = running_mean.dtype
    rate = counts.to(dtype) * momentum
    running_mean.lerp_(mean.to(dtype), rate.to(dtype))
    running_var.lerp_((squares / (count - 1).clamp(min=1)).to(dtype), rate.to(dtype))


class SharedMLP(nn.Module):
    """A linear map, batch norm and ReLU for each entry of `channels`, on (B, C, N) features."""

    def __init__(self, in_channels: int, channels: Sequence[int]) -> None:
        super().__init__()
        if not isinstance(channels, Sequence) or not channels:
            raise ValueError(f"channels must be a non-empty sequence of widths, got {channels!r}")
        widths = [in_channels, *(integer("channels", width, 1) for width in channels)]
        self.convs = nn.ModuleList(nn.Conv1d(a, b, 1, bias=False) for a, b in pairwise(widths))
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for width in widths[1:])
        self.out_channels = widths[-1]

    def forward(self, x: Tensor, valid: Tensor | None) -> Tensor:
        """`valid` is (B, 1, N) bool. The other columns must be finite, and mean nothing after."""
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = conv(x)
            x = _normalize_valid(norm, x, valid) if norm.training and valid is not None else norm(x)
            x = x.relu_()
        return x
