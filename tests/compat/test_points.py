import math

import pytest
import torch

from tests.compat import references
from tests.support import assert_equal, assert_rounded, golden, golden_cases
from torch_pcops import nearest_neighbor
from torch_pcops.compat import (
    ball_query_ext,
    chamfer,
    extrude_tensor_ext,
    furthest_point_sample_ext,
    gather_points_ext,
    group_points_ext,
    interpolate_ext,
    knn_cuda,
    knn_ext,
    mmcv_ops,
    pointnet2_batch_cuda,
    pointnet2_cuda,
)
from torch_pcops.compat.pointnet2_ops import _ext, pointnet2_modules, pointnet2_utils


def recorded(prefix):
    return pytest.mark.parametrize("case", golden_cases("pointnet2", prefix))


def line(device, *xs):
    return torch.nn.functional.pad(torch.tensor(xs, device=device).float().view(1, -1, 1), (0, 2))


def lattice(*shape, extent=4):
    """Points with many ties, whose distances are exact."""
    return torch.randint(-extent, extent + 1, (*shape, 3)) / 64


def int_buffer(like, *shape, fill=-7):
    return like.new_full(shape, fill, dtype=torch.int32)


@recorded("fps_")
def test_recorded_samples(backend, case):
    g = golden("pointnet2", case, backend)
    expected = g["idx"]
    if case == "fps_far":  # recorded with running distances capped at 1e10
        expected = references.sample(g["xyz"].cpu(), g["npoint"], 512, True)
        assert not torch.equal(expected, g["idx"].cpu())
    assert_equal(_ext.furthest_point_sampling(g["xyz"], g["npoint"]), expected)


@recorded("ball_")
def test_recorded_balls(backend, case):
    g = golden("pointnet2", case, backend)
    xyz, new_xyz, radius, k = g["xyz"], g["new_xyz"], g["radius"], g["nsample"]
    assert_equal(pointnet2_utils.ball_query(radius, k, xyz, new_xyz), g["idx"])
    idx = torch.zeros_like(g["idx"])
    pointnet2_cuda.ball_query_wrapper(*xyz.shape[:2], idx.shape[1], radius, k, new_xyz, xyz, idx)
    assert_equal(idx, g["idx"])


@recorded("three_nn_")
def test_recorded_three_nearest(backend, case):
    g = golden("pointnet2", case, backend)
    unknown, known = g["unknown"].requires_grad_(), g["known"]
    assert_equal(_ext.three_nn(unknown, known), [g["dist2"], g["idx"]])
    for three_nn in (pointnet2_utils.ThreeNN.apply, mmcv_ops.three_nn):
        dist, idx = three_nn(unknown, known)
        assert_equal((dist, idx), (g["dist2"].double().sqrt().float(), g["idx"]))
        assert not dist.requires_grad
    dist2, idx = torch.empty_like(g["dist2"]), int_buffer(known, *g["idx"].shape)
    interpolate_ext.three_nn_wrapper(*idx.shape[:2], known.shape[1], unknown, known, dist2, idx)
    assert_equal((dist2, idx), (g["dist2"], g["idx"]))


READERS = {
    "gather": (
        [pointnet2_utils.gather_operation, mmcv_ops.gather_points, mmcv_ops.GatherPoints.apply],
        _ext.gather_points_grad,
        gather_points_ext.gather_points_wrapper,
        gather_points_ext.gather_points_grad_wrapper,
    ),
    "group": (
        [pointnet2_utils.GroupingOperation.apply, mmcv_ops.grouping_operation],
        _ext.group_points_grad,
        group_points_ext.forward,
        group_points_ext.backward,
    ),
    "interpolate": (
        [pointnet2_utils.ThreeInterpolate.apply, mmcv_ops.three_interpolate],
        _ext.three_interpolate_grad,
        interpolate_ext.three_interpolate_wrapper,
        interpolate_ext.three_interpolate_grad_wrapper,
    ),
}


