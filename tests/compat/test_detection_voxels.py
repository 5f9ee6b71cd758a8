"""The voxel functions of mmcv, mmdetection3d 0.x and OpenPCDet, and the rest of `mmcv._ext`."""

import pytest
import torch
from torch.nn import functional

from tests.support import assert_equal, golden, golden_cases, raises_fault
from torch_pcops.compat import (
    assign_score_withk_ext,
    bev_pool_ext,
    ingroup_inds_cuda,
    mmcv_ext,
    sparse_conv_ext,
    voxel_layer,
)


def recorded(prefix):
    names = [x for x in golden_cases("packed_and_boxes", prefix) if "nondeterministic" not in x]
    return pytest.mark.parametrize("name", names)


@recorded("voxelize_")
def test_hard_and_dynamic_voxelization(device, name):
    case = golden("packed_and_boxes", name, device)
    points, grid = (
        case["points"],
        [case[key].float().cpu() for key in ("voxel_size", "coors_range")],
    )
    limits = {key: case[key] for key in ("max_points", "max_voxels")}
    expected = [case[key] for key in ("voxels", "coors", "num_points")]
    ours, old = ([x.new_zeros(case["max_voxels"], *x.shape[1:]) for x in expected] for _ in "ab")
    total = torch.zeros((), dtype=torch.int64)
    mmcv_ext.hard_voxelize_forward(
        points, *grid, *ours, total, **limits, NDim=3, deterministic=True
    )
    assert_equal([x[:total] for x in ours], expected)
    lists = [x.tolist() for x in grid]
    assert voxel_layer.hard_voxelize(points, *old, *lists, *limits.values(), 3, False) == total
    assert_equal(old, ours)

    cells = case["dynamic_coors"]
    mmcv_ext.dynamic_voxelize_forward(points, *grid, found := torch.zeros_like(cells), NDim=3)
    assert_equal(found, cells.where(cells[:, :1] >= 0, -1))


@recorded("dynamic_scatter_")
@pytest.mark.parametrize("copied", [False, True])
def test_dynamic_scatter(device, name, copied):
    case = golden("packed_and_boxes", name, device)
    feats, reduce = case["feats"], case["reduce_type"]
    pooled, coords, voxel, counts = mmcv_ext.dynamic_point_to_voxel_forward(
        feats, case["coors"], reduce
    )
    assert_equal(coords, case["voxel_coors"])
    assert_equal(voxel < 0, (case["coors"] < 0).any(1))
    assert_equal(counts, voxel[voxel >= 0].bincount().int())
    grad, voxel = torch.zeros_like(feats), voxel.clone() if copied else voxel
    mmcv_ext.dynamic_point_to_voxel_backward(
        grad, case["grad_out"], feats, pooled, voxel, counts, reduce
    )
    torch.testing.assert_close((pooled, grad), (case["voxel_feats"], case["grad_feats"]))


def voxels(shape, device):
    coords = (torch.rand(2, *shape) < 0.3).nonzero()
    coords = coords[torch.randperm(len(coords))]
    return coords.int().to(device), torch.randn(len(coords), 3, dtype=torch.float64, device=device)


def dense(coords, feats, shape):
    grid = feats.new_zeros(2, *shape, feats.shape[1])
    return grid.index_put(tuple(coords.long().t()), feats).movedim(-1, 1)


