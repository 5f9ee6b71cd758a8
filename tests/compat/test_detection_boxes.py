"""The box functions of OpenPCDet, mmcv and mmdetection3d 0.x, against their recorded answers."""

import math

import numpy as np
import pytest
import torch

from tests.cases.boxes import greedy, iou_reference, random_boxes
from tests.support import assert_equal, golden, golden_cases
from torch_pcops import boxes as native
from torch_pcops.compat import (
    iou3d_cuda,
    iou3d_nms_cuda,
    mmcv_ext,
    roiaware_pool3d_cuda,
    roiaware_pool3d_ext,
    roipoint_pool3d_cuda,
    rotate_iou,
)


def recorded(prefix):
    return pytest.mark.parametrize("name", golden_cases("packed_and_boxes", prefix))


def filled(function, inputs, *shape, dtype=torch.float32, **keywords):
    out = torch.full(shape, -7, dtype=dtype, device=inputs[0].device)
    function(*inputs, out, **keywords)
    return out


def on_bottom(boxes):
    return boxes - boxes[..., 5:6] / 2 * torch.eye(7, device=boxes.device)[2]


def as_0x(boxes):
    x, y, z, dx, dy, dz, yaw = on_bottom(boxes).unbind(-1)
    return torch.stack([x, y, z, dy, dx, dz, -yaw - math.pi / 2], -1)


def as_corners(boxes):
    centres, halves = boxes[:, :2], boxes[:, 3:5] / 2
    return torch.cat([centres - halves, centres + halves, -boxes[:, 6:]], 1)


def test_openpcdet_overlaps_are_the_recorded_ones_but_for_its_margin(device):
    case = golden("packed_and_boxes", "pcdet_iou_plain", device)
    a, b = case["boxes_a"], case["boxes_b"]
    n, m = len(a), len(b)
    ious = filled(iou3d_nms_cuda.boxes_iou_bev_gpu, (a, b), n, m)
    areas = filled(iou3d_nms_cuda.boxes_overlap_bev_gpu, (a, b), n, m)
    torch.testing.assert_close(ious, case["iou_bev"], rtol=0, atol=0.005)
    torch.testing.assert_close(areas, case["overlap_bev"], rtol=0, atol=0.05)
    assert_equal(ious, native.iou(a, b, bev=True))
    for function, matrix in [
        (iou3d_nms_cuda.boxes_aligned_iou_bev_cpu, ious),
        (iou3d_nms_cuda.boxes_aligned_overlap_bev_gpu, areas),
        (iou3d_nms_cuda.paired_boxes_overlap_bev_gpu, areas),
    ]:
        assert_equal(filled(function, (a[:m], b), m, 1), matrix.diagonal()[:, None])
    old = as_corners(a), as_corners(b)
    close = {"rtol": 0, "atol": 1e-4}
    torch.testing.assert_close(filled(iou3d_cuda.boxes_iou_bev_gpu, old, n, m), ious, **close)
    torch.testing.assert_close(filled(iou3d_cuda.boxes_overlap_bev_gpu, old, n, m), areas, **close)


@recorded("mmcv_iou_")
def test_mmcv_overlaps(device, name):
    case = golden("packed_and_boxes", name, device)
    a, b = case["bboxes1"], case["bboxes2"]
    for key, first, mode in [("iou", a, 0), ("iof", a, 1), ("aligned_iou", a[: len(b)], 0)]:
        options = {"mode_flag": mode, "aligned": key == "aligned_iou"}
        result = filled(mmcv_ext.box_iou_rotated, (first, b), case[key].numel(), **options)
        torch.testing.assert_close(result, case[key].flatten(), rtol=0, atol=1e-5)


@recorded("pcdet_nms_")
def test_nms_of_sorted_boxes(device, name):
    case = golden("packed_and_boxes", name, device)
    order = case["scores"].sort(stable=True, descending=True).indices
    boxes, threshold = case["boxes"][order], case["thresh"]
    for key, kind in (("keep", ""), ("keep_normal", "_normal")):
        keep = torch.empty(len(boxes), dtype=torch.int64)
        count = getattr(iou3d_nms_cuda, f"nms{kind}_gpu")(boxes, keep, threshold)
        assert_equal(order[keep[:count]], case[key])
        count = getattr(iou3d_cuda, f"nms{kind}_gpu")(as_corners(boxes), keep.zero_(), threshold, 0)
        assert_equal(order[keep[:count]], case[key])
        keep, count = torch.zeros_like(order), order.new_zeros(())
        function = getattr(mmcv_ext, f"iou3d_nms3d{kind}_forward")
        function(boxes, keep, count, nms_overlap_thresh=threshold)
        assert_equal(order[keep[:count]], case[key])


