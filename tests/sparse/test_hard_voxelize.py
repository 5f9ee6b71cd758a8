"""Hard voxelization, beyond its row in tests/cases."""

import math

import numpy as np
import pytest
import torch

from tests.cases.hard_voxelize import reference
from tests.support import REALS, assert_equal, golden, golden_cases
from torch_pcops.sparse import hard_voxelize

CUBE = (0, 0, 0, 4, 4, 4)
RECORDED = [x for x in golden_cases("packed_and_boxes", "voxelize_") if "nondeterministic" not in x]


def assert_as_reference(points, *grid):
    results = hard_voxelize(points, *grid, return_inverse=True)
    assert_equal(results, reference(points.cpu(), *grid))
    return results


@pytest.mark.parametrize("name", RECORDED)
def test_gives_what_mmcv_recorded(backend, name):
    case = golden("packed_and_boxes", name, backend)
    keys = "points", "voxel_size", "coors_range", "max_points", "max_voxels"
    voxels, coords, counts = hard_voxelize(*(case[key] for key in keys))
    assert_equal(
        (voxels, coords.flip(1), counts), (case["voxels"], case["coors"], case["num_points"])
    )


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize(("max_points", "max_voxels"), [(1, 10**6), (5, 256), (40, 700)])
def test_crowded_and_lonely_voxels(backend, dtype, max_points, max_voxels):
    points = torch.randn(5003, 5, dtype=dtype) ** 3
    grid = (0.16, 0.2, 0.3), (-3, -2.5, -1, 3.1, 2, 1), max_points, max_voxels
    assert_as_reference(points.to(backend), *grid)


@pytest.mark.cuda
def test_millions_of_points_give_the_same_on_both_devices():
    points, grid = torch.randn(2_500_001, 4), (0.05, (-2, -2, -2, 2, 2, 2), 7, 200_000)
    assert_equal(hard_voxelize(points.cuda(), *grid), hard_voxelize(points, *grid))


@pytest.mark.parametrize("axes", [1, 2, 3, 4])
def test_any_number_of_axes_and_more_than_2_to_the_32_cells(device, axes):
    points = torch.randint(-3, 4, (300, 4)) * 4096.0 + 0.5
    assert_as_reference(points.to(device), 1.0, [-(2**14)] * axes + [2**14] * axes, 4, 100)


def test_points_that_are_not_finite_are_left_out_but_such_features_are_kept(device):
    points = torch.ones(5, 4)
    points[0, 0], points[1, 1], points[2, 2], points[3, 3] = math.nan, math.inf, -3e38, math.nan
    assert assert_as_reference(points.to(device), 1.0, CUBE, 3, 9)[3].tolist() == [-1, -1, -1, 0, 0]


@pytest.mark.parametrize(("count", "place", "max_voxels"), [(0, 1, 5), (9, 7, 5), (9, 1, 0)])
def test_no_voxels(device, count, place, max_voxels):
    points = torch.full((count, 4), float(place), device=device)
    assert assert_as_reference(points, 1.0, CUBE, 3, max_voxels)[0].shape == (0, 3, 4)


def test_the_grid_may_be_given_as_arrays():
    points = torch.rand(50, 3) * 4
    expected = hard_voxelize(points, 0.5, CUBE, 2, 30)
    assert_equal(hard_voxelize(points, np.full(3, 0.5), torch.tensor(CUBE), 2, 30), expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("voxel_size", (1, 1)),
        ("voxel_size", 0),
        ("voxel_size", 1e-12),
        ("bounds", (0, 0, 0, 4, 4)),
        ("bounds", (0, 4, 0, 4, 0, 4)),
        ("bounds", (0, 0, 0, 4, 4, math.inf)),
        ("bounds", (0, 0, 0, 1e9, 1e9, 1e9)),
        ("max_points", 0),
        ("max_voxels", -1),
        ("points", torch.zeros(3, 2)),
    ],
)
def test_bad_arguments_are_named(name, value):
    good = {"points": torch.zeros(3, 3), "voxel_size": 1, "bounds": CUBE}
    with pytest.raises(ValueError, match=name):
        hard_voxelize(**good | {"max_points": 2, "max_voxels": 2, name: value})
