"""Pruning, merging, splitting, arithmetic, and the clouds of a batch."""

import pickle

import numpy as np
import pytest
import torch

from tests.sparse.test_tensor import afresh, assert_same_tensor, cloud
from tests.support import assert_equal, assert_rounded, raises_fault
from torch_pcops import nn, sparse
from torch_pcops.sparse import SparseTensor, conv3d, kernel_map


def volume(x):
    return x.dense(8, origin=-4, batch_size=2)


def test_pruning_keeps_the_way_back_up(device):
    x, weight = cloud(device=device), torch.randn(8, 2, 2, device=device)
    coarse = conv3d(x, weight.requires_grad_(), stride=2)
    keep = torch.rand(len(coarse), device=device) < 0.5
    pruned = coarse[keep]
    assert_equal((pruned.coords, pruned.feats), (coarse.coords[keep], coarse.feats[keep]))
    up, zeroed = (
        conv3d(y, weight, stride=2, transposed=True) for y in (pruned, coarse * keep[:, None])
    )
    assert up.coords is x.coords
    assert_rounded(up.feats, zeroed.feats, 16)
    grads = (torch.autograd.grad(y.feats.sum(), weight, retain_graph=True)[0] for y in (up, zeroed))
    assert_rounded(*grads, 256)


def test_pruned_tensors_do_not_share_wrong_maps(device):
    x, weight = cloud(device=device), torch.randn(27, 2, 2, device=device)
    for y in (x, x[x.feats[:, 0] > 0], x[x.feats[:, 0] < 0], x[x.feats[:, 0] > 99], x):
        assert_same_tensor(conv3d(y, weight), conv3d(afresh(y), weight))


def test_a_mask_is_one_bool_for_each_voxel():
    x = cloud()
    for index in (0, slice(2), torch.zeros(len(x), dtype=torch.int64)):
        with pytest.raises(TypeError, match="mask must be a bool tensor"):
            x[index]
    with pytest.raises(ValueError, match="mask must have shape"):
        x[torch.ones(len(x), 1, dtype=torch.bool)]


def test_union_and_lookup(device):
    x, y = cloud(300, device), cloud(300, device)
    both = sparse.union([x, y])
    assert_equal(both.coords, torch.cat([x.coords, y.coords]).unique(dim=0))
    assert_equal(volume(both), volume(x) + volume(y))
    rows = sparse.lookup(x, both)
    assert (rows >= 0).sum() == len(x)
    assert_equal(x.coords[rows[rows >= 0]], both.coords[rows >= 0])
    assert_equal(sparse.union([x, y], "first").feats[sparse.lookup(both, x.coords)], x.feats)
    for call in (sparse.lookup, lambda *pair: sparse.union(pair)):
        with pytest.raises(ValueError, match="stride"):
            call(x, SparseTensor(y.feats, y.coords, 2))


def test_a_union_goes_back_up_as_its_first_tensor_does(device):
    x = cloud(device=device)
    both = sparse.union([kernel_map(x, 2, 2)[1], kernel_map(cloud(device=device), 2, 2)[1]])
    assert kernel_map(both, 2, 2, transposed=True)[1].coords is x.coords


@pytest.mark.parametrize(
    ("reduce", "value", "grad"),
    [("sum", 5, [1, 1]), ("mean", 2.5, [0.5, 0.5]), ("max", 4, [0, 1]), ("first", 1, [1, 0])],
)
def test_coalesce(device, reduce, value, grad):
    coords = torch.tensor([[0, 5, 0, 0], [0, 1, 0, 0], [0, 5, 0, 0]], device=device)
    feats = torch.tensor([[1.0], [2.0], [4.0]], device=device, requires_grad=True)
    x = sparse.coalesce(SparseTensor(feats, coords, shape=6), reduce)
    assert x.coords[:, 1].tolist() == [1, 5] and x.feats.tolist() == [[2], [value]]
    assert torch.autograd.grad(x.feats.sum(), feats)[0][::2, 0].tolist() == grad
    with raises_fault(ValueError, "outside the supported range"):
        sparse.coalesce(SparseTensor(feats, coords - 1), reduce)


def test_empty_clouds_keep_their_place(device):
    x, empty = cloud(9, device, 1), cloud(0, device, 1)
    pair = sparse.collate([x, x])
    for batch in (sparse.collate([x, empty]), pair[pair.coords[:, 0] == 0]):
        for y in (batch, pickle.loads(pickle.dumps(batch)), nn.SparseMaxPool3d(2)(batch)):
            assert y.count_clouds() == len(y.dense(2)) == len(nn.SparseGlobalAvgPool()(y)) == 2
            assert [len(part) for part in y.unbind()] == [len(y), 0]
        with pytest.raises(ValueError, match="batch_size must be from 2"):
            batch.dense(2, batch_size=1)
    assert empty and len(empty) == 0 and empty.unbind() == []


def test_too_small_a_batch_size_is_an_error(device):
    x = cloud(9, device, 1)
    with raises_fault(ValueError, "batch_size"):
        sparse.collate([x, x]).dense(2, batch_size=1)


def test_unbind_takes_clouds_in_any_order(device):
    x = cloud(device=device, batches=3)
    for i, part in enumerate(x.unbind()):
        own = x.coords[:, 0] == i
        assert_equal((part.feats, part.coords[:, 1:]), (x.feats[own], x.coords[own, 1:]))
        assert not part.coords[:, 0].any()


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, y, row: (x - y) * y / (y + 3),
        lambda x, y, row: 2 - (-x) * 3 + 1 / y,
        lambda x, y, row: row * x + (row - y) / row + row / y,
        lambda x, y, row: np.float32(2) * sum([x, y]),
    ],
)
def test_arithmetic_acts_on_the_features(formula):
    x = cloud()
    y, row = x.with_feats(torch.rand_like(x.feats) + 1), torch.tensor([2.0, 5.0])
    assert_equal(formula(x, y, row).feats, formula(x.feats, y.feats, row))
    assert formula(x, y, row).coords is x.coords


def test_what_arithmetic_refuses():
    x = cloud()
    assert_equal((x * x.with_feats(x.feats[:, :1])).feats, x.feats * x.feats[:, :1])
    with pytest.raises(ValueError, match="must broadcast to the features"):
        x * torch.ones(2, 2)
    with pytest.raises(ValueError, match="same voxels"):
        x * SparseTensor(x.feats, x.coords.flip(0))
    with pytest.raises(TypeError):
        x + "1"


def test_casts():
    x = cloud()
    for name in ("half", "bfloat16", "double", "float", "clone"):
        assert_equal(getattr(x, name)().feats, getattr(x.feats, name)())
    assert x.clone().feats is not x.feats


@pytest.mark.parametrize(
    "layer", [torch.nn.ReLU(), torch.nn.Linear(2, 2), torch.nn.Dropout(), torch.nn.GELU()]
)
def test_a_dense_layer_says_what_to_use_instead(layer):
    with pytest.raises(TypeError, match="SparseReLU or SparsePointwise"):
        layer(cloud())


def test_the_initialiser_counts_fans_as_a_dense_layer_does():
    for mode in ("fan_in", "fan_out"):
        torch.manual_seed(1)
        dense = torch.nn.init.kaiming_uniform_(torch.empty(5, 4, 3, 3, 3), mode=mode)
        weight = nn.SparseConv3d(4, 5).weight
        torch.manual_seed(1)
        assert sparse.init_weight_(weight, torch.nn.init.kaiming_uniform_, mode=mode) is weight
        assert_equal(weight.data, dense.flatten(2).permute(2, 1, 0))
