import pytest
import torch

from tests.cases import stereo
from tests.suite.table import evaluate, exact
from tests.support import FLOATS, assert_equal, assert_rounded, golden, golden_cases, gpu_kind
from torch_pcops import XCorrVolFunction, xcorrvol


def both_ways(left, right, n_disps, block_size, device):
    """(ours, the reference's) for the volume and for each gradient."""
    inputs = {
        "left": left.to(device, copy=True).requires_grad_(),
        "right": right.to(device, copy=True).requires_grad_(),
        "n_disps": n_disps,
        "block_size": block_size,
    }
    ours = [x.cpu() for x in evaluate(xcorrvol, inputs)]
    return list(zip(ours, evaluate(stereo.xcorrvol, exact(inputs)), strict=True))


@pytest.mark.parametrize("case", golden_cases("stereo", "xcorrvol"))
def test_recorded(backend, case):
    g = golden("stereo", case, backend)
    volume = XCorrVolFunction.apply(g["in0"], g["in1"], g["n_disps"], g["block_size"])
    atol = 1e-5 if volume.dtype == torch.float32 else 1e-13
    torch.testing.assert_close(volume, g["out"], rtol=0, atol=atol)


@pytest.mark.parametrize(
    ("shape", "n_disps", "block_size"),
    [
        ((1, 70, 75), 11, 3),  # several tiles each way
        ((2, 1, 61, 37), 6, 5),
        ((1, 9, 120), 67, 2),  # several runs of disparities
        ((2, 20, 35), 3, 8),
        ((1, 43, 9), 4, 21),
        ((1, 6, 35), 3, 33),
        ((1, 35, 6), 3, 34),
        ((1, 5, 4), 9, 7),  # more disparities than columns
        ((1, 3, 4), 3, 70),  # blocks larger than the image
        ((1, 2, 3), 2, 255),
        ((1, 1, 9), 3, 4),
        ((1, 9, 1), 3, 4),
        ((1, 1, 1), 2, 3),
        ((3, 4, 5), 2, 1),
    ],
)
@pytest.mark.sanitizer
def test_shapes(backend, shape, n_disps, block_size):
    left, right = torch.randint(0, 256, (2, *shape)).double() / 255
    if block_size > 175 and backend.type == "cuda" and gpu_kind() == "turing":
        with pytest.raises(ValueError, match="block_size must be at most 175"):
            xcorrvol(left.to(backend), right.to(backend), n_disps, block_size)
        block_size = 175
    for ours, wanted in both_ways(left, right, n_disps, block_size, backend):
        torch.testing.assert_close(ours, wanted, rtol=1e-9, atol=1e-9)


def test_batches_too_large_for_one_pass_match_their_images(device):
    left, right = torch.rand(2, 3, 2, 300, 500, device=device)
    inputs = {"left": left.requires_grad_(), "right": right.requires_grad_()}

    def one_by_one(left, right):
        return torch.stack([xcorrvol(a, b, 3, 5) for a, b in zip(left, right, strict=True)])

    together = evaluate(lambda left, right: xcorrvol(left, right, 3, 5), inputs)
    for ours, wanted in zip(together, evaluate(one_by_one, inputs), strict=True):
        assert_rounded(ours, wanted)


def test_channels_last(device):
    images = torch.rand(2, 2, 3, 9, 12, device=device)
    left, right = (image.to(memory_format=torch.channels_last) for image in images)
    assert_equal(xcorrvol(left, right, 4, 3), xcorrvol(*images, 4, 3))


def hard_pair(scale):
    """Texture beside bright and dark patches that vary by one step of an 8-bit colour, or less."""
    images = torch.rand(2, 1, 40, 64, dtype=torch.float64)
    specks = (images < 0.03) * 0.0721 / 255
    images[..., :14, 10:] = 1 - specks[..., :14, 10:]
    images[..., 28:, :40] = specks[..., 28:, :40]
    return (images * scale).float()


@pytest.mark.parametrize("scale", [1, 255])
def test_saturated_and_dark_regions(backend, scale):
    volumes, *gradients = both_ways(*hard_pair(scale), 12, 9, backend)
    assert (volumes[0] - volumes[1]).abs().max() < 1e-5
    for ours, wanted in gradients:
        assert_rounded(ours, wanted, 1000)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@pytest.mark.sanitizer
