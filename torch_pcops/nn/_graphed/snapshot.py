"""Notices any change to a model that a captured graph would miss."""

from collections.abc import Iterable
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor
from torch.nn import Module


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) in (int, float, str) and type(a) is type(b) and a == b)


class Snapshot:
    """The attributes of some layers, with their parameters, buffers, children and hooks.

    A tensor's values may change. Its memory, and whether it needs a gradient, may not.
    """

    def __init__(self, layers: Iterable[Module]) -> None:
        self._tables = [vars(layer) for layer in layers]
        self._tables += [value for value in self._values() if isinstance(value, dict)]
        self._known = self._values()
        self._tensors = [value for value in self._known if isinstance(value, Tensor)]
        self._known_places = self._places()

    def holds(self) -> bool:
        now, known = self._values(), self._known
        same = len(now) == len(known) and (all(map(is_, now, known)) or all(map(_same, now, known)))
        return same and self._places() == self._known_places

    def _values(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, filter(None, self._tables))))

    def _places(self) -> list[tuple[int, bool]]:
        return [(x.data_ptr(), x.requires_grad) for x in self._tensors]
