"""Non-maximum suppression, beyond its rows in tests/cases."""

import math

import pytest
import torch

from tests.cases.boxes import greedy, random_boxes
from tests.support import assert_equal
from torch_pcops.boxes import NMSFunction, iou, nms


@pytest.mark.parametrize(
    ("n", "spread", "threshold", "max_keep"),
    [
        (0, 1, 0.5, None),
        (0, 1, 0.5, 3),
        (70, 3, 0.5, 0),
        pytest.param(1025, 9, 0.0, None, marks=pytest.mark.sanitizer),
        (1500, 2, 0.5, 2000),
        pytest.param(4500, 30, 0.2, None, marks=pytest.mark.sanitizer),
        (4500, 30, 0.2, 1100),
    ],
)
@pytest.mark.parametrize("grouped", [False, True])
def test_is_greedy_on_the_iou(backend, n, spread, threshold, max_keep, grouped):
    boxes, scores = random_boxes(n, spread=spread).float(), torch.randint(50, (n,)).float()
    groups = torch.randint(3, (n,), dtype=torch.int32) if grouped else None
    expected = greedy(iou(boxes, boxes), scores, threshold, groups, max_keep)
    groups = groups.to(backend) if grouped else None
    keep = NMSFunction.apply(boxes.to(backend), scores.to(backend), threshold, groups, max_keep)
    assert_equal(keep, expected)


def test_one_long_chain_of_suppressions(backend):
    """Each box overlaps the next alone, so every decision waits for the one before."""
    boxes = torch.tensor([0, 0, 1.5, 1, 0], device=backend).repeat(9001, 1)
    boxes[:, 0] = torch.arange(9001)
    assert_equal(nms(boxes, -boxes[:, 0], 0.1), torch.arange(0, 9001, 2))


def test_a_box_at_exactly_the_threshold_stays(backend):
    boxes, scores = random_boxes(2, spread=0.3).float().to(backend), torch.ones(2, device=backend)
    at = iou(boxes[:1], boxes[1:])
    assert nms(boxes, scores, at.item()).tolist() == [0, 1]
    assert nms(boxes, scores, at.nextafter(at - 1).item()).tolist() == [0]


def test_void_boxes_stay_and_suppress_nothing(device):
    boxes = torch.ones(4, 5, device=device)
    boxes[0, 0], boxes[2, 3] = math.nan, 0
    assert nms(boxes, torch.tensor([0.0, -0.0, 0.0, -0.0], device=device), 0.1).tolist() == [
        0,
        1,
        2,
    ]


@pytest.mark.cuda
@pytest.mark.parametrize("max_keep", [None, 9000])
def test_100000_boxes_take_little_memory_and_give_what_the_cpu_does(max_keep):
    boxes, scores = random_boxes(100_000, spread=120).float(), torch.rand(100_000)
    on_gpu = boxes.cuda(), scores.cuda()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    keep = nms(*on_gpu, 0.1, max_keep=max_keep, bev=True)
    assert torch.cuda.max_memory_allocated() - before < 16 * 2**20
    assert_equal(keep, nms(boxes, scores, 0.1, max_keep=max_keep, bev=True))


@pytest.mark.parametrize("threshold", [-0.1, math.nan])
def test_bad_thresholds_are_named(threshold):
    with pytest.raises(ValueError, match="threshold"):
        nms(torch.ones(2, 5), torch.ones(2), threshold)
