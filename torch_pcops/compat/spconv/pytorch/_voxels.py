"""What is known about a tensor's indices, for as long as they stay as they were."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_pcops._core.arguments import tensor
from torch_pcops._core.operator import fault_count
from torch_pcops._core.torch_internals import version
from torch_pcops.compat._shared.sparse_rows import stamp
from torch_pcops.sparse._engine import KernelMap


class Voxels:
    """Tensors on the same indices share one of these.

    Attributes:
        coords: the indices as the engine takes them, with zeros for any missing axes.
        distinct: whether they are known not to repeat, as when a layer made them.
        maps: the submanifold maps, by their geometry's key.
        later: that layer's geometry and output shape, and how many voxels it would make from
            these, from those, and so on.
    """

    def __init__(self, indices: Tensor, coords: Tensor | None = None) -> None:
        self.indices, self.stamp, self.distinct = indices, stamp(indices), coords is not None
        self.coords = _as_coords(indices) if coords is None else coords
        self.maps: dict[str, KernelMap] = {}
        self.later: tuple[Any, Sequence[int]] = None, ()

    def hold(self, indices: Tensor) -> bool:
        """Whether these are the same indices, as far as can be seen."""
        if indices is not self.indices:
            return False
        return self.stamp is None or self.stamp == (version(indices), fault_count())

    def __reduce__(self) -> tuple[Any, ...]:
        """A tensor's version does not survive a copy, so nothing that relies on it may."""
        return Voxels, (self.indices,)


def _as_coords(indices: Tensor) -> Tensor:
    if indices.dtype is not torch.int32:
        raise TypeError(f"indices must be int32, got {indices.dtype}")
    missing = 4 - tensor("indices", indices, "N", "1 + ndim").shape[1]
    if not 0 <= missing < 3:
        raise ValueError(f"indices must have 2 to 4 columns, got {tuple(indices.shape)}")
    return torch.nn.functional.pad(indices, (0, missing)) if missing else indices.contiguous()
