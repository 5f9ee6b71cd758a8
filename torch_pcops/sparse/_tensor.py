"""The sparse tensor."""

import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_pcops._core.arguments import tensor
from torch_pcops._core.torch_internals import register_container
from torch_pcops.sparse._coords import as_coords
from torch_pcops.sparse._dense import to_volume
from torch_pcops.sparse._geometry import IntOrTriple, per_axis
from torch_pcops.sparse._levels import Level, MapCache, Stride
from torch_pcops.sparse._map import KernelMap
from torch_pcops.sparse._stored import pack, unpack


def positive_triple(name: str, value: Any) -> Stride:
    """One positive number or three, as three. Whole numbers come out as integers."""
    if type(value) is int and value > 0:
        return value, value, value
    checked: list[float] = []
    for given in per_axis(name, value):
        if isinstance(given, bool) or not isinstance(given, (int, float, numbers.Real)):
            raise TypeError(f"{name} must be one number or three, got {type(given).__name__}")
        x: Any = given
        if not 0 < x < math.inf:
            raise ValueError(f"{name} must be positive and finite, got {x}")
        checked.append(int(x) if x == int(x) else float(x))
    return checked[0], checked[1], checked[2]


class SparseTensor:
    """Features on a set of voxels, for a batch of clouds.

    Tensors derived from one another share a cache of kernel maps, which never changes a result.
    The cache travels with the tensor through :meth:`to`, pickling and ``torch.export``. It notices
    writes to `coords` as autograd does: not through ``.data`` or NumPy, nor to an inference tensor.

    Args:
        feats: (N, C).
        coords: (N, 4) int32 (batch, x, y, z) in units of `stride`; int64 is converted. Voxels must
            be distinct, with 0 <= batch < 2^30 and -2^30 <= x, y, z < 2^30. The first layer that
            builds a map raises ValueError otherwise.
        stride: the size of a voxel in those of the finest grid, for all axes or for each.

    Example:
        >>> x = SparseTensor(torch.ones(2, 3), torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]]))
        >>> x + x
        SparseTensor(voxels=2, channels=3, stride=(1, 1, 1), dtype=torch.float32, device='cpu')
    """

    def __init__(self, feats: Tensor, coords: Tensor, stride: float | Sequence[float] = 1) -> None:
        self._level = Level(as_coords("coords", coords), positive_triple("stride", stride))
        self._maps: MapCache = {}
        self.feats = self._checked(feats)

    @property
    def coords(self) -> Tensor:
        return self._level.coords

    @property
    def stride(self) -> Stride:
        return self._level.stride

    @property
    def device(self) -> torch.device:
        return self.feats.device

    @property
    def dtype(self) -> torch.dtype:
        return self.feats.dtype

    def with_feats(self, feats: Tensor) -> "SparseTensor":
        """Other (N, C) features on the same voxels, sharing the maps."""
        return self._on(self._level, self._checked(feats))

    def to(self, *args: Any, **kwargs: Any) -> "SparseTensor":
        """As ``Tensor.to`` for the features. Coordinates and maps follow them to their device."""
        feats = self.feats.to(*args, **kwargs)
        if feats.device == self.coords.device:
            return self._on(self._level, feats)
        non_blocking = kwargs.get("non_blocking", False)
        return self._moved(feats, lambda part: part.to(feats.device, non_blocking=non_blocking))

    def cpu(self) -> "SparseTensor":
        return self.to("cpu")

    def cuda(self, device: int | None = None, non_blocking: bool = False) -> "SparseTensor":
        return self.to(
            "cuda" if device is None else torch.device("cuda", device), non_blocking=non_blocking
        )

    def detach(self) -> "SparseTensor":
        return self._on(self._level, self.feats.detach())

    def pin_memory(self) -> "SparseTensor":
        """This tensor in page-locked memory. A DataLoader with ``pin_memory=True`` calls it."""
        return self._moved(self.feats.pin_memory(), lambda part: part.pin_memory())

    def dense(
        self,
        shape: IntOrTriple | None = None,
        *,
        origin: IntOrTriple = 0,
        batch_size: int | None = None,
    ) -> Tensor:
        """The (B, C, X, Y, Z) volume of a box, 0 where there is no voxel. Differentiable.

        Args:
            shape: (X, Y, Z), which crops. By default the box holds every voxel, and one below
                `origin` is an error.
            origin: the coordinates of the box's first voxel.
            batch_size: B, by default the largest batch index + 1. With both this and `shape`
                given, the call does not synchronise.
        """
        return to_volume(self._checked(self.feats), self.coords, shape, origin, batch_size)

    def __add__(self, other: "SparseTensor") -> "SparseTensor":
        """The sum of two tensors with the same voxels, in the same order."""
        if not isinstance(other, SparseTensor):
            return NotImplemented
        require_same_voxels("the second term", self, other)
        if self.feats.shape[1] != other.feats.shape[1]:
            raise ValueError(
                f"the second term must have {self.feats.shape[1]} channels like the first, "
                f"got {other.feats.shape[1]}"
            )
        return self._on(self._level, self.feats + other.feats)

    def __repr__(self) -> str:
        if not isinstance(self.feats, Tensor):
            return super().__repr__()
        return (
            f"SparseTensor(voxels={self.feats.shape[0]}, channels={self.feats.shape[1]}, "
            f"stride={self.stride}, dtype={self.dtype}, device='{self.device}')"
        )

    def __getstate__(self) -> dict[str, Any]:
        coords, maps, layout = pack(self._level, self._maps)
        return {"feats": self.feats, "coords": coords, "maps": maps, "layout": layout}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.feats = state["feats"]
        self._level, self._maps = unpack(state["coords"], state["maps"], state["layout"])

    def _on(self, level: Level, feats: Tensor) -> "SparseTensor":
        """A derived tensor, unchecked."""
        derived = object.__new__(SparseTensor)
        derived.feats, derived._level, derived._maps = feats, level, self._maps
        return derived

    def _checked(self, feats: Any) -> Tensor:
        coords = self._level.coords
        if tensor("feats", feats, "N", "C").shape[0] != coords.shape[0]:
            raise ValueError(
                f"feats must have {coords.shape[0]} rows like coords, got {feats.shape[0]}"
            )
        if feats.device != coords.device:
            raise ValueError(f"feats must be on {coords.device} like coords, got {feats.device}")
        return feats

    def _moved(self, feats: Tensor, move: Callable[[Any], Any]) -> "SparseTensor":
        coords, maps, layout = pack(self._level, self._maps)
        return _unflatten((feats, list(map(move, coords)), list(map(move, maps))), layout)

    # An exported program checks its inputs by reading the pytree's keys as attributes.
    @property
    def _all_coords(self) -> list[Tensor]:
        return pack(self._level, self._maps)[0]

    @property
    def _all_maps(self) -> list[KernelMap]:
        return pack(self._level, self._maps)[1]


