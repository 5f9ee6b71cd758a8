import copy
import json
import os
import pickle
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

from tests.compat import spconv_geometries
from tests.support import (
    assert_equal,
    assert_rounded,
    golden,
    golden_cases,
    raises_fault,
    run_python,
)
from torch_pcops.compat.cumm import tensorview as tv
from torch_pcops.compat.spconv import constants
from torch_pcops.compat.spconv import pytorch as spconv
from torch_pcops.compat.spconv.pytorch import _window, modules, utils
from torch_pcops.compat.spconv.pytorch.hash import HashTable
from torch_pcops.compat.spconv.pytorch.spatial import RemoveDuplicate
from torch_pcops.compat.spconv.pytorch.tables import AddTableMisaligned
from torch_pcops.compat.spconv.utils import Point2VoxelCPU3d

UNDEFINED = "duplicates_subm_k3", "duplicates_conv_k3s2p1", "outside_subm_k3"
RECORDED = [c for c in golden_cases("spconv") if c not in UNDEFINED and "voxelize" not in c]


def cloud(device, channels=3, shape=(7, 6, 5), twins=0, dtype=torch.float64):
    indices = (torch.rand(2, *shape) < 0.3).nonzero().int()
    indices = torch.cat([indices, indices[torch.randint(9, (twins,))]])
    indices = indices[torch.randperm(len(indices))].to(device)
    feats = torch.randn(len(indices), channels, dtype=dtype, device=device)
    return spconv.SparseConvTensor(feats, indices, shape, 2)


def on_a_line(device, places, values, length=4):
    indices = torch.tensor([[0, 0, 0, z] for z in places], dtype=torch.int32, device=device)
    feats = torch.tensor(values, dtype=torch.float32, device=device)[:, None]
    return spconv.SparseConvTensor(feats, indices, [1, 1, length], 1)


def of_ones(layer, device):
    nn.init.ones_(layer.weight)
    return layer.to(device)


def unet(norm=nn.BatchNorm1d):
    return spconv.SparseSequential(
        spconv.SubMConv3d(3, 8, 3, indice_key="fine"),
        norm(8),
        nn.ReLU(),
        spconv.SparseConv3d(8, 8, 3, 2, 1, indice_key="down"),
        norm(8),
        spconv.SubMConv3d(8, 8, 1),
        spconv.SparseInverseConv3d(8, 8, 3, "down"),
        spconv.SubMConv3d(8, 2, 3, indice_key="fine"),
    )


@pytest.fixture
def builds(monkeypatch):
    """The names of the engine's builders, as the layers call them."""
    calls = []
    for name in ("map_between", "map_to_new_voxels"):

        def counted(*args, name=name, build=getattr(_window, name), **kwargs):  # noqa: B008
            calls.append(name)
            return build(*args, **kwargs)

        monkeypatch.setattr(_window, name, counted)
    return calls


def rows_of(x, indices):
    """Where `x` has each of the voxels, which must be all of its own."""
    place = {tuple(voxel): row for row, voxel in enumerate(x.indices.tolist())}
    assert len(place) == len(indices)
    return [place[tuple(voxel)] for voxel in indices.tolist()]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("case", RECORDED)
def test_recorded_layers(device, case, training):
    g = golden("spconv", case, device)
    feats, layers = g["features"].requires_grad_(), []
    x = spconv.SparseConvTensor(feats, g["indices"], g["spatial_shape"], g["batch_size"])
    for i, spec in enumerate(json.loads(g["layers"])):
        layers.append(getattr(spconv, spec.pop("layer"))(**spec).to(device).train(training))
        layers[i].load_state_dict({k: g[f"{k}{i}"] for k in ("weight", "bias") if f"{k}{i}" in g})
        x = layers[i](x)
    if case.startswith(("subm", "inverse")):
        assert_equal(x.indices, g["out_indices"])
    out = x.features[rows_of(x, g["out_indices"])]
    assert x.spatial_shape == g["out_spatial_shape"].tolist()
    check = assert_rounded if "unrounded" in case or "avgpool" in case else assert_equal
    check(out, g["out"], *[27 * 8] * (check is assert_rounded))
    out.backward(g["grad_out"])
    if "pool" not in case:  # the original's gradients of pools are wrong: see below
        check(feats.grad, g["grad_features"], *[27 * 8] * (check is assert_rounded))
    for i, layer in enumerate(layers):
        for name, value in layer.named_parameters():
            check(value.grad, g[f"grad_{name}{i}"], *[len(out)] * (check is assert_rounded))


