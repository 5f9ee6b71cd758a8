"""Trains PointNet++ to label the shapes in generated scenes, beside a per-point MLP that cannot.

    python examples/train_pointnet2.py
    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train_pointnet2.py

Every shape is equally likely at every place, size and angle, so a point's coordinates say next to
nothing about its class: only its neighbours do. Scenes differ in size, and are padded.
"""

import argparse
import math
import os
import time
from collections.abc import Callable

import torch
from torch import Tensor, distributed, nn
from torch.nn.functional import cross_entropy, normalize

from torch_pcops.models import PointNet2Segmenter

CLASSES = ["sphere", "cube", "tube", "cone", "torus"]
PLACES = 4  # the corners of a square
POINTS_PER_SHAPE = 384
PADDING = -100  # the label that cross_entropy ignores


def surfaces(shape: tuple[int, ...], rng: torch.Generator) -> Tensor:
    """(*shape, class, 3): random points on each class's surface, all reaching to radius 1."""
    turn, u, v = torch.rand(3, *shape, 1, generator=rng, device=rng.device)
    ring = torch.cat([(2 * math.pi * turn).cos(), (2 * math.pi * turn).sin()], -1)
    z, angle = 2 * u - 1, 2 * math.pi * u
    sphere = torch.cat([ring * (1 - z * z).sqrt(), z], -1)
    face = (6 * v).long()
    on_face = face % 3 == torch.arange(3, device=rng.device)
    cube = torch.where(on_face, face // 3 * 2 - 1, (torch.cat([turn, u, 6 * v % 1], -1) * 2 - 1))
    tube = torch.cat([0.6 * ring, 0.8 * z], -1)
    cone = torch.cat([0.8 * ring * u.sqrt(), 1 - 1.6 * u.sqrt()], -1)
    torus = torch.cat([ring * (0.75 + 0.25 * angle.cos()), 0.25 * angle.sin()], -1)
    return torch.stack([sphere, cube / math.sqrt(3), tube, cone, torus], -2)


def scenes(count: int, rng: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Points (count, N, 3), labels (count, N) and lengths (count,): two to four shapes each."""
    device, shapes = rng.device, (count, PLACES)

    def uniform(*size: int) -> Tensor:
        return torch.rand(size, generator=rng, device=device)

    labels = (uniform(*shapes, 1) * len(CLASSES)).long().expand(-1, -1, POINTS_PER_SHAPE)
    points = surfaces(labels.shape, rng).take_along_dim(labels[..., None, None], 3)[..., 0, :]
    first, second = normalize(torch.randn(2, *shapes, 3, generator=rng, device=device), dim=-1)
    second = normalize(first.cross(second, -1), dim=-1)
    rotation = torch.stack([first, second, first.cross(second, -1)], -1)
    corner = uniform(*shapes).argsort()
    places = torch.stack([corner % 2 - 0.5, corner // 2 - 0.5, 0.0 * corner], -1)
    centres = places + 0.4 * (uniform(*shapes, 3) - 0.5)
    points = points @ rotation * (0.22 + 0.1 * uniform(*shapes, 1, 1)) + centres[:, :, None]
    points += 0.01 * (uniform(*points.shape) - 0.5)

    lengths = (2 + 3 * uniform(count)).long().clamp(max=PLACES) * POINTS_PER_SHAPE
    padding = torch.arange(labels[0].numel(), device=device) >= lengths[:, None]
    # Shuffled, or the order of the points would tell the shapes apart.
    order = (uniform(*padding.shape) + 2 * padding).argsort()
    points = points.flatten(1, 2).take_along_dim(order[..., None], 1)
    labels = labels.flatten(1).take_along_dim(order, 1)
    return points.masked_fill(padding[..., None], 0), labels.masked_fill(padding, PADDING), lengths


class PerPointMLP(nn.Module):
    """The baseline, which sees each point by itself."""

    def __init__(self) -> None:
        super().__init__()
        hidden = [nn.Linear(3, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()]
        self.layers = nn.Sequential(*hidden, nn.Linear(128, len(CLASSES)))

    def forward(self, points: Tensor, *, lengths: Tensor) -> Tensor:
        return self.layers(points).mT


def train(model: nn.Module, args: argparse.Namespace, rng: torch.Generator, say: Callable) -> None:
    if distributed.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, total_steps=args.steps)
    start = time.perf_counter()
    for step in range(1, args.steps + 1):
        points, labels, lengths = scenes(args.batch_size, rng)
        loss = cross_entropy(model(points, lengths=lengths), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % math.ceil(args.steps / 10) == 0:
            say(f"  step {step:4}  loss {loss.item():.3f}  {time.perf_counter() - start:5.1f} s")


@torch.inference_mode()
def held_out_ious(model: nn.Module, args: argparse.Namespace, device: torch.device) -> Tensor:
    """Each class's IoU, on scenes from a seed that training never uses."""
    model.eval()
    rng, classes = torch.Generator(device).manual_seed(0), len(CLASSES)
    counts = torch.zeros(classes * classes, dtype=torch.long, device=device)
    for done in range(0, args.held_out, args.batch_size):
        points, labels, lengths = scenes(min(args.batch_size, args.held_out - done), rng)
        pairs = labels * classes + model(points, lengths=lengths).argmax(1)
        counts += pairs[labels != PADDING].bincount(minlength=len(counts))
    confusion = counts.view(classes, classes)
    hits = confusion.diagonal()
    return hits / (confusion.sum(0) + confusion.sum(1) - hits).clamp(min=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--steps", type=int, default=300)
    add("--batch-size", type=int, default=16, help="scenes a step, for each process")
    add("--lr", type=float, default=5e-3, help="the peak learning rate")
    add("--held-out", type=int, default=256, help="scenes to evaluate on")
    args = parser.parse_args()

    device, rank = torch.device(args.device), int(os.environ.get("RANK", 0))
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if "RANK" in os.environ:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")

    def say(line: str) -> None:
        if rank == 0:
            print(line, flush=True)

    torch.manual_seed(rank)
    segmenter = PointNet2Segmenter(
        0,
        len(CLASSES),
        num_samples=(256, 64, 16, 4),
        radius=(0.12, 0.25, 0.5, 1.0),
        k=(32, 32, 16, 8),
    )
    for name, model in {"PointNet++": segmenter, "Per-point MLP": PerPointMLP()}.items():
        say(f"Training {name} on {device.type}")
        train(model.to(device), args, torch.Generator(device).manual_seed(1 + rank), say)
        ious = held_out_ious(model, args, device)
        each = ", ".join(f"{c} {iou:.2f}" for c, iou in zip(CLASSES, ious.tolist(), strict=True))
        say(f"{name}: held-out mean IoU {ious.mean():.3f} ({each})")
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
