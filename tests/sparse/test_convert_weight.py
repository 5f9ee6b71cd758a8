import itertools
import json

import pytest
import torch

from tests.support import assert_equal, golden, golden_cases
from torch_pcops.nn import SparseConv3d
from torch_pcops.sparse import SparseTensor, convert_weight


def layer_from(*args, **kwargs):
    weight, options = convert_weight(*args, **kwargs)
    layer = SparseConv3d(**options)
    layer.load_state_dict({"weight": weight})
    return layer


def cloud(size=9, channels=3):
    coords = (torch.rand(2, size, size, size) < 0.2).nonzero().int()
    return SparseTensor(torch.randn(len(coords), channels), coords)


def by_voxel(coords, feats):
    return dict(zip(map(tuple, coords.tolist()), feats.detach(), strict=True))


def assert_holds(ours, coords, feats, inside):
    """`ours` has these voxels and features, and others only where `inside` is false."""
    actual, expected = by_voxel(ours.coords, ours.feats), by_voxel(coords, feats)
    kept = {voxel: actual[voxel] for voxel in actual if inside(torch.tensor(voxel[1:]))}
    torch.testing.assert_close(kept, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("source", ["torchsparse-1.4", "torchsparse-2.1"])
@pytest.mark.parametrize("name", golden_cases("sparse", "conv_"))
def test_recorded_torchsparse_layers(name, source):
    case = golden("sparse", name)
    size, stride, dilation, unit = (
        torch.as_tensor(case[key]).expand(3)
        for key in ("kernel_size", "stride", "dilation", "tensor_stride")
    )
    up = bool(case["transposed"])
    # Version 2.1 has the same weights, and is told the padding that 1.4 implies.
    padding = ((size - 1) // 2).tolist() if source == "torchsparse-2.1" else 0
    window = size.tolist(), stride.tolist(), padding, dilation.tolist()
    layer = layer_from(case["weight"], source, *window, transposed=up)

    def native(coords, unit):
        return torch.cat([coords[:, 3:], coords[:, :3] // unit], 1)

    x = SparseTensor(case["feats"], native(case["coords"], unit), unit.tolist())
    coords = native(case["out_coords"], unit // stride if up else unit * stride)
    out = layer(x, coords if up else None)
    out.feats = out.feats + case.get("bias", 0)
    low = coords[:, 1:].amin(0)
    assert_holds(out, coords, case["out"], lambda voxel: (voxel >= low).all())


each_spconv_layer = pytest.mark.parametrize(
    ("kind", "window"),
    [
        ("SubMConv3d", {"kernel_size": 3}),
        ("SubMConv3d", {"kernel_size": 1}),
        ("SubMConv3d", {"kernel_size": (1, 3, 5), "dilation": (1, 2, 1)}),
        ("SparseConv3d", {"kernel_size": 2, "stride": 2}),
        ("SparseConv3d", {"kernel_size": 1, "stride": 2}),
        ("SparseConv3d", {"kernel_size": 3, "stride": 2, "padding": (1, 0, 1)}),
        ("SparseConv3d", {"kernel_size": (3, 1, 2), "stride": (2, 1, 1)}),
    ],
    ids=str,
)


@each_spconv_layer
def test_spconv_layers_by_their_dense_rule(kind, window):
    size, dilation = (
        torch.tensor(window.get(key, 1)).expand(3) for key in ("kernel_size", "dilation")
    )
    x, weight = cloud(), torch.randn(5, *size, 3)
    options = {key: value for key, value in window.items() if key != "kernel_size"}
    kernel = weight.movedim(-1, 1)
    if kind == "SubMConv3d":
        options["padding"] = (dilation * (size // 2)).tolist()
        if size.prod() == 1:  # spconv reads this one's memory as (Cin, Cout)
            kernel = weight.view(3, 5).T[:, :, None, None, None]
    expected = torch.nn.functional.conv3d(x.dense(9), kernel, **options)
    out, shape = layer_from(weight, "spconv", **window, bounded=False)(x), expected.shape[2:]
    if kind == "SubMConv3d":
        expected = expected * (x.dense(9)[:, :1] != 0)
    torch.testing.assert_close(out.dense(shape), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("source", ["spconv-2", "spconv-2.1-native", "spconv-1", "mmcv"])
@pytest.mark.parametrize(
    "name",
    [
        *golden_cases("spconv", "conv_"),
        *golden_cases("spconv", "transpose_"),
        *(f"inverse_{window}" for window in ("k3s2p1", "k3s2p011", "k2s2_odd")),
        *(f"subm_{window}" for window in ("k3_bias", "k313", "k1", "k1_square", "padding2")),
    ],
)
def test_recorded_spconv_layers(name, source):
    case = golden("spconv", name)
    x = SparseTensor(case["features"], case["indices"], shape=case["spatial_shape"].tolist())
    specs = json.loads(case["layers"])
    names = "kernel_size", "stride", "padding", "dilation"
    window = {key: value for key, value in specs[0].items() if key in names}
    for i, spec in enumerate(specs):
        state = {key: case[f"{key}{i}"] for key in ("weight", "bias") if f"{key}{i}" in case}
        weight, kind = state["weight"], spec["layer"]
        moved = weight.movedim(0, {"spconv-2": 0, "spconv-2.1-native": -2}.get(source, -1))
        pointwise = name in ("subm_k1", "subm_k1_square", "conv_k1s1")
        state["weight"] = weight.reshape(moved.shape) if pointwise else moved
        state, options = convert_weight(
            state,
            source,
            **window,
            transposed=kind in ("SparseInverseConv3d", "SparseConvTranspose3d"),
            generative=kind in ("SparseConv3d", "SparseConvTranspose3d"),
            bounded=True,
        )
        (layer := SparseConv3d(**options)).load_state_dict(state)
        x = layer(x)
    assert_holds(x, case["out_indices"], case["out"], lambda voxel: True)


def test_a_grid_drops_what_later_layers_would_read():
    down, near = torch.ones(1, 3, 1, 1, 1), torch.ones(1, 3, 3, 3, 1)
    with pytest.warns(UserWarning, match="give the SparseTensor that spatial_shape"):
        down = layer_from(down, "spconv", (3, 1, 1), (2, 1, 1))
    x = SparseTensor(torch.ones(1, 1), torch.tensor([[0, 2, 0, 0]]), shape=(3, 1, 1))
    assert layer_from(near, "spconv", 3)(down(x)).feats.tolist() == [[1]]


def test_a_shape_that_fits_two_layouts():
    weight = torch.randn(3, 3, 3, 3, 16)
    assert_equal(convert_weight(weight, "mmcv", 3)[0], weight.flatten(0, 2))
    with pytest.warns(UserWarning, match="from 16 channels to 3"):
        assert_equal(*(convert_weight(weight, source, 3)[0] for source in ("spconv", "spconv-2")))
    assert convert_weight(weight, "spconv-1", 3, dilation=2)[1]["padding"] == (1, 1, 1)


@pytest.mark.parametrize("name", ["k3", "k2", "k4", "k323", "k2s2", "k3s2", "k3s2p1", "k4s2p1"])
@pytest.mark.parametrize("mode", ["fly", "hashmap"])
def test_recorded_torchsparse_2_modes(mode, name):
    case = golden("torchsparse2", f"{mode}_{name}")
    window = json.loads(case["setup"])["layers"][0]
    del window["bias"]
    source = "torchsparse-2.1" + "-hashmap" * (mode == "hashmap")
    own = (mode, name) != ("hashmap", "k3s2")
    state = {"kernel": case["kernel0"], "bias": case["bias0"]}
    if not own:
        with pytest.raises(ValueError, match="outputs other voxels"):
            convert_weight(state, source, **window)
    state, options = convert_weight(state, source, **window, own_voxels=own)
    (layer := SparseConv3d(**options)).load_state_dict(state)
    out = layer(SparseTensor(case["feats"], case["coords"]), None if own else case["coords0"])
    high = case["coords0"][:, 1:].amax(0)
    assert_holds(out, case["coords0"], case["out0"], lambda v: ((v >= 0) & (v <= high)).all())


def test_a_minkowski_bias_loads():
    bias = torch.randn(1, 5)
    state, options = convert_weight({"kernel": torch.zeros(3, 5), "bias": bias}, "minkowski", 1)
    (layer := SparseConv3d(**options)).load_state_dict(state)
    assert_equal(layer(cloud()).feats[:1], bias)
    with pytest.raises(ValueError, match="must hold one layer's 'kernel'"):
        convert_weight({"conv.kernel": bias}, "minkowski", 1)


def minkowski_layer(x, kernel, size, stride, dilation):
    """MinkowskiEngine's rule: x runs fastest, an even axis starts at 0, outputs round down."""
    axes = [[dilation * (j - n // 2 * (n % 2)) for j in range(n)] for n in size]
    offsets = [torch.tensor([0, dx, dy, dz]) for dz, dy, dx in itertools.product(*axes[::-1])]
    step, rows = torch.tensor([1, stride, stride, stride]), by_voxel(x.coords, x.feats)
    coords = (x.coords // step).unique(dim=0)
    out = torch.zeros(len(coords), kernel.shape[-1])
    for matrix, offset in zip(kernel.view(len(offsets), 3, -1), offsets, strict=True):
        for row, voxel in enumerate((coords * step + offset).tolist()):
            if tuple(voxel) in rows:
                out[row] += rows[tuple(voxel)] @ matrix
    return coords, out


@pytest.mark.parametrize(
    ("size", "stride", "dilation", "own_voxels"),
    [
        ((1, 1, 1), 1, 1, True),
        ((3, 3, 3), 1, 2, True),
        ((4, 3, 2), 1, 1, True),
        ((2, 2, 2), 2, 1, True),
        ((3, 3, 3), 2, 1, False),
    ],
)
def test_minkowski_layers(size, stride, dilation, own_voxels):
    x, kernel = cloud(6), torch.randn(size[0] * size[1] * size[2], 3, 5).squeeze(0)
    coords, feats = minkowski_layer(x, kernel, size, stride, dilation)
    layer = layer_from(kernel, "minkowski", size, stride, dilation=dilation, own_voxels=own_voxels)
    assert_holds(layer(x, None if own_voxels else coords), coords, feats, lambda voxel: True)


@pytest.mark.parametrize(
    ("source", "size", "stride"),
    [
        ("minkowski", 3, 2),
        ("minkowski", 1, 2),
        ("torchsparse-1.4", 3, 3),
        ("torchsparse-1.4", 4, 2),
    ],
)
def test_other_output_voxels_are_an_error(source, size, stride):
    with pytest.raises(ValueError, match="outputs other voxels"):
        convert_weight(torch.ones(size**3, 2, 2), source, size, stride)


def test_bad_arguments():
    with pytest.raises(ValueError, match="source must be one of"):
        convert_weight(torch.ones(27, 2, 2), "torchsparse", 3)
    with pytest.raises(ValueError, match=r"shape \(8, Cin, Cout\)"):
        convert_weight(torch.ones(27, 2, 2), "minkowski", 2)
    with pytest.raises(ValueError, match=r"shape \(Cout, 3, 3, 3, Cin\)"):
        convert_weight(torch.ones(3, 3, 3, 4, 8), "spconv", 3)
    with pytest.raises(ValueError, match="stays on the coarse voxels"):
        convert_weight(torch.ones(8, 1, 1, 1, 4), "spconv", 1, 2, transposed=True)
    with pytest.raises(ValueError, match="padding must be 0"):
        convert_weight(torch.ones(27, 2, 2), "minkowski", 3, padding=1)


def test_the_result_is_a_copy():
    kernel = torch.ones(8, 2, 2)
    convert_weight(kernel, "torchsparse-1.4", 2, 2)[0].zero_()
    assert_equal(kernel, torch.ones(8, 2, 2))
