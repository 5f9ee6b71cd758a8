"""Pooling of sparse tensors."""

from torch import Tensor
from torch.nn import Module

from torch_pcops._core.arguments import integer
from torch_pcops._ops.rows.reduce import reduce_scattered
from torch_pcops.nn._sparse_conv import WindowLayer
from torch_pcops.sparse._geometry import IntOrTriple
from torch_pcops.sparse._pool import pool
from torch_pcops.sparse._tensor import SparseTensor, require_sparse


class _WindowPool(WindowLayer):
    _reduce: str

    def __init__(
        self,
        kernel_size: IntOrTriple,
        stride: IntOrTriple | None = None,
        padding: IntOrTriple | None = None,
        dilation: IntOrTriple = 1,
    ) -> None:
        stride = kernel_size if stride is None else stride
        super().__init__(self._make_geometry(kernel_size, stride, padding, dilation))

    def forward(
        self, x: SparseTensor, out_coords: Tensor | SparseTensor | None = None
    ) -> SparseTensor:
        return pool(x, self._geometry, out_coords, self._reduce)


class SparseMaxPool3d(_WindowPool):
    """The maximum over the voxels that exist in each window, or 0 if none does.

    The windows, output voxels and maps are those of a :class:`SparseConv3d` with the same
    arguments, but `stride` defaults to `kernel_size`. Of equal maxima, the first in the window gets
    the gradient.

    Example:
        >>> from torch_pcops.sparse import SparseTensor
        >>> coords = torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]])
        >>> SparseMaxPool3d(2)(SparseTensor(torch.tensor([[-3.0], [-1.0]]), coords)).feats
        tensor([[-1.]])
    """

    _reduce = "max"


class SparseAvgPool3d(_WindowPool):
    """The mean over the voxels that exist in each window; otherwise as :class:`SparseMaxPool3d`.

    Example:
        >>> from torch_pcops.sparse import SparseTensor
        >>> coords = torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]])
        >>> SparseAvgPool3d(2)(SparseTensor(torch.tensor([[3.0], [1.0]]), coords)).feats
        tensor([[2.]])
    """

    _reduce = "mean"


class SparseMaxPool2d(SparseMaxPool3d):
    """:class:`SparseMaxPool3d` over x and y, with one size or two, as in :class:`SparseConv2d`."""

    _planar = True


class SparseAvgPool2d(SparseAvgPool3d):
    """:class:`SparseAvgPool3d` over x and y, with one size or two, as in :class:`SparseConv2d`."""

    _planar = True


def clouds_of(x: SparseTensor, batch_size: int | None) -> tuple[Tensor, int]:
    """(1, N): each voxel's cloud, as a table for the reductions. And the number of clouds."""
    require_sparse("x", x)
    batch = x.coords[None, :, 0]
    if batch_size is None:
        return batch.clone(), x.count_clouds()
    # -2 is a fault, where -1 would mean "none".
    wrong = batch == -1 if x._level.live is None else (batch == -1) & ~x._level.padding().T
    return batch.masked_fill(wrong, -2), integer("batch_size", batch_size, x._level.batch_size or 0)


class _GlobalPool(Module):
    _reduce: str

    def forward(self, x: SparseTensor, batch_size: int | None = None) -> Tensor:
        batch, clouds = clouds_of(x, batch_size)
        return reduce_scattered(x._checked(x.feats), batch, clouds, None, self._reduce)


class SparseGlobalMaxPool(_GlobalPool):
    """Each cloud's maximum: ``layer(x, batch_size=None)`` is a dense (B, C) tensor.

    A cloud without voxels gives 0. B defaults to ``x.count_clouds()``, which
    synchronises: give `batch_size` to compile the layer or to capture it in a CUDA graph.

    Example:
        >>> from torch_pcops.sparse import SparseTensor
        >>> coords = torch.tensor([[1, 0, 0, 0], [1, 9, 0, 0]])
        >>> SparseGlobalMaxPool()(SparseTensor(torch.tensor([[3.0], [1.0]]), coords))
        tensor([[0.],
                [3.]])
    """

    _reduce = "max"


class SparseGlobalAvgPool(_GlobalPool):
    """Each cloud's mean; otherwise as :class:`SparseGlobalMaxPool`."""

    _reduce = "mean"
