"""Takes the tensors out of a model's nested arguments or results, and puts others back."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from torch import Tensor

from torch_pcops.sparse._tensor import SparseTensor

Leaf = Tensor | SparseTensor

_CONSTANTS = type(None), bool, int, float, str


def _form(value: Any, leaves: list[Any]) -> Any:
    kind = type(value)
    if kind in _CONSTANTS:
        return kind, value
    if isinstance(value, dict):
        return kind, tuple((key, _form(part, leaves)) for key, part in value.items())
    if isinstance(value, (tuple, list)):
        return kind, tuple(_form(part, leaves) for part in value)
    leaves.append(value)
    return None


def flatten(value: Any) -> tuple[Hashable, list[Any]]:
    """The form of `value`, and its leaves: all that is neither a container nor a constant."""
    leaves: list[Any] = []
    return _form(value, leaves), leaves


def _fill(form: Any, leaves: Iterator[Any]) -> Any:
    if form is None:
        return next(leaves)
    kind, parts = form
    if kind in _CONSTANTS:
        return parts
    if issubclass(kind, dict):
        return kind({key: _fill(part, leaves) for key, part in parts})
    values = [_fill(part, leaves) for part in parts]
    return kind(*values) if hasattr(kind, "_fields") else kind(values)


def unflatten(form: Hashable, leaves: Iterable[Any]) -> Any:
    return _fill(form, iter(leaves))


def dense_part(leaf: Leaf) -> Tensor:
    return leaf.feats if isinstance(leaf, SparseTensor) else leaf


def require_tensors(what: str, leaves: list[Any]) -> None:
    for leaf in leaves:
        if not isinstance(leaf, Leaf):
            raise TypeError(
                f"graphed: {what} must be tensors, SparseTensors, numbers, strings, or tuples, "
                f"lists and dicts of those, got {type(leaf).__name__}"
            )
