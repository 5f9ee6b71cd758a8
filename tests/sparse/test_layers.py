import copy

import pytest
import torch
from torch.nn import Identity, Sequential
from torch.nn import functional as dense

from tests.support import assert_equal, assert_rounded, raises_fault
from torch_pcops import nn
from torch_pcops.sparse import SparseTensor, conv3d, from_dense


def cloud(device="cpu", channels=3, dtype=torch.float64, size=6):
    volume = torch.randn(2, channels, size, size, size, dtype=dtype, device=device)
    x = from_dense(volume, mask=torch.rand(2, size, size, size, device=device) < 0.3)
    x.feats.requires_grad_()
    return x


def read_at(volume, x):
    return volume.movedim(1, -1)[tuple(x.coords.long().T)]


def assert_same_with_gradients(actual, expected, *leaves):
    grad = torch.randn_like(actual)
    ours, theirs = (
        torch.autograd.grad(y, leaves, grad, retain_graph=True) for y in (actual, expected)
    )
    torch.testing.assert_close((actual, *ours), (expected, *theirs), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    "window",
    [
        {"kernel_size": 3},
        {"kernel_size": 1},
        {"kernel_size": 1, "stride": 2},
        {"kernel_size": 1, "padding": 1},
        {"kernel_size": (2, 1, 3), "stride": (2, 1, 1), "dilation": (1, 1, 2)},
        {"kernel_size": 2, "stride": 2, "transposed": True, "generative": True},
    ],
    ids=str,
)
def test_conv_layer_is_conv3d(device, window):
    x, layer = cloud(device), nn.SparseConv3d(3, 5, bias=True, **window).to(device, torch.float64)
    actual, expected = layer(x), conv3d(x, layer.weight, layer.bias, **window)
    assert_equal(actual.coords, expected.coords)
    assert actual.stride == expected.stride
    assert_same_with_gradients(actual.feats, expected.feats, x.feats, layer.weight, layer.bias)


@pytest.mark.parametrize("size", [1, 3])
def test_conv_layer_at_given_voxels(device, size):
    x, layer = cloud(device), nn.SparseConv3d(3, 5, size).to(device, torch.float64)
    assert_rounded(layer(x, x.coords[::3]).feats, layer(x).feats[::3], 81)


@pytest.mark.parametrize("size", [1, 3])
def test_conv_layer_under_autocast(device, size):
    x, layer = cloud(device, dtype=torch.float32), nn.SparseConv3d(3, 5, size, bias=True).to(device)
    with torch.autocast(device.type, torch.bfloat16):
        out = layer(x).feats
    assert out.dtype == torch.bfloat16
    torch.testing.assert_close(out.float(), layer(x).feats, rtol=0.02, atol=0.02)
    out.sum().backward()
    assert layer.weight.grad.dtype == layer.bias.grad.dtype == torch.float32


