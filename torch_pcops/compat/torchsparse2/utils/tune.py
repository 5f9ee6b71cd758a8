"""The original's search for its best kernels."""

from typing import Any

from torch.nn import Module


def tune(model: Module, data_loader: Any, *args: Any, **kwargs: Any) -> None:
    """Has nothing to do: the engine chooses each call's kernel from its shape."""
