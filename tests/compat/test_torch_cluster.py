"""torch_cluster and simple-knn."""

import math

import pytest
import torch

from tests.compat.test_pointops import each_recorded, recorded
from tests.support import FLOATS, assert_equal
from torch_pcops import furthest_point_sample
from torch_pcops.compat import torch_cluster
from torch_pcops.compat.simple_knn._C import distCUDA2


@each_recorded("cluster_")
@pytest.mark.sanitizer
def test_recorded_outputs(device, case):
    r = recorded(case, device)
    name = case.removeprefix("cluster_")
    name = name if name.endswith("graph") else name.split("_")[0].replace("grid", "grid_cluster")
    expected = r.pop({"fps": "idx", "grid_cluster": "cluster"}.get(name, "edges"))
    if case == "cluster_fps_far":
        # The original takes all points beyond 224 units for equally far.
        ptr = torch.searchsorted(r["batch"], torch.arange(int(r["batch"][-1]) + 2, device=device))
        expected = furthest_point_sample(r["src"], 40, ptr=ptr, sample_ptr=ptr // 2)
    assert_equal(getattr(torch_cluster, name)(**r), expected)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("dims", [1, 2, 3, 5])
def test_sampling_in_any_type_and_dimension(device, dtype, dims):
    points = torch.randint(-100, 100, (250, dims), device=device).to(dtype)
    points[:, 0] = torch.randperm(250) - 125
    ptr = torch.tensor([0, 200, 200, 250], device=device)
    sample_ptr = torch.tensor([0, 100, 100, 113], device=device)
    expected = furthest_point_sample(points, 113, ptr=ptr, sample_ptr=sample_ptr)
    ratio = torch.tensor([0.5, 0.5, 0.25], device=device)
    for given in ptr, ptr.tolist():
        assert_equal(torch_cluster.fps(points.squeeze(1), None, ratio, False, ptr=given), expected)


def test_random_starts_lie_in_their_clouds(device):
    points, batch = torch.randn(900, 3, device=device), torch.arange(900, device=device) // 300
    runs = torch.stack([torch_cluster.fps(points, batch, 0.01).view(3, 3) for _ in range(8)])
    assert (batch[runs] == torch.arange(3, device=device)[:, None]).all()
    assert len(runs[:, 0, 0].unique()) > 4
    ptr = torch.arange(4, device=device) * 300
    assert_equal(runs[0], furthest_point_sample(points, 3, ptr=ptr, start=runs[0, :, 0]))


@pytest.mark.parametrize("most", [0, 3, 40, 10**9])
@pytest.mark.parametrize("loop", [False, True])
@pytest.mark.parametrize("dims", [2, 3, 5])
def test_radius_graph(backend, most, loop, dims):
    x, batch = torch.randint(4, (150, dims)).float(), torch.tensor([0] * 100 + [2] * 50)
    near = ((x[:, None] - x).square().sum(2) < 9) & (batch[:, None] == batch)
    near &= loop | ~torch.eye(150, dtype=torch.bool)
    expected = (near & (near.cumsum(1) <= most)).nonzero().T
    inputs = x.to(backend), 3, batch.to(backend), loop, most
    assert_equal(torch_cluster.radius_graph(*inputs), expected.flip(0))
    assert_equal(torch_cluster.radius_graph(*inputs, "target_to_source", batch_size=5), expected)


def test_cosine_neighbours(device):
    x, y = torch.randn(50, 4, device=device), torch.randn(7, 4, device=device)
    expected = torch.cosine_similarity(y[:, None], x, dim=2).topk(3)[1]
    assert_equal(torch_cluster.knn(x, y, 3, cosine=True)[1].view(7, 3), expected)


def test_nearest(device):
    x, y = torch.tensor([[0.0, 4, 9, 1], [5, 0, 0, 8]], device=device)
    batch = torch.tensor([0, 0, 1, 1], device=device)
    assert torch_cluster.nearest(x, y).tolist() == [1, 0, 3, 1]
    assert torch_cluster.nearest(x, y, batch, batch).tolist() == [1, 0, 3, 2]
    assert torch_cluster.nearest(x, y, None, batch).tolist() == [1, 0, 0, 1]


def test_no_points(device):
    none, some = torch.zeros(0, 3, device=device), torch.zeros(2, 3, device=device)
    batch = none[:, 0].long()
    for edges in (
        torch_cluster.knn(none, some, 2),
        torch_cluster.radius(some, none, 1.0),
        torch_cluster.knn_graph(none, 2, batch),
    ):
        assert_equal(edges, torch.zeros(2, 0, dtype=torch.int64))
    assert_equal(torch_cluster.fps(none, batch), batch)
    assert_equal(torch_cluster.grid_cluster(none, some[0] + 1), batch)


def test_edges_are_not_traced(monkeypatch):
    monkeypatch.setattr(torch.jit, "is_tracing", lambda: True)
    with pytest.raises(NotImplementedError, match="cannot be traced"):
        torch_cluster.radius_graph(torch.rand(9, 3), 0.5)


def test_pyg_sees_that_batch_size_is_taken():
    assert "batch_size" in torch_cluster.knn.__doc__


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda x, b: torch_cluster.knn_graph(x, 2, b.flip(0)), ValueError, "batch.* sorted"),
        (lambda x, b: torch_cluster.fps(x, b - 1), ValueError, "batch.* negative"),
        (lambda x, b: torch_cluster.knn(x, x[:3], 2, b, b), ValueError, "batch_y"),
        (lambda x, b: torch_cluster.knn_graph(x, 2, b, batch_size=1), ValueError, "batch_size"),
        (lambda x, b: torch_cluster.knn_graph(x, 2, b.float()), TypeError, "batch"),
        (lambda x, b: torch_cluster.knn_graph(x, 2, flow="up"), ValueError, "flow"),
        (lambda x, b: torch_cluster.knn(x, x[:, :2], 2), ValueError, "width"),
        (lambda x, b: torch_cluster.radius(x, x, math.nan), ValueError, "r must"),
        (lambda x, b: torch_cluster.fps(x, b, -0.5), ValueError, "ratio"),
        (lambda x, b: torch_cluster.fps(x, b, x[0]), ValueError, "ratio"),
        (lambda x, b: torch_cluster.fps(x, ptr=[0, 3]), ValueError, "ptr"),
        (lambda x, b: torch_cluster.nearest(x, x, b), ValueError, "every cloud"),
        (lambda x, b: torch_cluster.grid_cluster(x, x[0, :2]), ValueError, "size"),
        (lambda x, b: torch_cluster.random_walk(b, b, b, 1), NotImplementedError, "random_walk"),
    ],
)
def test_bad_arguments(call, error, match):
    with pytest.raises(error, match=match):
        call(torch.randn(4, 3), torch.tensor([0, 0, 1, 1]))


@each_recorded("simple_knn")
def test_mean_distance_to_three_neighbours(device, case):
    r = recorded(case, device)
    torch.testing.assert_close(distCUDA2(r["points"]), r["mean_dist2"], rtol=3e-7, atol=0)
