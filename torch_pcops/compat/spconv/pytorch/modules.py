"""The sequential container, and the layers without a window."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from torch_pcops._core.torch_internals import is_watched
from torch_pcops.compat._shared.norms import normalize, synchronize_as
from torch_pcops.compat.spconv.pytorch.core import SparseConvTensor

__all__ = [
    "Identity",
    "RemoveGrid",
    "SparseBatchNorm",
    "SparseIdentity",
    "SparseModule",
    "SparseReLU",
    "SparseSequential",
    "ToDense",
    "assign_name_for_sparse_modules",
]


class SparseModule(nn.Module):
    """A module to which :class:`SparseSequential` hands the whole sparse tensor."""

    _sparse_unique_name = ""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name


def _on_features(function: Callable[[Tensor], Tensor], x: Any) -> Any:
    if isinstance(x, SparseConvTensor):
        return x.replace_feature(function(x.features))
    return function(x)


class SparseBatchNorm(nn.BatchNorm1d):
    def forward(self, input: Any) -> Any:
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(normalize(self, input.features))
        return super().forward(input)


class SparseSyncBatchNorm(nn.SyncBatchNorm):
    def forward(self, input: Any) -> Any:
        return _on_features(super().forward, input)


synchronize_as(SparseBatchNorm, SparseSyncBatchNorm)


class SparseReLU(nn.ReLU):
    def forward(self, input: Any) -> Any:
        return _on_features(super().forward, input)


class SparseIdentity(nn.Identity):
    def forward(self, input: Any) -> Any:
        return _on_features(super().forward, input)


class Identity(nn.Module):
    def forward(self, input: Any) -> Any:
        return input

    def input_spatial_size(self, out_size: Any) -> Any:
        return out_size


_SPARSE = SparseModule, SparseBatchNorm, SparseReLU
_NORMS, _RELUS = (nn.BatchNorm1d, SparseBatchNorm), (nn.ReLU, SparseReLU)


def _joins(layer: Any, norm: nn.BatchNorm1d, x: SparseConvTensor) -> bool:
    """Whether `layer` is a convolution that can do the work of `norm` in the same call."""
    joins = getattr(type(layer), "_joins", None)
    return joins is not None and joins(layer, norm, x)


def is_spconv_module(module: Any) -> bool:
    return isinstance(module, _SPARSE)


def is_sparse_conv(module: Any) -> bool:
    from torch_pcops.compat.spconv.pytorch.conv import SparseConvolution  # which imports this file

    return isinstance(module, SparseConvolution)


def assign_name_for_sparse_modules(module: nn.Module) -> None:
    for name, child in module.named_modules():
        if isinstance(child, SparseModule):
            child._sparse_unique_name = name  # noqa: SLF001


class SparseSequential(SparseModule):
    """Modules, an OrderedDict of them, or keywords. A plain module gets the features alone, and
    is skipped when there are none.

    A plain ``BatchNorm1d``, with the ``ReLU`` after it, runs on the fused kernels unless it has
    hooks.
    """

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        named = len(args) == 1 and isinstance(args[0], OrderedDict)
        for name, module in args[0].items() if named else enumerate(args):
            self.add_module(str(name), module)
        for name, module in kwargs.items():
            if name in self._modules:
                raise ValueError(f"the name {name!r} is given twice")
            self.add_module(name, module)

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __getitem__(self, idx: int) -> Any:
        if not -len(self) <= idx < len(self):
            raise IndexError(f"index {idx} is out of range for {len(self)} modules")
        return list(self)[idx]

    def add(self, module: nn.Module, name: str | None = None) -> None:
        if name is None and (name := str(len(self))) in self._modules:
            raise KeyError(f"the name {name!r} is taken")
        self.add_module(str(name), module)

    def forward(self, input: Any) -> Any:
        layers: list[Any] = [*self._modules.values(), None]
        place, end = 0, len(layers) - 1
        while place < end:
            layer, place = layers[place], place + 1
            if not isinstance(input, SparseConvTensor):
                input = layer(input)
            elif type(norm := layers[place]) in _NORMS and _joins(layer, norm, input):
                relu = type(layers[place + 1]) in _RELUS and not is_watched(layers[place + 1])
                input, place = layer._normalized(input, norm, relu), place + 1 + relu
            elif type(layer) in _NORMS and input._features.dim() == 2 and not is_watched(layer):
                relu = type(layers[place]) in _RELUS and not is_watched(layers[place])
                if input.indices.shape[0]:
                    input = input.replace_feature(normalize(layer, input._features, relu))
                place += relu
            elif isinstance(layer, _SPARSE):
                input = layer(input)
            elif input.indices.shape[0]:
                input = input.replace_feature(layer(input._features))
        return input


class ToDense(SparseModule):
    def forward(self, x: SparseConvTensor) -> Tensor:
        return x.dense()


class RemoveGrid(SparseModule):
    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        x.grid = None
        return x
