"""The backbones of SECOND and SpUNet, as spconv's clients write them, on any of three libraries."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import BatchNorm1d, Identity, Module, ModuleList, ReLU, Sequential

from torch_pcops import nn
from torch_pcops.sparse import SparseTensor

Network = Callable[["Layers"], Module]


class Layers:
    """The layers of `spconv.pytorch`, the real one or ours."""

    def __init__(self, spconv: Any) -> None:
        self.spconv = spconv

    def tensor(self, feats: Tensor, coords: Tensor, shape: list[int], clouds: int) -> Any:
        return self.spconv.SparseConvTensor(feats, coords, shape, clouds)

    def feats(self, x: Any) -> Tensor:
        return x.features

    def coords(self, x: Any) -> Tensor:
        return x.indices

    def replace(self, x: Any, feats: Tensor) -> Any:
        return x.replace_feature(feats)

    def near(self, before: int, after: int, size: int, key: str | None) -> Module:
        return self.spconv.SubMConv3d(before, after, size, bias=False, indice_key=key)

    def down(self, before: int, after: int, *window: Any, key: str) -> Module:
        return self.spconv.SparseConv3d(before, after, *window, bias=False, indice_key=key)

    def up(self, before: int, after: int, key: str) -> Module:
        return self.spconv.SparseInverseConv3d(before, after, 2, key, bias=False)

    def normed(self, conv: Any, relu: bool = True) -> Module:
        return self.spconv.SparseSequential(conv, BatchNorm1d(conv.out_channels), *[ReLU()] * relu)


class NativeLayers(Layers):
    def tensor(self, feats: Tensor, coords: Tensor, shape: list[int], clouds: int) -> Any:
        return SparseTensor(feats, coords, shape=shape)

    def feats(self, x: Any) -> Tensor:
        return x.feats

    def coords(self, x: Any) -> Tensor:
        return x.coords

    def replace(self, x: Any, feats: Tensor) -> Any:
        return x.with_feats(feats)

    def near(self, before: int, after: int, size: int, key: str | None) -> Module:
        return nn.SparseConv3d(before, after, size)

    def down(self, before: int, after: int, *window: Any, key: str) -> Module:
        return nn.SparseConv3d(before, after, *window)

    def up(self, before: int, after: int, key: str) -> Module:
        return nn.SparseConv3d(before, after, 2, 2, transposed=True)

    def normed(self, conv: Any, relu: bool = True) -> Module:
        return Sequential(conv, nn.SparseBatchNorm(conv.out_channels, relu=relu))


def second(lib: Layers) -> Module:
    convs = [lib.near(4, 16, 3, "near16"), lib.near(16, 16, 3, "near16")]
    for level, (before, after, padding) in enumerate(
        [(16, 32, 1), (32, 64, 1), (64, 64, (0, 1, 1))]
    ):
        convs.append(lib.down(before, after, 3, 2, padding, key=f"detector{level}"))
        convs += [lib.near(after, after, 3, f"near{level}") for _ in range(2)]
    convs.append(lib.down(64, 128, (3, 1, 1), (2, 1, 1), 0, key="flatten"))
    for conv in convs:  # keeps an untrained network's features within float16's range
        conv.get_parameter("weight").detach().mul_(4)
    return Sequential(*map(lib.normed, convs))


class _Block(Module):
    """Its norms and its ReLU are PyTorch's, called on the features."""

    def __init__(self, lib: Layers, key: str, before: int, after: int) -> None:
        super().__init__()
        self.lib = lib
        self.skip = (
            Identity() if before == after else lib.normed(lib.near(before, after, 1, None), False)
        )
        self.first, self.first_norm = lib.near(before, after, 3, key), BatchNorm1d(after)
        self.last, self.last_norm = lib.near(after, after, 3, key), BatchNorm1d(after)

    def forward(self, x: Any) -> Any:
        lib, y = self.lib, self.first(x)
        y = self.last(lib.replace(y, self.first_norm(lib.feats(y)).relu()))
        return lib.replace(y, (self.last_norm(lib.feats(y)) + lib.feats(self.skip(x))).relu())


class SpUNet(Module):
    def __init__(self, lib: Layers) -> None:
        super().__init__()
        self.lib, self.stem = lib, lib.normed(lib.near(4, 32, 5, "stem"))
        self.down, self.up, self.fuse = ModuleList(), ModuleList(), ModuleList()
        widths, back = (32, 32, 64, 128, 256), (96, 96, 128, 256, 256)
        for level, depth in enumerate((2, 3, 4, 6)):
            key, width, out = f"unet{level}", widths[level + 1], back[level]
            coarse, fine = (partial(_Block, lib, f"near{level + i}") for i in (1, 0))
            blocks = (coarse(width, width) for _ in range(depth))
            self.down.append(
                Sequential(lib.normed(lib.down(widths[level], width, 2, 2, 0, key=key)), *blocks)
            )
            self.up.append(lib.normed(lib.up(back[level + 1], out, key)))
            self.fuse.append(Sequential(fine(out + widths[level], out), fine(out, out)))
        self.head = lib.near(back[0], 20, 1, None)

    def forward(self, x: Any) -> Any:
        lib, levels = self.lib, [self.stem(x)]
        for down in self.down:
            levels.append(down(levels[-1]))
        x = levels.pop()
        for up, fuse in zip(reversed(self.up), reversed(self.fuse), strict=True):
            x = up(x)
            x = fuse(lib.replace(x, torch.cat([lib.feats(x), lib.feats(levels.pop())], 1)))
        return self.head(x)
