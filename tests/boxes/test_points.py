"""Points in boxes, box query and RoI pooling, beyond their rows in tests/cases."""

import itertools
import math

import pytest
import torch

from tests.cases.boxes import (
    box_query_reference,
    points_in_boxes_reference,
    random_boxes,
    roi_pool_reference,
)
from tests.support import assert_equal, assert_rounded, raises_fault
from torch_pcops.boxes import (
    BoxQueryFunction,
    PointsInBoxesFunction,
    box_query,
    points_in_boxes,
    roi_pool,
)

CUBE = torch.tensor([[0.0, 0, 0, 2, 2, 2, 0]])


def on(device, given):
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in given.items()}


def scene(points, boxes, spread):
    xyz = (torch.rand(points, 3, dtype=torch.float64) - 0.5) * torch.tensor([spread, spread, 2])
    return {"points": xyz, "boxes": random_boxes(boxes, spread=spread / 2)}


@pytest.mark.sanitizer
@pytest.mark.parametrize("sizes", [(0, 3, 1), (5, 0, 1), (300, 601, 30), (20_011, 3, 2)])
def test_indices_of_many_points_and_many_boxes(backend, sizes):
    given = scene(*sizes)
    for mask in (False, True):
        expected = points_in_boxes_reference(mask, **given)
        assert_equal(points_in_boxes(**on(backend, given), mask=mask), expected)
    for k, repeat in itertools.product((0, 2, 7000), (False, True)):
        expected = box_query_reference(k, repeat, **given)
        assert_equal(box_query(**on(backend, given), k=k, repeat=repeat), expected)


@pytest.mark.sanitizer
@pytest.mark.parametrize("reduce", ["max", "mean"])
@pytest.mark.parametrize(
    ("sizes", "cells", "channels"),
    [((0, 3, 1), 2, 3), ((5, 0, 1), 2, 3), ((200, 270, 9), 2, 19), ((30_011, 2, 2), (3, 2, 4), 2)],
)
def test_pooling_of_many_points_and_many_boxes(backend, sizes, cells, channels, reduce):
    given = scene(*sizes) | {"cells": cells, "reduce": reduce}
    feats = torch.randint(-9, 3, (sizes[0], channels)).double().requires_grad_()  # with many ties
    pooled = roi_pool(feats=feats.to(backend), **on(backend, given)).cpu()
    exact = roi_pool_reference(feats, **given)
    assert_rounded(pooled, exact)
    weights = torch.randn_like(exact)
    assert_rounded(*(torch.autograd.grad(x, feats, weights)[0] for x in (pooled, exact)), 64)


@pytest.mark.parametrize("reduce", ["max", "mean"])
def test_every_device_gives_the_same_bits(backend, reduce):
    points, boxes = (x.float() for x in scene(60_000, 40, 8).values())
    feats = torch.randn(60_000, 16, requires_grad=True)

    def results(device):
        xyz, rois = points.to(device), boxes.to(device)
        pooled = roi_pool(xyz, feats.to(device), rois, 12, reduce=reduce)
        grad = torch.autograd.grad(pooled, feats, pooled.detach())
        return pooled, grad, points_in_boxes(xyz, rois), box_query(xyz, rois, 512)

    assert_equal(results(backend), results("cpu"))


def test_each_packed_scene_gets_what_it_gets_alone(backend):
    scenes = [
        on(backend, scene(n, t, 3)) for n, t in [(700, 3), (0, 2), (256, 0), (1, 1), (513, 5)]
    ]
    points, boxes = (torch.cat([x[name] for x in scenes]) for name in ("points", "boxes"))
    ptr, box_ptr = [0, 700, 700, 956, 957, 1470], [0, 3, 5, 5, 6, 11]
    sizes = None, *(torch.tensor(x, device=backend) for x in (ptr, box_ptr))
    first = PointsInBoxesFunction.apply(points, boxes, *sizes)
    members = BoxQueryFunction.apply(points, boxes, 400, *sizes)
    for b, alone in enumerate(scenes):
        local = points_in_boxes(**alone)
        assert_equal(first[ptr[b] : ptr[b + 1]], local.where(local < 0, local + box_ptr[b]))
        local = box_query(**alone, k=400)
        assert_equal(members[box_ptr[b] : box_ptr[b + 1]], local.where(local < 0, local + ptr[b]))


def test_faces_and_the_margin(backend):
    points, cube = torch.cat([torch.eye(3), -torch.eye(3)]).to(backend), CUBE.to(backend)
    assert points_in_boxes(points, cube).tolist() == [-1, -1, 0] * 2
    assert points_in_boxes(points, cube, margin=1e-9).tolist() == [0, 0, 0] * 2
    assert points_in_boxes(points * 1.01, cube, margin=0.1).tolist() == [0, 0, -1] * 2
    pooled = roi_pool(points, points.new_ones(6, 1), cube, 3, margin=0.1)
    assert_equal(pooled[0, ..., 0].nonzero(), (points.long() + 1).unique(dim=0))


def test_zeros_pad_boxes_and_nan_pads_points(device):
    points = torch.tensor([[math.nan, 0, 0], [0, 0, 0], [0, math.inf, 0]], device=device)
    boxes = torch.cat([CUBE * 0, CUBE * math.nan, CUBE]).to(device)
    assert points_in_boxes(points, boxes, margin=0.5).tolist() == [-1, 2, -1]


def test_a_nan_feature_wins_its_cell_and_minus_infinity_is_kept(backend):
    feats = torch.tensor([[1, -math.inf], [math.nan, -math.inf], [3, -math.inf]], device=backend)
    pooled = roi_pool(torch.zeros(3, 3, device=backend), feats, CUBE.to(backend), 1)
    assert_equal(pooled.flatten(), torch.tensor([math.nan, -math.inf]))


def test_bad_sizes_are_reported(device):
    points, cube = torch.zeros(4, 3, device=device), CUBE.to(device)
    ptr, box_ptr = torch.tensor([[0, 5], [0, 1]], device=device)
    with raises_fault(ValueError, "ptr"):
        box_query(points, cube, 2, ptr=ptr, box_ptr=box_ptr)
    with raises_fault(IndexError, "lengths"):
        points_in_boxes(points[None], cube[None], lengths=ptr[1:])
    with pytest.raises(ValueError, match="box_ptr"):
        points_in_boxes(points, cube, ptr=ptr)
