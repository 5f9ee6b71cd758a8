"""Bounded grids, layers that make voxels, and two dimensions, against dense layers."""

import pickle

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.cases.sparse_tensor import random_voxels
from tests.support import assert_equal, assert_rounded, raises_fault
from torch_pcops import nn, sparse
from torch_pcops._core import kernels
from torch_pcops.sparse import SparseTensor, _coords, conv3d, kernel_map


def boxed(shape, device, channels=2):
    coords = (torch.rand(2, *shape) < 0.15).nonzero()
    feats = torch.rand(len(coords), channels, dtype=torch.float64) + 1
    return SparseTensor(feats, coords, shape=shape).to(device)


def dense_weight(layer):
    return layer.weight.unflatten(0, layer.kernel_size).permute(4, 3, 0, 1, 2)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("window", [(3, 2, 1), (2, 2, 0), (3, 1, 1), (3, 1, 0), (1, 1, 0)])
def test_a_bounded_layer_is_the_dense_one(device, window, transposed):
    x = boxed((7, 6, 9), device)
    layer = nn.SparseConv3d(2, 3, *window, transposed=transposed, generative=True).to(x.feats)
    dense, weight = functional.conv3d, dense_weight(layer)
    if transposed:
        dense, weight = functional.conv_transpose3d, weight.transpose(0, 1)
    expected, y = dense(x.dense(), weight, None, *window[1:]), layer(x)
    assert y.shape == expected.shape[2:] and len(y) == expected.any(1).sum()
    assert_rounded(y.dense(), expected, 64)


def test_an_output_beyond_the_grid_does_not_reach_the_next_layer(device):
    x = SparseTensor(torch.ones(1, 1), torch.tensor([[0, 2, 0, 0]]), shape=(3, 1, 1)).to(device)
    ones = x.feats.new_ones(27, 1, 1)
    y = conv3d(conv3d(x, ones[:3], None, (3, 1, 1), (2, 1, 1), 0), ones)
    assert y.feats.tolist() == [[1]] and y.shape == (1, 1, 1)


def test_the_grid_travels_with_the_tensor(device):
    x = boxed((7, 6, 9), device)
    coarse = pickle.loads(pickle.dumps(kernel_map(x, 2, 2)[1]))
    assert coarse.shape == (3, 3, 4) and "shape=(3, 3, 4)" in repr(coarse)
    assert kernel_map(coarse, 2, 2, transposed=True)[1].shape == x.shape
    assert kernel_map(coarse, 2, 2, transposed=True, out_coords=x.coords.long())[1].shape == x.shape
    assert sparse.collate(x.unbind()).shape == x[x.feats[:, 0] > 1.5].shape == x.shape


def test_bad_grids(device):
    feats, coords = torch.ones(1, 1, device=device), torch.tensor([[0, 2, 0, 0]], device=device)
    with raises_fault(ValueError, "shape.*outside"):
        SparseTensor(feats, coords, shape=2)
    with raises_fault(ValueError, "shape.*outside"):
        kernel_map(SparseTensor(feats, coords, shape=3), out_coords=-coords)
    with pytest.raises(ValueError, match="shape must be from 1"):
        SparseTensor(feats, coords, shape=0)
    with pytest.raises(ValueError, match="too small for kernel_size"):
        kernel_map(SparseTensor(feats, coords, shape=3), 4, 2, 0)


def test_a_generative_layer_of_stride_one_has_a_map_of_its_own(device):
    x = SparseTensor(torch.ones(1, 1), torch.tensor([[0, 0, 0, 0]])).to(device)
    for _ in range(2):
        assert len(kernel_map(x)[1]) == 1 and len(kernel_map(x, generative=True)[1]) == 27


def test_out_coords_of_another_stride_are_an_error():
    x = SparseTensor(torch.ones(1, 1), torch.tensor([[0, 1, 1, 1]]), 4)
    fine = SparseTensor(torch.ones(1, 1), torch.tensor([[0, 4, 4, 4]]))
    with pytest.raises(ValueError, match=r"out_coords must have the output's stride \(2, 2, 2\)"):
        conv3d(x, torch.ones(8, 1, 1), stride=2, transposed=True, out_coords=fine)


def test_two_dimensional_layers(device):
    x = boxed((9, 8, 1), device)
    image = x.dense()[..., 0]
    layer = nn.SparseConv2d(2, 3, (3, 2), 2, (1, 0), bias=False).to(x.feats)
    expected = functional.conv2d(image, dense_weight(layer)[..., 0], None, 2, (1, 0))
    assert layer(x).stride == (2, 2, 1)
    assert_rounded(layer(x).dense()[..., 0], expected, 16)
    assert_equal(nn.SparseMaxPool2d(2)(x).dense()[..., 0], functional.max_pool2d(image, 2))
    means = functional.avg_pool2d(image, 2) / functional.avg_pool2d(image.sign(), 2)
    assert_rounded(nn.SparseAvgPool2d(2)(x).dense()[..., 0], means.nan_to_num(), 4)
    fused = nn.fuse_for_inference(torch.nn.Sequential(layer, nn.SparseReLU()))
    assert type(fused[1]) is torch.nn.Identity
    assert_rounded(fused(x).dense()[..., 0], expected.relu(), 16)
    with pytest.raises(ValueError, match="kernel_size must be one number or two"):
        nn.SparseConv2d(2, 3, (3, 3, 3))