@pytest.mark.parametrize(
    "options", [{}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_norm_is_batch_norm_1d(device, options):
    layer = nn.SparseBatchNorm(3, momentum=0.4, **options).to(device, torch.float64)
    plain, x = copy.deepcopy(layer.norm), cloud(device)
    residual = x.with_feats(torch.randn_like(x.feats).requires_grad_())
    for training in (True, True, False):
        actual = layer.train(training)(x, residual=residual, relu=True).feats
        expected = (plain.train(training)(x.feats) + residual.feats).relu()
        assert_same_with_gradients(actual, expected, x.feats, residual.feats)
    torch.testing.assert_close(layer.norm.state_dict(), plain.state_dict())


def test_sync_batch_norm_conversion_keeps_results_and_keys(device):
    main = Sequential(nn.SparseBatchNorm(3, relu=True), nn.SparseBatchNorm(3))
    block, x = nn.SparseResidual(main).to(device, torch.float64), cloud(device)
    synced = torch.nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(block))
    assert [type(layer.norm) for layer in synced.main] == [torch.nn.SyncBatchNorm] * 2
    assert_same_with_gradients(synced(x).feats, block(x).feats, x.feats)
    torch.testing.assert_close(synced.state_dict(), block.state_dict())


def test_activations():
    x = cloud()
    assert_equal(nn.SparseReLU()(x).feats, x.feats.relu())
    assert_equal(nn.SparseLeakyReLU(0.3)(x).feats, dense.leaky_relu(x.feats, 0.3))
    assert_equal(nn.SparsePointwise(torch.nn.GELU())(x).feats, dense.gelu(x.feats))
    y = x + x
    assert nn.SparseReLU(inplace=True)(y).feats is y.feats and y.feats.min() == 0


@pytest.mark.parametrize(("size", "stride", "padding"), [(2, 2, 0), (3, 1, 1), (3, 2, 1)])
def test_window_pooling_is_dense_pooling_of_the_voxels_that_exist(device, size, stride, padding):
    x = cloud(device)
    volume, exists = x.dense(8), x.with_feats(torch.ones_like(x.feats)).dense(8)
    window = size, stride, padding

    largest = nn.SparseMaxPool3d(*window)(x)
    expected = dense.max_pool3d(volume.where(exists > 0, -torch.inf), *window)
    assert_same_with_gradients(largest.feats, read_at(expected, largest), x.feats)

    mean = nn.SparseAvgPool3d(*window)(x)
    sums, counts = (read_at(dense.avg_pool3d(v, *window), mean) for v in (volume, exists))
    assert_same_with_gradients(mean.feats, sums / counts, x.feats)


def test_a_transposed_layer_undoes_pooling(device):
    x, up = cloud(device), nn.SparseConv3d(3, 2, 2, 2, transposed=True).to(device, torch.float64)
    assert up(nn.SparseMaxPool3d(2)(x)).coords is x.coords


@pytest.mark.parametrize(
    ("layer", "reduce"),
    [(nn.SparseGlobalMaxPool(), torch.amax), (nn.SparseGlobalAvgPool(), torch.mean)],
)
def test_global_pooling(device, layer, reduce):
    x = cloud(device, size=14)
    order = torch.randperm(len(x.coords))
    x = SparseTensor(x.feats[order], x.coords[order] * 2)
    first, last = (reduce(x.feats[x.coords[:, 0] == b], 0) for b in (0, 2))
    assert_same_with_gradients(layer(x), torch.stack([first, first * 0, last]), x.feats)
    assert_equal(layer(x, 4)[:3], layer(x))
    assert layer(SparseTensor(x.feats[:0], x.coords[:0])).shape == (0, 3)
    with raises_fault(IndexError, "out of range"):
        layer(x, 2)
    with pytest.raises(ValueError, match="must not be negative"):
        layer(SparseTensor(x.feats, -x.coords))
    with raises_fault(IndexError, "out of range"):
        layer(SparseTensor(x.feats, x.coords - 1), 4)


def conv(*args, **kwargs):
    return nn.SparseConv3d(3, 3, *args, **kwargs)


def norm(**kwargs):
    return nn.SparseBatchNorm(3, **kwargs)


@pytest.mark.parametrize("ending", [[], [norm()], [norm(relu=True)], [nn.SparseLeakyReLU()]])
def test_residual_block(device, ending):
    x = cloud(device)
    for shortcut in (None, conv(1)):
        block = nn.SparseResidual(Sequential(conv(), *ending), shortcut).to(device, torch.float64)
        expected = (block.main(x) + (shortcut(x) if shortcut else x)).feats.relu()
        assert_same_with_gradients(block(x).feats, expected, x.feats)


def watched(layer):
    layer.register_forward_hook(lambda layer, args, out: out + out)
    return layer


@pytest.mark.parametrize("where", ["main", "main.1", "main.1.norm", "main.2"])
def test_a_hook_inside_a_residual_block_sees_what_its_layer_computes(where):
    x, block = cloud(), nn.SparseResidual(Sequential(conv(), norm(), Identity())).double().eval()
    plain = block.main(x)
    watched(block.get_submodule(where))
    for each in (block, nn.fuse_for_inference(block)):
        torch.testing.assert_close(each(x).feats, (plain + plain + x).feats.relu())


def one_conv_before_two_norms():
    shared = conv()
    return [shared, norm(), shared, norm()]


@pytest.mark.parametrize(
    ("make", "left"),
    [
        (lambda: [conv(bias=True), norm(), norm(affine=False), nn.SparseReLU()], 1),
        (lambda: [conv(1), norm(relu=True), norm()], 2),
        (lambda: [conv(), nn.SparseReLU(), norm()], 2),
        (lambda: [conv(), norm(track_running_stats=False), nn.SparseReLU()], 3),
        (lambda: [conv(), nn.SparseLeakyReLU(), norm()], 3),
        (lambda: [conv(2, 2), norm(), conv(2, 2, transposed=True), norm(relu=True)], 2),
        (lambda: [watched(conv()), norm(), conv(), watched(norm())], 4),
        (lambda: [conv(), Identity(), norm(), Identity()], 1),
        (one_conv_before_two_norms, 2),
    ],
)
def test_fusing_keeps_the_result_and_the_model(device, make, left):
    block, x = nn.SparseResidual(Sequential(*make())).to(device, torch.float64), cloud(device)
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter)
    block(x)
    before = copy.deepcopy(block.state_dict())
    fused = nn.fuse_for_inference(block)
    assert len(fused.main) == len(block.main)
    assert sum(type(layer) is not Identity for layer in fused.main) == left
    assert block.training and not fused.training
    assert_equal(block.state_dict(), before)
    assert_same_with_gradients(fused(x).feats, block.eval()(x).feats, x.feats)
    assert_equal(nn.fuse_for_inference(fused)(x).feats, fused(x).feats)


@pytest.mark.parametrize(
    "layer",
    [conv(), conv(1), norm(), nn.SparseReLU(), nn.SparseAvgPool3d(2), nn.SparseGlobalMaxPool()],
)
def test_a_dense_tensor_is_refused(layer):
    with pytest.raises(TypeError, match="x must be a SparseTensor"):
        layer(torch.ones(4, 3))


@pytest.mark.parametrize("layer", [conv(), conv(1), norm()])
def test_wrong_features_are_refused(layer):
    with pytest.raises(ValueError, match="x must have 3 channels, got 4"):
        layer(cloud(channels=4, dtype=torch.float32))
    x = cloud(dtype=torch.float32)
    with pytest.raises(TypeError, match="feats must be"):
        layer(x.to(torch.int32))
    with pytest.raises(ValueError, match="must be on"):
        copy.deepcopy(layer).to("meta")(x)
    x.feats = x.feats[1:]
    with pytest.raises(ValueError, match="feats must have"):
        layer(x)


def test_bad_arguments():
    with pytest.raises(ValueError, match="out_channels"):
        nn.SparseConv3d(3, 0)
    with pytest.raises(ValueError, match="momentum"):
        norm(momentum=-1)
    with pytest.raises(TypeError, match="main must be"):
        nn.SparseResidual([conv()])
    with pytest.raises(AttributeError):
        conv().stride = 2
    with pytest.raises(ValueError, match="residual must have the same voxels"):
        norm()(cloud(), residual=cloud())
