import math

import pytest
import torch

from tests.cases.sparse_tensor import rows_of
from tests.sparse.test_conv3d import native
from tests.support import assert_equal, assert_rounded, golden, raises_fault
from torch_pcops.sparse import SparseTensor, devoxelize, kernel_map, voxelize


def test_recorded_means(backend):
    case = golden("sparse", "voxelize", backend)
    cells, feats = case["point_coords"], case["feats"].requires_grad_()
    x, inverse = voxelize(cells[:, :3] + 0.5, feats, 1, batch=cells[:, 3])
    assert_equal(x.coords[inverse], native(cells))
    # The recording keeps only some of the voxels.
    rows = rows_of(x.coords, native(case["voxel_coords"]).tolist())
    out = x.feats[rows.to(backend)].where(rows[:, None].to(backend) >= 0, 0)
    assert_rounded(out, case["out"], 8)
    out.backward(case["grad_out"])
    assert_rounded(feats.grad, case["grad_feats"], 8)


def test_recorded_quantization(backend):
    case = golden("sparse", "quantize", backend)
    order = torch.arange(len(case["points"]), device=backend)[:, None]
    x, inverse = voxelize(case["points"], order, case["voxel_size"], reduce="first")
    # The original shifts the voxels to start at 0.
    assert_equal((x.coords - x.coords.amin(0))[:, 1:], case["coords"])
    assert_equal((x.feats[:, 0], inverse), (case["index"], case["inverse"]))


@pytest.mark.parametrize("name", ["devoxelize_s1", "devoxelize_s2"])
def test_recorded_interpolation(backend, name):
    case = golden("sparse", name, backend)
    feats, points = case["feats"].requires_grad_(), case["points"]
    x = SparseTensor(feats, native(case["voxel_coords"], case["scale"]), case["scale"])
    out = devoxelize(x, points[:, :3], 1, batch=points[:, 3].long())
    assert_rounded(out, case["out"], 64)
    out.backward(case["grad_out"])
    assert_rounded(feats.grad, case["grad_feats"], 64)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_points_on_faces_fall_as_plain_division_has_it(backend, dtype):
    size = 0.05, 0.1, 0.3
    points = (torch.randint(-999, 999, (9000, 3)) * torch.tensor(size).double()).to(dtype)
    cells = (points / torch.tensor(size, dtype=dtype)).floor().int()
    x, inverse = voxelize(points.to(backend), points.to(backend), size)
    assert_equal(x.coords[inverse, 1:], cells)
    assert_equal(devoxelize(x, points.to(backend), size, mode="nearest"), x.feats[inverse])
    coarse = kernel_map(x, 3, 3, 0)[1]
    found = devoxelize(
        coarse.with_feats(coarse.coords.float()), points.to(backend), size, mode="nearest"
    )
    assert_equal(found[:, 1:].int(), cells // 3)


def test_float64_features_are_blended_in_float64(backend):
    x = SparseTensor(
        torch.tensor([[0.0], [3.0]]).double(), torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]])
    )
    points = torch.tensor([[0.3, 0, 0]], device=backend, requires_grad=True)
    out = devoxelize(x.to(backend), points, 1)
    assert_rounded(out, points[:, :1].double() * 3 / (1 + 1e-8))
    out.backward()
    assert_rounded(points.grad[0, 0], torch.tensor(3.0))


@pytest.mark.sanitizer
def test_points_that_are_not_finite_are_left_out(backend):
    points = torch.tensor([[math.nan, 0, 0], [0.5, 0.5, 0.5], [0, -math.inf, 0]], device=backend)
    x, inverse = voxelize(points, torch.tensor([[1.0], [2.0], [3.0]], device=backend), 1)
    assert (x.feats.tolist(), inverse.tolist()) == ([[2]], [-1, 0, -1])
    out = devoxelize(x, points.requires_grad_(), 1)
    assert_rounded(out, torch.tensor([[0], [2 * 0.125 / (0.125 + 1e-8)], [0]]))
    out.sum().backward()
    assert_equal(points.grad[::2], torch.zeros(2, 3))


@pytest.mark.parametrize("reduce", ["mean", "max", "first"])
def test_no_points(backend, reduce):
    points = torch.ones(0, 3, device=backend)
    x, inverse = voxelize(points, points, 1, reduce=reduce)
    assert (x.feats.shape, x.coords.shape, inverse.shape) == ((0, 3), (0, 4), (0,))
    assert_equal(devoxelize(x, points.new_ones(2, 3), 1), torch.zeros(2, 3))
    assert devoxelize(x, points, 1).shape == (0, 3)


def test_many_points_in_one_voxel(backend):
    feats = torch.rand(50_000, 3, device=backend)
    assert_equal(voxelize(feats, feats, 1, reduce="first")[0].feats, feats[:1])
    assert_equal(voxelize(feats, feats, 1, reduce="max")[0].feats, feats.amax(0, keepdim=True))


@pytest.mark.parametrize(("x", "batch"), [(2.0**30, 0), (-3e38, 0), (0, -1), (0, 2**32)])
def test_points_beyond_the_limits_are_an_error(device, x, batch):
    points = torch.tensor([[x, 0.0, 0.0]], device=device)
    with raises_fault(ValueError, "outside the supported range"):
        voxelize(points, points, 0.5, batch=torch.tensor([batch], device=device))


def test_bad_arguments():
    points = torch.ones(2, 3)
    x = voxelize(points, points, 1)[0]
    for size in (0, -1.0, math.nan, (1, 2)):
        with pytest.raises(ValueError, match="voxel_size must be"):
            voxelize(points, points, size)
    with pytest.raises(ValueError, match="feats must have 2 rows"):
        voxelize(points, points[:1], 1)
    with pytest.raises(ValueError, match="reduce must be"):
        voxelize(points, points, 1, reduce="median")
    with pytest.raises(ValueError, match="mode must be"):
        devoxelize(x, points, 1, mode="cubic")
    with pytest.raises(ValueError, match="batch must have shape"):
        devoxelize(x, points, 1, batch=torch.zeros(3, dtype=torch.int64))
