"""Trains a generative decoder with pruning to complete shapes of which it sees one side.

    python examples/complete_shapes.py
    python examples/complete_shapes.py --size 16 --steps 150 --cpu

The shapes are the surfaces of random ellipsoids and boxes, new at each step. An encoder takes the
visible voxels down to a coarse grid and spreads them over it. Each stage of the decoder then splits
every voxel in eight, scores the children, and prunes those that it takes to be empty.
"""

import argparse
import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, ModuleList, Sequential, SiLU
from torch.nn.functional import binary_cross_entropy_with_logits

from torch_pcops import gather_rows, nn, sparse
from torch_pcops.sparse import SparseTensor

WIDTHS = 16, 32, 64, 64  # at strides 1, 2, 4 and 8


def generate_shapes(
    count: int, size: int, device: torch.device
) -> tuple[SparseTensor, SparseTensor]:
    """What is seen of each shape from one side, and the whole of it, in a grid of `size`."""
    rays = torch.randn(count, 16 * size**2, 3, device=device)
    boxy = torch.rand(count, 1, 1, device=device) < 0.5
    surface = rays / torch.where(boxy, rays.abs().amax(2, True), rays.norm(dim=2, keepdim=True))
    points = surface * (0.4 + 0.55 * torch.rand(count, 1, 3, device=device))
    seen = (surface * torch.randn(count, 1, 3, device=device)).sum(2) > 0
    batch = torch.arange(count, device=device)[:, None].expand_as(seen)

    def voxels(mask: Tensor) -> SparseTensor:
        feats = torch.cat([points[mask].abs(), torch.ones_like(points[mask][:, :1])], 1)
        bounds = -1, -1, -1, 1, 1, 1
        return sparse.voxelize(points[mask], feats, 2 / size, batch=batch[mask], bounds=bounds)[0]

    return voxels(seen), voxels(torch.ones_like(seen))


def unit(cin: int, cout: int, size: int = 3, stride: int = 1, **modes: Any) -> list[Module]:
    conv = nn.SparseConv3d(cin, cout, size, stride, **modes)
    return [conv, nn.SparseBatchNorm(cout, relu=True)]


class Stage(Module):
    """Doubles the grid, takes in what the encoder saw there, and scores each voxel."""

    def __init__(self, cin: int, cout: int) -> None:
        super().__init__()
        self.split = Sequential(*unit(cin, cout, 2, 2, transposed=True, generative=True))
        self.hint = Sequential(Linear(WIDTHS[-1] + 3, 64), SiLU(), Linear(64, cout))
        self.refine = Sequential(*unit(cout, cout), *unit(cout, cout))
        self.score = nn.SparseConv3d(cout, 1, 1, bias=True)

    def forward(
        self, x: SparseTensor, skip: SparseTensor, codes: Tensor
    ) -> tuple[SparseTensor, Tensor]:
        x = sparse.union([self.split(x), skip])
        # A convolution knows neither where it is nor the shape as a whole.
        assert x.shape is not None
        places = ((x.coords[:, 1:] + 0.5) / x.shape[0] - 0.5).abs() * 16 - 4
        x = self.refine(x + self.hint(torch.cat([gather_rows(codes, x.coords[:, 0]), places], 1)))
        return x, self.score(x).feats[:, 0]


class Completer(Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = Sequential(*unit(4, WIDTHS[0]))
        self.downs = ModuleList(Sequential(*unit(a, b, 2, 2)) for a, b in pairwise(WIDTHS))
        self.pool = nn.SparseGlobalAvgPool()
        wide = WIDTHS[-1]
        self.spread = Sequential(
            *unit(wide, wide, generative=True), *unit(wide, wide, generative=True)
        )
        self.stages = ModuleList(Stage(a, b) for a, b in pairwise(WIDTHS[::-1]))

    def forward(
        self, x: SparseTensor, whole: SparseTensor | None = None
    ) -> tuple[SparseTensor, Tensor]:
        """The completed shapes and, given the `whole` ones, the loss."""
        x, skips, truths = self.stem(x), [], []
        for down in self.downs:
            skips.append(x)
            x = down(x)
            if whole is not None:
                truths.append(whole)
                whole = sparse.kernel_map(whole, 2, 2)[1]
        x, codes, loss = self.spread(x), self.pool(x), x.feats.new_zeros(())
        for stage in self.stages:
            x, logits = stage(x, skips.pop(), codes)
            keep = logits > 0
            if truths:
                occupied = sparse.lookup(truths.pop(), x) >= 0
                loss = loss + binary_cross_entropy_with_logits(logits, occupied.float())
                keep |= occupied  # so that the next stage has every true voxel to learn from
            x = x[keep]
        return x, loss


def overlap(x: SparseTensor, truth: SparseTensor) -> float:
    """The intersection over union of two sets of voxels."""
    both = int((sparse.lookup(truth, x) >= 0).sum())
    return both / (len(x) + len(truth) - both)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--size", type=int, default=32, choices=(16, 32, 64), help="of the grid")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    args = parser.parse_args()
    if args.steps < 1 or args.batch_size < 1:
        parser.error("--steps and --batch-size must be positive")

    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() and not args.cpu else "cpu")
    model = Completer().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    for step in range(1, args.steps + 1):
        loss = model(*generate_shapes(args.batch_size, args.size, device))[1]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % math.ceil(args.steps / 10) == 0:
            print(f"step {step:4}  loss {loss.item():.4f}")

    seen, whole = generate_shapes(32, args.size, device)
    with torch.no_grad():
        completed = model.eval()(seen)[0]
    before, after = overlap(seen, whole), overlap(completed, whole)
    print(f"IoU with 32 new shapes: {before:.2f} as seen, {after:.2f} completed")


if __name__ == "__main__":
    main()
