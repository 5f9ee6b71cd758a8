"""Every mode of conv3d against dense float64 convolution and the recorded outputs."""

import math
import random

import pytest
import torch
from torch.nn import functional

from tests.cases.sparse_tensor import random_voxels, rows_of, rows_or_zero
from tests.support import assert_equal, assert_rounded, golden
from torch_pcops import sparse
from torch_pcops.sparse import SparseTensor, conv3d

MODES = ["submanifold", "strided", "given", "transposed", "transposed_given", "generative"]


def dense_reference(feats, coords, weight, layer, transposed):
    """A function from voxels to the dense result there, and the voxels that some input reaches."""
    size, stride, padding, dilation = (torch.tensor(values) for values in layer.values())
    reach = dilation * (size - 1)
    # The box starts on a multiple of the stride, a whole window before the first voxel.
    low = (
        coords[:, 1:].amin(0) if transposed else (coords[:, 1:].amin(0) - reach) // stride * stride
    )
    low = low if transposed else low - padding % stride
    shape = coords[:, 1:].amax(0) - low + 1 + (0 if transposed else reach)
    origin = low * stride - padding if transposed else (low + padding) // stride

    def convolve(feats, weight):
        volume = feats.new_zeros(2, *shape, feats.shape[1])
        volume[(coords[:, 0], *(coords[:, 1:] - low).T)] = feats
        kernel = weight.view(*size, *weight.shape[1:])
        kernel = kernel.permute(3, 4, 0, 1, 2) if transposed else kernel.permute(4, 3, 0, 1, 2)
        function = functional.conv_transpose3d if transposed else functional.conv3d
        options = {"stride": layer["stride"], "dilation": layer["dilation"]}
        return function(volume.movedim(4, 1), kernel, **options).movedim(1, 4)

    hit = convolve(torch.ones(len(coords), 1), torch.ones(len(weight), 1, 1))[..., 0] > 0.5
    reached = (hit.nonzero() + functional.pad(origin, (1, 0))).int()
    values = convolve(feats, weight)[hit]
    return lambda voxels: rows_or_zero(values, rows_of(reached, voxels.tolist())), reached


