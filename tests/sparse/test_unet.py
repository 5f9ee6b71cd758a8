import copy
import io
import pickle

import pytest
import torch
from torch.nn import functional as dense
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.support import assert_equal
from torch_pcops import nn
from torch_pcops.models import SparseResUNet42
from torch_pcops.sparse import SparseTensor, collate


def cloud(points=300, device="cpu", dtype=torch.float32):
    """A rough sheet that has several voxels at every level."""
    cells = (torch.rand(points, 4) * torch.tensor([0, 48, 20, 3])).int().unique(dim=0)
    return SparseTensor(torch.randn(len(cells), 4, dtype=dtype), cells).to(device)


def fresh(x):
    return SparseTensor(x.feats, x.coords)


def network(device="cpu", dtype=torch.float32):
    """A narrow one, whose norms have moved from their initial state."""
    model = SparseResUNet42(4, 5, width_multiplier=0.25)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm1d):
            for values in (layer.weight, layer.running_var):
                torch.nn.init.uniform_(values, 0.5, 1.5)
            for values in (layer.bias, layer.running_mean):
                torch.nn.init.normal_(values, std=0.2)
    return model.to(device, dtype)


def with_gradients(model, out):
    return out, *torch.autograd.grad(out.float().square().mean(), list(model.parameters()))


def dense_layer(layer, x, masks):
    """The layer on a dense (B, C, X, Y, Z) volume. `masks` has each level's voxels, by size."""
    if isinstance(layer, torch.nn.Sequential):
        for part in layer:
            x = dense_layer(part, x, masks)
        return x
    if isinstance(layer, nn.SparseResidual):
        skip = dense_layer(layer.shortcut or torch.nn.Sequential(), x, masks)
        return (dense_layer(layer.main, x, masks) + skip).relu()
    if isinstance(layer, nn.SparseBatchNorm):
        mask, out = masks[x.shape[2]], torch.zeros_like(x)
        out.movedim(1, -1)[mask] = layer.norm(x.movedim(1, -1)[mask])
        return out.relu() if layer.relu else out
    weight = layer.weight.unflatten(0, layer.kernel_size)
    if layer.transposed:
        return dense.conv_transpose3d(x, weight.permute(3, 4, 0, 1, 2), stride=layer.stride)
    return dense.conv3d(x, weight.permute(4, 3, 0, 1, 2), layer.bias, layer.stride, layer.padding)


def dense_network(model, x):
    exists = x.with_feats(torch.ones(len(x.coords), 1)).dense((48, 32, 16))
    masks = {48 >> i: dense.max_pool3d(exists, 2**i)[:, 0] > 0 for i in range(5)}
    volumes = [dense_layer(model.stem, x.dense((48, 32, 16)), masks)]
    for encoder in model.encoders:
        volumes.append(dense_layer(encoder, volumes[-1], masks))
    out = volumes.pop()
    for decoder in model.decoders:
        joined = torch.cat([dense_layer(decoder.upsample, out, masks), volumes.pop()], 1)
        out = dense_layer(decoder.blocks, joined, masks)
    return dense_layer(model.head, out, masks).movedim(1, -1)[tuple(x.coords.long().T)]


def test_is_the_dense_network_on_its_voxels(device):
    model, x = SparseResUNet42(4, 5, width_multiplier=1 / 16).double(), cloud(dtype=torch.float64)
    expected = with_gradients(model, dense_network(model, x))
    out = model.to(device)(x.to(device))
    assert_equal(out.coords, x.coords)
    actual = with_gradients(model, out.feats)
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-7, check_device=False)


def test_has_the_published_size():
    with torch.device("meta"):
        model = SparseResUNet42()
    convs = [layer for layer in model.modules() if isinstance(layer, nn.SparseConv3d)]
    assert sum(layer.kernel_size != (1, 1, 1) for layer in convs) == 42
    assert round(sum(p.numel() for p in model.parameters()), -5) == 21_700_000


def test_fused_has_only_convolutions_and_the_same_result(device):
    model, x = network(device, torch.float64).eval(), cloud(300, device, torch.float64)
    fused = nn.fuse_for_inference(model)
    assert not any(isinstance(layer, nn.SparseBatchNorm) for layer in fused.modules())
    expected = model(x).feats
    torch.testing.assert_close(fused(x).feats, expected, rtol=1e-10, atol=1e-10)
    narrow = fused.half()(x.to(torch.float16)).feats
    assert (narrow - expected).norm() < 0.005 * expected.norm()


def test_a_cloud_does_not_depend_on_its_batch_mates(device):
    model, a, b = network(device).eval(), cloud(300, device), cloud(50, device)
    with torch.inference_mode():
        apart = torch.cat([model(a).feats, model(b).feats])
        torch.testing.assert_close(model(collate([a, b])).feats, apart)


