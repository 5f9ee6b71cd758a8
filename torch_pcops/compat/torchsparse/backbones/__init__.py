"""The networks that torchsparse has shipped since April 2022, with their state-dict keys."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from torch.nn import Identity, Module, ModuleDict, ModuleList, Sequential

from torch_pcops.compat.torchsparse.nn.modules import BatchNorm, Conv3d, ReLU
from torch_pcops.compat.torchsparse.operators import cat
from torch_pcops.compat.torchsparse.utils import Triple, make_ntuple


class _Version:
    """The versions differ only in their convolution."""

    _CONV: ClassVar[Any] = Conv3d
    _BLOCKS: ClassVar[tuple[Any, Any, Any]]

    def _normed(self, *sizes: Any, **window: Any) -> tuple[Module, Module]:
        return self._CONV(*sizes, **window), BatchNorm(sizes[1])


class SparseConvBlock(_Version, Sequential):
    _TRANSPOSED = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Triple,
        stride: Triple = 1,
        dilation: int = 1,
    ) -> None:
        window = {"stride": stride, "dilation": dilation, "transposed": self._TRANSPOSED}
        super().__init__(
            *self._normed(in_channels, out_channels, kernel_size, **window), ReLU(True)
        )


class SparseConvTransposeBlock(SparseConvBlock):
    _TRANSPOSED = True


class SparseResBlock(_Version, Module):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Triple,
        stride: Triple = 1,
        dilation: int = 1,
    ) -> None:
        super().__init__()
        first = self._normed(
            in_channels, out_channels, kernel_size, stride=stride, dilation=dilation
        )
        second = self._normed(out_channels, out_channels, kernel_size, dilation=dilation)
        self.main = Sequential(*first, ReLU(True), *second)
        self.shortcut: Module = Identity()
        if in_channels != out_channels or math.prod(make_ntuple(stride, 3)) > 1:
            self.shortcut = Sequential(*self._normed(in_channels, out_channels, 1, stride=stride))
        self.relu = ReLU(True)

    def forward(self, x: Any) -> Any:
        return self.relu(self.main(x) + self.shortcut(x))


_Version._BLOCKS = SparseConvBlock, SparseConvTransposeBlock, SparseResBlock  # noqa: SLF001


class SparseResNet(_Version, ModuleList):
    """Each of `blocks` is a stage's depth, width, kernel size and stride. Returns every stage."""

    def __init__(
        self,
        blocks: Sequence[tuple[int, int, Triple, Triple]],
        *,
        in_channels: int = 4,
        width_multiplier: float = 1.0,
    ) -> None:
        super().__init__()
        self.blocks, self.in_channels, self.width_multiplier = blocks, in_channels, width_multiplier
        plain, _, residual = self._BLOCKS
        for depth, channels, size, stride in blocks:
            width = int(channels * width_multiplier)
            first = plain(in_channels, width, size, stride)
            self.append(Sequential(first, *(residual(width, width, size) for _ in range(1, depth))))
            in_channels = width

    def forward(self, x: Any) -> list[Any]:
        return [x := stage(x) for stage in self]


class SparseResNet21D(SparseResNet):
    def __init__(self, **kwargs: Any) -> None:
        stages = [(3, 16, 3, 1), *((3, width, 3, 2) for width in (32, 64, 128))]
        super().__init__([*stages, (1, 128, (1, 3, 1), (1, 2, 1))], **kwargs)


class SparseResUNet(_Version, Module):
    """Returns the stem's output, each encoder's and then each decoder's."""

    def __init__(
        self,
        stem_channels: int,
        encoder_channels: list[int],
        decoder_channels: list[int],
        *,
        in_channels: int = 4,
        width_multiplier: float = 1.0,
    ) -> None:
        super().__init__()
        self.stem_channels, self.in_channels = stem_channels, in_channels
        self.encoder_channels, self.decoder_channels = encoder_channels, decoder_channels
        self.width_multiplier = width_multiplier
        plain, transposed, residual = self._BLOCKS
        now = int(stem_channels * width_multiplier)
        skips: list[int] = []
        self.stem = Sequential(*plain(in_channels, now, 3), *plain(now, now, 3))
        self.encoders, self.decoders = ModuleList(), ModuleList()
        for width in (int(channels * width_multiplier) for channels in encoder_channels):
            down = plain(now, now, 2, 2)
            self.encoders.append(
                Sequential(down, residual(now, width, 3), residual(width, width, 3))
            )
            now, skips = width, [now, *skips]
        for channels, skip in zip(decoder_channels, skips, strict=True):
            width = int(channels * width_multiplier)
            up = transposed(now, width, 2, 2)
            fuse = Sequential(residual(width + skip, width, 3), residual(width, width, 3))
            self.decoders.append(ModuleDict({"upsample": up, "fuse": fuse}))
            now = width

    def forward(self, x: Any) -> list[Any]:
        levels = [x := self.stem(x)]
        levels += [x := encoder(x) for encoder in self.encoders]
        stages: Any = zip(self.decoders, levels[-2::-1], strict=True)
        return levels + [x := up["fuse"](cat([up["upsample"](x), skip])) for up, skip in stages]


class SparseResUNet42(SparseResUNet):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(32, [32, 64, 128, 256], [256, 128, 96, 96], **kwargs)
