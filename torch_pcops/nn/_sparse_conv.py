"""The sparse convolution layer."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_pcops._core.arguments import integer
from torch_pcops.sparse._conv3d import convolve_to_level
from torch_pcops.sparse._convolve import autocast_operands
from torch_pcops.sparse._coords import POINT
from torch_pcops.sparse._geometry import Geometry, IntOrTriple, Triple, make_geometry
from torch_pcops.sparse._map_cache import find_map
from torch_pcops.sparse._tensor import SparseTensor, require_sparse


def _in_plane(name: str, value: Any, z: int) -> Any:
    """One size or two, as three."""
    if value is None:
        return None
    sizes = tuple(value) if isinstance(value, (tuple, list)) else (value, value)
    if len(sizes) != 2:
        raise ValueError(f"{name} must be one number or two, got {len(sizes)}")
    return *sizes, z


class WindowLayer(Module):
    """A layer with a window, which is checked once and cannot be changed."""

    _planar = False

    def __init__(self, geometry: Geometry) -> None:
        super().__init__()
        self._geometry = geometry

    @classmethod
    def _make_geometry(
        cls, size: Any, stride: Any, padding: Any, dilation: Any, *modes: bool
    ) -> Geometry:
        if cls._planar:
            size, stride = _in_plane("kernel_size", size, 1), _in_plane("stride", stride, 1)
            padding, dilation = _in_plane("padding", padding, 0), _in_plane("dilation", dilation, 1)
        return make_geometry(size, stride, padding, dilation, *modes)

    @property
    def kernel_size(self) -> Triple:
        return self._geometry.kernel_size

    @property
    def stride(self) -> Triple:
        return self._geometry.stride

    @property
    def padding(self) -> Triple:
        return self._geometry.padding

    @property
    def dilation(self) -> Triple:
        return self._geometry.dilation

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


def _pointwise(x: SparseTensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A kernel of one voxel needs no map."""
    feats, weight = autocast_operands(x._checked(x.feats), weight)
    if not feats.is_floating_point():
        raise TypeError(f"feats must be of a floating type, got {feats.dtype}")
    if weight.device != feats.device:
        raise ValueError(f"weight must be on {feats.device} like feats, got {weight.device}")
    matrix = weight.squeeze(0)
    return torch.mm(feats, matrix) if bias is None else torch.addmm(bias, feats, matrix)


class SparseConv3d(WindowLayer):
    """:func:`torch_pcops.sparse.conv3d` as a layer, called as ``layer(x, out_coords=None)``.

    Stride 1 keeps the voxels and their order (a submanifold convolution). A strided layer gives
    every voxel that reads some input. A transposed one returns to the voxels that `x` came down
    from. A `generative` layer, transposed or of stride 1, gives every voxel that an input reaches.
    With `groups`, an output channel reads only its own group's inputs.

    Attributes:
        weight: (K, in_channels / groups, out_channels), the offsets in a dense kernel's order, z
            fastest. Give it another initial value with :func:`torch_pcops.sparse.init_weight_`.
        bias: (out_channels,) or None. Both start uniform within
            ``sqrt(groups / (K * in_channels))``.

    Example:
        >>> from torch_pcops.sparse import SparseTensor
        >>> x = SparseTensor(torch.ones(2, 4), torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]]))
        >>> SparseConv3d(4, 8, kernel_size=2, stride=2)(x)
        SparseTensor(voxels=1, channels=8, stride=(2, 2, 2), dtype=torch.float32, device='cpu')
    """

    groups = 1

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntOrTriple = 3,
        stride: IntOrTriple = 1,
        padding: IntOrTriple | None = None,
        dilation: IntOrTriple = 1,
        bias: bool = False,
        transposed: bool = False,
        generative: bool = False,
        groups: int = 1,
    ) -> None:
        super().__init__(
            self._make_geometry(kernel_size, stride, padding, dilation, transposed, generative)
        )
        self.in_channels = integer("in_channels", in_channels, 1)
        self.out_channels = integer("out_channels", out_channels, 1)
        self.groups = integer("groups", groups, 1)
        if self.in_channels % self.groups != 0 or self.out_channels % self.groups != 0:
            raise ValueError(
                f"groups must divide in_channels {in_channels} and out_channels {out_channels}, "
                f"got {groups}"
            )
        self._is_pointwise = self._geometry.window == POINT and not generative and groups == 1
        shape = self._geometry.volume, self.in_channels // self.groups, self.out_channels
        self.weight = Parameter(torch.empty(shape))
        self.bias: Parameter | None
        self.register_parameter("bias", Parameter(torch.empty(shape[2])) if bias else None)
        self.reset_parameters()

    @property
    def transposed(self) -> bool:
        return self._geometry.transposed

    @property
    def generative(self) -> bool:
        return self._geometry.generative

    def reset_parameters(self) -> None:
        bound = (self._geometry.volume * self.in_channels // self.groups) ** -0.5
        for parameter in self.parameters():
            torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(
        self, x: SparseTensor, out_coords: Tensor | SparseTensor | None = None
    ) -> SparseTensor:
        return self._convolve(x, out_coords, None, False)

    def extra_repr(self) -> str:
        flags = {
            "bias": self.bias is not None,
            "transposed": self.transposed,
            "generative": self.generative,
        }
        window = f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}"
        window += f", groups={self.groups}" * (self.groups > 1)
        return window + "".join(f", {name}=True" for name, value in flags.items() if value)

    def _convolve(
        self,
        x: SparseTensor,
        out_coords: Tensor | SparseTensor | None,
        residual: SparseTensor | None,
        relu: bool,
    ) -> SparseTensor:
        require_sparse("x", x)
        if x.feats.shape[-1] != self.in_channels:
            raise ValueError(f"x must have {self.in_channels} channels, got {x.feats.shape[-1]}")
        if self._is_pointwise and out_coords is None and residual is None and not relu:
            return x._on(x._level, _pointwise(x, self.weight, self.bias))
        kernel_map, level = find_map(x, self._geometry, out_coords)
        operands = self.weight, self.bias, residual
        return convolve_to_level(x, level, kernel_map, *operands, relu, self.groups)


class SparseConv2d(SparseConv3d):
    """:class:`SparseConv3d` over x and y, whose window has one size or two.

    Each plane of equal z is an image of its own, so give the pixels of plain images z = 0.

    Example:
        >>> x = SparseTensor(torch.ones(1, 4), torch.tensor([[0, 5, 5, 0]]), shape=(9, 9, 1))
        >>> SparseConv2d(4, 8, stride=2)(x).dense().shape
        torch.Size([1, 8, 5, 5, 1])
    """

    _planar = True


class FusedConv3d(SparseConv3d):
    """A convolution that has taken in the norm and the ReLU after it, and can add a residual."""

    relu = False

    def forward(
        self,
        x: SparseTensor,
        out_coords: Tensor | SparseTensor | None = None,
        *,
        residual: SparseTensor | None = None,
        relu: bool = False,
    ) -> SparseTensor:
        return self._convolve(x, out_coords, residual, relu or self.relu)

    def extra_repr(self) -> str:
        return super().extra_repr() + ", relu=True" * self.relu
