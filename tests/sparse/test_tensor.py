"""The sparse tensor, and the maps that it carries."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch.utils import _pytree
from torch.utils.data import DataLoader

from tests.cases.sparse_tensor import random_voxels
from tests.support import assert_equal, assert_rounded, raises_fault
from torch_pcops import sparse
from torch_pcops.sparse import SparseTensor, _map_cache, conv3d, kernel_map


def cloud(count=80, device="cpu", batches=2):
    coords = random_voxels(count, batches=batches)
    return SparseTensor(torch.randn(len(coords), 2), coords).to(device)


def afresh(x):
    return SparseTensor(x.feats.clone(), x.coords.clone(), x.stride)


def assert_same_tensor(actual, expected):
    assert actual.stride == expected.stride
    assert_equal((actual.coords, actual.feats), (expected.coords, expected.feats))


class UNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        shapes = (27, 2, 4), (8, 4, 4), (27, 4, 4), (8, 4, 4), (27, 8, 3)
        self.weights = torch.nn.ParameterList(torch.randn(shape) / 4 for shape in shapes)

    def forward(self, x):
        fine = conv3d(x, self.weights[0], relu=True)
        coarse = conv3d(fine, self.weights[1], stride=2)
        coarse = coarse + conv3d(coarse, self.weights[2])
        up = conv3d(coarse, self.weights[3], stride=2, transposed=True)
        return conv3d(sparse.cat([fine, up]), self.weights[4])


def with_maps(x):
    kernel_map(x)
    coarse = kernel_map(x, 2, 2)[1]
    kernel_map(coarse)
    kernel_map(coarse, 2, 2, transposed=True)
    return x


def collate_with_maps(samples):
    return with_maps(sparse.collate(samples))


@pytest.fixture
def forbid_building(monkeypatch):
    return lambda: monkeypatch.setattr(_map_cache, "_build", None)


def test_derived_tensors_share_maps_in_both_directions(device):
    x = cloud(device=device)
    assert kernel_map(x + x)[0] is kernel_map(x.with_feats(x.feats[:, :1]))[0]
    down, coarse = kernel_map(x, 2, 2)
    up, fine = kernel_map(coarse, 2, 2, transposed=True)
    assert up is down.transposed() and fine.coords is x.coords
    assert kernel_map(fine)[0] is kernel_map(x)[0]


LAYERS = [
    {"kernel_size": 3},
    {"kernel_size": 3, "dilation": 2},
    {"kernel_size": 3, "padding": 0},
    {"kernel_size": 3, "transposed": True},
    {"kernel_size": 2, "stride": 2},
    {"kernel_size": 3, "stride": 2},
    {"kernel_size": 2, "stride": 2, "padding": 1},
    {"kernel_size": 2, "stride": 2, "transposed": True, "generative": True},
]


def test_what_is_cached_changes_no_result(device):
    shared = cloud(device=device)
    weight = torch.randn(27, 2, 2, device=device)

    def through(x, *layers):
        for layer in layers:
            x = conv3d(x, weight[: layer["kernel_size"] ** 3], **layer)
        return x

    for first in LAYERS:
        ups = [layer | {"transposed": True} for layer in LAYERS[4:7] if first in LAYERS[4:7]]
        for second in LAYERS + ups:
            assert_same_tensor(
                through(shared, first, second), through(afresh(shared), first, second)
            )
    for _ in range(2):
        given = {"kernel_size": 3, "out_coords": random_voxels(30).to(device)}
        assert_same_tensor(through(shared, given), through(afresh(shared), given))


def test_writing_to_coordinates_outdates_their_maps(device):
    x, network = with_maps(cloud(device=device)), UNet().to(device)
    kernel_map(x, 2, 2)[1].coords.add_(1)
    assert_same_tensor(network(x), network(afresh(x)))
    x.coords[:, 1] *= 3
    assert_same_tensor(network(copy.deepcopy(x)), network(afresh(x)))
    assert_same_tensor(network(x), network(afresh(x)))


def test_maps_built_in_inference_mode_serve_training(device):
    x, network = cloud(device=device), UNet().to(device)
    with torch.inference_mode():
        network(x)
    assert not any(leaf.is_inference() for leaf in _pytree.tree_leaves(x))
    network(x).feats.sum().backward()


def test_maps_are_freed_without_the_garbage_collector():
    gc.disable()
    try:
        x = with_maps(cloud())
        table = weakref.ref(kernel_map(x, 2, 2)[0].table)
        del x
        assert table() is None
    finally:
        gc.enable()


def saved_and_loaded(x):
    file = io.BytesIO()
    torch.save(x, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x)),
        saved_and_loaded,
        lambda x: _pytree.tree_map(torch.clone, x),
    ],
    ids=["deepcopy", "pickle", "save", "pytree"],
)
def test_copies_keep_their_maps_and_their_way_back_up(device, forbid_building, duplicate):
    x, network = with_maps(cloud(device=device)), UNet().to(device)
    forbid_building()
    assert duplicate(x).coords is not x.coords
    assert_same_tensor(network(duplicate(x)), network(x))
    coarse = duplicate(kernel_map(x, 2, 2)[1])
    assert_equal(kernel_map(coarse, 2, 2, transposed=True)[1].coords, x.coords)


@pytest.mark.slow
def test_maps_are_built_in_a_loader_worker(device, forbid_building):
    samples, network = [cloud(batches=1) for _ in range(3)], UNet().to(device)
    options = {"collate_fn": collate_with_maps, "pin_memory": device.type == "cuda"}
    (batch,) = DataLoader(samples, 3, num_workers=1, **options)
    assert device.type == "cpu" or all(x.is_pinned() for x in (batch.feats, batch.coords))
    expected = network(sparse.collate(samples).to(device))
    forbid_building()
    assert_same_tensor(network(batch.to(device, non_blocking=True)), expected)


def assert_same_with_gradients(traced, network, x):
    results = []
    for module in (traced, network):
        feats = module(x).feats
        results.append([feats, *torch.autograd.grad(feats.square().sum(), [*module.parameters()])])
    for actual, expected in zip(*results, strict=True):
        assert_rounded(actual, expected, 256)


@pytest.mark.slow
def test_a_network_given_its_maps_compiles_whole(device):
    torch.compiler.reset()
    network = UNet().to(device)
    compiled = torch.compile(network, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_with_gradients(compiled, network, with_maps(cloud(80, device)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_with_gradients(compiled, network, with_maps(cloud(150, device)))


@pytest.mark.slow
def test_a_network_given_its_maps_exports(device):
    network, x = UNet().to(device), with_maps(cloud(80, device))
    sizes = torch.export.AdditionalInputs()
    for example in (x, with_maps(cloud(200, device))):
        sizes.add((example,))
    program = torch.export.export(network, (x,), dynamic_shapes=sizes)
    assert "voxel" not in str(program.graph)
    file = io.BytesIO()
    torch.export.save(program, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_same_with_gradients(loaded, network, with_maps(cloud(150, device)))


def test_to_changes_only_the_features_type():
    x = cloud().to(torch.float16)
    assert (x.dtype, x.coords.dtype, x.device.type) == (torch.float16, torch.int32, "cpu")
    assert all(leaf.is_meta for leaf in _pytree.tree_leaves(with_maps(x).to("meta")))


def test_addition_and_cat_need_the_same_voxels(device):
    x = cloud(device=device)
    assert_equal((x + afresh(x)).feats, 2 * x.feats)
    assert_equal(sparse.cat([x, afresh(x)]).feats, x.feats.repeat(1, 2))
    for join in (SparseTensor.__add__, lambda *both: sparse.cat(both)):
        with pytest.raises(ValueError, match="same voxels"):
            join(x, SparseTensor(x.feats, x.coords.flip(0)))
        with pytest.raises(ValueError, match="must have stride"):
            join(x, SparseTensor(x.feats, x.coords, 2))
    with pytest.raises(ValueError, match="must have 2 channels"):
        x + x.with_feats(x.feats[:, :1])


def test_collate_numbers_the_clouds():
    samples = [cloud(count, batches=1) for count in (5, 0, 9)]
    (batch,) = DataLoader([{"cloud": x} for x in samples], 3)
    for i, x in enumerate(samples):
        own = batch["cloud"].coords[:, 0] == i
        assert_equal(batch["cloud"].coords[own, 1:], x.coords[:, 1:])
        assert_equal(batch["cloud"].feats[own], x.feats)
        assert not x.coords[:, 0].any()
    with pytest.raises(ValueError, match=r"samples\[1\] must be one cloud"):
        sparse.collate([samples[0], cloud()])
    with pytest.raises(ValueError, match="must not be empty"):
        sparse.collate([])


def test_a_volume_beyond_reason_is_an_error():
    with pytest.raises(ValueError, match="the volume must have fewer"):
        cloud().dense(2**30)


def test_dense_and_back(device):
    volume = torch.randn(2, 3, 4, 5, 6, device=device) * (torch.rand(2, 1, 4, 5, 6) < 0.4).to(
        device
    )
    volume[1, 0, 3, 4, 5] = 1
    x = sparse.from_dense(volume.requires_grad_(), origin=(-2, 0, 1))
    assert_equal(x.coords[-1], torch.tensor([1, 1, 4, 6]).int())
    back = x.dense(origin=(-2, 0, 1))
    assert_equal(back, volume)
    assert_equal(torch.autograd.grad(back, volume, 2 * volume)[0], 2 * volume)
    assert_equal(x.dense((2, 3, 4), origin=(-1, 1, 1), batch_size=2), volume[:, :, 1:3, 1:4, :4])
    with pytest.raises(ValueError, match="origin must be at most"):
        x.dense()
    everywhere = torch.ones(2, 4, 5, 6, dtype=torch.bool, device=device)
    assert len(sparse.from_dense(volume, mask=everywhere).coords) == 240
    assert sparse.from_dense(volume * 0).dense().shape == (0, 3, 0, 0, 0)
    with raises_fault(ValueError, "duplicate voxels"):
        SparseTensor(x.feats, x.coords * 0).dense()


@pytest.mark.parametrize(
    ("changes", "error", "match"),
    [
        ({"coords": torch.zeros(2, 3).int()}, ValueError, r"coords must have shape \(N, 4\)"),
        ({"coords": torch.zeros(2, 4)}, TypeError, "coords must be int32 or int64"),
        ({"feats": torch.ones(3, 1)}, ValueError, "feats must have 2 rows"),
        ({"feats": torch.ones(2)}, ValueError, "feats must have shape"),
        ({"feats": torch.ones(2, 1, device="meta")}, ValueError, "feats must be on cpu"),
        ({"stride": 0}, ValueError, "stride must be positive"),
        ({"stride": "2"}, TypeError, "stride must be one number or three"),
    ],
)
def test_malformed_tensors(changes, error, match):
    with pytest.raises(error, match=match):
        SparseTensor(**{"feats": torch.ones(2, 1), "coords": torch.eye(2, 4).int()} | changes)