@pytest.mark.parametrize("case", golden_cases("spconv", "voxelize_"))
def test_recorded_voxelization(device, case):
    g = golden("spconv", case, device)
    voxelize = utils.PointToVoxel(**json.loads(g["args"]), device=device)
    voxels, *others = voxelize.generate_voxel_with_id(g["points"], empty_mean=g["empty_mean"])
    assert voxelize.grid_size == g["grid_size"].tolist()
    assert_equal(others, [g[f"cpu_{name}"] for name in ("indices", "num_per_voxel", "pc_voxel_id")])
    if not g["empty_mean"]:
        assert_equal(voxels, g["cpu_voxels"])
        return
    for voxel, theirs, count in zip(voxels, g["cpu_voxels"], others[1], strict=True):
        assert_equal(voxel[:count], theirs[:count])
        torch.testing.assert_close(voxel[count:], theirs[:count].mean(0).expand_as(voxel[count:]))


def test_arrays_and_point_features():
    g = golden("spconv", "voxelize_cap")
    points = g["points"].numpy()
    points.flags.writeable = False
    generator = Point2VoxelCPU3d(**json.loads(g["args"]))
    found = [torch.from_numpy(x.numpy()) for x in generator.point_to_voxel(tv.from_numpy(points))]
    assert_equal(found, [g["cpu_voxels"], g["cpu_indices"], g["cpu_num_per_voxel"]])
    with pytest.raises(TypeError, match="from_numpy"):
        generator.point_to_voxel(points)
    with pytest.raises(ValueError, match="must have 4 columns"):
        generator.point_to_voxel(tv.from_numpy(points[:, :3]))
    rows = utils.gather_features_by_pc_voxel_id(torch.tensor([5, 6]), torch.tensor([1, -1, 0]), 9)
    assert rows.tolist() == [6, 9, 5]


@pytest.fixture(scope="module")
def real_answers(tmp_path_factory):
    """From another process, so that no real module is ever imported into this one."""
    if not (folder := os.environ.get("PCOPS_REAL_SPCONV")):
        pytest.skip("set PCOPS_REAL_SPCONV to a folder that spconv 2.3.8 is installed in")
    file = tmp_path_factory.mktemp("spconv") / "answers.pt"
    done = run_python(spconv_geometries.__file__, str(file), PYTHONPATH=folder)
    assert done.returncode == 0, done.stderr
    return torch.load(file)


@pytest.mark.slow
def test_random_geometries_against_the_real_build(device, real_answers):
    assert_equal(spconv_geometries.answers(spconv, utils, device), real_answers)