@recorded(tuple(READERS))
def test_recorded_features_and_gradients(device, case):
    g, kind = golden("pointnet2", case, device), case.split("_")[0]
    functions, gradient, fill, add_gradient = READERS[kind]
    features, grad = g["features"].requires_grad_(), g["grad_out"]
    where = [g["idx"], g["weight"]] if kind == "interpolate" else [g["idx"]]
    for function in functions:
        out = function(features, *where)
        assert_rounded(out, g["out"], 3)
        assert_rounded(torch.autograd.grad(out, features, grad)[0], g["grad_features"], 64)
    assert_rounded(gradient(grad, *where, features.shape[2]), g["grad_features"], 64)

    sizes = [*features.shape, *grad.shape[2:]]
    out, sums = torch.full_like(grad, math.nan), torch.ones_like(features)
    fill(*sizes, features, *where, out)
    assert_rounded(out, g["out"], 3)
    if kind == "interpolate":
        sizes[2:] = sizes[:1:-1]
    add_gradient(*sizes, grad, *where, sums)
    assert_rounded(sums, g["grad_features"] + 1, 64)


@pytest.mark.parametrize("case", golden_cases("extrude"))
def test_recorded_volumes(device, case):
    g = golden("extrude", case, device)
    maps, height = (g["seg_map"], g["height_field"]), g["max_height"]
    assert_equal(extrude_tensor_ext.forward(*maps, height), g["volume"])
    assert_equal(extrude_tensor_ext.ExtrudeTensorFunction.apply(*maps, height), g["volume"])
    assert_equal(extrude_tensor_ext.TensorExtruder(height)(*maps), g["volume"])
    with pytest.raises(ValueError, match="height_field must stay below"):
        extrude_tensor_ext.TensorExtruder(height)(maps[0], torch.full_like(maps[1], height))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("n", "m", "extent"),
    [(1, 3, 3), (3, 5, 1), (7, 7, 3), (100, 130, 2), (513, 40, 4), (1500, 140, 2), (5003, 60, 4)],
)
def test_sampling_keeps_ties_and_repeats(backend, n, m, extent, dtype):
    xyz = lattice(3, n, extent=extent).to(dtype)
    xyz[1, 0], xyz[2, n // 2 :: 5, 1] = 0, math.nan
    given = xyz.to(backend)
    assert_equal(_ext.furthest_point_sampling(given, m), references.sample(xyz, m, 512, True))
    expected = references.sample(xyz, m)
    assert_equal(mmcv_ops.furthest_point_sample(given, m), expected)
    idx, temp = int_buffer(given, 3, m), given.new_full((3, n), 1e10)
    assert pointnet2_batch_cuda.farthest_point_sampling_wrapper(3, n, m, given, temp, idx) == 1
    assert_equal(idx, expected)


def test_many_samples_of_a_cloud_that_runs_out(device):
    xyz = lattice(1, 2500, extent=5)
    assert_equal(mmcv_ops.furthest_point_sample(xyz.to(device), 1400), references.sample(xyz, 1400))


@pytest.mark.parametrize(("n", "m"), [(1, 2), (37, 50), (1100, 12)])
def test_sampling_by_matrix(backend, n, m):
    xyz = lattice(2, n, extent=2)
    dist = references.dist2(xyz, xyz).float().to(backend)
    expected = references.sample(xyz, m)
    assert_equal(mmcv_ops.furthest_point_sample_with_dist(dist, m), expected)
    idx, temp = int_buffer(dist, 2, m), dist.new_full((2, n), 1e10)
    furthest_point_sample_ext.furthest_point_sampling_with_dist_wrapper(2, n, m, dist, temp, idx)
    assert_equal(idx, expected)


@pytest.mark.sanitizer
def test_known_quirks(device):
    near_origin = line(device, 1, 0.01, 0.9, 0.6)
    assert pointnet2_utils.furthest_point_sample(near_origin, 2).tolist() == [[0, 3]]
    assert mmcv_ops.furthest_point_sample(near_origin, 2).tolist() == [[0, 1]]
    for sample in (pointnet2_utils.FurthestPointSampling.apply, mmcv_ops.furthest_point_sample):
        assert sample(line(device, 1, 1, 2, 2), 4).tolist() == [[0, 2, 0, 0]]
        assert sample(line(device, 5, 6, 4, 5.5), 2).tolist() == [[0, 2]]
        assert sample(line(device, 1, 2e5, 3e5, 9e5), 2).tolist() == [[0, 3]]
    ball = pointnet2_utils.BallQuery.apply(0.1, 4, line(device, 0, 0.05, 9), line(device, 0))
    assert ball.tolist() == [[[0, 1, 0, 0]]]


@pytest.mark.parametrize("n", [60, 3000])
def test_a_shell_holds_the_point_at_its_centre(backend, n):
    xyz, radii = lattice(2, n, extent=8), (3 / 64, 4 / 64)
    expected = references.balls(xyz[:, :40], xyz, *radii, 9, coincident=True)
    xyz = xyz.to(backend)
    assert_equal(mmcv_ops.BallQuery.apply(*radii, 9, xyz, xyz[:, :40]), expected)
    idx = int_buffer(xyz, 2, 40, 9)
    ball_query_ext.ball_query_wrapper(2, n, 40, *radii, 9, xyz[:, :40], xyz, idx)
    assert_equal(idx, expected)


def test_an_empty_ball_leaves_its_row_of_the_buffer(device):
    xyz = line(device, 9, 0)
    idx = int_buffer(xyz, 1, 2, 2)
    pointnet2_cuda.ball_query_wrapper(1, 2, 2, 1.0, 2, line(device, 5, 0), xyz, idx)
    assert idx.tolist() == [[[-7, -7], [1, 1]]]


@pytest.mark.cuda
@pytest.mark.huge
def test_balls_past_two_to_the_31():
    centres, xyz = lattice(1, 2**21 + 9), lattice(1, 50)
    last = pointnet2_utils.ball_query(1 / 16, 1024, xyz.cuda(), centres.cuda())[:, -20:]
    assert_equal(last, references.balls(centres[:, -20:], xyz, 0, 1 / 16, 1024))


@pytest.mark.sanitizer
def test_knn_in_each_layout(device):
    xyz, centres = lattice(2, 150), lattice(2, 9)
    dist2, idx = references.nearest(centres, xyz, 120)
    xyz, centres = xyz.to(device), centres.to(device)
    assert_equal(mmcv_ops.knn(120, xyz, centres), idx.mT)
    assert_equal(mmcv_ops.KNN.apply(120, xyz.mT, centres.mT, True), idx.mT)
    assert_equal(mmcv_ops.knn(4, xyz), mmcv_ops.knn(4, xyz, xyz.clone()))
    expected = dist2.sqrt().float(), idx.long()
    assert_equal(knn_cuda.KNN(120, transpose_mode=True)(xyz, centres), expected)
    assert_equal(knn_cuda.KNN(k=120)(xyz.mT.double(), centres.mT), [x.mT for x in expected])
    assert_equal(knn_cuda.knn(xyz[1].T, centres[1].T, 120), [x[1].T for x in expected])
    with pytest.raises(ValueError, match="k must not exceed the 150 points"):
        knn_cuda.KNN(151, True)(xyz, centres)


@pytest.mark.sanitizer
def test_knn_buffers_mark_missing_neighbours(device):
    xyz = line(device, 3, 1)
    idx, dist2 = int_buffer(xyz, 1, 1, 3), xyz.new_zeros(1, 1, 3)
    knn_ext.knn_wrapper(1, 2, 1, 3, xyz, line(device, 0), idx, dist2)
    assert (idx.tolist(), dist2.tolist()) == ([[[1, 0, 0]]], [[[1, 9, 1e10]]])


@pytest.mark.sanitizer
def test_chamfer(device):
    a, b = (torch.randn(2, n, 3, device=device, requires_grad=True) for n in (70, 33))
    squares = (a[:, :, None] - b[:, None]).double().square().sum(3)
    (dist1, idx1), (dist2, idx2) = squares.min(2), squares.min(1)
    found = chamfer.forward(a, b)
    assert_equal(found[2:], [idx1.int(), idx2.int()])
    grads = [torch.randn_like(x) for x in found[:2]]
    expected = dist1, dist2, *torch.autograd.grad([dist1, dist2], [a, b], grads)
    actual = found[:2] + chamfer.backward(a, b, *found[2:], *grads)
    for ours, exact in zip(actual, expected, strict=True):
        assert_rounded(ours, exact, 16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("m", [0, 4000])
@pytest.mark.sanitizer
def test_chamfer_is_both_native_searches(device, m, dtype):
    a, b = (torch.randn(2, n, 3, device=device, dtype=dtype) for n in (3001, m))
    a[1, 7, 0] = math.nan
    (dist1, idx1), (dist2, idx2) = nearest_neighbor(a, b), nearest_neighbor(b, a)
    expected = [dist1 if m else dist1.zero_(), dist2, *(x.clamp(min=0).int() for x in (idx1, idx2))]
    assert_equal(chamfer.forward(a, b), expected)


def test_interpolation_weights_get_a_zero_gradient(device):
    features = torch.ones(1, 1, 4, device=device, requires_grad=True)
    weight = torch.tensor([[[0.5, 0.25, 0.25]] * 2], device=device, requires_grad=True)
    idx = torch.tensor([[[0, 1, 2], [2, 2, 3]]], device=device)
    pointnet2_utils.three_interpolate(features, idx, weight).sum().backward()
    assert features.grad.tolist() == [[[0.5, 0.25, 1, 0.25]]]
    assert_equal(weight.grad, torch.zeros(1, 2, 3))


def test_sizes_must_be_those_of_the_tensors(device):
    points = torch.zeros(2, 3, 5, device=device)
    idx, out = int_buffer(points, 2, 4, fill=0), points.new_zeros(2, 3, 4)
    with pytest.raises(ValueError, match=r"points must have shape \(b, c, n\) = \(2, 5, 3\)"):
        gather_points_ext.gather_points_wrapper(2, 5, 3, 4, points, idx, out)
    with pytest.raises(ValueError, match="contiguous"):
        gather_points_ext.gather_points_wrapper(2, 3, 5, 4, points, idx, out.mT.contiguous().mT)


def test_layers_keep_their_state_dict_keys():
    widths = [4, 8, 6]
    plain = pointnet2_modules.PointnetSAModule(widths, 5, 0.5, 3, bn=False)
    assert {key: tuple(value.shape) for key, value in plain.state_dict().items()} == {
        "mlps.0.0.weight": (8, 7, 1, 1),
        "mlps.0.0.bias": (8,),
        "mlps.0.2.weight": (6, 8, 1, 1),
        "mlps.0.2.bias": (6,),
    }
    assert widths == [4, 8, 6]
    names = [name for name, _ in pointnet2_modules.PointnetFPModule(widths).named_parameters()]
    assert names[:4] == ["mlp.0.weight", "mlp.1.weight", "mlp.1.bias", "mlp.3.weight"]


def test_layers_compute_pointnet2(device):
    xyz, features = lattice(2, 50, extent=30).double(), torch.randn(2, 4, 50, dtype=torch.float64)
    down = pointnet2_modules.PointnetSAModule([4, 6], 10, 0.5, 5).double()
    up = pointnet2_modules.PointnetFPModule([10, 3]).double()
    everything = pointnet2_modules.PointnetSAModule([4, 2]).double()

    centres = references.gather(xyz.mT, references.sample(xyz, 10, 512, True)).mT
    joined = torch.cat([xyz.mT, features], 1)
    grouped = references.gather(joined, references.balls(centres, xyz, 0, 0.5, 5))
    grouped[:, :3] -= centres.mT[..., None]
    coarse = down.mlps[0](grouped).amax(3)
    dist2, idx = references.nearest(xyz, centres, 3)
    weight = torch.nn.functional.normalize(1 / (dist2.sqrt() + 1e-8), p=1, dim=2)
    fine = up.mlp(torch.cat([references.interpolate(coarse, idx, weight), features], 1)[..., None])
    expected = centres, coarse, fine[..., 0], None, everything.mlps[0](joined[:, :, None]).amax(3)

    xyz, features = xyz.to(device), features.to(device)
    centres, coarse = down.to(device)(xyz, features)
    fine = up.to(device)(xyz, centres, features, coarse)
    actual = centres, coarse, fine, *everything.to(device)(xyz, features)
    torch.testing.assert_close(actual, expected, check_device=False)


@pytest.mark.slow
def test_layers_compile_whole(device):
    down = pointnet2_modules.PointnetSAModule([2, 4], 6, 0.8, 3).to(device)
    up = pointnet2_modules.PointnetFPModule([6, 3]).to(device)

    def network(xyz, features):
        centres, coarse = down(xyz, features)
        return up(xyz, centres, features, coarse)

    xyz = torch.randn(2, 20, 3, device=device)
    features = torch.randn(2, 2, 20, device=device, requires_grad=True)
    compiled = torch.compile(network, fullgraph=True, backend="aot_eager")
    outs = [function(xyz, features) for function in (compiled, network)]
    torch.testing.assert_close(*outs)
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), features) for x in outs))
