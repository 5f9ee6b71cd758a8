import pytest
import torch

from tests.cases.extrude import reference
from tests.support import FLOATS, assert_equal, golden, golden_cases
from torch_pcops import extrude

SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint8, torch.uint16, torch.uint32, torch.uint64]


@pytest.mark.parametrize("case", golden_cases("extrude"))
def test_recorded(backend, case):
    g = golden("extrude", case, backend)
    assert_equal(extrude(g["seg_map"], g["height_field"], g["max_height"]), g["volume"])


@pytest.mark.parametrize("dtype", [*FLOATS, *SIGNED, *UNSIGNED, torch.bool], ids=str)
@pytest.mark.sanitizer
def test_every_label_type_at_odd_depths(backend, dtype):
    for depth in (1, 3, 16, 37, 5000):
        labels = torch.randint(0, 100, (2, 1, 5, 7))
        heights = torch.randint(-1, depth + 2, labels.shape)
        volume = extrude(labels.to(backend, dtype), heights.to(backend), depth)
        assert_equal(volume, reference(labels, heights, depth).to(dtype))


@pytest.mark.parametrize("dtype", [*SIGNED, *UNSIGNED], ids=str)
def test_extreme_heights_of_every_type_are_clipped(backend, dtype):
    limits = torch.iinfo(dtype)
    heights = torch.tensor([[[[limits.min, 1, 3, limits.max]]]], dtype=dtype, device=backend)
    levels = extrude(torch.ones(heights.shape, device=backend), heights, 3).sum(-1)
    assert levels.flatten().tolist() == [0 if limits.min else 1, 2, 3, 3]


@pytest.mark.parametrize(("shape", "depth"), [((0, 1, 2, 2), 3), ((1, 1, 0, 2), 3), ((1,) * 4, 0)])
def test_empty(device, shape, depth):
    labels = torch.ones(shape, device=device, requires_grad=True)
    volume = extrude(labels, labels.long(), depth)
    volume.sum().backward()
    assert volume.shape == (shape[0], *shape[2:], depth)
    assert_equal(labels.grad, torch.zeros(shape))


def test_errors_name_the_argument(device):
    labels = torch.ones(1, 1, 2, 3, device=device)
    with pytest.raises(TypeError, match=r"height_field must be int8 or .* got float32"):
        extrude(labels, labels, 4)
    with pytest.raises(ValueError, match=r"height_field .* \(B=1, 1, H=2, W=3\), got \(1, 1, 3, 2"):
        extrude(labels, labels.long().mT, 4)
    with pytest.raises(ValueError, match=r"max_height must be from 0 to .* got -1"):
        extrude(labels, labels.long(), -1)


@pytest.mark.cuda
@pytest.mark.huge
def test_volume_past_two_to_the_31():
    labels = torch.rand(1, 1, 2048, 2048, device="cuda").half().requires_grad_()
    heights = torch.randint(0, 640, labels.shape, device="cuda")
    volume = extrude(labels, heights, 640)
    last = reference(labels[:, :, -1:].cpu(), heights[:, :, -1:].cpu(), 640)
    assert_equal(volume[:, -1:], last)
    volume.backward(torch.ones_like(volume))
    assert_equal(labels.grad, (heights + 1).half())