@pytest.mark.parametrize("twins", [0, 5])
@pytest.mark.parametrize(
    "layers",
    [
        lambda: [spconv.SubMConv3d(2, 2, 3)],
        lambda: [
            spconv.SparseConv3d(2, 2, 2, 2, indice_key=0),
            spconv.SparseInverseConv3d(2, 2, 2, 0),
        ],
        lambda: [spconv.SparseConvTranspose3d(2, 1, (1, 1, 3), (1, 1, 2), (0, 0, 1))],
        lambda: [
            spconv.SparseMaxPool3d(3, 2, 1, indice_key=0),
            spconv.SparseInverseConv3d(2, 1, 3, 0),
        ],
        lambda: [spconv.SparseAvgPool3d(3, 2, 1)],
        lambda: [spconv.pool.SparseAvgPool(3, 3, subm=True)],
    ],
)
def test_gradients_are_true(device, layers, twins):
    x, model = cloud(device, 2, (3, 4, 3), twins), spconv.SparseSequential(*layers())
    state = dict(model.to(x.features).named_parameters())

    def run(feats, *values):
        parameters = dict(zip(state, values, strict=True))
        return torch.func.functional_call(model, parameters, x.replace_feature(feats)).features

    inputs = x.features.requires_grad_(), *state.values()
    assert torch.autograd.gradcheck(run, inputs, fast_mode=True)


def test_duplicate_voxels(device):
    x = on_a_line(device, [1, 1, 0, 2], [1, 10, 100, 1000])
    near = of_ones(spconv.SubMConv3d(1, 1, 3, bias=False), device)(x)
    assert near.features.flatten().tolist() == [1101, 1110, 101, 1001]
    window = 1, 1, 2
    down = of_ones(spconv.SparseConv3d(1, 1, window, window, bias=False, indice_key="a"), device)(x)
    assert down.features.flatten().tolist() == [101, 1000]
    up = of_ones(spconv.SparseInverseConv3d(1, 1, window, "a", bias=False), device)(down)
    assert up.features.flatten().tolist() == [101, 101, 101, 1000]
    assert x.dense().flatten().tolist() == [100, 1, 1000, 0]
    assert RemoveDuplicate()(x).features.flatten().tolist() == [1, 100, 1000]


def test_max_pooling_starts_at_zero_and_one_tie_takes_the_gradient(device):
    x = on_a_line(device, [0, 1, 2, 3], [-3, -1, 2, 2])
    x.features.requires_grad_()
    out = spconv.SparseMaxPool3d((1, 1, 2))(x).features
    out.sum().backward()
    assert out.flatten().tolist() == [0, 2] and x.features.grad.flatten().tolist() == [0, 0, 1, 0]


def test_global_pools(device):
    x = cloud(device)
    clouds = [x.features[x.indices[:, 0] == b] for b in range(2)]
    assert_equal(spconv.SparseGlobalMaxPool()(x), torch.stack([c.amax(0) for c in clouds]))
    assert_rounded(spconv.SparseGlobalAvgPool()(x), torch.stack([c.mean(0) for c in clouds]), 99)


def test_maps_are_built_once_with_or_without_keys(device, builds):
    x = cloud(device)
    out = unet().to(x.features)(x)
    assert builds == ["map_between", "map_to_new_voxels"]
    assert x.indice_dict == {} and list(out.indice_dict) == ["fine", "down"]
    assert out.find_indice_pair("down").indices is out.indices is x.indices
    builds.clear()
    unnamed = [spconv.SparseConv3d(3, 3, 2, 2), *(spconv.SubMConv3d(3, 3, 3) for _ in range(3))]
    with torch.inference_mode():
        spconv.SparseSequential(*unnamed).to(x.features)(x)
    assert builds == ["map_to_new_voxels", "map_between"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("made", [False, True])
def test_a_map_does_not_outlive_its_indices(device, mode, made):
    layer = of_ones(spconv.SubMConv3d(1, 1, 3, bias=False), device)
    with mode():
        x = on_a_line(device, [0, 1], [1, 1], 99)
        x = layer(spconv.SparseMaxPool3d(1)(x) if made else x)
        x.indices[1, 3] = 50
        assert layer(x).features.flatten().tolist() == [2, 2]
        x.indices = x.indices // 50
        assert layer(x).features.flatten().tolist() == [4, 4]


def test_a_key_does_not_outlive_its_indices(device):
    layer = of_ones(spconv.SubMConv3d(1, 1, 3, bias=False, indice_key="a"), device)
    x = layer(on_a_line(device, [0, 1], [1, 1], 99))
    x.indices[:, 1:] *= 2
    assert layer(x).features.flatten().tolist() == [2, 2]


def test_a_faulty_map_is_not_kept(device):
    x, layer = cloud(device), spconv.SubMConv3d(3, 3, 3).to(device, torch.float64)
    x.indices[3, 0] = -1
    for _ in range(2):
        with raises_fault(ValueError, "batch"):
            layer(x)


def test_only_maps_that_are_undone_are_kept(device):
    x, key = cloud(device, twins=3), object()
    down = spconv.SparseConv3d(3, 3, 3, 2, indice_key=key).to(x.features)
    early = down(x)
    assert early.indice_dict[key].kernel_map is None
    up = spconv.SparseInverseConv3d(3, 3, 3, key).to(x.features)
    assert down(x).indice_dict[key].kernel_map is not None
    assert_equal(up(early).features, up(down(x)).features)


def test_copies_and_pickles(device):
    x, model = cloud(device, twins=3), unet().to(device, torch.float64).eval().requires_grad_(False)
    *head, up, last = model
    middle = spconv.SparseSequential(*head)(x)
    for clone in (copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))):
        assert_equal(clone(model)(clone(x)).features, model(x).features)
        assert_equal(last(up(clone(middle))).features, model(x).features)


