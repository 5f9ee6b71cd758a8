"""When a cached value may be used again, in eager code and under ``torch.compile``.

A value is no longer trusted once a GPU has raised a fault, which may have been its own. One that a
compiled graph made serves only that graph, whose outputs a CUDA graph may overwrite.
"""

from typing import Generic, TypeVar

from torch.compiler import is_dynamo_compiling

from torch_pcops._core.operator import fault_count
from torch_pcops._core.torch_internals import traced_is_current

_Value = TypeVar("_Value")


class Kept(Generic[_Value]):
    def __init__(self, value: _Value) -> None:
        self.value = value
        self.faults = None if is_dynamo_compiling() else fault_count()

    @property
    def current(self) -> bool:
        return self.faults == fault_count()


def kept_value(kept: Kept[_Value] | None) -> _Value | None:
    """The value, if there is one and it may be used."""
    if kept is None:
        return None
    usable = traced_is_current(kept) if is_dynamo_compiling() else kept.current
    return kept.value if usable else None
