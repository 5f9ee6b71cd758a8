"""Grouped and depthwise convolution, against the ordinary one with block-diagonal weights."""

import pytest
import torch

from tests.cases.sparse_tensor import random_voxels
from tests.support import FLOATS, assert_equal, assert_rounded, raises_fault
from torch_pcops import nn
from torch_pcops.sparse import KernelMap, SparseTensor, conv3d, kernel_map


def block_diagonal(weight, groups):
    return torch.stack([torch.block_diag(*matrix.chunk(groups, 1)) for matrix in weight])


def check(device, dtype, groups, width_in, width_out, stride, count):
    """Small integers keep every sum exact, up to its final rounding."""
    coords = random_voxels(count, round(count ** (1 / 3) / 2) + 1)
    voxels = kernel_map(SparseTensor(torch.empty(len(coords), 0), coords), (3, 3, 5), stride)[1]
    channels = groups * width_out
    shapes = (len(coords), groups * width_in), (45, width_in, channels), (channels,)
    *operands, grad = (torch.randint(-2, 3, s) for s in (*shapes, *[(len(voxels), channels)] * 2))

    def results(device, dtype, grouped):
        leaves = [each.to(device, dtype).requires_grad_() for each in operands]
        feats, weight, bias, added = leaves
        out = conv3d(
            SparseTensor(feats, coords.to(device)),
            weight if grouped else block_diagonal(weight, groups),
            bias,
            (3, 3, 5),
            stride,
            residual=voxels.to(device).with_feats(added),
            relu=True,
            groups=groups if grouped else 1,
        ).feats
        return out, *torch.autograd.grad(out, leaves, grad.to(out))

    expected = [each.to(dtype) for each in results("cpu", torch.float64, False)]
    assert_equal(results(device, dtype, True), tuple(expected))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "widths",
    [(72, 1, 1), (5, 1, 1), (12, 2, 2), (2, 4, 4), (3, 8, 8), (7, 1, 3), (4, 3, 5), (2, 16, 17)],
    ids=str,
)
@pytest.mark.sanitizer
def test_values_and_gradients(backend, dtype, widths):
    for stride in (1, 2):
        check(backend, dtype, *widths, stride, 150)


@pytest.mark.parametrize(
    ("widths", "count"), [((8, 1, 1), 0), ((16, 1, 1), 7000), ((264, 1, 1), 300), ((3, 2, 1), 7000)]
)
def test_no_rows_and_many(device, set_threads, widths, count):
    set_threads(3)
    check(device, torch.float32, *widths, 1, count)


def test_a_nan_stays_in_its_group(device):
    coords, layer = random_voxels(100).to(device), nn.SparseConv3d(8, 8, groups=4).to(device)
    feats = torch.randn(len(coords), 8, device=device)
    feats[:, 2] = torch.nan
    assert layer(SparseTensor(feats, coords)).feats.isnan().any(0).nonzero().tolist() == [[2], [3]]


@pytest.mark.parametrize("size", [1, 3])
def test_the_layer_fuses_and_follows_autocast(device, size):
    x = SparseTensor(torch.randn(60, 8), random_voxels(200)[:60]).to(device)
    conv = nn.SparseConv3d(8, 16, size, bias=True, groups=8)
    block = torch.nn.Sequential(conv, nn.SparseBatchNorm(16, relu=True)).to(device)
    assert conv.weight.shape == (size**3, 1, 16) and "groups=8" in repr(conv)
    with torch.autocast(device.type, torch.bfloat16):
        out = block(x).feats
    out.sum().backward()
    assert (out.dtype, conv.weight.grad.dtype) == (torch.bfloat16, torch.float32)
    assert_rounded(nn.fuse_for_inference(block)(x).feats, block.eval()(x).feats, 64)


def test_bad_groups(device):
    x = SparseTensor(torch.ones(1, 4), torch.tensor([[0, 0, 0, 0]])).to(device)
    weight = x.feats.new_ones(1, 1, 4)
    with pytest.raises(ValueError, match="groups must divide in_channels"):
        nn.SparseConv3d(4, 6, groups=4)
    with pytest.raises(ValueError, match="groups must divide the weight's 4"):
        conv3d(x, weight, groups=3)
    with pytest.raises(ValueError, match=r"feats must have shape \(1, 2\)"):
        conv3d(x, weight, groups=2)
    with raises_fault(IndexError, "out of range"):
        conv3d(x, weight, kernel_map=KernelMap(x.coords[:, :1] + 1, 1), groups=4)
