import math

import pytest
import torch

from tests.cases import stereo
from tests.suite.table import evaluate, exact, map_tensors
from tests.support import assert_equal, assert_rounded, golden, golden_cases
from torch_pcops import PhotometricLossFunction, photometric_loss
from torch_pcops._core import kernels

each_kind = pytest.mark.parametrize("kind", stereo.KINDS)


def both_ways(estimate, target, block_size, kind, device, eps=0.1):
    """(ours, the reference's) for the loss and for each gradient."""
    inputs = {
        "estimate": estimate.to(device, copy=True).requires_grad_(),
        "target": target.to(device, copy=True).requires_grad_(),
        "block_size": block_size,
        "kind": kind,
        "eps": eps,
    }
    ours = [x.cpu() for x in evaluate(photometric_loss, inputs)]
    return zip(ours, evaluate(stereo.photometric_loss, exact(inputs)), strict=True)


@pytest.mark.parametrize("case", golden_cases("stereo", "photometric"))
def test_recorded(backend, case):
    g = golden("stereo", case, backend)
    estimate, eps = g["es"].requires_grad_(), torch.tensor(g["eps"]).item()
    kind = stereo.KINDS[g["type"]]
    loss = PhotometricLossFunction.apply(estimate, g["ta"], g["block_size"], kind, eps)
    loss.backward(g["grad_out"])
    assert_rounded(loss, g["out"], 256)
    assert_rounded(estimate.grad, g["grad_es"], 256)


@each_kind
@pytest.mark.parametrize(
    ("shape", "block_size"),
    [
        ((1, 1, 67, 131), 3),  # several tiles each way
        ((2, 2, 35, 20), 2),
        ((1, 1, 33, 65), 9),
        ((1, 2, 34, 17), 6),
        ((1, 1, 12, 13), 24),  # blocks larger than the image
        ((1, 2, 3, 4), 13),
        ((2, 2, 3, 2), 200),
        ((1, 1, 1, 9), 4),
        ((1, 1, 9, 1), 5),
        ((1, 1, 1, 1), 3),
        ((1, 3, 4, 5), 1),
    ],
)
@pytest.mark.sanitizer
def test_shapes(backend, kind, shape, block_size):
    images = torch.randint(0, 256, (2, *shape)) / 256  # which makes ties, and exact differences
    for ours, wanted in both_ways(*images, block_size, kind, backend):
        assert_rounded(ours, wanted, 16 * block_size**2)


@each_kind
def test_rounding_does_not_pile_up_in_a_large_block(backend, kind):
    for ours, wanted in both_ways(*torch.randn(2, 1, 1, 13, 14), 50, kind, backend):
        assert_rounded(ours, wanted, 256)


def test_channels_last(device):
    images = torch.rand(2, 2, 3, 9, 12, device=device)
    estimate, target = (image.to(memory_format=torch.channels_last) for image in images)
    assert_equal(photometric_loss(estimate, target, 3), photometric_loss(*images, 3))


@each_kind
def test_equal_images_give_exactly_zero(backend, kind):
    image = torch.rand(1, 2, 20, 30)
    assert not any(ours.any() for ours, _ in both_ways(image, image, 5, kind, backend))


@each_kind
def test_a_nan_reaches_only_its_windows(backend, kind):
    estimate, target = torch.rand(2, 1, 1, 30, 40)
    estimate[0, 0, 12, 20] = math.nan
    (loss, wanted), *gradients = both_ways(estimate, target, 5, kind, backend)
    assert_rounded(loss, wanted, 256)
    for ours, wanted in gradients:
        ours[..., 10:15, 18:23] = wanted[..., 10:15, 18:23] = 0
        assert_rounded(ours, wanted, 256)


@pytest.mark.parametrize("eps", [1e-20, 1e-6, 1e20])
def test_extreme_eps_keeps_gradients_finite(backend, eps):
    images = torch.randint(0, 3, (2, 1, 1, 9, 20)) * 100.0
    for kind in stereo.KINDS[2:]:
        assert all(ours.isfinite().all() for ours, _ in both_ways(*images, 3, kind, backend, eps))


