"""Trains SparseResUNet42 to segment one LiDAR scan, under automatic mixed precision.

    python examples/train_sparse_unet.py --scan 000000.bin --labels 000000.label
    python examples/train_sparse_unet.py --width 0.25    # a generated street
    torchrun --nproc-per-node 2 examples/train_sparse_unet.py

The scan and its labels are in SemanticKITTI's format. The accuracy is on the training scan: it
shows that the network learns, and says nothing of other scans.
"""

import argparse
import math
import os
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from torch_pcops.models import SparseResUNet42
from torch_pcops.nn import fuse_for_inference
from torch_pcops.sparse import SparseTensor, voxelize

UNLABELLED = -100  # what cross_entropy ignores


def read_records(path: Path, dtype: str, columns: int) -> np.ndarray:
    size, record = path.stat().st_size, 4 * columns
    if size == 0 or size % record:
        raise ValueError(
            f"{path} is empty, truncated or of another format: "
            f"it has {size} bytes, and a point takes {record}"
        )
    return np.fromfile(path, dtype).reshape(-1, columns)


def read_scan(scan: Path, labels: Path) -> tuple[Tensor, Tensor]:
    """(P, 4) x, y, z and intensity, and each point's class, 0 if it has none."""
    points = read_records(scan, "<f4", 4)
    classes = read_records(labels, "<u4", 1)[:, 0] & 0xFFFF  # the high half is the instance
    if len(points) != len(classes):
        raise ValueError(f"{scan} has {len(points)} points, but {labels} has {len(classes)} labels")
    if not (np.abs(points) < 1e5).all():
        raise ValueError(f"{scan} is not a scan: it has values that are huge or not finite")
    # Small integers, such as a mask's, read as zeros and subnormal numbers.
    if (np.abs(points[:, :3]) < np.finfo(np.float32).tiny).all():
        raise ValueError(f"{scan} is not a scan: it holds zeros or integers, not float32 points")
    if not classes.any():
        raise ValueError(f"{labels} has no labelled point")
    return torch.from_numpy(points), torch.from_numpy(classes.astype(np.int64))


def generate_scan() -> tuple[Tensor, Tensor]:
    """A piece of street, in the same form: ground (1), walls (2), poles (3) and bushes (4)."""
    shapes = [(1, torch.zeros(3), (torch.rand(4000, 3) - 0.5) * torch.tensor([6, 6, 0.02]))]
    for _ in range(4):
        spots = (torch.rand(3, 3) - 0.5) * torch.tensor([5, 5, 0])
        shapes += [
            (2, spots[0], torch.rand(600, 3) * torch.tensor([1.5, 0.02, 1])),
            (3, spots[1], torch.rand(200, 3) * torch.tensor([0.08, 0.08, 2])),
            (4, spots[2], torch.randn(400, 3) * 0.12 + torch.tensor([0, 0, 0.4])),
        ]
    xyz = torch.cat([spot + cloud for _, spot, cloud in shapes])
    classes = torch.cat([torch.full((len(cloud),), kind) for kind, _, cloud in shapes])
    return torch.cat([xyz, torch.rand(len(xyz), 1)], 1), classes


def turned(points: Tensor, angle: float) -> Tensor:
    cos, sin = math.cos(angle), math.sin(angle)
    return torch.cat([points[:, :2] @ torch.tensor([[cos, sin], [-sin, cos]]), points[:, 2:]], 1)


def train(model: torch.nn.Module, x: SparseTensor, targets: Tensor, steps: int, log: bool) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    scaler = torch.amp.GradScaler(x.device.type, enabled=x.feats.is_cuda)
    start = time.perf_counter()
    for step in range(1, steps + 1):
        with torch.autocast(x.device.type):
            loss = torch.nn.functional.cross_entropy(model(x).feats, targets)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        if log and step % math.ceil(steps / 10) == 0:
            print(f"step {step:4}  loss {loss.item():.4f}  {time.perf_counter() - start:.1f} s")


def fit(points: Tensor, classes: Tensor, device: torch.device, args: argparse.Namespace) -> None:
    rank = dist.get_rank() if dist.is_initialized() else 0
    # Each process sees the scan from another angle.
    points, classes = turned(points, rank).to(device), classes.to(device)
    labelled = classes > 0
    present = classes[labelled].unique()
    targets = torch.searchsorted(present, classes).where(labelled, UNLABELLED)

    x, inverse = voxelize(points[:, :3], points, args.voxel_size)
    voxel_targets = targets.new_full((len(x.coords),), UNLABELLED)
    voxel_targets.scatter_reduce_(0, inverse, targets, "amax")
    if rank == 0:
        print(f"{len(points)} points, {len(x.coords)} voxels, {len(present)} classes, on {device}")

    model = SparseResUNet42(4, len(present), width_multiplier=args.width).to(device)
    shared = DistributedDataParallel(model) if dist.is_initialized() else model
    train(shared, x, voxel_targets, args.steps, log=rank == 0)

    if rank == 0:
        with torch.inference_mode(), torch.autocast(device.type):
            predicted = fuse_for_inference(model)(x).feats.argmax(1)[inverse]
        accuracy = (predicted == targets)[labelled].float().mean()
        print(f"accuracy {accuracy:.2%} of {labelled.sum()} labelled points")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--scan", type=Path, help="a .bin file; by default a generated scan")
    parser.add_argument("--labels", type=Path, help="the scan's .label file")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--voxel-size", type=float, default=0.05, help="in metres")
    parser.add_argument("--width", type=float, default=1.0, help="scales the network's channels")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    args = parser.parse_args()
    if (args.scan is None) != (args.labels is None):
        parser.error("--scan and --labels must be given together")
    if not (args.steps > 0 and args.voxel_size > 0 and args.width >= 1 / 32):
        parser.error("--steps and --voxel-size must be positive, and --width at least 1/32")

    torch.manual_seed(0)
    try:
        points, classes = read_scan(args.scan, args.labels) if args.scan else generate_scan()
    except (OSError, ValueError) as error:
        parser.error(str(error))

    device = torch.device("cpu")
    if torch.cuda.is_available() and not args.cpu:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if device.index >= torch.cuda.device_count():
            parser.error("there are more processes than GPUs: start fewer, or pass --cpu")
        torch.cuda.set_device(device)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    fit(points, classes, device, args)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