def random_layer(rng, mode):
    size = [rng.choice([1, 2, 3, 3, 4, 5]) for _ in range(3)]
    stride = [1] * 3 if mode == "submanifold" else [rng.randint(1, 4) for _ in range(3)]
    if mode == "strided":
        stride[rng.randrange(3)] = 2
    dilation = [rng.choice([1, 1, 2, 3]) for _ in range(3)]
    centred = rng.random() < 0.5
    padding = [
        d * ((k - 1) // 2) if centred else rng.randint(0, 3)
        for k, d in zip(size, dilation, strict=True)
    ]
    return {"kernel_size": size, "stride": stride, "padding": padding, "dilation": dilation}


def check_layer(device, mode, layer):
    coords, other = random_voxels(90), random_voxels(60)
    transposed = mode in MODES[3:]
    x = SparseTensor(torch.ones(len(coords), 0), coords).to(device)
    if mode == "transposed":
        other, x = coords, sparse.kernel_map(x, **layer)[1]
        coords = x.coords.cpu()
    feats = torch.randn(len(coords), 2, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(math.prod(layer["kernel_size"]), 2, 3).double().requires_grad_()
    at, reached = dense_reference(feats, coords, weight, layer, transposed)
    voxels = {"submanifold": coords, "strided": reached, "generative": reached}.get(mode, other)

    y = conv3d(
        x.with_feats(feats.to(device)),
        weight.to(device),
        **layer,
        transposed=transposed,
        generative=mode == "generative",
        out_coords=other.to(device) if "given" in mode else None,
    )
    assert_equal(y.coords, voxels)
    expected, upstream = at(voxels), torch.randn(len(voxels), 3).double()
    assert_rounded(y.feats, expected, 256)
    grads = torch.autograd.grad(y.feats, (feats, weight), upstream.to(device))
    wanted = torch.autograd.grad(expected, (feats, weight), upstream)
    for actual, exact in zip(grads, wanted, strict=True):
        assert_rounded(actual, exact, 256)


@pytest.mark.parametrize("mode", MODES)
def test_random_layers_equal_dense_convolution(backend, mode):
    rng = random.Random(mode)
    for _ in range(12):
        check_layer(backend, mode, random_layer(rng, mode))


@pytest.mark.parametrize("size", [1, 2, 3, 5, 7])
@pytest.mark.parametrize("mode", MODES)
def test_cubic_kernels_equal_dense_convolution(device, mode, size):
    values = size, 1 if mode == "submanifold" else 2, (size - 1) // 2, 1
    names = "kernel_size", "stride", "padding", "dilation"
    check_layer(device, mode, {name: [v] * 3 for name, v in zip(names, values, strict=True)})


def native(coords, stride=1):
    """Recorded coordinates have the batch last, and the finest grid's units."""
    return torch.cat([coords[:, 3:], coords[:, :3] // stride], 1)


def z_fastest(weight, size):
    """Recorded kernels with an odd number of offsets have x fastest."""
    if len(weight) % 2 == 0:
        return weight
    return weight.unflatten(0, size[::-1]).transpose(0, 2).flatten(0, 2)


@pytest.mark.parametrize(
    "name", ["k3", "k3_neg", "k3_ts2", "k133", "k2_s2", "k2_s2_neg", "k2_s2_t", "k3_s2", "k3_s2_t"]
)
def test_recorded_layers(backend, name):
    case = golden("sparse", f"conv_{name}", backend)
    size, stride, before = case["kernel_size"].tolist(), case["stride"], case["tensor_stride"]
    after = before // stride if case["transposed"] else before * stride
    feats, weight = case["feats"].requires_grad_(), z_fastest(case["weight"], size).requires_grad_()
    x = SparseTensor(feats, native(case["coords"], before), before.tolist())
    out_coords = native(case["out_coords"], after)
    # The original picks another set of outputs for a window that is wider than its stride.
    given = out_coords if case["transposed"] or name == "k3_s2" else None
    options = {"transposed": case["transposed"], "out_coords": given}
    y = conv3d(x, weight, case.get("bias"), size, stride.tolist(), **options)
    assert y.stride == tuple(after.tolist())
    assert_equal(y.coords, out_coords)
    assert_rounded(y.feats, case["out"], 128)
    y.feats.backward(case["grad_out"])
    assert_rounded(feats.grad, case["grad_feats"], 128)
    assert_rounded(weight.grad, z_fastest(case["grad_weight"], size), 128)


def test_dilation_is_real(device):
    coords = torch.tensor([[0, 0, 0, 0], [0, 2, 0, 0]])
    x = SparseTensor(torch.tensor([[1.0], [10.0]]), coords).to(device)
    assert conv3d(x, torch.ones(27, 1, 1, device=device), dilation=2).feats.tolist() == [[11], [11]]


@pytest.mark.parametrize("stride", [1, 2])
def test_going_up_without_having_come_down(device, stride):
    x = SparseTensor(torch.ones(1, 1), torch.tensor([[0, 1, 0, -1]]), stride).to(device)
    weight = torch.arange(8.0, device=device).view(8, 1, 1)
    with pytest.raises(ValueError, match=r"has not come down.*out_coords.*generative"):
        conv3d(x, weight, stride=2, transposed=True)
    y = conv3d(x, weight, stride=2, transposed=True, generative=True)
    assert y.coords.tolist() == [[0, i, j, k] for i in (2, 3) for j in (0, 1) for k in (-2, -1)]
    assert y.feats.flatten().tolist() == list(range(8)) and y.stride == (stride / 2,) * 3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stride": 2},
        {"transposed": True},
        {"stride": 2, "transposed": True, "generative": True},
    ],
    ids=str,
)
def test_zero_voxels(backend, options):
    x = SparseTensor(torch.ones(0, 4), torch.zeros(0, 4, dtype=torch.int32)).to(backend)
    weight = torch.randn(27, 4, 8, device=backend, requires_grad=True)
    y = conv3d(x, weight, **options)
    assert y.feats.shape == (0, 8) and y.coords.shape == (0, 4)
    y.feats.sum().backward()
    assert_equal(weight.grad, torch.zeros(27, 4, 8))


def test_a_stride_may_miss_every_voxel_and_given_voxels_may_have_no_input(device):
    x = SparseTensor(torch.ones(1, 1), torch.tensor([[0, 1, 1, 1]])).to(device)
    weight, bias = torch.ones(1, 1, 2, device=device), torch.tensor([3.0, 4.0], device=device)
    y = conv3d(x, weight, stride=2)
    assert y.feats.shape == (0, 2)
    assert conv3d(y, weight.mT, bias[:1], stride=2, transposed=True).feats.tolist() == [[3]]


def test_bias_residual_and_relu_are_fused(device):
    coords = random_voxels(80)
    x = SparseTensor(torch.randn(len(coords), 5), coords).to(device)
    weight, bias = torch.randn(27, 5, 5, device=device), torch.randn(5, device=device)
    fused = conv3d(x, weight, bias, residual=x, relu=True)
    assert_rounded(fused.feats, (conv3d(x, weight).feats + bias + x.feats).relu(), 135)


def test_a_map_may_be_passed_in(device):
    coords = random_voxels(80)
    x = SparseTensor(torch.randn(len(coords), 2), coords)
    down, coarse = sparse.kernel_map(x, 3, 2)
    fresh, weight = SparseTensor(x.feats, coords).to(device), torch.randn(27, 2, 2, device=device)
    options = {"stride": 2, "kernel_map": down.to(device)}
    y = conv3d(fresh, weight, **options, out_coords=coarse.to(device))
    assert not fresh._maps
    assert_equal(y.feats, conv3d(fresh, weight, stride=2).feats)
    assert conv3d(y, weight, stride=2, transposed=True).coords is fresh.coords
    with pytest.raises(ValueError, match="out_coords must come with"):
        conv3d(fresh, weight, **options)
    with pytest.raises(ValueError, match="kernel_map must have 3 output rows"):
        conv3d(fresh, weight, **options, out_coords=fresh.coords[:3])


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"kernel_size": 2}, ValueError, "weight must have 8 offsets"),
        ({"kernel_size": (3, 3)}, ValueError, "kernel_size must be one number or three"),
        ({"kernel_size": 33}, ValueError, "kernel_size must have at most"),
        ({"stride": 0}, ValueError, "stride must be from 1"),
        ({"stride": 1.5}, TypeError, "stride must be an integer"),
        ({"dilation": 2**20}, ValueError, "dilation must be from 1"),
        ({"padding": -1}, ValueError, "padding must be from 0"),
        ({"out_coords": torch.zeros(2, 3).int()}, ValueError, "out_coords must have shape"),
        ({"out_coords": torch.zeros(1, 4)}, TypeError, "out_coords must be int32"),
        ({"residual": torch.ones(1, 1)}, TypeError, "residual must be a SparseTensor"),
        ({"kernel_map": 3}, TypeError, "kernel_map must be a KernelMap"),
        ({"weight": torch.ones(9, 1, 1)}, ValueError, "kernel_size must be given"),
        ({"x": torch.ones(1, 1)}, TypeError, "x must be a SparseTensor"),
    ],
)
def test_bad_arguments(options, error, match):
    x = SparseTensor(torch.ones(1, 1), torch.zeros(1, 4, dtype=torch.int32))
    with pytest.raises(error, match=match):
        conv3d(**{"x": x, "weight": torch.ones(27, 1, 1)} | options)
