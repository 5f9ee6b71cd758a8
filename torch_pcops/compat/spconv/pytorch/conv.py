"""The convolution layers."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import BatchNorm1d, Parameter

from torch_pcops._core.arguments import integer
from torch_pcops._core.torch_internals import is_watched
from torch_pcops.compat.cumm.tensorview import Activation
from torch_pcops.compat.spconv import ConvAlgo, constants
from torch_pcops.compat.spconv.pytorch._window import WindowLayer, eagerly, undone_keys
from torch_pcops.compat.spconv.pytorch.core import SparseConvTensor, expand_nd
from torch_pcops.sparse._engine import can_normalize, convolve, convolve_and_normalize

__all__ = [
    "SparseConv1d",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConv4d",
    "SparseConvTranspose1d",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseConvTranspose4d",
    "SparseInverseConv1d",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseInverseConv4d",
    "SubMConv1d",
    "SubMConv2d",
    "SubMConv3d",
    "SubMConv4d",
]


class SparseConvolution(WindowLayer):
    """The base of all the convolutions. `weight` is (Cout, *kernel_size, Cin).

    Sums are always in float32 or wider, which is what `fp32_accum` asks for. `algo` and
    `large_kernel_fast_algo` choose among the original's kernels, and do not change the result.
    """

    bias: Parameter | None

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: Any = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        act_type: Activation = Activation.None_,
        act_alpha: float = 0,
        act_beta: float = 0,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        window = kernel_size, stride, 0 if subm and padding is None else padding, dilation
        counts = record_voxel_count and not inverse
        super().__init__(ndim, window, subm, indice_key, algo, counts, name)
        if groups != 1:
            raise ValueError(
                f"groups must be 1, as in spconv, got {groups}: torch_pcops.nn.SparseConv3d has it"
            )
        self.in_channels = integer("in_channels", in_channels, 1)
        self.out_channels = integer("out_channels", out_channels, 1)
        self.groups, self.transposed, self.inverse = groups, transposed, inverse
        self.output_padding = expand_nd(ndim, output_padding, "output_padding")
        self.conv1x1 = max(self.kernel_size) == 1 and (subm or max(self.stride) == 1)
        if self.conv1x1 and not subm and any(self.padding):
            raise ValueError(f"padding must be 0 for kernel_size 1 at stride 1, got {padding}")
        self.fp32_accum = fp32_accum
        self.act_type, self.act_alpha, self.act_beta = act_type, act_alpha, act_beta
        self.weight_shape = [self.out_channels, *self.kernel_size, self.in_channels]
        self.weight = Parameter(torch.empty(self.weight_shape, device=device, dtype=dtype))
        self.register_parameter(
            "bias", Parameter(self.weight.new_empty(self.out_channels)) if bias else None
        )
        self.reset_parameters()
        self.register_load_state_dict_pre_hook(_convert_saved_layout)
        if inverse:
            undone_keys.add(indice_key)

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.in_channels * math.prod(self.kernel_size))
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                torch.nn.init.uniform_(parameter, -bound, bound)

    def is_inverseable(self) -> bool:
        return self.indice_key is not None and not self.subm

    def extra_repr(self) -> str:
        channels = f"{self.in_channels}, {self.out_channels}"
        return f"{channels}, {super().extra_repr()}" + ", bias=False" * (self.bias is None)

    def forward(
        self, input: SparseConvTensor, add_input: SparseConvTensor | None = None
    ) -> SparseConvTensor:
        if is_dynamo_compiling():
            return eagerly(SparseConvolution.forward, self, input, add_input)
        feats, weight, bias, act = self._checked(input), self.weight, self.bias, self.act_type
        added = None if add_input is None else add_input.features
        if self.conv1x1:
            # The original reads this weight's memory as (Cin, Cout), and checkpoints follow it.
            matrix = weight.reshape(self.in_channels, self.out_channels)
            feats = torch.mm(feats, matrix) if bias is None else torch.addmm(bias, feats, matrix)
            out, feats = input.shadow_copy(), feats if added is None else feats + added
        else:
            out, kernel_map = self._route(input)
            feats = convolve(
                feats, weight, kernel_map, bias=bias, residual=added, outputs_first=True
            )
        out._features = feats if act is Activation.None_ else self._activate(feats)
        return out

    def _joins(self, norm: BatchNorm1d, x: SparseConvTensor) -> bool:
        plain = type(self).forward is SparseConvolution.forward and not is_watched(self)
        plain = plain and self.act_type is Activation.None_ and not self.conv1x1
        return plain and self.bias is None and can_normalize(norm, x._features, self.out_channels)

    def _normalized(self, x: SparseConvTensor, norm: BatchNorm1d, relu: bool) -> SparseConvTensor:
        """This layer, `norm` and perhaps a ReLU, if `_joins` allows it."""
        feats, (out, kernel_map) = self._checked(x), self._route(x)
        if kernel_map.rows_out == 0:  # the norm is then skipped
            return self.forward(x)
        out._features = convolve_and_normalize(
            feats, self.weight, kernel_map, norm, relu, outputs_first=True
        )
        return out

    def _checked(self, x: SparseConvTensor) -> Tensor:
        feats = self._features(x)
        if feats.shape[1] != self.in_channels:
            raise ValueError(f"input must have {self.in_channels} channels, got {feats.shape[1]}")
        return feats

    def _activate(self, feats: Tensor) -> Tensor:
        if self.act_type is Activation.LeakyReLU:
            return torch.nn.functional.leaky_relu(feats, self.act_alpha)
        if self.act_type not in (Activation.ReLU, Activation.Sigmoid):
            raise TypeError(f"act_type must be a tensorview.gemm.Activation, got {self.act_type!r}")
        return feats.relu() if self.act_type is Activation.ReLU else feats.sigmoid()


def _convert_saved_layout(
    layer: SparseConvolution, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    layout, key = constants.SAVED_WEIGHT_LAYOUT, prefix + "weight"
    if layout not in ("", "KRSC", "RSKC", "RSCK"):
        raise ValueError(f"SPCONV_SAVED_WEIGHT_LAYOUT must be KRSC, RSKC or RSCK, got {layout!r}")
    if layout.startswith("RS") and key in state:
        saved = state[key]
        if layer.conv1x1:  # every version reads this one's memory alike
            state[key] = saved.reshape(layer.weight_shape)
        else:
            state[key] = saved.movedim(-2 if layout == "RSKC" else -1, 0)


class _Convolution(SparseConvolution):
    _NDIM: ClassVar[int]
    _KIND: ClassVar[dict[str, Any]] = {}

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation, groups
        super().__init__(
            self._NDIM,
            *sizes,
            bias,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            record_voxel_count=record_voxel_count,
            large_kernel_fast_algo=large_kernel_fast_algo,
            name=name,
            **self._KIND,
        )


class _Transposed(_Convolution):
    _KIND: ClassVar[dict[str, Any]] = {"transposed": True}


class _Submanifold(_Convolution):
    """Keeps its input's rows. Its window is centred, whatever the stride and the padding."""

    _KIND: ClassVar[dict[str, Any]] = {"subm": True}


