"""Instance, group and layer norm."""

import pytest
import torch
from torch.nn import functional

from tests.sparse.test_tensor import cloud
from tests.support import FLOATS, assert_equal, assert_rounded
from torch_pcops import nn

LAYERS = {
    1: lambda: nn.SparseGroupNorm(1, 6),
    3: lambda: nn.SparseGroupNorm(3, 6),
    6: lambda: nn.SparseInstanceNorm(6, affine=True),
    None: lambda: nn.SparseLayerNorm(6),
}


def reference(feats, batch, groups, weight, bias):
    if groups is None:
        return functional.layer_norm(feats, (6,), weight, bias)
    out = torch.zeros_like(feats)
    for own in (batch == i for i in batch.unique()):
        out[own] = functional.group_norm(feats[own].T[None], groups, weight, bias)[0].T
    return out


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("groups", LAYERS)
def test_each_cloud_is_normalised_alone(device, groups, dtype):
    x, layer = cloud(200, device, 3), LAYERS[groups]().to(device)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    feats = (torch.randn(len(x), 6, device=device) + x.coords[:, :1]).to(dtype).requires_grad_()
    wide = [each.detach().double().requires_grad_() for each in (feats, layer.weight, layer.bias)]
    out, exact = (
        layer(x.with_feats(feats)).feats,
        reference(wide[0], x.coords[:, 0], groups, *wide[1:]),
    )
    assert out.dtype == dtype
    assert_rounded(out, exact, 256)
    grad = torch.randn_like(out)
    grads = torch.autograd.grad(out, (feats, layer.weight, layer.bias), grad)
    for pair in zip(grads, torch.autograd.grad(exact, wide, grad.double()), strict=True):
        assert_rounded(*pair, 256)


def test_a_large_mean_or_another_clouds_nan_does_no_harm(device):
    x, layer = cloud(200, device), nn.SparseInstanceNorm(2)
    own = x.coords[:, 0] == 0
    spoiled = x.with_feats(x.feats.where(own[:, None], torch.nan))
    assert_equal(layer(spoiled, 2).feats[own], layer(x).feats[own])
    torch.testing.assert_close(layer(x + 1000).feats, layer(x).feats, rtol=0, atol=2e-3)


def test_norms_take_no_voxels_and_refuse_bad_sizes():
    for layer in (nn.SparseInstanceNorm(2), nn.SparseGroupNorm(1, 2), nn.SparseLayerNorm(2)):
        assert layer(cloud(0)).feats.shape == (0, 2)
    with pytest.raises(ValueError, match="num_groups must divide"):
        nn.SparseGroupNorm(4, 6)
    with pytest.raises(ValueError, match="x must have 6 channels"):
        nn.SparseLayerNorm(6)(cloud())
