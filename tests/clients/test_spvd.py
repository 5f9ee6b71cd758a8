"""SPVD's point-voxel diffusion network on torchsparse 2.1."""

import pytest
import torch

from tests.clients.driver import drive


@pytest.mark.slow
def test_it_learns_to_denoise(checkout, device):
    drive(denoise, device, path=[checkout("spvd")], options=["--torchsparse", "2.1"])


def denoise(device):
    from models import SPVD
    from torchsparse import SparseTensor
    from torchsparse.utils.collate import sparse_collate

    noise = torch.randn(2, 256, 3)
    points = torch.nn.functional.normalize(torch.randn(2, 256, 3), dim=2) * 2 + 0.3 * noise
    x = sparse_collate([SparseTensor(p, ((p - p.amin(0)) / 1e-5).int()) for p in points]).to(device)
    model, losses = SPVD.to(device), []
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(4):
        out = model((x, torch.tensor([10, 500], device=device)))
        losses.append((out - noise.flatten(0, 1).to(device)).square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0], losses