def test_nms_of_small_boxes_is_exact(device):
    """The inputs of mmcv's own test, of which its margin of 1 cm keeps 176."""
    draw = np.random.RandomState(42).rand
    boxes, scores = (torch.tensor(draw(*shape)).float() for shape in ((555, 7), (555,)))
    boxes = boxes[scores.argsort(descending=True)]
    exact = iou_reference(boxes.double(), boxes.double(), bev=True)
    keep, count = (torch.zeros(shape, dtype=torch.int64, device=device) for shape in (555, ()))
    mmcv_ext.iou3d_nms3d_forward(boxes.to(device), keep, count, nms_overlap_thresh=0.3)
    assert count == 179
    assert_equal(keep[:count], greedy(exact, -torch.arange(555), 0.3))


@recorded("mmcv_nms_")
@pytest.mark.parametrize("labelled", [False, True])
def test_mmcv_nms_rotated(device, name, labelled):
    case = golden("packed_and_boxes", name, device)
    dets, scores = case["dets"], case["scores"]
    order = scores.sort(stable=True, descending=True).indices
    dets = torch.cat([dets, order[:, None] % 3], 1) if labelled else dets
    keep = mmcv_ext.nms_rotated(
        dets, scores, order, dets[order], order % 3, case["iou_threshold"], labelled
    )
    assert_equal(keep, case["keep"])


@pytest.mark.parametrize("offset", [0, 1])
def test_mmcv_upright_nms(device, offset):
    low = torch.randint(20, (200, 2)).double()
    high, scores = low + torch.randint(1, 9, (200, 2)), torch.rand(200)
    sides = torch.minimum(high[:, None], high) - torch.maximum(low[:, None], low) + offset
    shared, area = sides.clamp(min=0).prod(2), (high - low + offset).prod(1)
    expected = greedy(shared / (area[:, None] + area - shared), scores, 0.301)
    corners = torch.cat([low, high], 1).float().to(device)
    assert_equal(
        mmcv_ext.nms(corners, scores.to(device), iou_threshold=0.301, offset=offset), expected
    )


@recorded("points_in_boxes_")
def test_points_in_boxes(device, name):
    case = golden("packed_and_boxes", name, device)
    given, shape = (case["boxes"], case["points"]), case["box_idx"].shape
    first = filled(roiaware_pool3d_cuda.points_in_boxes_gpu, given, *shape, dtype=torch.int32)
    assert_equal(first, case["box_idx"])


def test_each_upstreams_layout_and_margin_for_points(device):
    boxes = random_boxes(2, 9).float().to(device)
    points = torch.randn(2, 900, 3, device=device)
    first = native.points_in_boxes(points, boxes).int()
    mask = native.points_in_boxes(points, boxes, mask=True).int()
    int32 = {"dtype": torch.int32}
    for layout, module, names in [
        (on_bottom, mmcv_ext, ("part_forward", "all_forward", "cpu_forward")),
        (as_0x, roiaware_pool3d_ext, ("gpu", "batch", "cpu")),
    ]:
        part, every, single = (getattr(module, f"points_in_boxes_{name}") for name in names)
        assert_equal(filled(part, (layout(boxes), points), 2, 900, **int32), first)
        assert_equal(filled(every, (layout(boxes), points), 2, 900, 9, **int32), mask)
        assert_equal(filled(single, (layout(boxes)[1], points[1]), 9, 900, **int32), mask[1].t())
    wider = native.points_in_boxes(points[0], boxes[0], margin=0.01, mask=True).t().int()
    assert wider.sum() > mask[0].sum()
    single = roiaware_pool3d_cuda.points_in_boxes_cpu
    assert_equal(filled(single, (boxes[0], points[0]), 9, 900, **int32), wider)


