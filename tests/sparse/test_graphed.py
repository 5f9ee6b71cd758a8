"""nn.graphed against the model that it wraps, on clouds that it has not seen."""

import copy
import pickle
from collections import namedtuple

import pytest
import torch
from torch.nn import Linear, Module, Sequential

from tests.sparse.test_unet import cloud, network
from tests.support import assert_equal, raises_fault
from torch_pcops import nn
from torch_pcops.models import PointNet2Classifier, PointNet2Segmenter
from torch_pcops.sparse import SparseTensor, collate

on_gpu = pytest.mark.cuda
DOUBLE = torch.float64


@pytest.fixture
def gpu():
    return torch.device("cuda", 0)


class Calls(Module):
    """A model made of a function and its layers, which counts its Python calls out of sight."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers, self.calls = function, torch.nn.ModuleList(layers), []

    def forward(self, *args, **kwargs):
        self.calls.append(None)
        return self.function(*self.layers, *args, **kwargs)


def counted(model):
    return Calls(lambda layer, *args, **kwargs: layer(*args, **kwargs), model)


def dense_results(result):
    if isinstance(result, SparseTensor):
        return [result.feats, result.coords]
    parts = result.values() if isinstance(result, dict) else result
    return [result] if torch.is_tensor(result) else [x for y in parts for x in dense_results(y)]


def step(model, *args, **kwargs):
    """The results, and what a backward pass leaves in the model."""
    results = dense_results(model(*args, **kwargs))
    if losses := [x.double().cos().sum() for x in results if x.requires_grad]:
        sum(losses).backward()
    return results, [x.grad for x in model.parameters()], list(model.buffers())


def pair(model, example, **options):
    """The graphed model, and a twin that stays eager."""
    twin = copy.deepcopy(model)
    return nn.graphed(model, example, **options), twin


def assert_alike(fast, twin, *args, **kwargs):
    torch.testing.assert_close(step(fast, *args, **kwargs), step(twin, *args, **kwargs))


def test_the_cpu_simply_calls_the_model():
    model, x = counted(network()), cloud()
    fast, twin = pair(model, x)
    assert not model.calls and fast.module is model
    assert_equal(step(fast, x), step(twin, x))
    assert nn.graphed(Calls(lambda odd: odd), object())(slice(3)) == slice(3)


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"model must be a torch.nn.Module"):
        nn.graphed(torch.relu, cloud())
    for headroom in 0.9, float("inf"), float("nan"):
        with pytest.raises(ValueError, match="headroom"):
            nn.graphed(network(), cloud(), headroom=headroom)


@on_gpu
@pytest.mark.parametrize("training", [True, False])
def test_a_unet_on_new_clouds_equals_the_eager_one(gpu, training):
    model = counted(network(gpu, DOUBLE)).train(training)
    fast, twin = pair(model, cloud(400, gpu, DOUBLE))
    assert_equal(model.state_dict(), twin.state_dict())
    with torch.set_grad_enabled(training):
        assert_alike(fast, twin, cloud(300, gpu, DOUBLE))
        calls = len(model.calls)
        for points in 350, 40, 400, 1, 280:  # the gradients add up
            assert_alike(fast, twin, cloud(points, gpu, DOUBLE))
    assert len(model.calls) == calls
    assert_alike(fast, twin, cloud(0, gpu, DOUBLE))


@on_gpu
def test_it_grows_at_any_level(gpu):
    model, x = counted(network(gpu, DOUBLE)), cloud(200, gpu, DOUBLE)
    fast, twin = pair(model, x, headroom=1)
    scattered = SparseTensor(x.feats, x.coords * 5)  # as many voxels, but more at coarse levels
    for each in x, scattered, cloud(900, gpu, DOUBLE), x:
        assert_alike(fast, twin, each)
        calls = len(model.calls)
        assert_alike(fast, twin, each)
        assert len(model.calls) == calls


@on_gpu
def test_memory_stays_bounded_when_sizes_wander(gpu):
    sparse = nn.graphed(network(gpu), cloud(100, gpu))
    dense = nn.graphed(counted(Linear(64, 64).to(gpu)), torch.rand(9, 64, device=gpu))
    for rows in torch.randint(100, 2000, (60,)).tolist():
        step(sparse, cloud(rows, gpu))
        step(dense, torch.rand(rows, 64, device=gpu))
    assert len(sparse._captures) == 1 and len(dense._captures) <= 4
    assert len(dense.module.calls) < 60 + 30  # few shapes were worth a capture


@on_gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_follows_the_weights(gpu, dtype):
    fast, twin = pair(network(gpu).eval(), cloud(400, gpu))
    for _ in range(3):
        x = cloud(300, gpu)
        with torch.autocast("cuda", dtype):
            results = [model(x).feats for model in (fast, twin)]
        assert results[0].dtype == dtype
        torch.testing.assert_close(*results)
        grads = [
            torch.cat([g.flatten() for g in torch.autograd.grad(y.sum(), list(model.parameters()))])
            for y, model in zip(results, (fast, twin), strict=True)
        ]
        assert (grads[0] - grads[1]).norm() < torch.finfo(dtype).eps * grads[1].norm()
        with torch.no_grad():
            for weight in (*fast.parameters(), *twin.parameters()):
                weight *= 1.1
    with torch.inference_mode():
        torch.testing.assert_close(fast(x).feats, twin(x).feats)
    with torch.no_grad():
        torch.testing.assert_close(fast(x).feats, twin(x).feats)


Heads = namedtuple("Heads", "fine coarse")


def every_layer(first, down, pool, grow, norm, up, linear, whole, x, other, *, scale):
    fine = first(x + other)
    coarse = norm(grow(pool(down(fine))))
    rows = linear(up(down(fine), fine).feats) * scale
    volume = coarse.dense(batch_size=3)
    return {"heads": Heads(rows.T, coarse), "clouds": [whole(coarse), whole(fine, 4), volume]}


@on_gpu
def test_every_kind_of_layer_input_and_result(gpu):
    model = Calls(
        every_layer,
        Sequential(nn.SparseConv3d(4, 8, groups=2, bias=True), nn.SparseLayerNorm(8)),
        nn.SparseConv3d(8, 8, 3, 2, bias=True),
        Sequential(nn.SparseMaxPool3d(2), nn.SparseAvgPool3d(3, 1), nn.SparseConv3d(8, 8, 1, 2)),
        nn.SparseConv3d(8, 8, 2, 2, transposed=True, generative=True),
        nn.SparseGroupNorm(2, 8),
        nn.SparseConv3d(8, 8, 3, 2, transposed=True),
        Linear(8, 3),
        nn.SparseGlobalMaxPool(),
    ).to(gpu, DOUBLE)

    def batch(*points):
        x = collate([cloud(n, gpu, DOUBLE) for n in points])
        x = SparseTensor(x.feats.requires_grad_(), x.coords, shape=(48, 20, 9))
        return x, x.with_feats(torch.randn_like(x.feats))

    twin = copy.deepcopy(model)
    fast = nn.graphed(model, torch.empty(0))
    for points in (200, 100, 150), (50, 0, 80), (60, 70), (90, 9, 30):
        x, other = batch(*points)
        results = [step(each, x, other, scale=2.0) for each in (fast, twin)]
        torch.testing.assert_close(*results)
        outputs = [each(x, other, scale=2.0)["heads"] for each in (fast, twin)]
        torch.testing.assert_close(*(torch.autograd.grad(y.fine.sum(), x.feats) for y in outputs))
        ours, theirs = (y.coarse for y in outputs)
        assert (ours.stride, ours.shape) == (theirs.stride, theirs.shape)
        back = nn.SparseConv3d(8, 2, 4, 4, transposed=True).to(gpu, DOUBLE)
        torch.testing.assert_close(back(ours).feats, back(theirs).feats)
        assert back(ours).coords is x.coords


@on_gpu
@pytest.mark.parametrize("kind", [PointNet2Segmenter, PointNet2Classifier])
def test_pointnet2_on_new_clouds(gpu, kind, monkeypatch):
    monkeypatch.setattr("torch_pcops.nn._shared_mlp._LEAST_VALUES", 0)  # a capture takes shortcuts

    def batch():
        points, features = torch.rand(3, 1100, 3, dtype=DOUBLE), torch.randn(3, 2, 1100).double()
        return points.to(gpu), features.to(gpu)

    model = counted(kind(2, 5, dropout=0).to(gpu, DOUBLE))
    fast, twin = pair(model, batch())
    for turn in range(3):
        calls = len(model.calls)
        assert_alike(fast, twin, *batch())
        assert_alike(fast, twin, *batch(), lengths=torch.randint(50, 1100, (3,), device=gpu))
        assert turn == 0 or len(model.calls) == calls


@on_gpu
def test_results_survive_later_calls_and_passes_may_interleave(gpu):
    fast, twin = pair(network(gpu, DOUBLE), cloud(400, gpu, DOUBLE))
    clouds = [cloud(300, gpu, DOUBLE) for _ in range(3)]
    results = [[model(x).feats for x in clouds] for model in (fast, twin)]
    torch.testing.assert_close(*results)
    for first, *others in results:
        for _ in range(2):
            first.sin().sum().backward(retain_graph=True)
        sum(y.sin().sum() for y in others).backward()
    assert_alike(fast, twin, clouds[0])
    with pytest.raises(RuntimeError, match="must come before the next call"):
        results[0][0].sum().backward()
    out = fast(clouds[1]).feats
    torch.nn.init.zeros_(next(fast.parameters()))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@on_gpu
def test_changes_to_the_model_are_followed(gpu):
    fast, twin = pair(network(gpu, DOUBLE), cloud(400, gpu, DOUBLE))
    head = network(gpu, DOUBLE).head
    for change in (
        lambda model: None,
        lambda model: setattr(model.stem[1].norm, "momentum", 0.5),
        lambda model: model.stem.eval(),
        lambda model: model.encoders.requires_grad_(False),
        lambda model: setattr(model, "head", copy.deepcopy(head)),
        lambda model: setattr(model.head.weight, "data", model.head.weight.detach() * 2),
        lambda model: model.head.register_forward_hook(lambda _, __, y: y * 3),
    ):
        change(fast.module), change(twin)
        fast._patience = 1
        for _ in range(2):
            assert_alike(fast, twin, cloud(300, gpu, DOUBLE))


@on_gpu
def test_dropout_draws_anew_and_the_example_draws_nothing(gpu):
    model, x = Sequential(nn.SparsePointwise(torch.nn.Dropout())), cloud(300, gpu)
    before = torch.cuda.get_rng_state()
    fast = nn.graphed(model, x)
    assert_equal(torch.cuda.get_rng_state(), before)
    first, second = fast(x).feats, fast(x).feats
    assert ((first == 0) | (first == 2 * x.feats)).all() and not torch.equal(first, second)


@on_gpu
def test_bad_voxels_are_reported_and_copies_capture_for_themselves(gpu):
    x = cloud(300, gpu)
    fast = nn.graphed(network(gpu).eval(), x)
    with torch.no_grad():
        expected = fast(x).feats
        with raises_fault(ValueError, "duplicate"):
            fast(SparseTensor(x.feats, x.coords[torch.arange(len(x), device=gpu).clamp(min=1)]))
        for each in fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)):
            assert_equal(each(x).feats, expected)


def assigns(layer, x):
    layer.latest = x
    return x


@on_gpu
@pytest.mark.parametrize(
    ("layer", "why"),
    [
        (Calls(lambda x: x[x.feats[:, 0] > 0]), r"'1' \(Calls\).*waits for the GPU"),
        (Calls(lambda x: x * x.feats.sum().item()), r"'1' \(Calls\).*waits for the GPU"),
        (nn.SparsePointwise(torch.nn.BatchNorm1d(4)), r"'1.module' \(BatchNorm1d\).*rows that pad"),
        (Calls(assigns, torch.nn.Identity()), r"'1.layers.0' \(Identity\).*assigns"),
        (nn.SparsePointwise(torch.nn.SyncBatchNorm(4)), r"'1.module'.*other processes"),
    ],
)
def test_what_cannot_be_captured_is_named(gpu, layer, why):
    model, x = Sequential(nn.SparseConv3d(4, 4), layer).to(gpu), cloud(300, gpu)
    with pytest.raises(RuntimeError, match=f"graphed: the layer {why}"):
        nn.graphed(model, x)
    assert_alike(*pair(network(gpu, DOUBLE), x.double()), x.double())


@on_gpu
def test_gradients_that_a_graph_would_get_wrong_are_refused(gpu):
    x, outside = cloud(300, gpu), torch.ones(1, device=gpu, requires_grad=True)
    with pytest.raises(RuntimeError, match="neither input nor parameter"):
        nn.graphed(Calls(lambda x: x * outside), x)(x)
    unit = Calls(lambda x: x / x.feats.norm(dim=1, keepdim=True))
    with pytest.raises(RuntimeError, match=r"'0' .* no finite gradient at a padding row"):
        nn.graphed(Sequential(nn.SparseConv3d(4, 4, 1), unit).to(gpu), x)(x)


@on_gpu
def test_inputs_that_a_graph_cannot_take(gpu):
    x, model = cloud(300, gpu), Calls(lambda x, other: x)
    with pytest.raises(TypeError, match=r"arguments must be tensors.*got object"):
        nn.graphed(model, (x, object()))
    with pytest.raises(ValueError, match="on one GPU"):
        nn.graphed(model, (x, torch.ones(1)))
