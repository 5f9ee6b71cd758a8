"""SetAbstraction, FeaturePropagation and the PointNet++ models."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support import assert_equal, raises_fault
from torch_pcops import furthest_point_sample, models
from torch_pcops.models import PointNet2Classifier, PointNet2Segmenter
from torch_pcops.nn import FeaturePropagation, SetAbstraction

close = torch.testing.assert_close


class DownAndUp(nn.Module):
    def __init__(self, **sampling):
        super().__init__()
        self.down = SetAbstraction(2, [[5], [4, 3]] if sampling else [8], **sampling)
        self.up = FeaturePropagation(2, 8, [6, 4])

    def forward(self, points, features, *, lengths=None):
        *coarse, coarse_lengths = self.down(points, features, lengths=lengths)
        return self.up(points, features, *coarse, lengths=lengths, coarse_lengths=coarse_lengths)


NETWORKS = {
    "single": lambda: SetAbstraction(2, [6, 5], num_samples=12, radius=0.4, k=6),
    "global": lambda: SetAbstraction(2, [6, 5]),
    "multi-and-up": lambda: DownAndUp(num_samples=12, radius=[0.3, 0.6], k=[4, 7]),
    "global-and-up": DownAndUp,
    "classifier": lambda: PointNet2Classifier(
        2, 3, num_samples=(12, 5), radius=((0.3, 0.5), 0.7), k=(4, 4), dropout=0
    ),
    "segmenter": lambda: PointNet2Segmenter(
        2, 3, num_samples=(12, 8, 4, 3), radius=(0.3, 0.5, 0.7, 0.9), k=(4,) * 4, dropout=0
    ),
}


def unmasked(mlp, x):
    return mlp(x, torch.ones(x.shape[:-1], dtype=torch.bool, device=x.device))


@pytest.fixture(params=NETWORKS)
def network(request, device):
    """In float64, with batch norms that shift zero, so that padding which leaks is seen."""
    network = NETWORKS[request.param]().to(device, torch.float64)
    for module in network.modules():
        if isinstance(module, nn.BatchNorm1d):
            nn.init.normal_(module.bias, 0.5, 0.3)
    return network


def cloud(device, b, n, dtype=torch.float64):
    return torch.rand(b, n, 3).to(device, dtype), torch.randn(b, 2, n).to(device, dtype)


def padded(device, lengths, n, filler=torch.nan, dtype=torch.float64):
    points, features = cloud(device, len(lengths), n, dtype)
    for i, length in enumerate(lengths):
        points[i, length:] = features[i, :, length:] = filler
    return points, features, torch.tensor(lengths, device=device)


def features_of(result):
    return result[1] if isinstance(result, tuple) else result


def step(network, points, features, lengths=None, run=None):
    """The output, the gradients of the inputs and parameters, and the buffers afterwards."""
    leaves = [points.detach().requires_grad_(), features.detach().requires_grad_()]
    out = features_of((network if run is None else run)(*leaves, lengths=lengths))
    grads = torch.autograd.grad(out.sin().sum(), [*leaves, *network.parameters()])
    return [out, *grads, *(buffer.clone() for buffer in network.buffers())]


def test_set_abstraction_pools_each_ball(device):
    layer = SetAbstraction(2, [[5], [4, 3]], num_samples=6, radius=[0.3, 0.6], k=[4, 7])
    layer.to(device, torch.float64).eval()
    points, features = cloud(device, 1, 40)
    centres, pooled, lengths = layer(points, features)
    assert lengths is None and layer.out_channels == 8
    assert_equal(centres[0], points[0, furthest_point_sample(points, 6)[0]])
    for centre, actual in zip(centres[0], pooled[0].T, strict=True):
        x = torch.cat([(points - centre).mT, features], 1)
        balls = [x[..., x[0, :3].norm(dim=0) < r][..., :k] for r, k in [(0.3, 4), (0.6, 7)]]
        expected = [
            unmasked(mlp, ball.mT)[0].amax(0) for mlp, ball in zip(layer.mlps, balls, strict=True)
        ]
        close(actual, torch.cat(expected))


def test_global_abstraction_pools_the_cloud(device):
    layer = SetAbstraction(0, [6]).to(device, torch.float64)
    points, _ = cloud(device, 2, 40)
    origin, pooled, _ = layer(points)
    assert_equal(origin, points.new_zeros(2, 1, 3))
    close(pooled, unmasked(layer.mlps[0], points).amax(1)[..., None])


def test_propagation_weights_by_inverse_distance(device):
    layer = FeaturePropagation(2, 2, [6], k=4).to(device, torch.float64)
    fine, coarse = cloud(device, 2, 30), cloud(device, 2, 9)
    distance = (fine[0][:, :, None] - coarse[0][:, None]).norm(dim=3)
    weight = (distance <= distance.kthvalue(4, keepdim=True).values) / distance
    carried = coarse[1] @ (weight / weight.sum(2, keepdim=True)).mT
    close(layer(*fine, *coarse), unmasked(layer.mlp, torch.cat([carried, fine[1]], 1).mT).mT)


@pytest.mark.parametrize("filler", [torch.nan, 0.5])
def test_a_padded_cloud_gets_its_solo_result(network, device, filler):
    lengths = [50, 31, 5, 1, 0]
    points, features, given = padded(device, lengths, 50, filler)
    together = features_of(network.eval()(points, features, lengths=given))
    assert not together[-1].any()
    for i, length in enumerate(lengths[:-1]):
        solo = features_of(network(points[i, None, :length], features[i, None, :, :length]))[0]
        close(together[i], nn.functional.pad(solo, (0, together.shape[-1] - solo.shape[-1])))


def test_points_that_are_not_finite_are_ignored_without_lengths(network, device):
    points, features, lengths = padded(device, [50, 5], 50)
    expected = features_of(network.eval()(points, features, lengths=lengths))
    close(features_of(network(points, features))[..., :5], expected[..., :5])


@pytest.mark.parametrize("momentum", [0.1, None])
def test_padding_stays_out_of_training(network, device, momentum):
    for module in network.modules():
        if isinstance(module, nn.BatchNorm1d):
            module.momentum = momentum
    points, features, lengths = padded(device, [30, 30, 30, 30, 0], 41)
    expected = step(copy.deepcopy(network), points[:4, :30], features[:4, :, :30])
    for actual, plain in zip(step(network, points, features, lengths), expected, strict=True):
        actual = actual.clone()
        corner = tuple(slice(size) for size in plain.shape)
        close(actual[corner], plain, rtol=1e-6, atol=1e-6)
        actual[corner] = 0
        assert not actual.any()


def test_a_replaced_norm_never_sees_padding(network, device):
    replaced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(network))
    inputs = padded(device, [30, 9, 0, 25], 30)
    close(step(replaced, *inputs), step(network, *inputs), rtol=1e-6, atol=1e-6)


def test_missing_centres_stay_out_of_the_statistics(device):
    few, many = (SetAbstraction(2, [6], num_samples=m, radius=0.5, k=4) for m in (7, 20))
    many.load_state_dict(few.state_dict())
    points, features = cloud(device, 3, 7)
    expected = few.to(device, torch.float64)(points, features)[1]
    centres, pooled, lengths = many.to(device, torch.float64)(points, features)
    assert lengths.tolist() == [7, 7, 7] and not centres[:, 7:].any()
    close(pooled, nn.functional.pad(expected, (0, 13)))
    close(many.state_dict(), few.state_dict())


def test_a_batch_of_empty_clouds_teaches_nothing(network, device):
    before = copy.deepcopy(network.state_dict())
    out, *grads = step(network, *padded(device, [0, 0], 20))[: 3 + len([*network.parameters()])]
    assert not out.any() and not any(grad.any() for grad in grads)
    assert_equal(network.state_dict(), before)


def test_gradcheck_through_padded_layers(device, deterministic):
    network = NETWORKS["multi-and-up"]().to(device, torch.float64)
    points, features, lengths = padded(device, [20, 9], 20, 0.5)
    inputs = points.requires_grad_(), features.requires_grad_()
    assert torch.autograd.gradcheck(lambda *x: network(*x, lengths=lengths), inputs, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("lengths", [None, [200, 150]])
def test_autocast_keeps_the_indices_of_float32(device, dtype, lengths):
    layer = SetAbstraction(2, [8], num_samples=40, radius=0.3, k=8).to(device)
    points, features = cloud(device, 2, 200, torch.float32)
    # Half precision cannot tell these points apart.
    points += 1000
    lengths = lengths and torch.tensor(lengths, device=device)
    expected = layer(points, features, lengths=lengths)
    with torch.autocast(device.type, dtype):
        centres, pooled, _ = layer(points, features.to(dtype), lengths=lengths)
    assert_equal(centres, expected[0])
    assert pooled.dtype == dtype
    close(pooled.float(), expected[1], rtol=0.03, atol=0.05)


@pytest.mark.parametrize("lengths", [None, [30, 9, 25]])
def test_trains_under_autocast(network, device, lengths):
    inputs = *cloud(device, 3, 30, torch.float32), lengths and torch.tensor(lengths, device=device)
    run = torch.autocast(device.type, torch.bfloat16)(network.float())
    out, *rest = step(network, *inputs, run=run)
    assert out.dtype == torch.bfloat16 and rest[2].any()
    assert all(x.isfinite().all() for x in rest)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(network, device, reentrant):
    points, features, lengths = padded(device, [30, 9, 25], 30)
    expected = step(network, points, features, lengths)[2]

    def run(features):
        return features_of(network(points, features, lengths=lengths))

    checkpoint(run, features.requires_grad_(), use_reentrant=reentrant).sin().sum().backward()
    close(features.grad, expected)


def test_pickles(network, device):
    inputs = cloud(device, 2, 30)
    assert_equal(pickle.loads(pickle.dumps(network))(*inputs), network(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize("network", ["classifier", "segmenter"], indirect=True)
@pytest.mark.parametrize("pad", [False, True], ids=["full", "padded"])
def test_compiles_whole_with_dynamic_shapes(network, device, pad):
    torch.compiler.reset()
    eager = copy.deepcopy(network)
    compiled = torch.compile(network, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths, stance in [([30, 9, 25, 17, 21, 30], "default"), ([44] * 7, "fail_on_recompile")]:
        n = max(lengths)
        inputs = padded(device, lengths, n) if pad else cloud(device, len(lengths), n)
        with torch.compiler.set_stance(stance):
            actual = step(network, *inputs, run=compiled)
        close(actual, step(eager, *inputs), rtol=1e-6, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("network", ["classifier", "segmenter"], indirect=True)
def test_exports_saves_and_loads(network, device):
    points, features, lengths = padded(device, [30, 9, 25], 30)
    b, n = torch.export.Dim("b", max=1000), torch.export.Dim("n", max=10**6)
    shapes = {"points": {0: b, 1: n}, "features": {0: b, 2: n}, "lengths": {0: b}}
    program = torch.export.export(
        network.eval(), (points, features), {"lengths": lengths}, dynamic_shapes=shapes
    )
    file = io.BytesIO()
    torch.export.save(program, file)
    points, features, lengths = padded(device, [4, 10], 10)
    loaded = torch.export.load(file).module()
    close(loaded(points, features, lengths=lengths), network(points, features, lengths=lengths))


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["classifier", "segmenter"])
def test_a_padded_training_step_never_synchronises(name):
    network, inputs = NETWORKS[name]().cuda(), padded("cuda", [30, 9, 25], 30, 0, torch.float32)
    step(network, *inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = step(network, *inputs)[0]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert out.isfinite().all()


def test_bad_inputs_are_named(network, device):
    points, features = cloud(device, 2, 30)
    with pytest.raises(ValueError, match=r"features .* \(B=2, C=2, N=20\), got \(2, 2, 30\)"):
        network(points[:, :20], features)
    with pytest.raises(ValueError, match=r"points must have shape \(B, N, 3\)"):
        network(points.mT, features)
    with pytest.raises(TypeError, match="features must be a tensor, got None"):
        network(points, None)
    with pytest.raises(ValueError, match="lengths must have shape"):
        network(points, features, lengths=torch.tensor([30], device=device))
    with raises_fault(IndexError, "lengths must be from 0"):
        network(points, features, lengths=torch.tensor([30, 31], device=device))


@pytest.mark.parametrize(
    ("channels", "options", "match"),
    [
        ([8], {"radius": 0.1, "k": 4}, "all of num_samples, radius and k"),
        ([], {}, "channels must be a non-empty sequence"),
        ([8], {"num_samples": 0, "radius": 0.1, "k": 4}, "num_samples must be from 1"),
        ([8], {"num_samples": 4, "radius": 0, "k": 4}, "radius must be a positive"),
        ([8], {"num_samples": 4, "radius": 0.1, "k": [4, 8]}, "one entry for each radius"),
        ([[8]], {"num_samples": 4, "radius": [0.1, 0.2], "k": 4}, "one entry for each radius"),
        ([8, 8], {"num_samples": 4, "radius": [0.1, 0.2], "k": 4}, "sequence of widths"),
    ],
)
def test_bad_options_are_named(channels, options, match):
    with pytest.raises(ValueError, match=match):
        SetAbstraction(0, channels, **options)


@pytest.mark.parametrize("build", [models.PointNet2Segmenter, models.PointNet2Classifier])
@pytest.mark.parametrize("missing", [slice(5, 6), slice(20, None), slice(None)], ids=str)
def test_missing_points_need_no_lengths(device, deterministic, build, missing):
    points = torch.rand(3, 600, 3, device=device)
    points[0, missing] = torch.nan
    results = []
    for lengths in (None, torch.tensor([600] * 3, device=device)):
        torch.manual_seed(0)
        levels = 4 if build is models.PointNet2Segmenter else 2
        model = build(3, 4, num_samples=[64, 32, 16, 8][:levels], k=[4] * levels).to(device)
        logits = model(points, points.mT, lengths=lengths)
        logits.square().sum().backward()
        results.append([logits, *model.buffers(), *(p.grad for p in model.parameters())])
    assert all(x.isfinite().all() for x in results[0])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("everywhere", [False, True])
def test_a_hook_on_a_norm_fires_and_changes_nothing(device, training, everywhere):
    layer = SetAbstraction(0, [8], num_samples=9, radius=0.5, k=4).to(device).train(training)
    points, lengths = torch.rand(2, 30, 3, device=device), torch.tensor([30, 5], device=device)
    expected, norm, seen = layer(points, lengths=lengths), layer.mlps[0].norms[0], []
    hooks = torch.nn.modules.module
    register = hooks.register_module_forward_hook if everywhere else norm.register_forward_hook
    with register(lambda module, *_: seen.append(module)):
        torch.testing.assert_close(layer(points, lengths=lengths), expected)
    assert seen.count(norm) == 1


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", [PointNet2Classifier, PointNet2Segmenter])
def test_the_shortcuts_equal_the_layers_that_hooks_see(device, kind, training, monkeypatch):
    """Linear maps before grouping, and the maximum before the norm, whatever its scale's sign."""
    for limit in "_LEAST_VALUES", "_LEAST_VALUES_IF_WAITING":
        monkeypatch.setattr(f"torch_pcops.nn._shared_mlp.{limit}", 0)
    model = kind(3, 5, dropout=0).to(device, torch.float64).train(training)
    for norm in (x for x in model.modules() if isinstance(x, torch.nn.BatchNorm1d)):
        for values in norm.weight, norm.bias, norm.running_mean:
            values.detach().normal_()
    watched = copy.deepcopy(model)
    for layer in watched.modules():
        if type(layer).__name__ == "SharedMLP":
            layer.register_forward_hook(lambda *_: None)
    points, features = (torch.rand(3, *shape).to(device).double() for shape in ((70, 3), (3, 70)))
    lengths = torch.tensor([70, 9, 0], device=device)
    points[1, 9:] = features[1, :, 9:] = torch.nan
    inputs = points.requires_grad_(), features.requires_grad_()

    def results(net):
        out = net(*inputs, lengths=lengths)
        return out, torch.autograd.grad(out.sin().sum(), [*inputs, *net.parameters()])

    torch.testing.assert_close(results(model), results(watched))
    torch.testing.assert_close(model.state_dict(), watched.state_dict())
