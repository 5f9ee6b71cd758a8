"""Box overlap, beyond its rows in tests/cases."""

import json
import math
from fractions import Fraction
from pathlib import Path

import pytest
import torch

from tests.cases.boxes import iou_reference, random_boxes
from tests.support import REALS, assert_equal, assert_rounded, golden
from torch_pcops.boxes import IoUFunction, iou


def polygon(x, y, dx, dy, yaw):
    x, y, dx, dy, c, s = map(Fraction, (x, y, dx / 2, dy / 2, math.cos(yaw), math.sin(yaw)))
    signs = (1, 1), (-1, 1), (-1, -1), (1, -1)
    return [(x + c * u * dx - s * v * dy, y + s * u * dx + c * v * dy) for u, v in signs]


def edges(points):
    return zip(points, points[1:] + points[:1], strict=True)


def area(points):
    return sum(p[0] * q[1] - p[1] * q[0] for p, q in edges(points)) / 2


def rational_iou(a, b):
    """Sutherland-Hodgman clipping in rational arithmetic."""
    shared = a = polygon(*a)
    for (x0, y0), (x1, y1) in edges(b := polygon(*b)):
        depths = [
            (point, (x1 - x0) * (point[1] - y0) - (y1 - y0) * (point[0] - x0)) for point in shared
        ]
        shared = []
        for (p, d), (q, e) in edges(depths):
            shared += [p] * (d >= 0)
            if d * e < 0:
                shared.append(tuple(u + (v - u) * d / (d - e) for u, v in zip(p, q, strict=True)))
    return float(area(shared) / (area(a) + area(b) - area(shared)))


def slid(boxes, ahead, aside):
    """Moved along their own axes, by these shares of their sizes."""
    x, y, dx, dy, yaw = boxes.unbind(1)
    u, v = ahead * dx, aside * dy
    x, y = x + u * yaw.cos() - v * yaw.sin(), y + u * yaw.sin() + v * yaw.cos()
    return torch.stack([x, y, dx, dy, yaw], 1)


@pytest.fixture(scope="module")
def hard_pairs():
    torch.manual_seed(1)
    n, pairs = 6, []
    for scale in (
        [1] * 5,
        [1, 1, 1, 1, 0],
        [1, 1, 50, 1e-3, 1],
        [1e-6] * 4 + [1],
        [1e5, 1e6, 1, 1, 1e3],
    ):
        a = (random_boxes(n, columns=5) * torch.tensor(scale)).float().double()
        turned = [a + torch.tensor([0, 0, 0, 0, t]) for t in (1e-6, 1e-3, math.pi, math.pi / 2)]
        others = [a, *turned, turned[3][:, [0, 1, 3, 2, 4]], a * torch.tensor([1, 1, 1.1, 1, 1])]
        shifts = (1, 0), (1, 1), (0.5, 0), (0, 0.999), (0.3, 0.4), (0, 1.001)
        pairs += [(a, b) for b in others + [slid(a, *shift) for shift in shifts]]
    a, b = (torch.cat(side).float() for side in zip(*pairs, strict=True))
    return a, b, torch.tensor(list(map(rational_iou, a.tolist(), b.tolist())), dtype=torch.float64)


@pytest.mark.parametrize("dtype", REALS)
def test_hard_pairs_against_rational_arithmetic(backend, hard_pairs, dtype):
    a, b, exact = hard_pairs
    a, b = a.to(backend, dtype), b.to(backend, dtype)
    everything = iou(a, b)
    assert everything.min() >= 0 and everything.max() <= 1
    for result in (iou(a, b, aligned=True), iou(b, a, aligned=True), everything.diagonal()):
        torch.testing.assert_close(result.cpu().double(), exact, rtol=0, atol=6e-8)
        assert not result.cpu()[exact == 0].any()


def test_published_failures_of_other_libraries(backend):
    cases = json.loads((Path(__file__).parents[1] / "golden/iou.json").read_text("utf-8"))["cases"]
    a, b, exact = (
        torch.tensor([x[key] for x in cases], device=backend) for key in ("a", "b", "iou")
    )
    torch.testing.assert_close(iou(a, b, aligned=True), exact, rtol=0, atol=1e-7)