def test_a_vast_block_costs_no_more_than_the_image(device):
    estimate = torch.tensor([[[[1.0, 100.0, 3.0]]]], device=device)
    loss = photometric_loss(estimate, torch.zeros_like(estimate), 2**30, "sad")
    torch.testing.assert_close(loss, torch.full_like(loss, 2))


@each_kind
@pytest.mark.parametrize("shape", [(0, 1, 3, 4), (2, 0, 3, 4), (2, 1, 0, 4), (1, 1, 3, 0)])
def test_empty(device, kind, shape):
    image = torch.ones(shape, device=device, requires_grad=True)
    loss = photometric_loss(image, image, 3, kind)
    loss.sum().backward()
    assert_equal(loss, torch.zeros(shape[0], 1, *shape[2:]))
    assert image.grad.shape == shape


def test_autocast_widens_the_narrower_image(device):
    estimate, target = torch.rand(2, 1, 1, 6, 7, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        loss = photometric_loss(estimate.bfloat16(), target, 3)
    assert_equal(loss, photometric_loss(estimate.bfloat16().float(), target, 3))


def test_errors_name_the_argument(device):
    image = torch.ones(1, 1, 3, 4, device=device)
    with pytest.raises(ValueError, match=r"target .* H=3, W=4\), got \(1, 1, 4, 3\)"):
        photometric_loss(image, image.mT, 3)
    with pytest.raises(ValueError, match=r"block_size must be from 1 to .* got 0"):
        photometric_loss(image, image, 0)
    with pytest.raises(ValueError, match=r"kind must be one of mse, sad, .* got 'ssim'"):
        photometric_loss(image, image, 3, "ssim")
    for eps in (0, -1, math.nan, math.inf):
        with pytest.raises(ValueError, match=f"eps must be positive, .* got {eps}"):
            photometric_loss(image, image, 3, "census_sad", eps)


@pytest.mark.cuda
@pytest.mark.huge
@pytest.mark.parametrize("kind", ["mse", "census_mse"])
def test_images_past_two_to_the_31(kind):
    estimate = torch.rand(33, 16, 2048, 2048, dtype=torch.float16, device="cuda").requires_grad_()
    target = estimate.detach().flip(-1)
    loss = photometric_loss(estimate, target, 3, kind)
    loss.backward(torch.ones_like(loss))
    foot = estimate[-1:, :, -8:].detach().double().requires_grad_()
    wanted = stereo.photometric_loss(foot, target[-1:, :, -8:].double(), 3, kind)
    wanted.sum().backward()
    assert_rounded(loss[-1:, :, -4:], wanted[:, :, -4:], 256)
    assert_rounded(estimate.grad[-1:, :, -4:], foot.grad[:, :, -4:], 256)


@each_kind
def test_a_window_of_one_keeps_a_nan(backend, kind):
    estimate = torch.rand(1, 1, 4, 5, device=backend)
    estimate[0, 0, 1, 2] = math.nan
    assert torch.equal(
        photometric_loss(estimate, estimate * 0.5, 1, kind).isnan(), estimate.isnan()
    )


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["mse", "sad"])
@pytest.mark.parametrize("block_size", [1, 2, 9, 24, 171, 2**30])
@pytest.mark.parametrize("shape", [(2, 3, 50, 37), (1, 1, 1, 1), (1, 2, 8, 16), (1, 1, 2, 300)])
def test_windows_summed_line_by_line(kind, block_size, shape):
    def function(estimate, target):
        return photometric_loss(estimate, target, block_size, kind)

    inputs = {name: torch.rand(shape, requires_grad=True) for name in ("estimate", "target")}
    with kernels.forced("cuda.photometric.lines"):
        results = evaluate(function, map_tensors(torch.Tensor.cuda, inputs))
    for found, expected in zip(results, evaluate(function, exact(inputs)), strict=True):
        assert_rounded(found, expected, 600)
