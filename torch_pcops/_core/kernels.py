"""Forces and watches the choice of kernels, for tests and tuning. All of it is process-wide."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator

from torch_pcops import _settings

NAMES = tuple(map(str, itertools.takewhile(bool, map(_settings.kernel_name, itertools.count()))))

_PRINTING = os.environ.get("PCOPS_PRINT_KERNELS") == "1"
_forced: list[str] = []


def _force(names: Iterable[str]) -> None:
    """Replaces the forced kernels. Within a family, the last name counts."""
    names = list(names)
    if unknown := [name for name in names if name not in NAMES]:
        raise ValueError(f"PCOPS_KERNELS must name some of {', '.join(NAMES)}; got {unknown}")
    _forced[:] = names
    _settings.free_kernels()
    for name in names:
        _settings.force_kernel(NAMES.index(name))


@contextlib.contextmanager
def forced(*names: str) -> Iterator[None]:
    """Within the body, each of these kernels takes every call of its family that it can serve."""
    before = list(_forced)
    _force([*before, *names])
    try:
        yield
    finally:
        _force(before)


@contextlib.contextmanager
def recorded() -> Iterator[list[str]]:
    """Gives a list that holds, once the body has ended, the kernels that ran in it, in order."""
    names: list[str] = []
    _settings.record_kernels()
    try:
        yield names
    finally:
        _settings.print_kernels(_PRINTING)
        names += _settings.take_record().split()


_force(os.environ.get("PCOPS_KERNELS", "").replace(",", " ").split())
_settings.print_kernels(_PRINTING)
