import pytest
import torch

from tests.cases.batch_norm import reference
from tests.suite.table import evaluate, exact
from tests.support import FLOATS, assert_equal, assert_rounded
from torch_pcops._ops.rows.batch_norm import batch_norm


def running(norm):
    return norm.running_mean, norm.running_var, norm.num_batches_tracked


def away_from_the_kink(inputs):
    """Moves the bias by a little, until no input of the ReLU is within rounding of 0."""
    for _ in range(50):
        close = reference(**exact(inputs)).abs().amin(0) < 1e-5
        if not close.any():
            return
        inputs["bias"] += close.to(inputs["bias"].device) * 1e-3


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(9, 1), (700, 8), (1300, 96), (300, 264), (90, 67), (9001, 16)])
@pytest.mark.sanitizer
def test_shapes(backend, dtype, shape):
    for residual in ({}, {"residual": torch.randn(shape).to(backend, dtype)}):
        inputs = {
            "feats": torch.randn(shape).to(backend, dtype),
            "weight": torch.randn(shape[1], device=backend),
            "bias": torch.randn(shape[1], device=backend),
            **residual,
        }
        away_from_the_kink(inputs)
        inputs = {name: x.requires_grad_() for name, x in inputs.items()} | {"relu": True}
        wanted = evaluate(reference, exact(inputs))
        for actual, expected in zip(evaluate(batch_norm, inputs), wanted, strict=True):
            assert_rounded(actual, expected, shape[0] + 16)


def test_many_rows_with_a_large_mean(backend):
    feats = (torch.randn(300_001, 4) + 1000).to(backend)
    norm = torch.nn.BatchNorm1d(4, momentum=1.0, device=backend)
    batch_norm(feats, running=running(norm), momentum=1.0)
    variance, mean = torch.var_mean(feats.double(), 0)
    torch.testing.assert_close(norm.running_var, variance.float(), rtol=2e-6, atol=0)
    torch.testing.assert_close(norm.running_mean, mean.float(), rtol=2e-7, atol=0)


@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.parametrize("noise", [0, 0.01])
def test_an_outliers_place_changes_only_the_rounding(device, dtype, noise):
    rows = 400_000
    base = torch.randn(rows, 1) * noise
    base[0] = 70.1
    feats = torch.cat([base.roll(place) for place in (0, 31, 1024, -1)], 1)
    feats = feats.to(dtype)
    variance, mean = torch.var_mean(feats.double(), 0, correction=0)
    expected = (feats.double() - mean) / (variance + 1e-5).sqrt()
    # Narrower types' chunks of 256 rows are added in float64, and so cost nothing more.
    assert_rounded(batch_norm(feats.to(device)), expected, rows if dtype == torch.float64 else 256)


@pytest.mark.parametrize("value", [0.1, 1e30])
def test_a_constant_channel_gives_zeros(backend, value):
    assert not batch_norm(torch.full((5000, 3), value, device=backend)).any()


@pytest.mark.parametrize("momentum", [0.3, None])
@pytest.mark.parametrize("dtype", FLOATS)
def test_running_statistics_and_evaluation(backend, momentum, dtype):
    ours = torch.nn.BatchNorm1d(8, device=backend, dtype=dtype)
    theirs = torch.nn.BatchNorm1d(8, momentum=momentum, dtype=torch.float64)
    for rows in (5, 40, 17):
        feats = (torch.randn(rows, 8) * 2 + 1).to(dtype)
        batch_norm(feats.to(backend), running=running(ours), momentum=momentum)
        theirs(feats.double())
    assert ours.num_batches_tracked == 3
    for actual, expected in zip(running(ours)[:2], running(theirs)[:2], strict=True):
        assert (actual.cpu() - expected).norm() < 8 * torch.finfo(dtype).eps * expected.norm()

    ours.weight.data.normal_()
    theirs.load_state_dict(ours.state_dict())
    exact_x = feats.double().clone().requires_grad_()
    x = feats.to(backend).requires_grad_()
    out = batch_norm(x, ours.weight, ours.bias, None, running(ours), training=False, relu=True)
    wanted = theirs.eval()(exact_x).relu()
    out.sum().backward()
    wanted.sum().backward()
    assert ours.num_batches_tracked == 3
    assert_rounded(out, wanted, 4)
    assert_rounded(x.grad, exact_x.grad, 4)
    assert_rounded(ours.weight.grad, theirs.weight.grad, 17)


@pytest.mark.parametrize("rows", [0, 1])
def test_too_few_rows_leave_the_running_statistics(backend, rows):
    norm = torch.nn.BatchNorm1d(8, device=backend)
    norm.bias.data.fill_(2)
    feats = torch.randn(rows, 8, device=backend, requires_grad=True)
    out = batch_norm(feats, norm.weight, norm.bias, feats * 0, running(norm), relu=True)
    out.sum().backward()
    assert_equal(out, torch.full((rows, 8), 2.0))
    assert_equal(feats.grad, torch.zeros(rows, 8))
    assert_equal((norm.weight.grad, norm.bias.grad), (torch.zeros(8), torch.full((8,), 1.0 * rows)))
    assert_equal(running(norm), running(torch.nn.BatchNorm1d(8)))


def test_nan_passes_the_relu_and_stays_in_its_channel(backend):
    feats = torch.randn(20, 8, device=backend)
    feats[3, 2] = float("nan")
    assert_equal(batch_norm(feats, relu=True).isnan(), (torch.arange(8) == 2).expand(20, 8))


@pytest.mark.cuda
@pytest.mark.huge
def test_past_2_to_the_31_elements():
    rows = 2 * (2**30 // 192 + 1000)
    feats = torch.ones(rows, 192, dtype=torch.float16, device="cuda")
    feats[rows // 2 :] = 5
    out = batch_norm(feats.requires_grad_(), relu=True)
    assert out[0].eq(0).all() and out[-1].eq(1).all()
    grad = torch.zeros_like(out)
    grad[-1] = 4
    out.backward(grad)
    assert feats.grad[-1].eq(2).all() and feats.grad[-2].abs().max() < 1e-5


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(9, 1), (1300, 96), (90, 67), (90001, 8)])
@pytest.mark.parametrize("first_is_valid", [False, True])
def test_masked_rows_count_for_nothing(backend, dtype, shape, first_is_valid):
    valid = torch.rand(shape[0], device=backend) < 0.7
    valid[0] = first_is_valid
    feats, grad = torch.randn(2, *shape).to(backend, dtype).where(valid[:, None], torch.nan)

    def results(feats, grad, **options):
        norm = torch.nn.BatchNorm1d(shape[1], device=backend)
        leaves = feats.requires_grad_(), norm.weight, norm.bias
        out = batch_norm(*leaves, running=running(norm), **options)
        return out, *torch.autograd.grad(out, leaves, grad), *running(norm)[:2]

    expected = results(feats[valid], grad[valid])
    out, grad_feats, *rest = results(feats, grad, mask=(valid, valid.sum()))
    assert not out[~valid].any() and not grad_feats[~valid].any()
    for actual, wanted in zip([out[valid], grad_feats[valid], *rest], expected, strict=True):
        assert_rounded(actual, wanted, shape[0] + 16)
