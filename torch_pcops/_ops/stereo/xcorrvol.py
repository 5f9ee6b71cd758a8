"""The cost volume of zero-mean normalised correlation."""

from typing import Any

from torch import Tensor
from torch.autograd import Function

from torch_pcops._core.arguments import contiguous, integer
from torch_pcops._core.operator import operator, raw
from torch_pcops._ops.stereo.image_pair import as_tensors, autocast_pair, if_wanted, new_gradients

_fill_volume = raw("xcorrvol")
_fill_gradients = raw("xcorrvol_backward")

_MAX_BLOCK = 255
_MAX_DISPS = 2**22


def _batch_of(left: Tensor) -> tuple[str, ...]:
    return () if isinstance(left, Tensor) and left.dim() == 3 else ("B",)


@operator("xcorrvol(Tensor left, Tensor right, SymInt n_disps, int block_size) -> Tensor")
def _xcorrvol(left: Tensor, right: Tensor, n_disps: int, block_size: int) -> Tensor:
    batch = _batch_of(left)
    left, right = (
        contiguous("left", left, *batch, "C", "H", "W"),
        contiguous("right", right, *batch, "C", "H", "W"),
    )
    *b, _, h, w = left.shape
    block_size = integer("block_size", block_size, 1, _MAX_BLOCK)
    volume = left.new_empty(*b, integer("n_disps", n_disps, 1, _MAX_DISPS), h, w)
    _fill_volume(left, right, block_size, volume)
    return volume


@operator(
    "xcorrvol_backward(Tensor grad_volume, Tensor left, Tensor right, int block_size, "
    "bool to_left, bool to_right) -> (Tensor, Tensor)"
)
def _xcorrvol_backward(
    grad_volume: Tensor, left: Tensor, right: Tensor, block_size: int, to_left: bool, to_right: bool
) -> tuple[Tensor, Tensor]:
    left, right = left.contiguous(), right.contiguous()
    grads = new_gradients(left, to_left, to_right)
    _fill_gradients(grad_volume.contiguous(), left, right, block_size, *grads)
    return as_tensors(left, *grads)


@_xcorrvol.gradient
class XCorrVolFunction(Function):
    """:func:`xcorrvol` as ``apply(left, right, n_disps, block_size)``."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, n_disps: int, block_size: int) -> Tensor:
        volume = _xcorrvol(left, right, n_disps, block_size)
        ctx.save_for_backward(left, right)
        ctx.block_size = int(block_size)
        return volume

    @staticmethod
    def backward(ctx: Any, grad_volume: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[:2]
        grads = _xcorrvol_backward(grad_volume, *ctx.saved_tensors, ctx.block_size, *wanted)
        return *if_wanted(grads, *wanted), None, None


def xcorrvol(left: Tensor, right: Tensor, n_disps: int, block_size: int) -> Tensor:
    """Correlates each window of `left` with the windows of `right` at every disparity.

    The score at disparity d is ``dot / (sqrt(s0 * s1) + 1e-8)``, summed over channels, where dot,
    s0 and s1 are the sums of products of the mean-free windows of `left` at x and of `right` at
    x - d. Borders are replicated. A pair with an exactly flat window scores 0 and has no gradient.

    Args:
        left: (C, H, W) or (B, C, H, W), of any floating type.
        right: the same shape and type. Both images get their gradient.
        n_disps: the number of disparities, which run from 0.
        block_size: the window's side k, up to 255. It spans ``-(k // 2)`` to ``(k - 1) // 2``.

    Returns:
        (n_disps, H, W) or (B, n_disps, H, W), from -C to C.

    Example:
        >>> right = torch.rand(1, 8, 16)
        >>> xcorrvol(right.roll(2, -1), right, 4, 3).argmax(0)[4, 6:10]
        tensor([2, 2, 2, 2])
    """
    return _xcorrvol(*autocast_pair(left, right), n_disps, block_size)
