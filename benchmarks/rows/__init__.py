"""The benchmark table. A module in this folder offers ``rows(device) -> Iterable[Row]``."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch

Call = Callable[[], Any]


def _same(ours: Any, theirs: Any) -> None:
    torch.testing.assert_close(ours, theirs, check_dtype=False, check_device=False)


@dataclass
class Contest:
    """The calls of one row, with their inputs ready. A peer's result is in our form."""

    ours: Call
    peers: dict[str, Call] = field(default_factory=dict)
    # Raises AssertionError if a peer's result is not ours.
    agree: Callable[[Any, Any], None] = _same
    # The least traffic and matrix work that the op needs, which give its floor.
    bytes: int = 0
    flops: int = 0


@dataclass(frozen=True)
class Row:
    name: str
    prepare: Callable[[], Contest]
    # Milliseconds to reach on an H100.
    target: float | None = None
    # Also time our call replayed from a CUDA graph, which leaves out the host.
    graph: bool = True
    # Sweeps and scaling checks, which run only with --extra.
    extra: bool = False
    # Take the GPU's share from the profiler instead, for a call that cannot be captured.
    profile: bool = False


def installed(name: str) -> ModuleType | None:
    """A peer's module, or None if it is absent or does not load."""
    try:
        return importlib.import_module(name)
    except (ImportError, OSError):
        return None


def all_rows(device: torch.device) -> Iterator[Row]:
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            yield from importlib.import_module(f"{__name__}.{module.name}").rows(device)
