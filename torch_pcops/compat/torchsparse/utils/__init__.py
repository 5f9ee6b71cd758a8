"""Helpers for arguments and data sets."""

from collections.abc import Sequence
from numbers import Integral

from torch import Tensor

from torch_pcops._core.arguments import integer

Triple = int | Sequence[int] | Tensor


def make_ntuple(x: Triple, ndim: int) -> tuple[int, ...]:
    """`x` as a tuple of `ndim` entries. One integer is repeated."""
    if isinstance(x, Tensor):
        x = x.flatten().tolist()
    if isinstance(x, tuple | list) and len(x) == ndim:
        return tuple(x)
    if isinstance(x, int | Integral):
        return (int(x),) * ndim
    raise ValueError(f"expected one integer or {ndim} of them, got {x!r}")


def _positive(name: str, value: Triple) -> tuple[int, int, int]:
    if type(value) is int:
        return (integer(name, value, 1, 2**30),) * 3
    x, y, z = make_ntuple(value, 3)
    return integer(name, x, 1, 2**30), integer(name, y, 1, 2**30), integer(name, z, 1, 2**30)
