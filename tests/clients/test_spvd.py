"""SPVD's point-voxel diffusion network on torchsparse 2.1. It is also that program."""

import sys

import pytest
import torch

from tests.support import run_python


@pytest.mark.slow
def test_it_learns_to_denoise(checkout, device):
    program = "-m", __name__, str(checkout("spvd")), str(device)
    done = run_python("-m", "torch_pcops", "run", "--torchsparse", "2.1", *program)
    assert done.returncode == 0 and "trained" in done.stdout, done.stderr


def main(root, device):
    sys.path.insert(0, root)
    torch.manual_seed(0)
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
    print("trained", losses)


if __name__ == "__main__":
    main(*sys.argv[1:])
