"""Photometric losses over a window around each pixel."""

from typing import Any

from torch import Tensor
from torch.autograd import Function

from torch_pcops._core.arguments import contiguous, integer, number
from torch_pcops._core.operator import operator, raw
from torch_pcops._ops.stereo.image_pair import as_tensors, autocast_pair, if_wanted, new_gradients

_fill_loss = raw("photometric_loss")
_fill_gradients = raw("photometric_loss_backward")

# In the order of pcops_photometric_kind.
KINDS = ("mse", "sad", "census_mse", "census_sad")


def _settings(block_size: int, kind: str, eps: float) -> tuple[int, int, float]:
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {', '.join(KINDS)}, got {kind!r}")
    eps = number("eps", eps)
    if not 1e-20 <= eps <= 1e20:
        raise ValueError(f"eps must be positive, from 1e-20 to 1e20, got {eps}")
    return integer("block_size", block_size, 1, 2**30), KINDS.index(kind), eps


@operator(
    "photometric_loss(Tensor estimate, Tensor target, int block_size, str kind, float eps) "
    "-> Tensor"
)
def _photometric_loss(
    estimate: Tensor, target: Tensor, block_size: int, kind: str, eps: float
) -> Tensor:
    estimate = contiguous("estimate", estimate, "B", "C", "H", "W")
    target = contiguous("target", target, "B", "C", "H", "W")
    b, _, h, w = estimate.shape
    loss = estimate.new_empty(b, 1, h, w)
    _fill_loss(estimate, target, *_settings(block_size, kind, eps), loss)
    return loss


@operator(
    "photometric_loss_backward(Tensor grad_loss, Tensor estimate, Tensor target, int block_size, "
    "str kind, float eps, bool to_estimate, bool to_target) -> (Tensor, Tensor)"
)
def photometric_gradients(
    grad_loss: Tensor,
    estimate: Tensor,
    target: Tensor,
    block_size: int,
    kind: str,
    eps: float,
    to_estimate: bool,
    to_target: bool,
) -> tuple[Tensor, Tensor]:
    estimate = contiguous("estimate", estimate, "B", "C", "H", "W")
    target = contiguous("target", target, "B", "C", "H", "W")
    grad_loss = contiguous("grad_loss", grad_loss, "B", "1", "H", "W")
    grads = new_gradients(estimate, to_estimate, to_target)
    _fill_gradients(grad_loss, estimate, target, *_settings(block_size, kind, eps), *grads)
    return as_tensors(estimate, *grads)


@_photometric_loss.gradient
class PhotometricLossFunction(Function):
    """:func:`photometric_loss` as ``apply(estimate, target, block_size, kind, eps)``."""

    @staticmethod
    def forward(
        ctx: Any,
        estimate: Tensor,
        target: Tensor,
        block_size: int,
        kind: str = "mse",
        eps: float = 0.1,
    ) -> Tensor:
        loss = _photometric_loss(estimate, target, block_size, kind, eps)
        ctx.save_for_backward(estimate, target)
        ctx.settings = block_size, kind, eps
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[:2]
        grads = photometric_gradients(grad_loss, *ctx.saved_tensors, *ctx.settings, *wanted)
        return *if_wanted(grads, *wanted), None, None, None


def photometric_loss(
    estimate: Tensor, target: Tensor, block_size: int, kind: str = "mse", eps: float = 0.1
) -> Tensor:
    """The mean difference of two images over the window around each pixel, summed over channels.

    Args:
        estimate: (B, C, H, W), of any floating type.
        target: the same shape and type. Both images get their gradient.
        block_size: the window's side k. It spans ``-(k // 2)`` to ``(k - 1) // 2``, and borders
            are replicated.
        kind: "mse" or "sad" for the squared or absolute difference of the pixels; "census_mse" or
            "census_sad" for that of ``0.5 * (1 + t / sqrt(t² + eps))``, t being a pixel minus the
            window's centre.
        eps: the softness of the census step, from 1e-20 to 1e20.

    Returns:
        (B, 1, H, W).

    Example:
        >>> estimate = torch.tensor([[[[0.0, 0.0, 3.0]]]])
        >>> photometric_loss(estimate, torch.zeros(1, 1, 1, 3), 3, "sad")
        tensor([[[[0., 1., 2.]]]])
    """
    return _photometric_loss(*autocast_pair(estimate, target), block_size, kind, eps)
