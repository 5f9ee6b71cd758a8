"""Features on voxels and on points."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from torch import Tensor

from torch_pcops.compat.torchsparse.utils import Triple, make_ntuple

_Self = TypeVar("_Self", bound="_Movable")


class _Movable:
    """Unlike a tensor's, these methods change the object itself, and return it."""

    F: Any
    C: Any

    def _change(self: _Self, change: Callable[[Tensor], Tensor]) -> _Self:
        self.F, self.C = change(self.F), change(self.C)
        return self

    def to(self: _Self, device: Any, non_blocking: bool = True) -> _Self:
        return self._change(lambda x: x.to(device, non_blocking=non_blocking))

    def cpu(self: _Self) -> _Self:
        return self._change(lambda x: x.cpu())

    def cuda(self: _Self) -> _Self:
        return self._change(lambda x: x.cuda())

    def detach(self: _Self) -> _Self:
        # Maps are matched to coordinates by identity, which detaching would lose.
        return self._change(lambda x: x.detach() if x.is_floating_point() else x)


def _short_for(name: str, convert: Callable[[Any], Any] = lambda value: value) -> Any:
    return property(
        lambda self: getattr(self, name), lambda self, value: setattr(self, name, convert(value))
    )


class _OnVoxels(_Movable):
    """What the sparse tensors of 1.4 and 2.1 have in common, for the layers that serve both."""

    feats: Any
    coords: Any
    stride: tuple[int, ...]
    # The column of `coords` that holds the batch index.
    batch_column: ClassVar[int]

    F = _short_for("feats")
    C = _short_for("coords")
    s = _short_for("stride", lambda stride: make_ntuple(stride, 3))

    def _derived(self, feats: Tensor) -> Any:
        """A tensor of other features, on the same voxels and with the same caches."""
        raise NotImplementedError

    def __add__(self, other: "_OnVoxels") -> Any:
        return self._derived(self.feats + other.feats)


class SparseTensor(_OnVoxels):
    """(N, C) `feats` on (N, 4) `coords`, whose x, y and z are multiples of `stride`.

    A data set may hold NumPy arrays and (N, 3) coordinates here, for `sparse_collate` to finish.
    `cmaps` (stride -> coordinates) and `kmaps` are caches that derived tensors share.
    """

    batch_column = 3

    def __init__(self, feats: Any, coords: Any, stride: Triple = 1) -> None:
        self.feats = feats
        self.coords = coords
        self.stride = make_ntuple(stride, 3)
        self.cmaps: dict[tuple[int, ...], Tensor] = {}
        self.kmaps: dict[tuple[Any, ...], Any] = {}

    def _derived(self, feats: Tensor) -> "SparseTensor":
        derived = object.__new__(SparseTensor)
        derived.feats, derived.coords, derived.stride = feats, self.coords, self.stride
        derived.cmaps, derived.kmaps = self.cmaps, self.kmaps
        return derived


class PointTensor(_Movable):
    """Features `F` on floating coordinates `C`, with dicts in which models cache their lookups."""

    def __init__(
        self,
        feats: Any,
        coords: Any,
        idx_query: dict[Any, Tensor] | None = None,
        weights: dict[Any, Tensor] | None = None,
    ) -> None:
        self.F = feats
        self.C = coords
        self.idx_query = {} if idx_query is None else idx_query
        self.weights = {} if weights is None else weights
        self.additional_features: dict[str, dict[Any, Tensor]] = {"idx_query": {}, "counts": {}}

    def __add__(self, other: "PointTensor") -> "PointTensor":
        total = PointTensor(self.F + other.F, self.C, self.idx_query, self.weights)
        total.additional_features = self.additional_features
        return total
