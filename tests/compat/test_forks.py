"""The functions that widely used forks add to the served names."""

import pytest
import torch

from tests.support import assert_equal
from torch_pcops.compat import chamfer, chamfer_3D, knn_ext, pointnet2_batch_cuda
from torch_pcops.compat.knn_pytorch import knn_pytorch
from torch_pcops.compat.pointnet2_ops import _ext


def line(*xs, device, dims=3):
    points = torch.tensor(xs, dtype=torch.float32, device=device).view(1, -1, 1)
    return torch.nn.functional.pad(points, (0, dims - 1))


@pytest.mark.parametrize("module", [chamfer, chamfer_3D])
@pytest.mark.parametrize("dims", [2, 3, 5])
def test_chamfer_fills_buffers(device, module, dims):
    a, b = line(0, device=device, dims=dims), line(1, 3, device=device, dims=dims)
    dist = [x.new_full(x.shape[:2], 7) for x in (a, b)]
    idx = [x.int() for x in dist]
    assert module.forward(a.requires_grad_(), b, *dist, *idx) == 1
    assert [x.tolist() for x in dist + idx] == [[[1]], [[1, 9]], [[0]], [[0, 0]]]
    grads = [torch.ones_like(x) for x in (a, b)]
    assert module.backward(a, b, *grads, *map(torch.ones_like, dist), *idx) == 1
    assert [(x[0, :, 0] - 1).tolist() for x in grads] == [[-10], [4, 6]]


def test_chamfer_checks_every_buffer_before_it_writes(device):
    a, dist = line(0, device=device), torch.full((1, 1), 7.0, device=device)
    with pytest.raises(TypeError, match=r"idx2 must be a torch\.int32"):
        chamfer.forward(a, a, dist, dist.clone(), dist.int(), dist.long())
    with pytest.raises(ValueError, match=r"dist2 must have shape \(1, 1\)"):
        chamfer.forward(a, a, dist, dist[0], dist.int(), dist.int())
    with pytest.raises(TypeError, match="2 tensors, or 6"):
        chamfer.forward(a, a, dist)
    assert dist.item() == 7


def test_the_knn_extensions_that_count_from_one(device):
    ref, query = torch.rand(2, 4, 50, device=device), torch.rand(2, 4, 9, device=device)
    distances = (ref[..., None] - query[:, :, None]).square().sum(1)
    expected = distances.argsort(1)[:, :3] + 1
    idx = torch.zeros_like(expected)
    assert knn_pytorch.knn(ref, query, idx) == 1
    assert_equal(idx, expected)
    idx.zero_()
    knn_ext.knn_wrapper(ref[1], 50, query[1], 9, idx[1], 3)
    assert_equal(idx[1], expected[1])
    with pytest.raises(ValueError, match="the 2 points of ref"):
        knn_pytorch.knn(ref[..., :2], query, idx)


@pytest.mark.sanitizer
@pytest.mark.parametrize(("n", "nsample"), [(0, 3), (1, 1), (70, 5), (700, 40)])
def test_cylinder_query(backend, n, nsample):
    # Quarters and signed permutations keep the arithmetic exact.
    xyz, new_xyz = (torch.randint(-4, 5, (2, size, 3)) / 4 for size in (n, 30))
    rot = torch.eye(3)[torch.rand(2, 30, 3).argsort()] * (torch.randint(2, (2, 30, 1, 3)) * 2 - 1)
    xyz[:, 3::9] = torch.nan
    along, u, v = ((xyz[:, None] - new_xyz[:, :, None]) @ rot).unbind(3)
    inside = (along > -0.25) & (along < 0.75) & (u * u + v * v < 0.25)
    expected = torch.zeros(60, nsample, dtype=torch.int32)
    for row, flags in zip(expected, inside.flatten(0, 1), strict=True):
        if len(found := flags.nonzero()[:nsample, 0]):
            row[:], row[: len(found)] = found[0], found
    tensors = (x.to(backend) for x in (new_xyz, xyz, rot.flatten(2)))
    assert_equal(_ext.cylinder_query(*tensors, 0.5, -0.25, 0.75, nsample).flatten(0, 1), expected)


def test_cylinder_query_names_a_bad_argument(device):
    xyz, rot = line(0, device=device), torch.ones(1, 1, 9, device=device)
    with pytest.raises(ValueError, match="rot must have shape"):
        _ext.cylinder_query(xyz, xyz, rot[..., :4], 1, 0, 1, 2)
    with pytest.raises(ValueError, match="hmin must"):
        _ext.cylinder_query(xyz, xyz, rot, 1, 2, 1, 2)


def test_both_dilated_ball_queries(device):
    xyz, query = line(0, 0.5, 1.5, 1.75, 3, device=device), line(0, 9, device=device)
    idx, counts = torch.zeros(1, 2, 5, device=device).int(), torch.ones(1, 2, device=device).int()
    pointnet2_batch_cuda.ball_query_dilated_wrapper(1, 5, 2, 2.0, 1.0, 5, query, xyz, idx)
    assert idx.tolist() == [[[0, 2, 3, 0, 0], [0] * 5]]
    pointnet2_batch_cuda.ball_query_dilated_wrapper(1, 5, 2, 1.0, 2.0, 5, query, xyz, counts, idx)
    assert idx.tolist() == [[[2, 3, 2, 3, 2], [0] * 5]] and counts.tolist() == [[2, 0]]