def at(grid, coords):
    return grid.movedim(1, -1)[tuple(coords.long().t())]


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize(
    ("kind", "size", "stride", "padding"),
    [
        ("subm", [3, 1, 3], [1, 1, 1], [1, 0, 1]),
        ("down", [3, 3, 2], [2, 2, 1], [0, 1, 1]),
        ("down", [3, 2], [2, 2], [1, 0]),
        ("up", [3, 2, 2], [2, 2, 1], [1, 0, 0]),
        ("inverse", [3, 3, 3], [2, 2, 2], [1, 1, 1]),
    ],
)
def test_convolution_from_pairs_is_the_dense_one(device, kind, size, stride, padding, copied):
    axes = len(size)
    shape, ones = [5, 7, 9][:axes], [1] * axes
    coords, feats = voxels(shape, device)
    weight = torch.randn(*size, 3, 4, dtype=torch.float64, device=device, requires_grad=True)
    down, up = (getattr(functional, f"conv{x}{axes}d") for x in ("", "_transpose"))

    def layer(grid, transposed):
        kernel = weight.movedim((-2, -1), (0, 1) if transposed else (1, 0))
        return (up if transposed else down)(grid, kernel, None, stride, padding)

    occupied = layer(dense(coords, feats, shape), kind == "up").abs().sum(1) > 0
    out_shape, modes = list(occupied.shape[1:]), (kind == "subm", kind == "up")
    outputs, pairs, counts = sparse_conv_ext.get_indice_pairs_3d(
        coords, 2, out_shape, shape, size, stride, padding, ones, [0] * axes, *modes
    )
    assert_equal(outputs, coords if kind == "subm" else occupied.nonzero().int())
    assert pairs.shape == (weight[..., 0, 0].numel(), 2, len(coords))
    assert_equal((pairs >= 0).sum(2).int(), torch.stack([counts, counts], 1))
    if kind == "inverse":
        coords, outputs, shape, feats = outputs, coords, out_shape, feats.new_empty(len(outputs), 3)
        feats.normal_()
    exact = at(
        layer(dense(coords, feats.requires_grad_(), shape), kind in ("up", "inverse")), outputs
    )
    lists, modes = (pairs.clone() if copied else pairs, counts), (kind == "inverse", kind == "subm")
    out = mmcv_ext.indice_conv_forward(feats, weight, *lists, len(outputs), *modes)
    grads = mmcv_ext.indice_conv_backward(feats, weight, out, *lists, *modes)
    torch.testing.assert_close(
        [out, *grads], [exact, *torch.autograd.grad(exact, (feats, weight), out)]
    )
    bias = out[0].clone()
    fused = mmcv_ext.fused_indice_conv_forward(feats, weight, bias, *lists, len(outputs), *modes)
    torch.testing.assert_close(fused, out + bias)


def test_max_pooling_from_pairs_starts_from_zero(device):
    coords, feats = voxels([5, 5, 5], device)
    window = [3] * 3, [2] * 3, [0] * 3, [1] * 3, [0] * 3
    outputs, *lists = mmcv_ext.get_indice_pairs_3d_forward(
        coords, 2, [2] * 3, [5] * 3, *window, 0, 0
    )
    feats = (feats - 1).requires_grad_()
    exact = at(functional.max_pool3d(dense(coords, feats, [5] * 3), 3, 2), outputs).relu()
    out = mmcv_ext.indice_maxpool_forward(feats, *lists, len(outputs))
    grad = mmcv_ext.indice_maxpool_backward(feats, out, out + 1, *lists)
    torch.testing.assert_close((out, grad), (exact, torch.autograd.grad(exact, feats, out + 1)[0]))


def test_rank_within_a_group(device):
    groups = torch.tensor([7, 2, 7, 7, -1, 2], device=device)
    ingroup_inds_cuda.forward(groups, ranks := torch.empty_like(groups))
    assert ranks.tolist() == [0, 0, 1, 2, 0, 1]


def test_bev_pooling_sums_runs_into_their_cells(device):
    x = torch.arange(12.0, device=device).view(6, 2)
    cells = torch.tensor([[2, 3, 0, 1]] * 3 + [[0, 1, 1, 0]] * 3, dtype=torch.int32, device=device)
    runs = torch.tensor([[3, 2], [0, 3]], dtype=torch.int32, device=device)
    expected = torch.zeros(2, 2, 3, 4, 2)
    expected[1, 0, 2, 3], expected[0, 1, 0, 1] = torch.tensor([[6.0, 9], [14, 16]])
    out = bev_pool_ext.bev_pool_forward(x, cells, *runs, 2, 2, 3, 4)
    assert_equal(out, expected)
    grad = bev_pool_ext.bev_pool_backward(out, cells, *runs, 2, 2, 3, 4)
    assert grad.tolist() == [[6, 9]] * 3 + [[14, 16]] * 2 + [[0, 0]]
    with raises_fault(IndexError, "index"):
        bev_pool_ext.bev_pool_forward(x, cells, *runs, 2, 2, 3, 3)


