"""PointNet++ (Qi, Yi, Su and Guibas, 2017) for classification and for segmentation."""

from collections.abc import Sequence

from torch import Tensor, nn

from torch_pcops._core.arguments import integer
from torch_pcops.nn._points import FeaturePropagation, SetAbstraction, present, zero_padding
from torch_pcops.nn._shared_mlp import SharedMLP


def _encoder(
    in_channels: int,
    widths: Sequence[Sequence[int]],
    num_samples: Sequence[int],
    radius: Sequence[float | Sequence[float]],
    k: Sequence[int | Sequence[int]],
) -> list[SetAbstraction]:
    for name, value in {"num_samples": num_samples, "radius": radius, "k": k}.items():
        if not isinstance(value, Sequence) or len(value) != len(widths):
            raise ValueError(f"{name} must have {len(widths)} entries, one a level, got {value!r}")
    levels = []
    for mlp, samples, radii, ks in zip(widths, num_samples, radius, k, strict=True):
        channels = [mlp] * len(radii) if isinstance(radii, Sequence) else mlp
        levels.append(
            SetAbstraction(in_channels, channels, num_samples=samples, radius=radii, k=ks)
        )
        in_channels = levels[-1].out_channels
    return levels


class _Head(nn.Module):
    """Hidden layers with dropout, then the logits of each valid point."""

    def __init__(self, in_channels: int, widths: list[int], classes: int, dropout: float) -> None:
        super().__init__()
        self.mlp = SharedMLP(in_channels, widths)
        self.dropout = nn.Dropout(dropout)
        self.logits = nn.Linear(widths[-1], integer("num_classes", classes, 1))

    def forward(self, points: Tensor, features: Tensor, lengths: Tensor | None) -> Tensor:
        valid = present(points, lengths)
        logits = self.logits(self.dropout(self.mlp(features.mT, valid)))
        return zero_padding(logits, valid).mT.contiguous()


class PointNet2Classifier(nn.Module):
    """Two levels of set abstraction, a global one and an MLP.

    The defaults suit about 1024 points within the unit ball.

    Args:
        in_channels: the features of each point beside its coordinates, which may be 0.
        num_classes: the number of logits.
        num_samples: each level's number of centres.
        radius: each level's ball radius. A sequence in its place makes that level multi-scale.
        k: the most points taken from a ball at each level, or at each of its scales.
        dropout: the probability of dropping an input of the last layer.

    Example:
        >>> PointNet2Classifier(0, 40).eval()(torch.rand(1, 600, 3)).shape
        torch.Size([1, 40])
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        *,
        num_samples: Sequence[int] = (512, 128),
        radius: Sequence[float | Sequence[float]] = (0.2, 0.4),
        k: Sequence[int | Sequence[int]] = (32, 64),
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        levels = _encoder(in_channels, [(64, 64, 128), (128, 128, 256)], num_samples, radius, k)
        levels.append(SetAbstraction(levels[-1].out_channels, (256, 512, 1024)))
        self.encoder = nn.ModuleList(levels)
        self.head = _Head(1024, [512, 256], num_classes, dropout)

    def forward(
        self, points: Tensor, features: Tensor | None = None, *, lengths: Tensor | None = None
    ) -> Tensor:
        """(B, num_classes) logits for (B, N, 3) points and (B, in_channels, N) features.

        `lengths` (B,) marks the valid prefix of each cloud. An empty cloud's logits are zero.
        """
        for level in self.encoder:
            points, features, lengths = level(points, features, lengths=lengths)
        return self.head(points, features, lengths)[..., 0]


class PointNet2Segmenter(nn.Module):
    """Four levels of set abstraction, four of feature propagation and a per-point MLP.

    The defaults suit about 4096 points in a block of a room, in metres. The network sees only
    offsets between points, so give it heights or positions as features where they matter.

    Args:
        in_channels: the features of each point beside its coordinates, which may be 0.
        num_classes: the number of logits of each point.
        num_samples: each level's number of centres.
        radius: each level's ball radius. A sequence in its place makes that level multi-scale.
        k: the most points taken from a ball at each level, or at each of its scales.
        dropout: the probability of dropping an input of the last layer.

    Example:
        >>> model = PointNet2Segmenter(3, 13).eval()
        >>> model(torch.rand(1, 2000, 3), torch.rand(1, 3, 2000)).shape
        torch.Size([1, 13, 2000])
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        *,
        num_samples: Sequence[int] = (1024, 256, 64, 16),
        radius: Sequence[float | Sequence[float]] = (0.1, 0.2, 0.4, 0.8),
        k: Sequence[int | Sequence[int]] = (32, 32, 32, 32),
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        down = [(32, 32, 64), (64, 64, 128), (128, 128, 256), (256, 256, 512)]
        up = [(256, 256), (256, 256), (256, 128), (128, 128, 128)]
        levels = _encoder(in_channels, down, num_samples, radius, k)
        self.encoder = nn.ModuleList(levels)
        self.decoder = nn.ModuleList()
        channels = levels[-1].out_channels
        for level, widths in zip(reversed(levels), up, strict=True):
            self.decoder.append(FeaturePropagation(level.in_channels, channels, widths))
            channels = widths[-1]
        self.head = _Head(channels, [128], num_classes, dropout)

    def forward(
        self, points: Tensor, features: Tensor | None = None, *, lengths: Tensor | None = None
    ) -> Tensor:
        """(B, num_classes, N) logits for (B, N, 3) points and (B, in_channels, N) features.

        `lengths` (B,) marks the valid prefix of each cloud. The logits of padding are zero.
        """
        finer = []
        for level in self.encoder:
            finer.append((points, features, lengths))
            points, features, lengths = level(points, features, lengths=lengths)
        for level in self.decoder:
            fine, skip, fine_lengths = finer.pop()
            features = level(
                fine, skip, points, features, lengths=fine_lengths, coarse_lengths=lengths
            )
            points, lengths = fine, fine_lengths
        return self.head(points, features, lengths)