@pytest.mark.sanitizer
@pytest.mark.parametrize(("n", "m"), [(1, 1), (700, 1), (1, 700), (300, 43), (131, 257), (9, 1100)])
@pytest.mark.parametrize("spread", [0.5, 9.0])
def test_tiles_of_any_shape_with_gradients(backend, n, m, spread):
    leaves = [
        random_boxes(size, spread=spread).float().double().requires_grad_() for size in (n, m)
    ]
    ours = [x.detach().float().to(backend).requires_grad_() for x in leaves]
    weights = torch.randn(n, m)
    result, exact = iou(*ours), iou_reference(*leaves)
    assert_rounded(result, exact)
    grads = torch.autograd.grad(result, ours, weights.to(backend))
    for actual, wanted in zip(grads, torch.autograd.grad(exact, leaves, weights), strict=True):
        assert_rounded(actual, wanted)


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize(("n", "m"), [(3001, 1000), (110_000, 11)])
def test_every_device_gives_the_bits_of_aligned_pairs_on_the_cpu(backend, dtype, n, m):
    a, b = random_boxes(n, spread=20).to(dtype), random_boxes(m, spread=20).to(dtype)
    result = iou(a.to(backend), b.to(backend)).cpu()
    rows, columns = torch.randint(n, (50_000,)), torch.randint(m, (50_000,))
    assert_equal(result[rows, columns], iou(a[rows], b[columns], aligned=True))


@pytest.mark.parametrize("column", range(7))
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 0.0, -1.0])
def test_void_boxes_overlap_nothing_and_get_no_gradient(device, column, value):
    sound = torch.tensor([[0, 0, 0, 4, 4, 4, 0.1]], device=device)
    odd = sound.clone().index_fill(1, torch.tensor(column, device=device), value).requires_grad_()
    void = not math.isfinite(value) or column in (3, 4, 5)
    for aligned in (True, False):
        result = iou(odd, sound, aligned=aligned) + iou(sound, odd, aligned=aligned)
        assert (result.item() == 0) == void
        assert not void or not torch.autograd.grad(result, odd)[0].any()
    assert (iou(odd, sound, bev=True).item() == 0) == (void and column not in (2, 5))


def test_a_box_that_matches_its_target_has_no_gradient(backend):
    target = random_boxes(50).float().to(backend)
    guess = target.clone().requires_grad_()
    result = IoUFunction.apply(guess, target, True)
    assert_equal(result, torch.ones(50))
    assert torch.autograd.grad(result.sum(), guess)[0].abs().max() < 1e-12


def test_descending_the_gradient_fits_boxes(device):
    target = random_boxes(20, spread=0.3).to(device)
    guess = (target + 0.15 * torch.randn_like(target)).requires_grad_()
    optimizer = torch.optim.Adam([guess], 0.005)
    for _ in range(150):
        optimizer.zero_grad()
        (-iou(guess, target, aligned=True).sum()).backward()
        optimizer.step()
    assert iou(guess, target, aligned=True).min() > 0.97


@pytest.mark.parametrize("space", ["2d", "3d"])
def test_gradients_agree_with_mmcv_where_it_is_right(device, space):
    case = golden("packed_and_boxes", f"mmcv_diff_iou_{space}_plain", device)
    a, b = (case[name].flatten(0, 1).requires_grad_() for name in ("box1", "box2"))
    result = iou(a, b, aligned=True)
    grads = torch.autograd.grad(result, (a, b), case["grad_out"].flatten())
    expected = [case[name].flatten(0, 1) for name in ("iou", "grad_box1", "grad_box2")]
    torch.testing.assert_close([result, *grads], expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_precision_boxes_are_widened(device, half):
    a, b = (random_boxes(5, spread=1).to(device, half).requires_grad_() for _ in range(2))
    assert_equal(iou(a, b), iou(a.float(), b.float()))
    assert torch.autograd.grad(iou(a, b).sum(), a)[0].dtype == half


@pytest.mark.parametrize(("n", "m"), [(0, 3), (3, 0), (0, 0)])
def test_no_boxes(device, n, m):
    a, b = (random_boxes(size).to(device).requires_grad_() for size in (n, m))
    assert iou(a, b).shape == (n, m)
    assert not any(grad.any() for grad in torch.autograd.grad(iou(a, b).sum(), (a, b)))


def test_wrong_columns_are_named():
    with pytest.raises(ValueError, match=r"a must have the columns .* got 9"):
        iou(torch.ones(2, 9), torch.ones(2, 9))
    with pytest.raises(ValueError, match="b must have shape"):
        iou(torch.ones(2, 7), torch.ones(2, 5))
    with pytest.raises(ValueError, match="b must have shape"):
        iou(torch.ones(2, 7), torch.ones(3, 7), aligned=True)
