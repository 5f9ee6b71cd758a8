import copy
import json
import pickle

import numpy as np
import pytest
import torch

from tests.support import assert_equal, assert_rounded, golden, golden_cases
from torch_pcops.compat import torchsparse as older
from torch_pcops.compat import torchsparse2 as torchsparse
from torch_pcops.compat.torchsparse import backbones as older_backbones
from torch_pcops.compat.torchsparse2 import SparseTensor, backbones, tensor
from torch_pcops.compat.torchsparse2 import nn as spnn
from torch_pcops.compat.torchsparse2.nn import functional as F
from torch_pcops.compat.torchsparse2.utils import make_tensor, tensor_cache
from torch_pcops.compat.torchsparse2.utils.collate import sparse_collate_fn
from torch_pcops.compat.torchsparse2.utils.quantize import sparse_quantize

MODES = "hashmap_on_the_fly", "hashmap"


def cloud(device, channels=3, side=6, twins=0, spatial_range=None):
    coords = (torch.rand(2, side, side, side) < 0.25).nonzero().int()
    coords = coords[torch.cat([torch.randperm(len(coords)), torch.randint(9, (twins,))])]
    feats = torch.randn(len(coords), channels, dtype=torch.float64)
    return SparseTensor(feats, coords, 1, spatial_range).to(device, non_blocking=False)


def of_ones(x, size=3, **options):
    return F.conv3d(x, x.F.new_ones(size**3, 1, 1), size, **options)


def pair(device):
    coords = torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]], dtype=torch.int32, device=device)
    return SparseTensor(torch.ones(2, 1, device=device), coords)


@pytest.mark.parametrize(
    "case", [case for case in golden_cases("torchsparse2") if case not in ("table", "weights")]
)
def test_recorded_layers(device, monkeypatch, case):
    g = golden("torchsparse2", case, device)
    setup = json.loads(g["setup"])
    for name in ("kmap_mode", "downsample_mode"):
        monkeypatch.setitem(F.conv_config.get_default_conv_config(), name, setup[name])
    monkeypatch.setattr(tensor, "_allow_negative_coordinates", setup["negative"])
    start = SparseTensor(g["feats"], g["coords"], setup["stride"], setup["spatial_range"])
    for _ in ("building the maps", "finding them cached"):
        x = start
        for i, options in enumerate(setup["layers"]):
            layer = spnn.Conv3d(2, 2, **options).to(device)
            layer.load_state_dict({k: g[f"{k}{i}"] for k in ("kernel", "bias") if f"{k}{i}" in g})
            x = layer(x)
            assert_equal([x.C, x.F], [g[f"coords{i}"], g[f"out{i}"]])
            assert json.dumps([x.s, x.spatial_range]) == g[f"level{i}"]


def test_recorded_hash_table(device):
    g = golden("torchsparse2", "table", device)
    state = torch.zeros(400, device=device).long(), torch.zeros(400, device=device).int()
    torchsparse.backend.GPUHashTable(*state).insert_coords(g["coords"])
    table = torchsparse.backend.GPUHashTable(*state)
    for name, *window, volume in (
        ("k2", (2, 2, 2), (1, 1, 1), 8),
        ("k313s2", (3, 1, 3), (2, 2, 1), 9),
    ):
        window = [make_tensor(x, torch.int32, device) for x in window]
        assert_equal(table.lookup_coords(g["queries"], *window, volume), g[name])

    table, keys = torchsparse.backend.GPUHashTable(3), torch.tensor([7, 0, 9], device=device)
    table.insert_vals(keys[:2]), table.insert_vals(keys[2:])
    assert table.lookup_vals(keys.new_tensor([9, 0, 5, 7]))[:4].tolist() == [1, 2, 0, 1]
    with pytest.raises(ValueError, match="cannot hold"):
        table.insert_vals(keys)


def test_recorded_weights(device):
    g = golden("torchsparse2", "weights", device)
    assert_rounded(F.calc_ti_weights(g["points"], g["idx"], 2), g["out"], 8)


def test_the_batch_comes_first(device):
    x = pair(device)
    assert of_ones(x).F.flatten().tolist() == [2, 2]
    x.C = x.C.roll(-1, 1)
    assert of_ones(x).F.flatten().tolist() == [1, 1]
    x = pair(device)
    moved = F.sphash(x.C, x.C.new_tensor([[1, 0, 0]]))
    assert F.sphashquery(moved, F.sphash(x.C)).tolist() == [[1, -1]]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (2, 1), (2, 2), (3, 2)])