class Plain(nn.BatchNorm1d):
    """A subclass, which must be called."""


@pytest.mark.parametrize("training", [True, False])
def test_norms_are_fused_unless_they_have_hooks(device, monkeypatch, training):
    x, fused, plain = cloud(device), unet(), unet(Plain)
    plain.load_state_dict(fused.state_dict())
    calls, normalize = [], modules.normalize
    monkeypatch.setattr(modules, "normalize", lambda *a: calls.append(a[2]) or normalize(*a))
    results = []
    for model in (fused, plain):
        out = model.to(x.features).train(training)(x).features
        grads = torch.autograd.grad(out.square().sum(), list(model.parameters()))
        results.append((out, grads, model.state_dict()))
    torch.testing.assert_close(*results)
    assert calls == [True, False]
    for place, expected in ((2, ["hook", False, False]), (1, ["hook", False])):
        calls.clear()
        with fused[place].register_forward_hook(lambda *_: calls.append("hook")):
            torch.testing.assert_close(fused(x).features, results[1][0])
        assert sorted(calls, key=str, reverse=True) == expected


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_and_autocast(device, dtype, training):
    x, model = cloud(device, dtype=torch.float32, twins=2), unet().to(device).train(training)
    exact = model(x).features
    with torch.autocast(device.type, dtype):
        cast = model(x).features
    cast.sum().backward()
    assert model[0].weight.grad.isfinite().all() and model[0].weight.grad.any()
    for out in (cast, model.to(dtype)(x.replace_feature(x.features.to(dtype))).features):
        assert out.dtype == dtype
        torch.testing.assert_close(out.float(), exact, rtol=0, atol=4 * torch.finfo(dtype).eps)


@pytest.mark.slow
def test_a_compiled_layer_follows_its_input(device):
    layer = of_ones(spconv.SubMConv3d(1, 1, 3, bias=False), device)
    x, compiled = on_a_line(device, [0, 1, 1], [1, 1, 5], 99), torch.compile(layer, backend="eager")
    x.features.requires_grad_()
    for expected, gradient in (([2, 2, 6], [3, 2, 1]), ([6, 1, 6], [2, 1, 2])):
        out = compiled(x).features
        assert out.flatten().tolist() == expected
        of_weight, of_feats = torch.autograd.grad(out.sum(), [layer.weight, x.features])
        assert of_weight.sum() == sum(expected) and of_feats.flatten().tolist() == gradient
        x.indices[1, 3] = 50


