"""The networks in a checkout of torchsparse 2.1, on our package."""

import sys
from pathlib import Path

import pytest
import torch

from benchmarks import workloads
from tests.clients.driver import drive


@pytest.mark.slow
def test_its_backbones_train_and_equal_ours(checkout, device):
    drive(train_backbones, device, checkout("torchsparse"), options=["--torchsparse", "2.1"])


def train_backbones(device, root):
    import torchsparse
    from torchsparse import backbones as ours

    sys.path.append(str(Path(root, "torchsparse")))
    import backbones as theirs

    coords = workloads.voxels("scannet", 2, 0.12).to(device)
    feats = torch.randn(len(coords), 4, device=device)
    for name in ("SparseResUNet42", "SparseResNet21D"):
        model, twin = (getattr(x, name)(width_multiplier=0.25).to(device) for x in (theirs, ours))
        twin.load_state_dict(model.state_dict())
        levels = [
            [(y.F, y.C) for y in m(torchsparse.SparseTensor(feats, coords))] for m in (model, twin)
        ]
        torch.testing.assert_close(*levels)
        optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
        for _ in range(5):
            with torch.autocast(coords.device.type, torch.bfloat16):
                out = model(torchsparse.SparseTensor(feats, coords))[-1]
            losses.append((out.F.float() - 1).square().mean())
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        assert losses[-1] < 0.9 * losses[0], losses