def test_gradients_with_duplicate_voxels(device, mode, size, stride):
    x = cloud(device, 2, 4, twins=4)
    weight = torch.randn(size**3, 2, 2, dtype=torch.float64, device=device)
    options = {"stride": stride, "padding": size // 3, "config": {"kmap_mode": mode}}

    def there_and_back(feats, weight):
        y = F.conv3d(SparseTensor(feats, x.C), weight, size, **options)
        return F.conv3d(y, weight, size, transposed=True, **options).F

    inputs = x.F.requires_grad_(), weight.requires_grad_()
    assert torch.autograd.gradcheck(there_and_back, inputs, fast_mode=True)
    if stride > 1:
        out, first = there_and_back(*inputs), (x.C[-4:, None] == x.C).all(2).int().argmax(1)
        assert out[-4:].any()
        assert_equal(out[-4:], out[first])


def test_a_map_serves_only_what_it_was_built_for(device):
    x = pair(device)
    of_ones(x)
    (route,) = x._caches.kmaps.values()
    of_ones(spnn.SiLU()(x + x))
    assert list(x._caches.kmaps.values()) == [route]
    for twin in (copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        assert of_ones(twin).F.flatten().tolist() == [2, 2]
    x.C[1, 1:] = 8
    assert of_ones(x).F.flatten().tolist() == [1, 1]
    coarse = [of_ones(x, stride=2, padding=padding).C[:, 1].tolist() for padding in (0, 1)]
    assert coarse == [[0, 3], [0, 4]]


@pytest.mark.slow
@pytest.mark.parametrize("version", ["1.4", "2.1"])
def test_a_compiled_layer_sees_a_write(device, version):
    x, library = pair(device), torchsparse if version == "2.1" else older
    x, layer = library.SparseTensor(x.F, x.C), library.nn.Conv3d(1, 1).to(device)
    torch.nn.init.ones_(layer.kernel)
    compiled = torch.compile(layer, backend="eager")
    assert compiled(x).F.flatten().tolist() == [2, 2]
    x.C[1, 1] = 50
    assert compiled(x).F.flatten().tolist() == [1, 1]


def test_one_cache_for_all_tensors(device):
    tensor_cache.set_tensor_cache_mode(tensor_cache.TensorCacheMode.GLOBAL_TENSOR_CACHE)
    try:
        near, far = pair(device), pair(device)
    finally:
        tensor_cache.set_tensor_cache_mode(tensor_cache.TensorCacheMode.SEPARATE_TENSOR_CACHE)
        tensor_cache.clear_global_tensor_cache()
    far.C *= 2
    assert near._caches is far._caches is not pair(device)._caches
    assert [of_ones(x).F.sum() for x in (near, far)] == [4, 2]


def test_going_up_from_pruned_voxels(device):
    x = cloud(device, 1, spatial_range=(2, 6, 6, 6))
    coarse = of_ones(x, 2, stride=2)
    pruned = SparseTensor(coarse.F[::2], coarse.C[::2], 2)
    pruned._caches = coarse._caches
    coarse.F[1::2] = 0
    ours, whole = (of_ones(y, 2, stride=2, transposed=True) for y in (pruned, coarse))
    assert_equal([ours.F, ours.C], [whole.F, x.C])


def test_sums_and_volumes(device):
    a, b = (cloud(device, spatial_range=(2, 6, 6, 6)) for _ in range(2))
    volume = a.F.new_zeros(2, 6, 6, 6, 3).index_put(a.C.long().unbind(1), a.F)
    assert_equal(a.dense(), volume)
    total = torchsparse.generative_add(a, b)
    assert_equal(
        [total.dense(), total.C], [volume + b.dense(), torch.cat([a.C, b.C]).unique(dim=0)]
    )
    assert_equal(torchsparse.cat([a, a]).F, a.F.repeat(1, 2))
    assert a.half() is a and a.F.dtype == torch.float16 and a.cpu().C.device.type == "cpu"


def test_layers_that_read_the_batch_column(device):
    x = cloud(device, 4)
    clouds = [x.C[:, 0] == b for b in range(2)]
    assert_equal(spnn.GlobalMaxPool()(x), torch.stack([x.F[rows].amax(0) for rows in clouds]))
    alone = torch.nn.functional.group_norm(x.F[clouds[1]].T[None], 2)[0].T
    torch.testing.assert_close(spnn.GroupNorm(2, 4).to(x.F)(x).F[clouds[1]], alone)
    assert_equal(spnn.SparseCrop((0, 0, 2))(x).C, x.C[x.C[:, 3] >= 2])
    rows = spnn.InstanceNorm(len(x.F))(x).F
    torch.testing.assert_close(rows, torch.nn.functional.layer_norm(x.F, (4,)))


def test_data_sets():
    points = np.array([[-0.5, 3, 0], [-0.25, 3.5, 0], [7, 0, 0]])
    voxels, inverse = sparse_quantize(points, 1, return_inverse=True)
    assert voxels.tolist() == [[-1, 3, 0], [7, 0, 0]] and inverse.tolist() == [0, 0, 1]
    batch = sparse_collate_fn([{"x": SparseTensor(np.ones((2, 1)), voxels)}] * 2)["x"]
    assert isinstance(batch, SparseTensor) and batch.C[1:3].tolist() == [
        [0, 7, 0, 0],
        [1, -1, 3, 0],
    ]


@pytest.mark.parametrize(("name", "levels"), [("SparseResNet21D", 5), ("SparseResUNet42", 9)])
def test_backbones(device, name, levels):
    x, model = cloud(device, 4, 32), getattr(backbones, name)(width_multiplier=0.125)
    model.load_state_dict(getattr(older_backbones, name)(width_multiplier=0.125).state_dict())
    outputs = model.to(x.F).eval()(x)
    outputs[-1].F.sum().backward()
    assert len(outputs) == levels and all(len(y.F) for y in outputs)
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_bad_input(device):
    x = pair(device)
    with pytest.raises(ValueError, match="came through none"):
        of_ones(x, 2, stride=2, transposed=True)
    with pytest.raises(ValueError, match="needs a spatial_range"):
        of_ones(x, 2, stride=2, transposed=True, generative=True)
    with pytest.raises(ValueError, match="needs transposed"):
        of_ones(x, generative=True)
    with pytest.raises(ValueError, match="kmap_mode must be"):
        of_ones(x, config={"kmap_mode": "grid"})
    with pytest.raises(ValueError, match="needs a tensor that was given"):
        x.dense()
    with pytest.warns(UserWarning, match="ignores dilation"):
        assert of_ones(x, dilation=2).F.sum() == 4
    with pytest.raises(NotImplementedError, match="ToBEVReduction"):
        spnn.ToBEVReduction()
    x.C = x.C.long()
    with pytest.raises(TypeError, match="coords must be int32"):
        of_ones(x)
