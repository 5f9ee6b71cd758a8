"""What the operators on two images share."""

import torch
from torch import Tensor


def autocast_pair(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Under autocast, a network's half-precision image meets a float32 one in the wider type."""
    if (
        isinstance(first, Tensor)
        and isinstance(second, Tensor)
        and first.dtype != second.dtype
        and first.is_floating_point()
        and second.is_floating_point()
        and torch.is_autocast_enabled("cuda" if first.is_cuda else "cpu")
    ):
        wider = torch.promote_types(first.dtype, second.dtype)
        return first.to(wider), second.to(wider)
    return first, second


def empty_gradient(image: Tensor, wanted: bool) -> Tensor:
    """An operator returns tensors only, so a gradient that is not wanted has no elements."""
    return torch.empty_like(image) if wanted else image.new_empty(0)


def if_wanted(
    gradients: tuple[Tensor, Tensor], first: bool, second: bool
) -> tuple[Tensor | None, Tensor | None]:
    return gradients[0] if first else None, gradients[1] if second else None