@pytest.mark.parametrize("shape", [None, (20, 21, 22)])
@pytest.mark.parametrize("kind", [nn.SparseMaxPool3d, nn.SparseAvgPool3d])
def test_a_large_window_pools_without_a_table(device, kind, shape):
    coords = random_voxels(900, 10) + torch.tensor([0, 10, 10, 10]) * (shape is not None)
    feats = torch.randint(3, (len(coords), 4), device=device).double().requires_grad_()
    x, tabled = (SparseTensor(feats, coords.to(device), shape=shape) for _ in range(2))
    kernel_map(tabled, (8, 4, 5), (8, 4, 5))
    y, expected = kind((8, 4, 5))(x), kind((8, 4, 5))(tabled)
    assert all(len(entry.kernel_map.table) == 1 for entry in x._maps.values())
    assert_equal((y.coords, y.feats), (expected.coords, expected.feats))
    grad = torch.randn_like(y.feats)
    assert_rounded(*(torch.autograd.grad(out.feats, feats, grad)[0] for out in (y, expected)))
    assert kernel_map(y, (8, 4, 5), (8, 4, 5), transposed=True)[1].coords is x.coords


def test_pooling_past_its_limit_is_refused_before_a_table_is_made(monkeypatch):
    coords = torch.zeros(70_000, 4, dtype=torch.int32)
    coords[:, 1] = torch.arange(70_000) * 32
    x = SparseTensor(torch.ones(70_000, 1), coords)
    monkeypatch.setattr("torch_pcops.sparse._map_cache._build", None)
    assert len(nn.SparseMaxPool3d(32)(x)) == 70_000
    for layer in (nn.SparseMaxPool3d(32, 1), nn.SparseAvgPool3d(32, 16)):
        with pytest.raises(ValueError, match=r"kernel_size \(32, 32, 32\) is too large"):
            layer(x)


def test_voxelize_within_bounds(device):
    points = torch.tensor([[-0.9, 0, 0], [1.2, 0.7, 0], [1e30, 0, 0], [1.4, 0.6, 0], [2, 0, 0]])
    points, feats = points.to(device), torch.arange(1.0, 6, device=device)[:, None]
    bounds, batch = np.array([-1, 0, 0, 2, 1, 0.5]), torch.tensor([0, 0, 0, 0, 1], device=device)
    x, inverse = sparse.voxelize(points, feats, 0.5, batch=batch, reduce="sum", bounds=bounds)
    assert x.coords.tolist() == [[0, 0, 0, 0], [0, 4, 1, 0]] and x.feats.tolist() == [[1], [6]]
    assert inverse.tolist() == [0, 1, -1, 1, -1] and x.dense().shape == (2, 1, 6, 2, 1)
    back = sparse.devoxelize(x, points[:2], 0.5, mode="nearest", bounds=bounds)
    assert back.tolist() == [[1], [6]]
    for bad in ((0, 0, 0, 1, 1), (0, 0, 0, 1, 1, 0), (0, 0, 0, 1, 1, float("nan"))):
        with pytest.raises(ValueError, match="bounds must"):
            sparse.voxelize(points, feats, 0.5, bounds=bad)


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_voxel_size_may_be_an_array(make):
    points = torch.rand(50, 3)
    for size in ([0.25, 0.5, 0.125], 0.25):
        expected = sparse.voxelize(points, points, size)[0].coords
        assert_equal(sparse.voxelize(points, points, make(size))[0].coords, expected)


@pytest.mark.parametrize("size", [(1, 1, 1), (2, 4, 8)])
def test_centred_devoxelize_undoes_voxelize(device, size):
    points = (torch.tensor([[0.5, 0.5, 0.5], [1.5, 0.5, 0.5]]) * torch.tensor(size)).to(device)
    x = sparse.voxelize(points, torch.tensor([[0.0], [8.0]], device=device), size)[0]
    assert sparse.devoxelize(x, points, size)[:, 0].tolist() == pytest.approx([4, 8])
    assert sparse.devoxelize(x, points, size, centred=True)[:, 0].tolist() == pytest.approx([0, 8])
    coarse = SparseTensor(x.feats, x.coords, 2)
    assert sparse.devoxelize(coarse, 2 * points, size, centred=True)[0].item() == 0
    with pytest.raises(ValueError, match="centred=True needs"):
        sparse.devoxelize(x, points, size, mode="nearest", centred=True)


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("count", "span"), [(1, 1), (129, 2), (5000, 300), (5000, 2**18), (1_200_000, 40)]
)
def test_sorting_finds_the_voxels_that_hashing_does(device, set_threads, count, span):
    set_threads(3)
    voxels = random_voxels(min(count, 50_000), span, 3)
    cells = voxels[torch.randint(len(voxels), (count,))]
    cells[1::7] = -1
    with kernels.forced("cpu.merge_voxels.hashed"):
        expected = _coords.link_voxels(cells, _coords.POINT, False, False)
    assert_equal(_coords.merge_by_sorting(cells.to(device)), expected)


def test_sorting_gives_way_where_it_has_no_key(device):
    for cells in (random_voxels(100, 2**30), torch.full((5, 4), -1).int()):
        assert _coords.merge_by_sorting(cells.to(device)) is None


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.float16, torch.int32, torch.float64, torch.complex64]
)
@pytest.mark.sanitizer
def test_dense_crops_features_of_any_type(device, dtype):
    volume = torch.randint(5, (2, 11, 4, 5, 6), device=device).to(dtype)
    x = sparse.from_dense(volume)
    assert_equal(x.dense((2, 3, 9), origin=(1, 1, 0))[..., :6], volume[:, :, 1:3, 1:4])


def test_dense_has_second_derivatives(device):
    x = boxed((4, 3, 3), device)
    feats = x.feats.requires_grad_()
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda feats: x.with_feats(feats).dense(2), feats)
