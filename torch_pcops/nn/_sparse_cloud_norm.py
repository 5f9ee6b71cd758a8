"""Norms of sparse tensors that keep no statistics, and never mix clouds."""

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_pcops._core.arguments import integer, number
from torch_pcops._ops.rows.reduce import reduce_gathered, reduce_scattered
from torch_pcops.nn._sparse_pool import clouds_of
from torch_pcops.sparse._tensor import SparseTensor, require_sparse


class _Norm(Module):
    def __init__(self, num_channels: int, eps: float = 1e-5, affine: bool = True) -> None:
        super().__init__()
        self.num_channels, self.eps = integer("num_channels", num_channels, 1), number("eps", eps)
        if not self.eps > 0:
            raise ValueError(f"eps must be positive, got {eps}")
        self.weight: Parameter | None
        self.bias: Parameter | None
        for name, fill in (("weight", torch.ones), ("bias", torch.zeros)):
            self.register_parameter(name, Parameter(fill(num_channels)) if affine else None)

    def reset_parameters(self) -> None:
        if self.weight is not None and self.bias is not None:
            torch.nn.init.ones_(self.weight)
            torch.nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"{self.num_channels}, eps={self.eps}, affine={self.weight is not None}"

    def _feats(self, x: SparseTensor) -> Tensor:
        require_sparse("x", x)
        feats = x._checked(x.feats)
        if feats.shape[1] != self.num_channels:
            raise ValueError(f"x must have {self.num_channels} channels, got {feats.shape[1]}")
        if not feats.is_floating_point():
            raise TypeError(f"feats must be of a floating type, got {feats.dtype}")
        if self.weight is not None and self.weight.device != feats.device:
            raise ValueError(
                f"x must be on {self.weight.device} like the layer, got {feats.device}"
            )
        return feats


class SparseLayerNorm(_Norm):
    """``LayerNorm`` over each voxel's channels, in the type of `x`.

    Example:
        >>> x = SparseTensor(torch.tensor([[10.0, 30.0]]), torch.tensor([[0, 4, 5, 6]]))
        >>> SparseLayerNorm(2, affine=False)(x).feats.round()
        tensor([[-1.,  1.]])
    """

    def forward(self, x: SparseTensor) -> SparseTensor:
        feats = self._feats(x)
        wide = (
            feats
            if self.weight is None
            else feats.to(torch.promote_types(feats.dtype, self.weight.dtype))
        )
        weight, bias = (None if p is None else p.to(wide.dtype) for p in (self.weight, self.bias))
        out = torch.nn.functional.layer_norm(wide, (self.num_channels,), weight, bias, self.eps)
        return x._on(x._level, out.to(feats.dtype))


class SparseGroupNorm(_Norm):
    """``GroupNorm`` over the voxels of each cloud, called as ``layer(x, batch_size=None)``.

    It computes in float32 or wider, and returns the type of `x`. Without `batch_size` it
    synchronises, as :class:`SparseGlobalMaxPool` does.

    Example:
        >>> coords = torch.tensor([[0, 0, 0, 0], [1, 0, 0, 0]])
        >>> x = SparseTensor(torch.tensor([[10.0, 30.0], [4.0, 0.0]]), coords)
        >>> SparseGroupNorm(1, 2, affine=False)(x).feats.round()
        tensor([[-1.,  1.],
                [ 1., -1.]])
    """

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True
    ) -> None:
        super().__init__(num_channels, eps, affine)
        self.num_groups = integer("num_groups", num_groups, 1)
        if num_channels % num_groups != 0:
            raise ValueError(
                f"num_groups must divide num_channels {num_channels}, got {num_groups}"
            )

    def forward(self, x: SparseTensor, batch_size: int | None = None) -> SparseTensor:
        feats, (batch, clouds) = self._feats(x), clouds_of(x, batch_size)
        width = self.num_channels // self.num_groups

        def means(rows: Tensor) -> Tensor:
            by_channel = reduce_scattered(rows, batch, clouds, None, "mean")
            return (
                by_channel.unflatten(1, (-1, width)).mean(2, True).expand(-1, -1, width).flatten(1)
            )

        wide = feats.to(torch.promote_types(feats.dtype, torch.float32))
        mean = means(wide)
        batch = batch.clamp(-1, clouds - 1)  # so that a bad index is reported once
        centred = wide - reduce_gathered(mean, batch)
        scale = (means(centred * centred) + self.eps).rsqrt()
        out = centred * reduce_gathered(
            scale if self.weight is None else scale * self.weight, batch
        )
        return x._on(x._level, (out if self.bias is None else out + self.bias).to(feats.dtype))

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {super().extra_repr()}"


class SparseInstanceNorm(SparseGroupNorm):
    """:class:`SparseGroupNorm` with each channel alone. A cloud of one voxel gives the bias."""

    def __init__(self, num_channels: int, eps: float = 1e-5, affine: bool = False) -> None:
        super().__init__(num_channels, num_channels, eps, affine)

    def extra_repr(self) -> str:
        return _Norm.extra_repr(self)
