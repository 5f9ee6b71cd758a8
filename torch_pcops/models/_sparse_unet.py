"""The residual sparse U-Net of MinkowskiNet and TorchSparse."""

import math

from torch.nn import Module, ModuleList, Sequential

from torch_pcops._core.arguments import integer, number
from torch_pcops.nn._sparse_conv import SparseConv3d
from torch_pcops.nn._sparse_norm import SparseBatchNorm
from torch_pcops.nn._sparse_residual import SparseResidual
from torch_pcops.nn._sparse_sequence import layers_of, run_layers
from torch_pcops.sparse._assemble import cat
from torch_pcops.sparse._geometry import make_geometry
from torch_pcops.sparse._map_cache import find_map
from torch_pcops.sparse._tensor import SparseTensor

_ENCODER_WIDTHS = 32, 32, 64, 128, 256  # the stem's first
_DECODER_WIDTHS = 256, 128, 96, 96

_SAME = make_geometry(3)
_DOWN = make_geometry(2, 2)
_UP = make_geometry(2, 2, transposed=True)


def _unit(
    before: int, after: int, size: int, stride: int = 1, *, up: bool = False, relu: bool = True
) -> tuple[Module, Module]:
    conv = SparseConv3d(before, after, size, stride, transposed=up)
    return conv, SparseBatchNorm(after, relu=relu)


def _block(before: int, after: int) -> SparseResidual:
    main = Sequential(*_unit(before, after, 3), *_unit(after, after, 3, relu=False))
    shortcut = None if before == after else Sequential(*_unit(before, after, 1, relu=False))
    return SparseResidual(main, shortcut)


def _encoder(before: int, after: int) -> Sequential:
    down = Sequential(*_unit(before, before, 2, 2))
    return Sequential(down, _block(before, after), _block(after, after))


class _Decoder(Module):
    def __init__(self, before: int, skipped: int, after: int) -> None:
        super().__init__()
        self.upsample = Sequential(*_unit(before, after, 2, 2, up=True))
        self.blocks = Sequential(_block(after + skipped, after), _block(after, after))

    def forward(self, x: SparseTensor, skipped: SparseTensor) -> SparseTensor:
        return self.blocks(cat([run_layers(layers_of(self.upsample), x), skipped]))


def _levels(x: SparseTensor) -> list[SparseTensor]:
    """The voxels of each level, finest first, on tensors whose features mean nothing."""
    levels = [x]
    for _ in _DECODER_WIDTHS:
        levels.append(x._on(find_map(levels[-1], _DOWN)[1], x.feats))
    return levels


class SparseResUNet42(Module):
    """A U-Net of 42 sparse convolutions and five levels, which returns to its input's voxels.

    The stem has 32 channels, the encoders 32, 64, 128 and 256, and the decoders 256, 128, 96 and
    96. Each stage halves or doubles the grid with a kernel of 2, and has two residual blocks.

    Args:
        in_channels: the channels of the input.
        num_classes: if given, a linear head turns the last decoder's features into logits.
        width_multiplier: scales all the widths.

    Example:
        >>> x = SparseTensor(torch.randn(2, 4), torch.tensor([[0, 0, 0, 0], [0, 40, 0, 0]]))
        >>> SparseResUNet42(4, 19, width_multiplier=0.25)(x)
        SparseTensor(voxels=2, channels=19, stride=(1, 1, 1), dtype=torch.float32, device='cpu')
    """

    def __init__(
        self, in_channels: int = 4, num_classes: int | None = None, *, width_multiplier: float = 1.0
    ) -> None:
        super().__init__()
        if not 1 / 32 <= number("width_multiplier", width_multiplier) < math.inf:
            raise ValueError(
                f"width_multiplier must be finite and at least 1/32, got {width_multiplier}"
            )
        down = [int(width_multiplier * width) for width in _ENCODER_WIDTHS]
        up = [down[-1], *(int(width_multiplier * width) for width in _DECODER_WIDTHS)]
        self.stem = Sequential(*_unit(in_channels, down[0], 3), *_unit(down[0], down[0], 3))
        self.encoders = ModuleList(map(_encoder, down, down[1:]))
        self.decoders = ModuleList(map(_Decoder, up, down[-2::-1], up[1:]))
        self.head = None
        if num_classes is not None:
            self.head = SparseConv3d(up[-1], integer("num_classes", num_classes, 1), 1, bias=True)

    @staticmethod
    def build_maps(x: SparseTensor) -> SparseTensor:
        """Builds every map that the network needs, caches them on `x` and returns it.

        It needs no model and runs on either device, so a loader worker can do it. Given the result,
        the network does not synchronise: it compiles whole, exports and runs in a CUDA graph.
        """
        levels = _levels(x)
        for level in levels:
            find_map(level, _SAME)
        for level in levels[1:]:
            find_map(level, _UP)
        return x

    def forward(self, x: SparseTensor) -> SparseTensor:
        # Counting a level's voxels waits for the GPU, which is cheap while its queue is short.
        _levels(x)
        x, skips = run_layers(layers_of(self.stem), x), []
        for encoder in self.encoders:
            skips.append(x)
            x = run_layers(layers_of(encoder), x)
        for decoder in self.decoders:
            x = decoder(x, skips.pop())
        return x if self.head is None else self.head(x)
