"""Trains one of the clients' Point Transformers on a lidar scan, and prints its losses.

    python -m torch_pcops run -m tests.clients.point_transformers NETWORK DEVICE

PCOPS_SCANS may name the folder of the real scans, whose labels are then the classes.
"""

import os
import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks import workloads

STEPS, CLASSES = 16, 20


def labelled_scan():
    if not (folder := os.environ.get("PCOPS_SCANS")):
        points = workloads.scan("semantickitti")
        return points, (points[:, 2] + 2).long().clamp(0, 3)
    workloads.scan_folder = Path(folder)
    labels = np.fromfile(Path(folder, "semantickitti.label"), np.uint32) & 0xFFFF
    classes = torch.from_numpy(np.unique(labels, return_inverse=True)[1])
    return workloads.scan("semantickitti"), classes.clamp(max=CLASSES - 1)


def network(name):
    """The model, and how to call it on points, features and offsets."""
    sizes = {"in_channels": 3, "num_classes": CLASSES}
    if name == "openpoints":
        from openpoints.models.backbone.pointtransformer import PTSeg

        model = PTSeg("PointTransformerBlock", [2, 3, 4, 6, 3], **sizes)
        return model, model
    from pointcept.models import build_model

    options = {"grid_sizes": (0.3, 0.8, 2.0, 5.0)} if name.startswith("PT-v2") else {}
    model = build_model({"type": name, **sizes, **options})
    return model, lambda coord, feat, offset: model(
        {"coord": coord, "feat": feat, "offset": offset}
    )


def main(name, device):
    torch.manual_seed(0)
    points, labels = (x.to(device) for x in labelled_scan())
    model, run = network(name)
    optimizer = torch.optim.AdamW(model.to(device).parameters(), 2e-3)
    sizes = torch.tensor([30_000, 12_000, 21_000]) // (1 if device == "cuda" else 30)
    for _ in range(STEPS):
        rows = torch.cat([torch.randperm(len(points))[:n] for n in sizes]).to(device)
        logits = run(points[rows], points[rows] / 10, sizes.cumsum(0).int().to(device))
        loss = torch.nn.functional.cross_entropy(logits, labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
