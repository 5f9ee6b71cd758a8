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


def if_wanted(
    gradients: tuple[Tensor, Tensor], first: bool, second: bool
) -> tuple[Tensor | None, Tensor | None]:
    return gradients[0] if first else None, gradients[1] if second else None


def new_gradients(image: Tensor, first: bool, second: bool) -> tuple[Tensor | None, Tensor | None]:
    return torch.empty_like(image) if first else None, torch.empty_like(image) if second else None


def as_tensors(image: Tensor, first: Tensor | None, second: Tensor | None) -> tuple[Tensor, Tensor]:
    """An operator returns tensors only, so a gradient that is not wanted has no elements."""
    return (
        image.new_empty(0) if first is None else first,
        image.new_empty(0) if second is None else second,
    )
