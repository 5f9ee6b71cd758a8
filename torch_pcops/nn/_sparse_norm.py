"""Batch normalisation of sparse tensors."""

from torch.nn import BatchNorm1d, Module

from torch_pcops._core.arguments import integer, number
from torch_pcops._core.torch_internals import is_watched
from torch_pcops._ops.rows.batch_norm import normalize
from torch_pcops.sparse._tensor import SparseTensor, require_same_voxels, require_sparse


class SparseBatchNorm(Module):
    """``BatchNorm1d`` over all the voxels of a batch, with a residual and a ReLU in the same pass.

    ``layer(x, residual=y, relu=True)`` is ``relu(norm(x) + y)``, in the type of `x`. A batch of
    fewer than two voxels leaves the running statistics as they are.

    Args:
        num_features: the number of channels. The next four are those of ``BatchNorm1d``.
        relu: whether every call rectifies its result. That is faster than a separate
            :class:`SparseReLU`.

    Attributes:
        norm: the ``BatchNorm1d`` that holds the parameters and the running statistics.
            ``SyncBatchNorm.convert_sync_batchnorm`` replaces it, and calls then run through that.

    Example:
        >>> from torch_pcops.sparse import SparseTensor
        >>> coords = torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]])
        >>> x = SparseTensor(torch.tensor([[10.0], [30.0]]), coords)
        >>> SparseBatchNorm(1, affine=False, relu=True)(x).feats.round()
        tensor([[0.],
                [1.]])
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        relu: bool = False,
    ) -> None:
        super().__init__()
        if not number("eps", eps) > 0:
            raise ValueError(f"eps must be positive, got {eps}")
        if momentum is not None and not 0 <= number("momentum", momentum) <= 1:
            raise ValueError(f"momentum must be None or from 0 to 1, got {momentum}")
        num_features = integer("num_features", num_features, 1)
        self.norm = BatchNorm1d(num_features, eps, momentum, affine, track_running_stats)
        self.relu = relu

    def forward(
        self, x: SparseTensor, *, residual: SparseTensor | None = None, relu: bool = False
    ) -> SparseTensor:
        require_sparse("x", x)
        norm, feats, added, relu = self.norm, x._checked(x.feats), None, relu or self.relu
        if residual is not None:
            require_same_voxels("residual", x, residual)
            added = residual.feats
            if added.dtype is not feats.dtype:
                added = added.to(feats.dtype)
        if type(norm) is not BatchNorm1d or is_watched(norm):
            feats = norm(feats) if added is None else norm(feats) + added
            return x._on(x._level, feats.relu() if relu else feats)
        if feats.shape[-1] != norm.num_features:
            raise ValueError(f"x must have {norm.num_features} channels, got {feats.shape[-1]}")
        return x._on(x._level, normalize(norm, feats, relu, added, (None, x._level.live)))

    def extra_repr(self) -> str:
        return "relu=True" if self.relu else ""