def require_sparse(name: str, value: Any) -> None:
    if not isinstance(value, SparseTensor):
        raise TypeError(f"{name} must be a SparseTensor, got {type(value).__name__}")


def require_same_voxels(name: str, x: SparseTensor, other: Any) -> None:
    """Raises unless `other`, called `name`, lies on the voxels of `x`."""
    require_sparse(name, other)
    if other._level is x._level:
        return
    if other.stride != x.stride:
        raise ValueError(f"{name} must have stride {x.stride}, got {other.stride}")
    if other.coords is not x.coords and not torch.equal(other.coords, x.coords):
        raise ValueError(f"{name} must have the same voxels, in the same order")


def _flatten(x: SparseTensor) -> tuple[dict[str, Any], str]:
    coords, maps, layout = pack(x._level, x._maps)
    return {"feats": x.feats, "_all_coords": coords, "_all_maps": maps}, layout


def _unflatten(parts: Iterable[Any], layout: str) -> SparseTensor:
    # Leaves need not be tensors here, so nothing is checked.
    x = object.__new__(SparseTensor)
    x.feats, coords, maps = parts
    x._level, x._maps = unpack(coords, maps, layout)
    return x


SparseTensor.__module__ = "torch_pcops.sparse"
torch.serialization.add_safe_globals([SparseTensor])
register_container(SparseTensor, "torch_pcops.sparse.SparseTensor", _flatten, _unflatten)
