"""The pooling layers."""

from typing import Any, ClassVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_pcops._ops.rows.reduce import reduce_scattered
from torch_pcops.compat.spconv import ConvAlgo
from torch_pcops.compat.spconv.pytorch._window import WindowLayer, eagerly
from torch_pcops.compat.spconv.pytorch.core import SparseConvTensor
from torch_pcops.compat.spconv.pytorch.modules import SparseModule
from torch_pcops.sparse._engine import pool_windows

__all__ = [
    "SparseAvgPool1d",
    "SparseAvgPool2d",
    "SparseAvgPool3d",
    "SparseGlobalAvgPool",
    "SparseGlobalMaxPool",
    "SparseMaxPool1d",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseMaxPool4d",
]


class _Pool(WindowLayer):
    _REDUCE: ClassVar[str]

    def __init__(
        self,
        ndim: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        indice_key: str | None = None,
        subm: bool = False,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        window = kernel_size, kernel_size if stride is None else stride, padding, dilation
        super().__init__(ndim, window, subm, indice_key, algo, record_voxel_count, name)

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        if is_dynamo_compiling():
            return eagerly(_Pool.forward, self, input)
        feats = self._features(input)
        out, kernel_map = self._route(input)
        pooled = pool_windows(feats, kernel_map, self._REDUCE)
        out._features = pooled.relu() if self._REDUCE == "max" else pooled
        return out


class SparseMaxPool(_Pool):
    """The larger of 0 and each window's maximum."""

    _REDUCE = "max"


class SparseAvgPool(_Pool):
    """The mean of the voxels that are present in each window."""

    _REDUCE = "mean"


class _FixedRank(_Pool):
    _NDIM: ClassVar[int]

    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        window = kernel_size, stride, padding, dilation
        super().__init__(self._NDIM, *window, indice_key, False, algo, record_voxel_count, name)


class SparseMaxPool1d(_FixedRank, SparseMaxPool):
    _NDIM = 1


class SparseMaxPool2d(_FixedRank, SparseMaxPool):
    _NDIM = 2


class SparseMaxPool3d(_FixedRank, SparseMaxPool):
    _NDIM = 3


class SparseMaxPool4d(_FixedRank, SparseMaxPool):
    _NDIM = 4


class SparseAvgPool1d(_FixedRank, SparseAvgPool):
    _NDIM = 1


class SparseAvgPool2d(_FixedRank, SparseAvgPool):
    _NDIM = 2


class SparseAvgPool3d(_FixedRank, SparseAvgPool):
    _NDIM = 3


def _pool_clouds(x: SparseConvTensor, reduce: str) -> Tensor:
    return reduce_scattered(x.features, x.indices[:, 0][None], int(x.batch_size), reduce=reduce)


class SparseGlobalMaxPool(SparseModule):
    """(B, C): the maximum over each cloud."""

    def forward(self, input: SparseConvTensor) -> Tensor:
        return _pool_clouds(input, "max")


class SparseGlobalAvgPool(SparseModule):
    """(B, C): the mean over each cloud."""

    def forward(self, input: SparseConvTensor) -> Tensor:
        return _pool_clouds(input, "mean")
