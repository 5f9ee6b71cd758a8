import math
import random

import numpy as np
import pytest
import torch

from tests.cases import neighbors as reference
from tests.support import (
    REALS,
    assert_equal,
    assert_rounded,
    golden,
    golden_cases,
    raises_fault,
)
from torch_pcops import (
    BallQueryFunction,
    ChamferDistanceFunction,
    KnnFunction,
    NearestNeighborFunction,
    ball_query,
    chamfer_distance,
    knn,
    nearest_neighbor,
)
from torch_pcops._core import kernels
from torch_pcops._ops.neighbors import _ball_query, distance_gradients


def line(*xs, device="cpu"):
    return torch.nn.functional.pad(torch.tensor(xs, dtype=torch.float32)[None, :, None], (0, 2)).to(
        device
    )


def steps(*shape):
    """Multiples of 1/16 below 64, whose squared distances are exact in float32."""
    return torch.randint(0, 1024, shape) / 16


def spoiled(cloud):
    bad = torch.tensor([math.nan, math.inf, -math.inf])[torch.randint(0, 3, cloud.shape)]
    return cloud.where(torch.rand(cloud.shape) > 0.1, bad)


def with_gaps(cloud):
    cloud[:, 1::7, 1] = math.nan
    return cloud


def with_outlier(cloud):
    cloud[:, cloud.shape[1] // 2] = 2.0**40
    return cloud


# Each makes a (b, n, 3) cloud on which the float64 reference ranks as float32 does.
SHAPES = {
    "volume": lambda b, n: steps(b, n, 3),
    "sorted": lambda b, n: steps(b, n, 3).sort(1).values,
    "lattice": lambda b, n: steps(b, n, 3).div(8).floor(),
    "plane": lambda b, n: steps(b, n, 3) * torch.tensor([1, 0, 1]),
    "line": lambda b, n: steps(b, n, 1).expand(b, n, 3).contiguous(),
    "equal": lambda b, n: torch.full((b, n, 3), 1.5),
    "dense core": lambda b, n: (steps(b, n, 3) * torch.rand(b, n, 1) ** 4).mul(16).floor() / 16,
    "offset": lambda b, n: steps(b, n, 3) + 500_000,
    "not finite": lambda b, n: spoiled(steps(b, n, 3)),
    "outlier": lambda b, n: with_outlier(steps(b, n, 3)),
}


def moved(device, *tensors):
    return [tensor.to(device) for tensor in tensors]


def assert_searches_as_reference(device, query, points, ks, radii=(), rows=24, **lengths):
    """Searches with every query, and checks some `rows` of them by brute force."""
    picked = torch.randperm(query.shape[1])[:rows]
    dist2, allowed = reference.distances(
        query[:, picked].double(), points.double(), None, lengths.get("lengths")
    )
    if "query_lengths" in lengths:
        allowed &= (picked < lengths["query_lengths"][:, None])[..., None]
    lengths = {name: value.to(device) for name, value in lengths.items()}
    clouds = [query.to(device)] * 2 if query is points else moved(device, query, points)
    nearest = reference.lowest(dist2.to(query.dtype), allowed, max(ks))
    for k in ks:
        found = [x[:, picked] for x in knn(*clouds, k, **lengths)]
        assert_equal(found, [x[..., :k] for x in nearest])
    for inner, outer, k in radii:
        inside = allowed & (inner**2 <= dist2) & (dist2 < outer**2)
        found = ball_query(*clouds, outer, k, min_radius=inner, **lengths)
        assert_equal(found[:, picked], reference.lowest(torch.zeros_like(dist2), inside, k)[1])


BALLS = [(0, 0.5, 8), (0, 4, 16), (3, 7, 100), (0, 200, 40)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("b", "m", "n"), [(3, 70, 45), (2, 30, 700), (2, 1500, 3001), (1, 300, 33_000)]
)
def test_every_path_matches_brute_force(backend, shape, b, m, n):
    query, points = SHAPES[shape](b, m).nan_to_num(math.nan, math.inf), SHAPES[shape](b, n)
    query = query.where(query != 2.0**40, 0)
    rows = 8 if n > 10_000 else 24
    assert_searches_as_reference(backend, query, points, (1, 3, 20, 70), BALLS, rows)


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("n", [33, 1025, 4096, 4097, 17_000])
def test_ragged_cloud_on_itself(backend, dtype, n):
    points = spoiled(steps(3, n, 3)).to(dtype)
    lengths = torch.tensor([n, 5, n // 2], dtype=torch.int32)
    if n > 10_000 and backend.type == "cpu":
        points, lengths = points[1:], lengths[1:]
    assert_searches_as_reference(backend, points, points, (1, 32), BALLS[1:2], 12)
    both = {"query_lengths": lengths, "lengths": lengths}
    assert_searches_as_reference(backend, points, points, (2, 33), BALLS[2:], 12, **both)
    on_device, shared = moved(backend, points, lengths)
    assert_equal(
        knn(on_device, on_device, 4, query_lengths=shared, lengths=shared),
        knn(on_device.clone(), on_device, 4, query_lengths=shared, lengths=shared),
    )


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("dim", [1, 2, 4, 7, 33, 70])
def test_other_dimensions(backend, dtype, dim):
    query, points = (torch.randint(0, 9, (2, n, dim)).to(dtype) for n in (67, 1301))
    query[0, 3, -1] = points[1, 9, 0] = math.inf
    query[1, 5, 0] = points[0, 2, -1] = math.nan
    balls = [(0, 3 * dim**0.5, 5), (2, 3.5 * dim**0.5, 50), (0, 4 * dim**0.5, 400)]
    balls = [(inner, round(outer), k) for inner, outer, k in balls]
    lengths = {"query_lengths": torch.tensor([67, 20]), "lengths": torch.tensor([1301, 130])}
    assert_searches_as_reference(
        backend, query, points, (1, 20, 40, 300), balls, rows=67, **lengths
    )


@pytest.mark.parametrize("dim", [3, 5])
def test_k_has_no_ceiling(backend, dim):
    query, points = steps(2, 5, dim).floor(), steps(2, 17_000, dim).floor()
    balls = [(0, 20, 5000), (0, 6, 20_000)]
    assert_searches_as_reference(backend, query, points, (1500, 17_010), balls)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("shape", ["volume", "lattice", "equal", "not finite"])
def test_selection_narrows_down_to_the_index(dtype, shape):
    query, points = (SHAPES[shape](3, n).to(dtype) for n in (13, 40_000))
    lengths = torch.tensor([40_000, 200, 9000])
    with kernels.forced("cuda.knn.select", "cuda.ball_query.select"):
        balls = [(0, 9, 3), (2, 40, 8000)]
        assert_devices_agree(query, points, (1, 33, 3456, 15_000), balls, lengths=lengths)


@pytest.mark.cuda
def test_selection_takes_turns_when_its_lists_are_many():
    query, points = (steps(2, n, 3).cuda() for n in (9001, 3000))
    with kernels.forced("cuda.knn.select"):
        found = knn(query, points, 1300)
    with kernels.forced("cuda.knn.warp_walk"):
        assert all(map(torch.equal, found, knn(query, points, 1300)))


@pytest.mark.cuda
@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", REALS)
def test_warps_share_a_walk_that_prunes_nothing(dtype):
    sphere = torch.nn.functional.normalize(torch.randn(2, 140_000, 3, dtype=dtype), dim=2)
    query = torch.tensor([[0, 0, 0], [0, 1, 0], [math.nan, 0, 0]], dtype=dtype).expand(2, 3, 3)
    with kernels.forced("cuda.knn.warp_walk"):
        assert_devices_agree(
            query, sphere, (1, 20, 33, 256, 2048), [], lengths=torch.tensor([140_000, 9])
        )


@pytest.mark.cuda
@pytest.mark.parametrize("share", [0.2, 0.5, 0.9])
def test_a_tight_cluster_in_a_wide_cloud(share):
    points = torch.rand(1, 30_000, 3)
    points = torch.where(torch.rand(1, 30_000, 1) < share, 1e-3 * points, 100 * points - 50)
    assert_devices_agree(points, points, (8,), [(0, 1e-4, 8)])


def fma(a, b, c):
    """Exact for float32 operands, bar a double rounding that these seeded inputs do not meet."""
    return (a.double() * b.double() + c.double()).float()


@pytest.mark.parametrize("dim", [1, 2, 3, 9])
def test_distances_round_as_documented(backend, dim):
    query, points = torch.randn(1, 100, dim), torch.randn(1, 600, dim)
    offsets = (query[:, :, None] - points[:, None]).unbind(3)
    dist2 = torch.zeros(())
    for axis in (1, 0, 2) if dim == 3 else range(dim):
        dist2 = fma(offsets[axis], offsets[axis], dist2)
    expected = reference.lowest(dist2, torch.tensor(True), 9)
    assert_equal(knn(*moved(backend, query, points), 9), expected)


def exact_distances(query, points, query_lengths, lengths):
    """As `reference.distances` in three dimensions, rounded as the ops round float32."""
    dx, dy, dz = (query[:, :, None] - points[:, None]).unbind(3)
    usable = reference.usable(query, query_lengths), reference.usable(points, lengths)
    return fma(dz, dz, fma(dx, dx, dy * dy)), usable[0][:, :, None] & usable[1][:, None]


@pytest.mark.parametrize("seed", range(12))
def test_random_searches_match_brute_force(backend, seed):
    draw = random.Random(seed)
    b, m, n, k = (int(2 ** draw.uniform(0, top)) for top in (2, 9, 13, 7))
    shape, scale = draw.choice(list(SHAPES.values())), draw.uniform(0.01, 3)
    query, points = (shape(b, size) * scale for size in (m, n))
    points[:, ::7] = points[:, :1].clone()
    lengths = {"query_lengths": torch.randint(m // 2, m + 1, (b,))}
    lengths["lengths"] = torch.randint(n // 2, n + 1, (b,))
    dist2, allowed = exact_distances(query, points, **lengths)
    clouds = moved(backend, query, points)
    lengths = {name: value.to(backend) for name, value in lengths.items()}
    assert_equal(knn(*clouds, k, **lengths), reference.lowest(dist2, allowed, k))
    radius = torch.tensor(draw.uniform(0, 20) * scale)
    inside = reference.lowest(torch.zeros_like(dist2), allowed & (dist2 < radius * radius), k)
    assert_equal(ball_query(*clouds, radius.item(), k, **lengths), inside[1])


def assert_devices_agree(query, points, ks, balls, **lengths):
    """On every query. The tests above hold the CPU to brute force."""
    on_gpu = [query.cuda()] * 2 if query is points else moved("cuda", query, points)
    gpu_lengths = {name: value.cuda() for name, value in lengths.items()}
    nearest = moved("cuda", *knn(query, points, max(ks), **lengths))
    for k in ks:
        assert_equal(knn(*on_gpu, k, **gpu_lengths), [x[..., :k] for x in nearest])
    for inner, outer, k in balls:
        assert_equal(
            ball_query(*on_gpu, outer, k, min_radius=inner, **gpu_lengths),
            ball_query(query, points, outer, k, min_radius=inner, **lengths).cuda(),
        )


# The GPU gives each query a thread only if there are many: these read in order, and walk the tree.
@pytest.mark.cuda
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("b", "m", "n"), [(25, 1001, 333), (3, 34_001, 5000)])
def test_many_queries(shape, b, m, n):
    query, points = SHAPES[shape](b, m), SHAPES[shape](b, n)
    lengths = {
        "query_lengths": m - 45 * torch.arange(b) % m,
        "lengths": n // torch.arange(1, b + 1),
    }
    balls = [(0, 0.5, 8), (3, 7, 20), (0, 200, 40)]
    assert_devices_agree(query, points, (1, 2, 4, 7, 13), balls, **lengths)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize(("b", "n"), [(40, 1000), (90, 5000), (2, 40_000), (1, 1_100_000)])
def test_large_batches(dtype, b, n):
    points = torch.randn(b, n, 3, dtype=dtype) * torch.rand(b, n, 1, dtype=dtype)
    query = points.flip(1) + 0.01
    assert_devices_agree(query, points, (1, 10), [(0, n**-0.4, 6)])
    matches = ChamferDistanceFunction.apply(query.cuda(), points.cuda())[:3]
    expected = ChamferDistanceFunction.apply(query, points)[:3]
    assert_equal(matches[1:], expected[1:])
    assert_rounded(matches[0], expected[0], n)


@pytest.mark.cuda
@pytest.mark.sanitizer
def test_gpu_kernels_in_brief(deterministic):
    """Reaches every kernel with little work, for compute-sanitizer."""
    query, points = spoiled(steps(1, 60_000, 3)), spoiled(steps(1, 1100, 3))
    assert_devices_agree(query, points, (1,), [(0, 1, 33)])
    assert_devices_agree(query[:, :12_000], points[:, :34], (3, 4, 8, 9), [])
    assert_devices_agree(query[:, :24_000], points[:, :34], (1,), [(0, 9, 9), (0, 9, 20)])
    for dtype in REALS:
        few, many = query[:, :4].to(dtype), query[:, :9000].to(dtype)
        assert_devices_agree(few, many, (1, 5, 40, 2300), [(0, 8, 50), (0, 9, 5000)])
        for dim, ks in [(4, (3, 230)), (5, (40,))]:
            assert_devices_agree(*(steps(1, n, dim).to(dtype) for n in (2, 700)), ks, [])
    for n, in_order in [(100, False), (5000, True)]:
        torch.use_deterministic_algorithms(in_order)
        results = []
        for device in ("cuda", "cpu"):
            clouds = [with_gaps(x[:, :n].nan_to_num(0, 0, 0)) for x in (query, points)]
            clouds = [x.to(device).requires_grad_() for x in clouds]
            distance = chamfer_distance(*clouds)
            results.append((distance, *torch.autograd.grad(distance, clouds)))
        for found, expected in zip(*results, strict=True):
            assert_rounded(found, expected, n)


@pytest.mark.parametrize("case", golden_cases("pointnet2", "ball_"))
def test_recorded_balls(backend, case):
    recorded = golden("pointnet2", case, backend)
    idx = ball_query(recorded["new_xyz"], recorded["xyz"], recorded["radius"], recorded["nsample"])
    assert_equal(idx.where(idx >= 0, idx[..., :1].clamp(min=0)).int(), recorded["idx"])


@pytest.mark.parametrize("case", golden_cases("pointnet2", "three_nn_"))
def test_recorded_three_nearest(backend, case):
    recorded = golden("pointnet2", case, backend)
    dist2, idx = knn(recorded["unknown"], recorded["known"], 3)
    assert_equal((dist2, idx.clamp(min=0).int()), (recorded["dist2"], recorded["idx"]))


@pytest.mark.parametrize("case", golden_cases("stereo", "nn_"))
def test_recorded_nearest(backend, case):
    recorded = golden("stereo", case, backend)
    dist2, idx = nearest_neighbor(recorded["in0"][None], recorded["in1"][None])
    assert_equal(idx.where(dist2 < 1e9, -1)[0], recorded["out"])


def test_two_hundred_neighbours_come_in_order(device):
    idx = knn(line(-1, device=device), line(*range(300), device=device), 200)[1]
    assert idx.flatten().tolist() == list(range(200))


def test_ball_is_padded_and_open_at_its_radius(device):
    query, points = line(0, device=device), line(0, 0.05, 9, 0.1, device=device)
    assert ball_query(query, points, 0.1, 4).tolist() == [[[0, 1, -1, -1]]]
    assert ball_query(query, points, math.inf, 2, min_radius=0.1).tolist() == [[[2, 3]]]
    assert ball_query(query, points, np.float32(0), 1).tolist() == [[[-1]]]


@pytest.mark.parametrize("n", [10, 20_000])
def test_ball_can_keep_the_point_at_its_centre(backend, n):
    points = line(*range(n), device=backend)
    for inner, outer, expected in [(1.5, 2.5, [n - 5, n - 3, n - 1]), (0.0, 0.0, [n - 3, -1, -1])]:
        idx = _ball_query(points[:, -3:-2], points, outer, 3, inner, None, None, True)
        assert idx.flatten().tolist() == expected


@pytest.mark.parametrize("dim", [3, 4])
@pytest.mark.parametrize("n", [2, 600, 20_000])
@pytest.mark.parametrize("far", [4e4, 3e38])
def test_no_distance_is_too_far(backend, dim, n, far):
    points = torch.full((1, n, dim), far, device=backend)
    points[0, 0, 1] = math.inf
    for k in (1, 2, 40):
        idx = knn(-points[:, 1:2], points, k)[1]
        assert idx.flatten().tolist() == [i if i < n else -1 for i in range(1, k + 1)]


def test_padded_cloud_gets_its_solo_result(device):
    query, points = moved(device, torch.rand(2, 900, 3), torch.rand(2, 900, 3))
    lengths = torch.tensor([5, 900], device=device)
    both = {"query_lengths": lengths, "lengths": lengths}
    batched = *knn(query, points, 8, **both), ball_query(query, points, 0.5, 8, **both)
    distance = chamfer_distance(
        query, points, a_lengths=lengths, b_lengths=lengths, reduction="none"
    )
    for b, n in enumerate((5, 900)):
        solo = query[b, None, :n], points[b, None, :n]
        assert_equal([x[b, None, :n] for x in batched], [*knn(*solo, 8), ball_query(*solo, 0.5, 8)])
        assert_equal(distance[b], chamfer_distance(*solo))


@pytest.mark.parametrize("dim", [3, 6])
@pytest.mark.parametrize(
    ("b", "m", "n", "k"), [(2, 3, 0, 5), (2, 0, 3, 2), (0, 3, 3, 2), (2, 3, 3, 0)]
)
def test_empty_inputs(device, dim, b, m, n, k):
    clouds = [torch.rand(b, size, dim, device=device, requires_grad=True) for size in (m, n)]
    dist2, idx = knn(*clouds, k)
    assert_equal((dist2, idx), (torch.full((b, m, k), math.inf), torch.full((b, m, k), -1)))
    assert_equal(ball_query(*clouds, 1, k), idx)
    assert_equal(torch.autograd.grad(dist2.sum(), clouds), [torch.zeros_like(x) for x in clouds])
    if k:
        assert_equal(chamfer_distance(*clouds, reduction="none"), torch.zeros(b))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_chamfer_skips_unusable_points_and_empty_sides(device, reduction):
    clouds = [with_gaps(torch.randn(3, n, 3, dtype=torch.float64)) for n in (5000, 70)]
    lengths = torch.tensor([5000, 0, 17]), torch.tensor([60, 70, 1])

    def differentiate(function, a, b, a_lengths, b_lengths):
        a, b = a.requires_grad_(), b.requires_grad_()
        distance = function(a, b, a_lengths=a_lengths, b_lengths=b_lengths, reduction=reduction)
        return distance, *torch.autograd.grad(distance.square().sum(), (a, b))

    found = differentiate(chamfer_distance, *moved(device, *clouds, *lengths))
    expected = differentiate(reference.chamfer_distance, *clouds, *lengths)
    for actual, exact in zip(found, expected, strict=True):
        assert_rounded(actual, exact, 5000)


def test_missing_neighbours_have_no_gradient(device):
    query = line(0, math.nan, device=device).requires_grad_()
    points = line(math.inf, 2, device=device).requires_grad_()
    dist2 = knn(query, points, 3)[0]
    grads = torch.autograd.grad(dist2, (query, points), 2 * dist2, create_graph=True)
    assert_equal(grads, (line(-32, 0), line(0, 32)))
    assert_equal(torch.autograd.grad(grads[1].sum(), points)[0][..., 0], torch.tensor([[0.0, 48]]))


def test_crowded_gradient_repeats_in_deterministic_mode(device, deterministic):
    query = torch.randn(1, 100_000, 3, device=device)
    points = line(0, 100, device=device).requires_grad_()
    dist2 = nearest_neighbor(query, points)[0]
    upstream = torch.randn_like(dist2)
    grads = [torch.autograd.grad(dist2, points, upstream, retain_graph=True)[0] for _ in range(20)]
    assert_equal(grads, [grads[0]] * 20)
    assert_rounded(grads[0][:, 0], (-2 * upstream[..., None] * query.double()).sum(1), 100_000)


def test_functions_apply_as_the_ops(device, deterministic):
    a, b = (torch.rand(2, n, 3, device=device, requires_grad=True) for n in (9, 20))
    assert_equal(BallQueryFunction.apply(a, b, 0.5, 4), ball_query(a, b, 0.5, 4))
    for applied, called in [
        (KnnFunction.apply(a, b, 2), knn(a, b, 2)[0]),
        (NearestNeighborFunction.apply(a, b), nearest_neighbor(a, b)[0]),
        (ChamferDistanceFunction.apply(a, b), chamfer_distance(a, b, reduction="none")),
    ]:
        assert_equal(applied[0], called)
        assert not applied[1].requires_grad
        assert_equal(*(torch.autograd.grad(x.sum(), a) for x in (applied[0], called)))


@pytest.mark.parametrize("n", [4, 600, 20_000])
@pytest.mark.parametrize("name", ["query_lengths", "lengths"])
def test_length_out_of_range(device, name, n):
    points = torch.rand(1, n, 3, device=device)
    for bad in (-1, n + 1):
        lengths = {name: torch.tensor([bad], device=device)}
        with raises_fault(IndexError, "knn: lengths"):
            knn(points, points, 2, **lengths)
        with raises_fault(IndexError, "ball_query: lengths"):
            ball_query(points, points, 0.01, 2, **lengths)


def test_gradient_refuses_an_index_out_of_range(device):
    points, grad = line(0, 1, device=device), torch.ones(1, device=device)
    with raises_fault(IndexError, "out of range"):
        distance_gradients(
            points, points, torch.full((1, 2, 1), 2, device=device), grad, (True, True)
        )


def test_bad_arguments():
    points = torch.rand(1, 4, 3)
    for error, match, call in [
        (ValueError, "k must", lambda: knn(points, points, -1)),
        (TypeError, "points", lambda: knn(points, points.double(), 1)),
        (ValueError, "points", lambda: nearest_neighbor(points, points[..., :2])),
        (ValueError, "coordinates", lambda: knn(points[..., :0], points[..., :0], 1)),
        (ValueError, "radius", lambda: ball_query(points, points, math.nan, 1)),
        (TypeError, "radius", lambda: ball_query(points, points, "1", 1)),
        (ValueError, "min_radius", lambda: ball_query(points, points, 1, 1, min_radius=2)),
        (ValueError, "reduction", lambda: chamfer_distance(points, points, reduction="max")),
    ]:
        with pytest.raises(error, match=match):
            call()


@pytest.mark.cuda
@pytest.mark.huge
def test_outputs_past_two_to_the_31():
    query, points = steps(1, 2**21 + 3, 3), steps(1, 300, 3)
    on_gpu = moved("cuda", query, points)
    assert_equal(ball_query(*on_gpu, 30, 1024)[:, -9:], ball_query(query[:, -9:], points, 30, 1024))
    assert_equal([x[:, -9:] for x in knn(*on_gpu, 1024)], knn(query[:, -9:], points, 1024))


@pytest.mark.cuda
@pytest.mark.huge
def test_cloud_with_more_boxes_than_one_tree_holds():
    points = torch.randint(0, 1024, (1, 2**25 + 2**21, 3), device="cuda").float()
    balls = ball_query(points, points, 7, 64)[0, -4:].clone()
    nearest = knn(points, points, 3)[1][0, -4:]
    for query, ball, found in zip(points[0, -4:], balls, nearest, strict=True):
        dist2 = (points[0] - query).square().sum(1)
        inside = (dist2 < 49).nonzero()[:64, 0]
        assert_equal(ball, torch.nn.functional.pad(inside, (0, 64 - len(inside)), value=-1))
        assert_equal(found, dist2.sort(stable=True).indices[:3])