def test_windows_that_vary_by_one_rounding(backend, dtype):
    """As a saturated region does once it has been resampled."""
    left, right = 255 + torch.randint(-1, 2, (2, 1, 20, 40)).to(dtype) * 2.0**-16
    (ours, wanted), *gradients = both_ways(left, right, 5, 9, backend)
    assert (ours - wanted).abs().max() < (1e-5 if dtype == torch.float32 else 1e-10)
    for ours, wanted in gradients:
        assert (ours - wanted).norm() < 1e-5 * wanted.norm()


@pytest.mark.parametrize("scale", [1, 255])
def test_real_images(device, scale):
    pytest.importorskip("skimage")
    from benchmarks.workloads import stereo_pair

    left, right = (image[0, :, 120:200, 380:540] * scale for image in stereo_pair())
    volume = xcorrvol(left.to(device), right.to(device), 48, 9).cpu()
    for d in (0, 17, 47):
        wanted = stereo.correlation(left.double(), right.double(), 9, d)
        assert (volume[d] - wanted).abs().max() < 1e-5


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_flat_windows_give_zero_and_no_gradient(backend, dtype):
    left, right = torch.rand(2, 1, 30, 40).to(dtype)
    left[:, 5:25, 10:35] = 0.7
    (volume, _), (grad_left, _), (grad_right, _) = both_ways(left, right, 3, 5, backend)
    assert not volume[:, 7:23, 12:33].any()
    assert not grad_left[:, 9:21, 14:31].any() and not grad_right[:, 9:21, 14:29].any()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e15])
def test_an_outlier_reaches_only_its_windows(backend, value):
    left, right = torch.rand(2, 1, 30, 40)
    left[0, 8, 30] = right[0, 20, 10] = value
    for ours, wanted in both_ways(left, right, 4, 5, backend):
        assert_equal(ours.isfinite(), wanted.isfinite())
        assert_rounded(ours.nan_to_num(0, 0, 0), wanted.nan_to_num(0, 0, 0), 256)


@pytest.mark.parametrize("shape", [(0, 1, 3, 4), (2, 0, 3, 4), (2, 1, 0, 4), (1, 3, 0)])
def test_empty(device, shape):
    image = torch.ones(shape, device=device, requires_grad=True)
    volume = xcorrvol(image, image, 2, 3)
    volume.sum().backward()
    assert_equal(volume, torch.zeros(*shape[:-3], 2, *shape[-2:]))
    assert image.grad.shape == shape


def test_autocast_widens_the_narrower_image(device):
    left, right = torch.rand(2, 1, 6, 7, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        volume = xcorrvol(left.bfloat16(), right, 2, 3)
    assert_equal(volume, xcorrvol(left.bfloat16().float(), right, 2, 3))


def test_errors_name_the_argument(device):
    image = torch.ones(1, 3, 4, device=device)
    with pytest.raises(ValueError, match=r"right .* \(C=1, H=3, W=4\), got \(1, 4, 3\)"):
        xcorrvol(image, image.mT, 2, 3)
    with pytest.raises(TypeError, match=r"right must be float32, got float64"):
        xcorrvol(image, image.double(), 2, 3)
    with pytest.raises(ValueError, match=r"n_disps must be from 1 to .* got 0"):
        xcorrvol(image, image, 0, 3)
    for block_size in (0, 256):
        with pytest.raises(ValueError, match=f"block_size must be from 1 to 255, got {block_size}"):
            xcorrvol(image, image, 2, block_size)


@pytest.mark.cuda
@pytest.mark.huge
def test_volume_past_two_to_the_31():
    left, right = torch.rand(2, 1, 2100, 2048, device="cuda").half()
    volume = xcorrvol(left.requires_grad_(), right, 512, 5)
    foot = left[:, -16:].detach().double().requires_grad_()
    wanted = stereo.correlation(foot, right[:, -16:].double(), 5, 511)
    assert_rounded(volume[-1, -8:], wanted[-8:], 25)
    upstream = torch.zeros_like(volume)
    upstream[-1, -8:] = 1
    volume.backward(upstream)
    wanted[-8:].sum().backward()
    assert_rounded(left.grad[:, -16:], foot.grad, 256)