@pytest.mark.parametrize("points", [0, 1])
def test_trains_on_next_to_nothing(device, points):
    model = network(device)
    out = model(cloud(points, device)).feats
    out.sum().backward()
    assert out.shape == (points, 5)
    assert all(p.grad.isfinite().all() and (points or not p.grad.any()) for p in model.parameters())
    assert all(buffer.isfinite().all() for buffer in model.buffers())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(device, dtype):
    model, x = network(device).eval(), cloud(300, device)
    wide = with_gradients(model, model(x).feats)
    with torch.autocast(device.type, dtype):
        narrow = with_gradients(model, model(x).feats)
    assert narrow[0].dtype == dtype and {grad.dtype for grad in narrow[1:]} == {torch.float32}
    for part in (slice(1), slice(1, None)):
        ours, exact = (torch.cat([t.flatten() for t in each[part]]) for each in (narrow, wide))
        assert (ours - exact).norm() < 8 * torch.finfo(dtype).eps * exact.norm()


def test_a_step_repeats_bit_for_bit_also_when_checkpointed(device):
    model, x = network(device), cloud(300, device)
    expected = with_gradients(model, model(fresh(x)).feats)
    assert_equal(with_gradients(model, model(fresh(x)).feats), expected)
    out = checkpoint(model, fresh(x), use_reentrant=False)
    assert_equal(with_gradients(model, out.feats), expected)


def test_pickles_and_copies(device):
    model, x = network(device).eval(), cloud(300, device)
    for each in (model, nn.fuse_for_inference(model)):
        for twin in (pickle.loads(pickle.dumps(each)), copy.deepcopy(each)):
            assert_equal(twin(x).feats, each(x).feats)


def collate_with_maps(samples):
    return SparseResUNet42.build_maps(collate(samples))


@pytest.mark.slow
def test_maps_from_a_loader_worker_are_all_that_it_needs(device):
    model, samples = network(device).eval(), [cloud(), cloud(50)]
    (x,) = DataLoader(samples, 2, num_workers=1, collate_fn=collate_with_maps)
    x = x.to(device)
    maps = x._all_maps
    assert_equal(model(x).feats, model(fresh(x)).feats)
    assert x._all_maps == maps and len(maps) == 13


@pytest.mark.slow
def test_compiles_whole_and_trains(device):
    torch.compiler.reset()
    model = network(device)
    twin = copy.deepcopy(model)
    compiled = torch.compile(twin, fullgraph=True, dynamic=True, backend="aot_eager")
    for points, stance in ((300, "default"), (700, "fail_on_recompile")):
        x = SparseResUNet42.build_maps(cloud(points, device))
        with torch.compiler.set_stance(stance):
            actual = with_gradients(twin, compiled(x).feats)
        torch.testing.assert_close(actual, with_gradients(model, model(x).feats))
    torch.testing.assert_close(twin.state_dict(), model.state_dict())


@pytest.mark.slow
def test_fused_is_exported_for_any_cloud_saved_and_loaded(device):
    fused = nn.fuse_for_inference(network(device))
    *examples, other = (SparseResUNet42.build_maps(cloud(n, device)) for n in (300, 6, 700))
    shapes = torch.export.AdditionalInputs()
    for x in examples:
        shapes.add((x,))
    file = io.BytesIO()
    torch.export.save(torch.export.export(fused, (examples[0],), dynamic_shapes=shapes), file)
    file.seek(0)
    assert_equal(torch.export.load(file).module()(other).feats, fused(other).feats)


@pytest.mark.cuda
def test_a_step_is_captured_in_a_graph():
    model, x = network("cuda"), SparseResUNet42.build_maps(cloud(300, "cuda"))

    def step():
        with torch.autocast("cuda", cache_enabled=False):
            return [t.detach() for t in with_gradients(model, model(x).feats)]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    x.feats.normal_()
    graph.replay()
    assert_equal(captured, step())
    assert model.stem[1].norm.num_batches_tracked == 3


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("narrow", [False, True])
def test_joined_layers_equal_those_that_hooks_see(device, training, narrow):
    model, x = network(device).train(training), cloud(400, device)
    watched, calls = copy.deepcopy(model), []
    for layer in watched.modules():
        if isinstance(layer, nn.SparseConv3d):
            layer.register_forward_hook(lambda *_: calls.append(1))

    def results(net):
        with torch.autocast(device.type, torch.bfloat16, narrow):
            out = net(x).feats
        return out, *torch.autograd.grad(out.square().sum(), list(net.parameters()))

    assert_equal(results(model), results(watched))
    assert_equal(model.state_dict(), watched.state_dict())
    assert len(calls) == sum(isinstance(layer, nn.SparseConv3d) for layer in model.modules())