@pytest.mark.parametrize("gamma", [0.0, 1.5, 2.0])
@pytest.mark.parametrize("weighted", [False, True])
def test_sigmoid_focal_loss(device, gamma, weighted):
    logits = (4 * torch.randn(50, 3, dtype=torch.float64, device=device)).requires_grad_()
    labels, weights = torch.randint(4, (50,), device=device), logits.new_tensor([2, 3, 0.5, 1])
    hit = functional.one_hot(labels, 4)[:, :3].bool()
    p = logits.sigmoid()
    exact = -torch.where(hit, 0.25 * (1 - p) ** gamma * p.log(), 0.75 * p**gamma * (1 - p).log())
    exact = exact * weights[labels, None] if weighted else exact
    loss, slope = torch.empty_like(p), torch.empty_like(p)
    given = logits, labels, weights[: 3 * weighted]
    mmcv_ext.sigmoid_focal_loss_forward(*given, loss, gamma=gamma, alpha=0.25)
    mmcv_ext.sigmoid_focal_loss_backward(*given, slope, gamma=gamma, alpha=0.25)
    torch.testing.assert_close((loss, slope), (exact, torch.autograd.grad(exact.sum(), logits)[0]))


def test_mmcv_point_functions_take_their_sizes_by_keyword(device):
    xyz = functional.pad(torch.tensor([0.0, 1, 5, 2], device=device).view(1, 4, 1), (0, 2))
    feats, sizes = xyz[..., :1].mT.contiguous(), {"b": 1, "n": 4}
    idx = xyz.new_zeros(1, 2, dtype=torch.int32)
    mmcv_ext.furthest_point_sampling_forward(xyz, feats[0], idx, **sizes, m=2)
    mmcv_ext.gather_points_forward(
        feats, idx, out := xyz.new_zeros(1, 1, 2), **sizes, c=1, npoints=2
    )
    assert out.tolist() == [[[0, 5]]]
    balls, query = idx.new_zeros(1, 2, 3), xyz[:, idx[0]]
    mmcv_ext.ball_query_forward(
        query, xyz, balls, **sizes, m=2, min_radius=0, max_radius=1.5, nsample=3
    )
    assert balls.tolist() == [[[0, 1, 0], [2, 2, 2]]]
    counts, stacked = idx.new_tensor([[2], [4]]), torch.zeros_like(balls[0])
    mmcv_ext.stack_ball_query_forward(
        query[0], counts[0], xyz[0], counts[1], stacked, max_radius=1.5, nsample=3
    )
    assert_equal(stacked, balls[0])
    out, group = xyz.new_zeros(2, 1, 3), {"b": 1, "c": 1, "m": 2, "nsample": 3}
    mmcv_ext.stack_group_points_forward(feats[0].t(), counts[1], stacked, counts[0], out, **group)
    mmcv_ext.stack_group_points_backward(
        out, stacked, *counts, grad := xyz.new_zeros(4, 1), **group, n=4
    )
    assert grad.flatten().tolist() == [0, 1, 15, 0]


def test_other_names_import_and_raise_when_called():
    assert not hasattr(mmcv_ext, "__wrapped__")
    for module, name in [
        (mmcv_ext, "roi_align_forward"),
        (sparse_conv_ext, "get_indice_pairs_4d"),
        (assign_score_withk_ext, "assign_score_withk_forward_wrapper"),
    ]:
        with pytest.raises(NotImplementedError, match=name):
            getattr(module, name)(1, size=2)