class _Inverse(_Convolution):
    """Returns to the rows that the layer with the same `indice_key` was given."""

    _KIND: ClassVar[dict[str, Any]] = {"inverse": True}

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        indice_key: str,
        bias: bool = True,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        options = bias, indice_key, algo, fp32_accum, False, large_kernel_fast_algo, name
        super().__init__(in_channels, out_channels, kernel_size, 1, 0, 1, 1, *options)


class SparseConv1d(_Convolution):
    _NDIM = 1


class SparseConv2d(_Convolution):
    _NDIM = 2


class SparseConv3d(_Convolution):
    _NDIM = 3


class SparseConv4d(_Convolution):
    _NDIM = 4


class SparseConvTranspose1d(_Transposed):
    _NDIM = 1


class SparseConvTranspose2d(_Transposed):
    _NDIM = 2


class SparseConvTranspose3d(_Transposed):
    _NDIM = 3


class SparseConvTranspose4d(_Transposed):
    _NDIM = 4


class SparseInverseConv1d(_Inverse):
    _NDIM = 1


class SparseInverseConv2d(_Inverse):
    _NDIM = 2


class SparseInverseConv3d(_Inverse):
    _NDIM = 3


class SparseInverseConv4d(_Inverse):
    _NDIM = 4


class SubMConv1d(_Submanifold):
    _NDIM = 1


class SubMConv2d(_Submanifold):
    _NDIM = 2


class SubMConv3d(_Submanifold):
    _NDIM = 3


class SubMConv4d(_Submanifold):
    _NDIM = 4
