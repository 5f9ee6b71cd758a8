"""The Point Transformers of Pointcept and openpoints. Version 2 needs PyG before 2.8.

PCOPS_SCANS may name the folder of the real scans, whose labels are then the classes.
"""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import workloads
from tests.clients.driver import drive, placeholders

pytestmark = pytest.mark.slow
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


def train(device, name):
    points, labels = (x.to(device) for x in labelled_scan())
    model, run = network(name)
    optimizer = torch.optim.AdamW(model.to(device).parameters(), 2e-3)
    sizes = torch.tensor([30_000, 12_000, 21_000]) // (30 if device == "cpu" else 1)
    losses = []
    for _ in range(STEPS):
        rows = torch.cat([torch.randperm(len(points))[:n] for n in sizes]).to(device)
        logits = run(points[rows], points[rows] / 10, sizes.cumsum(0).int().to(device))
        loss = torch.nn.functional.cross_entropy(logits, labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(name, "losses:", *(f"{loss:.3g}" for loss in losses))
    assert max(losses[-3:]) < 0.75 * losses[0]


@pytest.mark.parametrize("name", ["PointTransformer-Seg50", "PT-v2m1", "PT-v2m2", "openpoints"])
def test_the_loss_falls(checkout, device, name):
    # openpoints' checkout is its package, and so must be a folder of that name.
    folder = checkout("openpoints").parent if name == "openpoints" else checkout("pointcept")
    drive(train, device, name, path=[folder], options=placeholders("wandb"))
