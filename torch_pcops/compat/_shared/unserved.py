"""Stand-ins for the functions that a served module has and we do not compute."""

from collections.abc import Callable
from typing import Any, NoReturn


def unserved(name: str) -> Callable[..., NoReturn]:
    """A function that can be imported, and raises under its full `name` when it is called."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"{name} is not implemented in torch_pcops")

    refuse.__name__ = refuse.__qualname__ = name.rpartition(".")[2]
    return refuse
