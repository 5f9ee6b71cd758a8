"""The sparse tensor."""

import math
import numbers
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torch_pcops._core.arguments import tensor
from torch_pcops._core.torch_internals import register_container
from torch_pcops._ops.rows.gather import gather_rows
from torch_pcops.sparse._coords import as_coords, check_inside
from torch_pcops.sparse._dense import to_volume
from torch_pcops.sparse._geometry import IntOrTriple, Triple, constant_triple, per_axis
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
        shape: (X, Y, Z), which bounds the grid. Voxels must lie within it, from 0, and layers drop
            the outputs that a dense layer would not have.

    Example:
        >>> x = SparseTensor(torch.ones(2, 3), torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]]))
        >>> x + x
        SparseTensor(voxels=2, channels=3, stride=(1, 1, 1), dtype=torch.float32, device='cpu')
    """

    def __init__(
        self,
        feats: Tensor,
        coords: Tensor,
        stride: float | Sequence[float] = 1,
        *,
        shape: IntOrTriple | None = None,
    ) -> None:
        grid = None if shape is None else constant_triple("shape", shape, 1, 2**30)
        self._level = Level(
            as_coords("coords", coords), positive_triple("stride", stride), shape=grid
        )
        self._maps: MapCache = {}
        self.feats = self._checked(feats)
        if grid is not None:
            check_inside(self.coords, grid)

    @property
    def coords(self) -> Tensor:
        return self._level.coords

    @property
    def stride(self) -> Stride:
        return self._level.stride

    @property
    def shape(self) -> Triple | None:
        """The grid's (X, Y, Z), or None if it is unbounded."""
        return self._level.shape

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

    def half(self) -> "SparseTensor":
        return self._on(self._level, self.feats.half())

    def bfloat16(self) -> "SparseTensor":
        return self._on(self._level, self.feats.bfloat16())

    def double(self) -> "SparseTensor":
        return self._on(self._level, self.feats.double())

    def clone(self) -> "SparseTensor":
        return self._on(self._level, self.feats.clone())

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
            shape: (X, Y, Z), which crops. By default the box is this tensor's grid, or else
                holds every voxel, and one below `origin` is an error.
            origin: the coordinates of the box's first voxel.
            batch_size: B, by default :meth:`count_clouds`. Too few is an error. Given this and a
                shape, the call does not synchronise.
        """
        return to_volume(self._checked(self.feats), self._level, shape, origin, batch_size)

    def count_clouds(self) -> int:
        """The clouds of the batch, with those that are empty or have become so. Synchronises."""
        return self._level.count_clouds()

    def unbind(self) -> list["SparseTensor"]:
        """Each cloud alone, at batch index 0: the inverse of :func:`collate`. Synchronises."""
        clouds, (batch, order) = self.count_clouds(), self.coords[:, 0].sort(stable=True)
        sizes = batch.bincount(minlength=clouds).tolist()
        coords, feats = (
            gather_rows(self.coords, order),
            gather_rows(self._checked(self.feats), order),
        )
        coords[:, 0] = 0
        parts = zip(feats.split(sizes), coords.split(sizes), strict=True) if sizes else ()
        return [on_level(Level(c.clone(), self.stride, shape=self.shape), f) for f, c in parts]

    def __len__(self) -> int:
        """The number of voxels."""
        return self.coords.shape[0]

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, mask: Tensor) -> "SparseTensor":
        """The voxels where the (N,) bool `mask` holds, in their order. Synchronises.

        A transposed layer still returns from them to the voxels that this tensor came down from.
        """
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
            got = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
            raise TypeError(f"mask must be a bool tensor, got {got}: unbind() gives the clouds")
        feats = self._checked(self.feats)
        if mask.shape != feats.shape[:1] or mask.device != feats.device:
            raise ValueError(
                f"mask must have shape ({feats.shape[0]},) on {feats.device}, "
                f"got {tuple(mask.shape)} on {mask.device}"
            )
        rows = mask.nonzero()[:, 0]
        pruned = self._replaced(gather_rows(self.coords, rows), gather_rows(feats, rows), "[]")
        if self._level.batch_size is None and not is_compiling():
            pruned._level.batch_size = self.count_clouds()
        return pruned

    def __add__(self, other: Any) -> "SparseTensor":
        """With a number, a tensor that broadcasts to (N, C), or one on the same voxels in order."""
        return self._combined(other, operator.add)

    def __radd__(self, other: Any) -> "SparseTensor":
        return self._combined(other, operator.add)

    def __sub__(self, other: Any) -> "SparseTensor":
        return self._combined(other, operator.sub)

    def __rsub__(self, other: Any) -> "SparseTensor":
        return self._combined(other, lambda feats, term: term - feats)

    def __mul__(self, other: Any) -> "SparseTensor":
        return self._combined(other, operator.mul)

    def __rmul__(self, other: Any) -> "SparseTensor":
        return self._combined(other, operator.mul)

    def __truediv__(self, other: Any) -> "SparseTensor":
        return self._combined(other, operator.truediv)

    def __rtruediv__(self, other: Any) -> "SparseTensor":
        return self._combined(other, lambda feats, term: term / feats)

    def __neg__(self) -> "SparseTensor":
        return self._on(self._level, -self.feats)

    # NumPy would otherwise take this for a sequence, and never call the methods above.
    __array_ufunc__ = None

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"{getattr(function, '__name__', function)} takes a dense tensor, got a SparseTensor: "
            "use a layer of torch_pcops.nn such as SparseReLU or SparsePointwise(module), "
            "or x.with_feats(function(x.feats))"
        )

    def __repr__(self) -> str:
        if not isinstance(self.feats, Tensor):
            return super().__repr__()
        grid = "" if self.shape is None else f"shape={self.shape}, "
        return (
            f"SparseTensor(voxels={self.feats.shape[0]}, channels={self.feats.shape[1]}, "
            f"stride={self.stride}, {grid}dtype={self.dtype}, device='{self.device}')"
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

    def _replaced(self, coords: Tensor, feats: Tensor, step: str) -> "SparseTensor":
        """Other voxels in the place of these. Its cache is a copy, so that branches share only the
        maps from before they parted.
        """
        derived = self._on(self._level.successor(coords, step), feats)
        derived._maps = dict(self._maps)
        return derived

    def _combined(self, other: Any, combine: Callable[[Tensor, Any], Tensor]) -> "SparseTensor":
        feats = self.feats
        if isinstance(other, SparseTensor):
            require_same_voxels("the second term", self, other)
            other = other.feats
            # A single channel may scale all the others, but in a sum it is more likely a mistake.
            scales = combine in (operator.mul, operator.truediv) and 1 in (
                feats.shape[1],
                other.shape[1],
            )
            if feats.shape[1] != other.shape[1] and not scales:
                raise ValueError(
                    f"the second term must have {feats.shape[1]} channels like the first, "
                    f"got {other.shape[1]}"
                )
        elif isinstance(other, Tensor):
            pairs = zip(reversed(other.shape), reversed(feats.shape), strict=False)
            if other.dim() > 2 or any(size != 1 and size != own for size, own in pairs):
                raise ValueError(
                    f"a dense term must broadcast to the features' {tuple(feats.shape)}, got "
                    f"{tuple(other.shape)}: index one row for each cloud by x.coords[:, 0]"
                )
        elif not isinstance(other, (int, float, numbers.Number)):
            return NotImplemented
        return self._on(self._level, combine(feats, other))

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

    # Last, since it hides the type of that name from the annotations below it.
    def float(self) -> "SparseTensor":
        return self._on(self._level, self.feats.float())


def on_level(level: Level, feats: Tensor) -> SparseTensor:
    """A tensor with an empty cache, unchecked."""
    x = object.__new__(SparseTensor)
    x.feats, x._level, x._maps = feats, level, {}
    return x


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