def test_synchronised_norms(device):
    x, model = cloud(device), nn.Sequential(spconv.SparseBatchNorm(3), spconv.SparseReLU())
    expected = model.to(x.features)(x).features
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert isinstance(model[0], nn.SyncBatchNorm)
    torch.testing.assert_close(model(x).features, expected)


def test_no_voxels(device):
    x = cloud(device).select_by_index(slice(0))
    model = unet().to(x.features)
    out = model(x)
    out.features.sum().backward()
    assert out.features.shape == (0, 2) and not out.dense().any()
    assert not model[0].weight.grad.any() and model[1].num_batches_tracked == 0
    dropped = spconv.SparseMaxPool3d((1, 1, 2))(on_a_line(device, [4], [1], 5))
    assert dropped.indices.shape == (0, 4) and dropped.spatial_shape == [1, 1, 2]


@pytest.mark.parametrize("shape", [(9,), (5, 4), (3, 4, 5), (2, 3, 2, 3)])
def test_dense_and_back(device, shape):
    x = cloud(device, shape=shape)
    volume = x.features.new_zeros(2, *shape, 3).index_put(x.indices.long().unbind(1), x.features)
    assert_equal(x.dense(False), volume)
    assert_equal(spconv.core.scatter_nd(x.indices, x.features, list(volume.shape)), volume)
    dense = spconv.ToDense()(spconv.SparseConvTensor.from_dense(volume))
    assert_equal(dense, volume.movedim(-1, 1))
    assert dense.is_contiguous()
    (grad,) = torch.autograd.grad(
        x.replace_feature(x.features.requires_grad_()).dense(), x.features, dense
    )
    assert_equal(grad, x.features)
    x.batch_size = 1
    with pytest.raises(IndexError, match="must lie inside"):
        x.dense()


def test_sums_and_tables(device):
    a, b = cloud(device), cloud(device)
    total = AddTableMisaligned()([a, b])
    assert_equal(total.dense(), a.dense() + b.dense())
    named = spconv.SubMConv3d(3, 3, 3, indice_key="a").to(a.features)(a)
    within = spconv.functional.sparse_add(a.select_by_index(slice(5)), named)
    assert within.indices is a.indices and list(within.indice_dict) == ["a"]
    assert_equal(within.features[:5], named.features[:5] + a.features[:5])
    both = spconv.ConcatTable().add(spconv.Identity()).add(spconv.SparseReLU())
    joined = spconv.SparseSequential(both, spconv.JoinTable())(a)
    assert_equal(joined.features, torch.cat([a.features, a.features.relu()], 1))
    assert_equal(spconv.AddTable()([a, a.minus(), a]).features, (a + a.features * 0).features)


def test_the_container():
    relu = nn.ReLU()
    sequence = spconv.SparseSequential(OrderedDict(a=relu), b=spconv.SubMConv2d(1, 1, 3))
    sequence.add(relu)
    assert [name for name, _ in sequence.named_modules(remove_duplicate=False)] == [
        "",
        "a",
        "b",
        "2",
    ]
    assert len(sequence) == 3 and sequence[-1] is sequence[0] is relu
    assert modules.is_sparse_conv(sequence[1]) and not modules.is_spconv_module(relu)
    assert spconv.SparseSequential(relu)(torch.tensor(-1.0)) == 0


def test_the_tensor_takes_what_clients_write():
    shape = list(torch.tensor([7, 6, 5]))
    x = spconv.SparseConvTensor(
        torch.ones(2, 3, 4), torch.zeros(2, 4), shape, 1, indice_dict=(d := {})
    )
    assert x.spatial_shape == [7, 6, 5] and x.replace_feature(None).indice_dict is d
    for name in [
        "benchmark_record",
        "thrust_allocator",
        "_timer",
        "force_algo",
        "int8_scale",
        "grid",
    ]:
        setattr(x, name, getattr(x, name))
    with pytest.raises(ValueError, match="replace_feature"):
        x.features = None