@recorded("roiaware_")
@pytest.mark.parametrize(
    ("forward", "backward", "layout"),
    [
        (roiaware_pool3d_cuda.forward, roiaware_pool3d_cuda.backward, torch.clone),
        (mmcv_ext.roiaware_pool3d_forward, mmcv_ext.roiaware_pool3d_backward, on_bottom),
        (roiaware_pool3d_ext.forward, roiaware_pool3d_ext.backward, as_0x),
    ],
)
def test_roiaware_pooling(device, name, forward, backward, layout):
    case = golden("packed_and_boxes", name, device)
    out, lists = torch.zeros_like(case["out"]), torch.zeros_like(case["pts_idx_of_voxels"])
    argmax, grad = torch.zeros_like(out, dtype=torch.int32), torch.zeros_like(case["pts_feature"])
    method = {"pool_method": int(case["pool_method"] == "avg")}
    forward(layout(case["rois"]), case["pts"], case["pts_feature"], argmax, lists, out, **method)
    backward(lists, argmax, case["grad_out"], grad, **method)
    assert_equal((lists, argmax), (case["pts_idx_of_voxels"], case.get("argmax", argmax)))
    torch.testing.assert_close((out, grad), (case["out"], case["grad_pts_feature"]))


@recorded("roipoint_")
@pytest.mark.parametrize(
    ("forward", "layout"),
    [(roipoint_pool3d_cuda.forward, torch.clone), (mmcv_ext.roipoint_pool3d_forward, on_bottom)],
)
def test_roipoint_pooling(device, name, forward, layout):
    case = golden("packed_and_boxes", name, device)
    boxes, expected = case["boxes3d"], (case["pooled_features"], case["pooled_empty_flag"])
    boxes[..., 3:6] += case["pool_extra_width"]
    results = [torch.zeros_like(x) for x in expected]
    forward(case["points"], layout(boxes), case["point_features"], *results)
    assert_equal(results, expected)


def test_sorted_vertices_enclose_the_shared_area(device):
    """Of a hexagon with a corner twice, a lone pair, and no vertex at all."""
    angles = torch.tensor([3, 0, 5, 1, 4, 2, 5]) * math.pi / 3
    vertices, mask = torch.randn(1, 3, 24, 2), torch.zeros(1, 3, 24, dtype=torch.bool)
    vertices[0, 0, 2:9], mask[0, 0, 2:9] = torch.stack([angles.cos(), angles.sin()], 1), True
    mask[0, 1, 4:6] = True
    given = vertices.to(device), mask.to(device), mask.sum(2).int().to(device)
    order = mmcv_ext.diff_iou_rotated_sort_vertices_forward(*given).cpu()
    assert order[0, 0].tolist() == [3, 5, 7, 2, 6, 4, 3, 3, 3]
    x, y = vertices.gather(2, order.long()[..., None].expand(-1, -1, -1, 2)).unbind(3)
    areas = (x[..., :-1] * y[..., 1:] - y[..., :-1] * x[..., 1:]).sum(2) / 2
    torch.testing.assert_close(areas, torch.tensor([[1.5 * 3**0.5, 0, 0]]))


def test_kitti_criteria():
    a, b = (random_boxes(n, spread=1.5, columns=5).float().double() for n in (4, 6))
    shared = iou_reference(a, b, normalize=False)
    areas = a[:, 2:3] * a[:, 3:4], b[:, 2] * b[:, 3]
    arrays = [x.numpy() * [1, 1, 1, 1, -1] for x in (a, b)]
    for criterion, divisor in {-1: sum(areas) - shared, 0: areas[1], 1: areas[0], 2: 1}.items():
        result = rotate_iou.rotate_iou_gpu_eval(*arrays, criterion)
        torch.testing.assert_close(torch.from_numpy(result), (shared / divisor).float())
    assert rotate_iou.rotate_iou_gpu_eval(np.zeros((0, 5)), arrays[1]).shape == (0, 6)


def test_wrong_buffers_are_named_and_left_alone():
    boxes, out = torch.ones(3, 7), torch.zeros(3, 2)
    with pytest.raises(ValueError, match=r"out must have shape \(3, 3\)"):
        iou3d_nms_cuda.boxes_iou_bev_gpu(boxes, boxes, out)
    with pytest.raises(ValueError, match=r"boxes_b must have shape \(M, 7\)"):
        iou3d_nms_cuda.boxes_iou_bev_gpu(boxes, torch.ones(2, 9), out)
    with pytest.raises(TypeError, match=r"keep must be a torch\.int64"):
        iou3d_nms_cuda.nms_gpu(boxes, out[:, 0], 0.5)
    with pytest.raises(TypeError, match=r"out must be a torch\.int32"):
        roiaware_pool3d_cuda.points_in_boxes_cpu(boxes, torch.ones(2, 3), out)
    assert not out.any()
