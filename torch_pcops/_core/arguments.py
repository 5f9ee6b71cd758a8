"""The checks that must pass before an output can be allocated. The binding makes all the others."""

import operator
from numbers import Real
from typing import Any

import torch
from torch import Tensor

_HALVES = (torch.float16, torch.bfloat16)


def tensor(name: str, value: Any, *dims: str) -> Tensor:
    """`value`, if it is a tensor with one dimension for each name in `dims`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dim() != len(dims):
        raise ValueError(f"{name} must have shape ({', '.join(dims)}), got {tuple(value.shape)}")
    return value


def contiguous(name: str, value: Any, *dims: str) -> Tensor:
    """As `tensor`, and contiguous."""
    if not isinstance(value, Tensor) or value.dim() != len(dims):
        tensor(name, value, *dims)
    if value.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got {value.layout}")
    return value.contiguous()


def coordinates(name: str, value: Any, *dims: str) -> Tensor:
    """As `contiguous`, and no narrower than float32."""
    value = contiguous(name, value, *dims)
    return value.float() if value.dtype in _HALVES else value


def optional_contiguous(name: str, value: Any, *dims: str) -> Tensor | None:
    return None if value is None else contiguous(name, value, *dims)


def constant(name: str, value: Any, *dims: str) -> Tensor:
    """`value` outside autograd, for an input to which an op gives no gradient."""
    return value.detach() if tensor(name, value, *dims).requires_grad else value


def integer(name: str, value: Any, low: int = 0, high: int = 2**31 - 1) -> int:
    """`value` as an integer from `low` to `high`. A symbolic size stays symbolic."""
    if type(value) is not int and not isinstance(value, torch.SymInt):
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
        if isinstance(value, Tensor) and (value.numel() != 1 or value.is_floating_point()):
            got = f"a {value.dtype} tensor of shape {tuple(value.shape)}"
            raise TypeError(f"{name} must be one integer, got {got}")
        value = operator.index(value)
    # An upper bound on a symbolic size would narrow the range that an exported program accepts.
    if value < low or (type(value) is int and value > high):
        raise ValueError(f"{name} must be from {low} to {high}, got {value}")
    return value


def number(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if isinstance(value, bool) or not isinstance(value, (Real, torch.SymFloat, torch.SymInt)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    return float(value)