def test_a_residual_and_an_activation(device):
    x = cloud(device)
    for size in (1, 3):
        layer = spconv.SubMConv3d(3, 3, size).to(x.features)
        expected = (layer(x) + x).features.relu()
        layer.act_type = tv.gemm.Activation.ReLU
        assert_rounded(layer(x, x).features, expected, 81)


def test_state_dicts(monkeypatch):
    layer = spconv.SparseConv3d(2, 5, (1, 2, 3), 2, record_voxel_count=True)
    assert layer.weight.shape == (5, 1, 2, 3, 2) and layer.weight.abs().max() <= 12**-0.5
    rows = len(layer(cloud("cpu", 2, dtype=torch.float32)).indices)
    assert layer.state_dict()["max_num_voxels_during_training"].tolist() == [rows]
    weight = torch.randn_like(layer.weight)
    for layout, axis in (("", 0), ("RSKC", -2), ("RSCK", -1)):
        monkeypatch.setattr(constants, "SAVED_WEIGHT_LAYOUT", layout)
        layer.reset_parameters()
        layer.load_state_dict({"weight": weight.movedim(0, axis), "bias": torch.zeros(5)})
        assert_equal(layer.weight.detach(), weight)


def keyed(kind, *args, key="a"):
    return getattr(spconv, kind)(3, 3, *args, indice_key=key)


def changed(name, change):
    class Change(spconv.SparseModule):
        def forward(self, x):
            setattr(x, name, change(getattr(x, name)))
            return x

    return Change()


@pytest.mark.parametrize(
    ("error", "match", "layers"),
    [
        (ValueError, "odd kernel_size", lambda: [keyed("SubMConv3d", 2)]),
        (ValueError, "kernel_size must be one integer or 3", lambda: [keyed("SubMConv3d", (3, 3))]),
        (TypeError, "stride must be one integer", lambda: [keyed("SparseConv3d", 3, 1.5)]),
        (ValueError, "groups must be 1", lambda: [keyed("SubMConv3d", 3, 1, 0, 1, 3)]),
        (ValueError, "padding must be 0", lambda: [keyed("SparseConv3d", 1, 1, 1)]),
        (ValueError, "too small", lambda: [keyed("SparseConv3d", 7)]),
        (ValueError, "must have 4 channels", lambda: [spconv.SubMConv3d(4, 4, 3)]),
        (ValueError, r"indices \(N, 3\)", lambda: [keyed("SubMConv2d", 3)]),
        (ValueError, "is for kernel_size", lambda: [keyed("SubMConv3d", n) for n in (3, 5)]),
        (ValueError, "is taken", lambda: [keyed("SparseConv3d", 2) for _ in range(2)]),
        (ValueError, "must name a convolution", lambda: [keyed("SparseInverseConv3d", 2)]),
        (
            ValueError,
            "is for kernel_size",
            lambda: [keyed("SparseConv3d", 2), keyed("SparseInverseConv3d", 3)],
        ),
        (
            ValueError,
            "is for spatial_shape",
            lambda: [
                keyed("SparseConv3d", 2),
                spconv.SparseMaxPool3d(2),
                keyed("SparseInverseConv3d", 2),
            ],
        ),
        (
            TypeError,
            "indices must be int32",
            lambda: [changed("indices", torch.Tensor.long), keyed("SubMConv3d", 3)],
        ),
        (
            TypeError,
            "must be tensors",
            lambda: [changed("indices", np.asarray), keyed("SubMConv3d", 3)],
        ),
        (NotImplementedError, "SubMConv4d", lambda: [keyed("SubMConv4d", 3)]),
        (NotImplementedError, "HashTable", lambda: [HashTable()]),
    ],
)
def test_bad_input(error, match, layers):
    with pytest.raises(error, match=match):
        spconv.SparseSequential(*layers())(cloud("cpu", dtype=torch.float32))
