"""torchsparse 1.1 to 1.4 on our compiled module, and spvnas (from before it took 2.1) on both."""

import importlib

import pytest
import torch
from torch.nn import functional as F

from benchmarks import workloads
from tests.clients.driver import assert_learns, drive

pytestmark = pytest.mark.slow


def down_and_up(device):
    import torchsparse

    from torch_pcops.compat import torchsparse as ours

    assert torchsparse is not ours
    coords = workloads.voxels("scannet", 2, 0.15).roll(-1, 1).to(device)
    feats, results = torch.randn(len(coords), 4, device=device), []
    for package in torchsparse, ours:
        conv = importlib.import_module(f"{package.__name__}.nn").Conv3d
        # The sixth argument is `transpose` or `transposed`.
        layers = conv(4, 8, 3), conv(8, 8, 2, 2), conv(8, 8, 3), conv(8, 4, 2, 2, 1, False, True)
        model = torch.nn.Sequential(*layers).to(device)
        torch.manual_seed(0)
        for weight in model.parameters():
            torch.nn.init.normal_(weight, std=0.1)
        x = package.SparseTensor(feats, coords)
        getattr(x, "check", lambda: None)()
        if hasattr(x, "cmaps"):
            x.cmaps[x.stride] = coords
        out = model(x)
        results.append((out.F, out.C))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("version", ["1_1", "1_2", "1_4"])
def test_their_package_equals_ours(checkout, device, version):
    drive(down_and_up, device, path=[checkout(f"torchsparse_{version}")])


def spvnas(device):
    from core.models.semantic_kitti import SPVCNN, SPVNAS, MinkUNet
    from torchsparse import SparseTensor

    coords = workloads.voxels("scannet", 2, 0.15).roll(-1, 1).to(device)
    feats, labels = coords.float() / 20, (coords[:, 2] > coords[:, 2].median()).long()
    for network in MinkUNet, SPVCNN, SPVNAS:
        size = {"macro_depth_constraint": 1} if network is SPVNAS else {"cr": 0.25}
        model = network(num_classes=2, pres=0.15, vres=0.15, **size)
        if network is SPVNAS:
            model.manual_select(model.random_sample())
            model = model.to(device).determinize()
        model.to(device).train()
        assert_learns(
            model, lambda m=model: F.cross_entropy(m(SparseTensor(feats, coords)), labels), 6
        )


def test_spvnas(checkout, device):
    drive(spvnas, device, path=[checkout("spvnas")], options=["--torchsparse", "1.4"])
