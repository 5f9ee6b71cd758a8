import math

import pytest
import torch

from tests.cases import stereo
from tests.support import REALS, assert_equal, golden, golden_cases
from torch_pcops import ProjNNFunction, proj_nn


def on(device, *tensors, dtype=None):
    return [x.to(device, dtype) for x in tensors]


@pytest.mark.parametrize("case", golden_cases("stereo", "proj_nn"))
def test_recorded_where_the_pixel_is_in_front_and_not_negative(backend, case):
    g = golden("stereo", case, backend)
    idx = ProjNNFunction.apply(g["xyz0"], g["xyz1"], g["K"], g["patch_size"])
    projected = g["xyz0"].double() @ g["K"].double().T
    same = (projected[..., 2] > 0) & (projected[..., :2] / projected[..., 2:] >= -0.5).all(-1)
    recorded = torch.where(g["out"] < 0, -1, g["out"] % idx[0].numel())
    assert same.any()
    assert_equal(idx[same], recorded[same])


@pytest.mark.parametrize("dtype", REALS, ids=str)
@pytest.mark.parametrize("patch_size", [1, 2, 3, 4, 5, 7, 19])
@pytest.mark.parametrize("spread", [0, 2, 60])
@pytest.mark.sanitizer
def test_smooth_and_scattered_projections(backend, dtype, patch_size, spread):
    inputs = *stereo.depth_maps(2, 37 if patch_size > 7 else 70, 41, spread), torch.eye(3).double()
    idx = proj_nn(*on(backend, *inputs, dtype=dtype), patch_size)
    assert_equal(idx, stereo.proj_nn(*inputs, patch_size))


@pytest.mark.parametrize("dtype", REALS, ids=str)
@pytest.mark.parametrize("shift", [(-21, 2), (-3, -4), (5, 0), (38, 3)])
def test_a_shifted_view_runs_off_each_edge(backend, dtype, shift):
    xyz0, xyz1 = stereo.depth_maps(2, 9, 40, 0)[0], stereo.depth_maps(2, 9, 40)[1]
    camera = torch.tensor([[1, 0, shift[0]], [0, 1, shift[1]], [0, 0, 1]]).double()
    idx = proj_nn(*on(backend, xyz0, xyz1, camera, dtype=dtype), 5)
    assert_equal(idx, stereo.proj_nn(xyz0, xyz1, camera, 5))


def test_more_images_than_a_grid_has_rows(device):
    inputs = *stereo.depth_maps(66000, 1, 2, 1), torch.eye(3).double()
    assert_equal(proj_nn(*on(device, *inputs), 2), stereo.proj_nn(*inputs, 2))


@pytest.mark.parametrize("depth", [0, -1, math.nan, math.inf, -math.inf])
def test_depths_that_find_nothing(backend, depth):
    rays, xyz1 = stereo.depth_maps(1, 5, 20, 0)
    camera = torch.tensor([[1.0, 0, 1], [0, 1, 1], [0, 0, 1]]).double()
    for xyz0 in (rays * depth, rays.index_fill(-1, torch.tensor(2), depth)):
        assert (proj_nn(*on(backend, xyz0, xyz1, camera), 3) == -1).all()


def test_no_ceiling_on_distance_but_no_match_at_infinity(backend):
    xyz0 = torch.tensor([[[[0.0, 0, 1], [1, 0, 1], [2, 0, 1]]]])
    xyz1 = torch.tensor([[[[0.0, 0, 1e6], [1, 0, math.inf], [math.nan, 0, 1]]]])
    assert proj_nn(*on(backend, xyz0, xyz1, torch.eye(3)), 1).tolist() == [[[0, -1, -1]]]


def test_a_vast_patch_searches_the_whole_image(device):
    xyz0, xyz1 = stereo.depth_maps(1, 4, 5)
    nearest = (xyz0.view(-1, 1, 3) - xyz1.view(1, -1, 3)).square().sum(-1).argmin(1)
    idx = proj_nn(*on(device, xyz0, xyz1, torch.eye(3).double()), 2**28)
    assert_equal(idx.flatten(), nearest)


@pytest.mark.cuda
def test_devices_agree_on_unrounded_points():
    xyz0, xyz1 = (x.float() + torch.rand(x.shape) / 64 for x in stereo.depth_maps(2, 200, 300))
    inputs = xyz0, xyz1, torch.eye(3) + torch.rand(2, 3, 3) / 1000
    assert_equal(proj_nn(*on("cuda", *inputs), 5), proj_nn(*inputs, 5))


@pytest.mark.parametrize("shape", [(0, 2, 3, 3), (1, 0, 3, 3), (1, 2, 0, 3)])
def test_empty(device, shape):
    xyz = torch.ones(shape, device=device)
    assert proj_nn(xyz, xyz, torch.eye(3, device=device), 3).shape == shape[:3]


def test_errors_name_the_argument(device):
    xyz, camera = on(device, torch.ones(2, 3, 4, 3), torch.eye(3))
    with pytest.raises(ValueError, match=r"intrinsics .* \(B=2, 3, 3\), got \(3, 3, 3\)"):
        proj_nn(xyz, xyz, camera.expand(3, 3, 3), 3)
    with pytest.raises(ValueError, match=r"xyz1 .* got \(2, 2, 4, 3\)"):
        proj_nn(xyz, xyz[:, :2], camera, 3)
    with pytest.raises(ValueError, match=r"patch_size must be from 1 to .* got 0"):
        proj_nn(xyz, xyz, camera, 0)


@pytest.mark.cuda
@pytest.mark.huge
def test_points_past_two_to_the_31():
    inputs = *stereo.depth_maps(1, 256, 256), torch.eye(3).double()
    xyz0, xyz1, camera = on("cuda", *inputs, dtype=torch.float32)
    idx = proj_nn(xyz0.expand(11000, -1, -1, -1), xyz1.expand(11000, -1, -1, -1), camera, 3)
    assert_equal(idx[-1:], stereo.proj_nn(*inputs, 3))
