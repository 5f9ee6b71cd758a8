"""TRELLIS's sparse layers on each of its back ends, against dense ones."""

import sys
from unittest import mock

import pytest
import torch
from torch.nn import functional as F

from tests.clients.driver import drive


@pytest.mark.slow
@pytest.mark.parametrize("library", ["spconv", "torchsparse"])
def test_sparse_layers(checkout, device, library):
    path, options = [checkout("trellis") / "trellis/modules"], ["--torchsparse", "2.1"]
    drive(compare_layers, device, library, path=path, options=options, SPARSE_BACKEND=library)


def dense_weight(layer):
    """(Cout, Cin, x, y, z)."""
    if hasattr(layer.conv, "weight"):
        return layer.conv.weight.movedim(-1, 1)
    kernel = layer.conv.kernel.unflatten(0, layer.conv.kernel_size)
    return kernel.permute(4, 3, *((2, 1, 0) if len(layer.conv.kernel) % 2 else (0, 1, 2)))


def compare_layers(device, library):
    import sparse as sp

    assert library == sp.BACKEND

    def dense(x, side):
        volume = x.feats.new_zeros(2, side, side, side, x.feats.shape[1])
        return volume.index_put(x.coords.long().unbind(1), x.feats).movedim(-1, 1)

    def check(layer, x, side, convolve):
        out = layer.to(x.feats)(x)
        expected = convolve(dense(x, side), dense_weight(layer), layer.conv.bias)
        expected = expected.movedim(1, -1)[out.coords.long().unbind(1)]
        torch.testing.assert_close(out.feats, expected)
        wanted, grad = [x.feats, *layer.parameters()], torch.randn_like(expected)
        grads = (torch.autograd.grad(y, wanted, grad, True) for y in (out.feats, expected))
        torch.testing.assert_close(*grads)
        return out

    occupied = torch.rand(2, 16, 16, 16) < 0.2
    coords = occupied.nonzero().int().to(device)
    feats = torch.randn(len(coords), 8, dtype=torch.float64, device=device, requires_grad=True)
    padding = {"padding": 0} if sp.BACKEND == "spconv" else {}

    def near(x, side, key):
        layer = sp.SparseConv3d(8, 8, 3, indice_key=key)
        return check(layer, x, side, lambda *args: F.conv3d(*args, padding=1))

    def between(x):
        layers = sp.SparseGroupNorm(2, 8), sp.SparseSiLU(), sp.SparseLinear(8, 8)
        return x + torch.nn.Sequential(*layers).to(x.feats)(x)

    x = near(between(near(sp.SparseTensor(feats, coords), 16, "16")), 16, "16")
    down = sp.SparseConv3d(8, 8, 2, 2, indice_key="down", **padding)
    # TRELLIS's strided layer uses spconv's name without importing it, whichever spconv it is.
    with mock.patch("builtins.spconv", sys.modules.get("spconv.pytorch"), create=True):
        coarse = check(down, x, 16, lambda *args: F.conv3d(*args, stride=2))
    assert len(coarse.feats) == F.max_pool3d(occupied[:, None].float(), 2).sum()
    back = check(
        sp.SparseInverseConv3d(8, 8, 2, 2, indice_key="down"),
        near(coarse, 8, "8"),
        8,
        lambda x, weight, bias: F.conv_transpose3d(x, weight.transpose(0, 1), bias, 2),
    )
    assert torch.equal(back.coords, coords)
    pooled = near(sp.SparseDownsample(2)(back), 8, "8")
    fine = near(sp.SparseSubdivide()(near(sp.SparseUpsample(2)(pooled), 16, "16")), 32, "32")
    assert len(fine.feats) == 8 * len(coords)
