"""A drop-in's tensor keeps working, forwards and backwards, after it is copied with its maps."""

import copy
import pickle

import pytest
import torch

from tests.support import assert_equal
from torch_pcops.compat import torchsparse, torchsparse2
from torch_pcops.compat.torchsparse import nn as spnn
from torch_pcops.compat.torchsparse2 import nn as spnn2


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("twins", [0, 5])
@pytest.mark.parametrize(("package", "nn"), [(torchsparse, spnn), (torchsparse2, spnn2)])
def test_gradients_on_copied_maps(device, package, nn, twins, clone):
    coords = torch.randint(6, (90, 4)).unique(dim=0).int()
    coords = torch.cat([coords, coords[:twins]]).to(device)
    x = package.SparseTensor(torch.randn(len(coords), 2, device=device), coords)
    model = torch.nn.Sequential(
        nn.Conv3d(2, 4, 3),
        nn.Conv3d(4, 4, 3),
        nn.Conv3d(4, 4, 2, stride=2),
        nn.Conv3d(4, 3, 2, stride=2, transposed=True),
    ).to(device)
    with torch.no_grad():
        model(x)

    def gradients(x):
        return torch.autograd.grad(model(x).feats.square().sum(), list(model.parameters()))

    assert_equal(gradients(clone(x)), gradients(x))
