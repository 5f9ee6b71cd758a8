"""OpenPCDet's and mmcv's operators for stacked clouds."""

import pytest
import torch

from tests.compat.test_pointops import assert_close, check_recorded, each_recorded, recorded
from tests.support import assert_equal, raises_fault
from torch_pcops.compat import mmcv_ops
from torch_pcops.compat import pointnet2_stack_cuda as stack


@each_recorded("stack_ball")
def test_ball_query(device, case):
    r = recorded(case, device)
    xyz, counts, new_xyz, new_counts = (
        r[f"{a}{b}"] for a in ("xyz", "new_xyz") for b in ("", "_batch_cnt")
    )
    idx = torch.zeros_like(r["idx"])
    stack.ball_query_wrapper(
        3, 31, r["radius"], r["nsample"], new_xyz, new_counts, xyz, counts, idx
    )
    assert_equal(idx, r["raw_idx"])
    assert_equal(
        mmcv_ops.ball_query(0, r["radius"], r["nsample"], xyz, new_xyz, counts, new_counts), idx
    )


@each_recorded("stack_fps")
def test_sampling(device, case):
    r = recorded(case, device)
    idx, temp = torch.empty_like(r["idx"]), r["xyz"][:, 0]
    stack.stack_farthest_point_sampling_wrapper(
        r["xyz"], temp, r["xyz_batch_cnt"], idx, r["npoint"]
    )
    assert_equal(idx, r["idx"])


@each_recorded("stack_three_nn")
def test_three_nn(device, case):
    r = recorded(case, device)
    dist2, idx = torch.empty_like(r["dist2"]), torch.empty_like(r["idx"])
    stack.three_nn_wrapper(
        r["unknown"], r["unknown_batch_cnt"], r["known"], r["known_batch_cnt"], dist2, idx
    )
    assert_equal((dist2, idx), (r["dist2"], r["idx"]))


def test_grouping(device):
    r = recorded("stack_group", device)
    features, counts, idx, idx_counts = (
        r[f"{a}{b}"] for a in ("features", "idx") for b in ("", "_batch_cnt")
    )
    out, grad = torch.empty_like(r["out"]), torch.zeros_like(features)
    stack.group_points_wrapper(2, 16, 5, 4, features, counts, idx, idx_counts, out)
    stack.group_points_grad_wrapper(2, 16, 5, 42, 4, r["grad_out"], idx, idx_counts, counts, grad)
    assert_equal(out, r["out"])
    assert_close(grad, r["grad_features"])
    check_recorded(
        r, lambda: mmcv_ops.grouping_operation(features, idx, counts, idx_counts), "features"
    )


def test_indices_never_reach_another_cloud(device):
    features = torch.tensor([[1.0], [2.0], [3.0]], device=device)
    counts, ones = torch.tensor([[2, 0, 1], [1, 1, 1]], device=device).int()
    idx, out = torch.tensor([[1], [0], [0]], device=device).int(), features.new_empty(3, 1, 1)
    stack.group_points_wrapper(3, 3, 1, 1, features, counts, idx, ones, out)
    assert out.flatten().tolist() == [2, 0, 3]
    idx[0] = 2
    assert mmcv_ops.grouping_operation(features, idx, counts, ones).flatten().tolist() == [0, 0, 3]
    with raises_fault(IndexError, "index"):
        stack.group_points_wrapper(3, 3, 1, 1, features, counts, idx, ones, out)
    with raises_fault(IndexError, "index"):
        mmcv_ops.grouping_operation(features, idx * 0, counts // 2, ones)


def test_interpolation(device):
    r = recorded("stack_interpolate", device)
    out, grad = torch.empty_like(r["out"]), torch.zeros_like(r["features"])
    stack.three_interpolate_wrapper(r["features"], r["idx"], r["weight"], out)
    stack.three_interpolate_grad_wrapper(r["grad_out"], r["idx"], r["weight"], grad)
    assert_close(out, r["out"])
    assert_close(grad, r["grad_features"])


def voxel_query(r):
    idx = r["new_coords"].new_zeros(len(r["new_coords"]), r["nsample"])
    sizes = (
        len(idx),
        *r["point_indices"].shape[1:],
        r["nsample"],
        r["radius"],
        *r["max_range"].tolist(),
    )
    stack.voxel_query_wrapper(
        *sizes, r["new_xyz"], r["xyz"], r["new_coords"], r["point_indices"], idx
    )
    return idx


@each_recorded("stack_voxel_query")
@pytest.mark.sanitizer
def test_voxel_query(backend, case):
    r = recorded(case, backend)
    idx = voxel_query(r)
    assert_equal(idx[:, 0] == -1, r["empty_ball_mask"])
    assert_equal(idx.clamp(min=0), r["idx"])


@pytest.mark.parametrize("nsample", [1, 70, 700])
def test_a_window_that_covers_the_table(device, nsample):
    r = recorded("stack_voxel_query_plain", device)
    r |= {"max_range": torch.tensor([2**31 - 1] * 3), "radius": 1e3, "nsample": nsample}
    expected = []
    for table in r["point_indices"].flatten(1).tolist():
        rows = [row for row in table if row >= 0]
        expected.append((rows + rows[:1] * nsample)[:nsample])
    assert_equal(voxel_query(r), torch.tensor(expected, device=device).int()[r["new_coords"][:, 0]])


@pytest.mark.parametrize("name", ["new_coords", "point_indices"])
def test_voxel_query_reports_bad_indices(device, name):
    r = recorded("stack_voxel_query_plain", device)
    r[name] += 1000
    with raises_fault(IndexError, "index"):
        voxel_query(r)


def test_bad_arguments():
    xyz, counts = torch.randn(6, 3), torch.tensor([2, 4], dtype=torch.int32)
    with pytest.raises(ValueError, match="min_radius"):
        mmcv_ops.ball_query(0.1, 1.0, 2, xyz, xyz, counts, counts)
    with pytest.raises(ValueError, match="together"):
        mmcv_ops.ball_query(0, 1.0, 2, xyz, xyz, counts)
    with pytest.raises(ValueError, match="same clouds"):
        mmcv_ops.ball_query(0, 1.0, 2, xyz, xyz, counts, counts[:1])
    with pytest.raises(ValueError, match="ptr"):
        mmcv_ops.ball_query(0, 1.0, 2, xyz, xyz, counts, counts + 1)
