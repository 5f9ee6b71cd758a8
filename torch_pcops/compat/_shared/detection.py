"""What the detection drop-ins share: checks of the caller's buffers, and notes on tensors."""

from typing import Any

import torch
from torch import Tensor

from torch_pcops._core.arguments import constant
from torch_pcops._core.torch_internals import version

_NOTE = "torch_pcops_note"


def given(name: str, value: Any, *dims: str) -> Tensor:
    """A floating input outside autograd. A dimension that is named by a number must be that."""
    value = constant(name, value, *dims)
    if dims[-1].isdigit() and value.shape[-1] != int(dims[-1]):
        raise ValueError(f"{name} must have shape ({', '.join(dims)}), got {tuple(value.shape)}")
    if not value.is_floating_point():
        raise TypeError(f"{name} must be of a floating type, got {value.dtype}")
    return value


def buffer(name: str, value: Any, dtype: torch.dtype, *shape: int) -> Tensor:
    """`value` outside autograd, if it has this type and shape."""
    if not isinstance(value, Tensor) or value.dtype != dtype:
        got = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{name} must be a {dtype} tensor, got {got}")
    if value.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {tuple(value.shape)}")
    return value.detach() if value.requires_grad else value


def store(name: str, value: Any, result: Tensor, dtype: torch.dtype) -> None:
    """Copies `result` into the caller's buffer, which has its shape."""
    buffer(name, value, dtype, *result.shape).copy_(result)


def attach(carrier: Tensor, note: Any) -> None:
    """Leaves `note` on a tensor that the client will only hand back, such as to a backward pass."""
    setattr(carrier, _NOTE, (version(carrier), note))


def attached(carrier: Tensor) -> Any:
    """The note on `carrier`; or None if it has been copied or written to, and must be read."""
    written, note = getattr(carrier, _NOTE, (None, None))
    return note if note is not None and written == version(carrier) else None
