import functools

import numpy as np
import pytest
import torch

from tests.compat.references import tie_order
from tests.support import REALS, assert_equal, golden, raises_fault
from torch_pcops import FurthestPointSampleFunction, furthest_point_sample
from torch_pcops.compat._shared.pointnet2 import _furthest_point_sample_with_dist

NAN, INF = float("nan"), float("inf")


def on_a_line(*xs, device="cpu"):
    return torch.nn.functional.pad(torch.tensor(xs, device=device).float().view(1, -1, 1), (0, 2))


def plain_loop(cloud, num_samples, starts=(0,)):
    """The definition, for one cloud. Each float32 FMA is an exact float64 product, then rounded."""
    cloud = cloud.numpy()
    axes = [1, 0, 2] if cloud.shape[1] == 3 else range(cloud.shape[1])
    free = np.isfinite(cloud).all(1)
    nearest = np.full(len(cloud), INF, cloud.dtype)
    samples = [i for i in starts if 0 <= i < len(cloud) and free[i]]
    for m in range(min(num_samples, free.sum())):
        if m == len(samples):
            samples.append(np.where(free, nearest, -1).argmax())
        free[samples[m]] = False
        d2 = np.zeros_like(nearest)
        with np.errstate(all="ignore"):
            for c in axes:
                delta = (cloud[:, c] - cloud[samples[m], c]).astype(np.float64)
                d2 = (delta * delta + d2).astype(cloud.dtype)
        nearest = np.fmin(nearest, d2)
    return torch.tensor(samples + [-1] * (num_samples - len(samples)))


def brute_force(points, num_samples, **options):
    """The unpruned kernel, reached through a fourth axis, with the rounding of three."""
    padded = torch.nn.functional.pad(points[..., [1, 0, 2]], (0, 1))
    return furthest_point_sample(padded, num_samples, **options)


def lattice(n, step=1.0):
    side = round(n ** (1 / 3)) + 1
    return torch.cartesian_prod(*[torch.arange(side, dtype=torch.float64) * step] * 3)[:n]


def uniform(n, *scale):
    return torch.rand(n, 3, dtype=torch.float64) * torch.tensor(scale or (1.0, 1.0, 1.0))


def with_rows(cloud, share, *values):
    rows = (torch.rand(len(cloud)) < share).nonzero()[:, 0]
    choice = torch.tensor(values, dtype=cloud.dtype)[torch.randint(len(values), rows.shape)]
    cloud[rows, torch.randint(3, rows.shape)] = choice
    return cloud


CLOUDS = {
    "uniform": uniform,
    "sorted": lambda n: (cloud := uniform(n))[cloud[:, 0].argsort()],
    "dense centre": lambda n: torch.randn(n, 3).double() * (2 * torch.randn(n, 1)).exp(),
    "lattice": lattice,
    "shuffled lattice": lambda n: lattice(n)[torch.randperm(n)],
    "rounded lattice": lambda n: lattice(n, 0.1),
    "plane": lambda n: uniform(n, 1.0, 0.0, 1.0),
    "line": lambda n: torch.arange(n).double()[:, None] * torch.tensor([0.0, 0.0, 1.0]),
    "all equal": lambda n: uniform(1).repeat(n, 1),
    "duplicates": lambda n: uniform(n // 20 + 1)[torch.randint(n // 20 + 1, (n,))],
    "outlier": lambda n: uniform(n).index_fill(0, torch.tensor(n // 2), 1e7),
    "map projection": lambda n: uniform(n, 20.0, 20.0, 2.0) + 500_000,
    "not finite": lambda n: with_rows(uniform(n), 0.3, NAN, INF, -INF),
    "mostly not finite": lambda n: with_rows(uniform(n), 0.99, NAN),
    "all NaN": lambda n: uniform(n) * NAN,
    "overflowing": lambda n: with_rows(uniform(n), 0.01, 3e38, -3e38, 1e20),
    "underflowing": lambda n: uniform(n) * 1e-22,
}


@functools.lru_cache(4)
def every_kind(n, dtype):
    return torch.stack([make(n) for make in CLOUDS.values()]).to(dtype)


def assert_same_samples(actual, expected):
    wrong = (actual.cpu() != expected.cpu()).nonzero()
    assert not len(wrong), f"first difference in each row: {dict(wrong.flip(0).tolist())}"
    assert actual.dtype == torch.int64


@pytest.mark.parametrize("case", ["fps_plain", "fps_small", "fps_large"])
def test_recorded_outputs(backend, case):
    recorded = golden("pointnet2", case, backend)
    samples = furthest_point_sample(recorded["xyz"], recorded["npoint"])
    assert_equal(samples, recorded["idx"].long())


@pytest.mark.parametrize(
    ("xs", "start", "expected"),
    [
        ((1, 0.01, 0.9, 0.6), 0, [0, 1]),
        ((1, 1, 2, 2), 0, [0, 2, 1, 3]),
        (range(11), [[0, 10]], [0, 10, 5]),
        ((5, 6, 4, 5.5), 0, [0, 1, 2]),
        ((1, 2e5, 3e5, 9e5), 0, [0, 3, 2]),
        ((1, 2), 1, [1, 0, -1, -1]),
        ((NAN, INF, 3, 4, 9), 0, [2, 4, 3, -1]),
        ((1, 2, NAN, 9), [2], [0, 3, 1, -1]),
        ((1, 2, NAN, 9), [[-1, 2, 1]], [1, 3, 0, -1]),
        ((NAN, NAN), 0, [-1, -1]),
    ],
)
def test_small_cases(backend, xs, start, expected):
    start = torch.tensor(start, device=backend) if isinstance(start, list) else start
    samples = furthest_point_sample(on_a_line(*xs, device=backend), len(expected), start=start)
    assert samples.tolist() == [expected]


@pytest.mark.parametrize("dims", [1, 2, 3, 4, 19])
@pytest.mark.parametrize(("n", "num_samples"), [(70, 75), (4500, 60)])
def test_any_dimension_follows_the_definition(backend, dims, n, num_samples):
    points = torch.stack([torch.randn(n, dims), torch.randint(9, (n, dims)) * 0.1 + 30])
    points[0, ::7, -1] = NAN
    expected = torch.stack([plain_loop(cloud, num_samples) for cloud in points])
    assert_same_samples(furthest_point_sample(points.to(backend), num_samples), expected)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize(
    ("batch", "n", "dims"), [(1, 70_001, 4), (3, 9000, 7), (2, 3000, 64), (1, 700, 514)]
)
@pytest.mark.sanitizer
def test_blocks_share_a_cloud_of_any_dimension(dtype, batch, n, dims):
    points = torch.randn(batch, n, dims, dtype=dtype)
    points[0, : n // 2, -1] = NAN
    points[1:2] = points[1:2].round()
    lengths = torch.tensor([n, n - 1, 20])[:batch]
    expected = furthest_point_sample(points, 30, lengths=lengths)
    assert_same_samples(furthest_point_sample(points.cuda(), 30, lengths=lengths.cuda()), expected)
    misaligned = torch.cat([points.new_zeros(1), points.flatten()]).cuda()[1:].view_as(points)
    assert_same_samples(furthest_point_sample(misaligned, 30, lengths=lengths.cuda()), expected)


def test_brute_force_follows_the_definition(backend):
    points = every_kind(300, torch.float32)
    expected = torch.stack([plain_loop(cloud, 100) for cloud in points])
    assert_same_samples(brute_force(points.to(backend), 100), expected)


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize(
    ("n", "num_samples"),
    [
        (1, 2),
        (33, 33),
        (257, 260),
        (700, 90),
        (1100, 1101),
        (2100, 300),
        (2100, 1500),
        (4500, 20),
        (4500, 600),
    ],
)
def test_fast_paths_equal_brute_force(backend, dtype, n, num_samples):
    points = every_kind(n, dtype).to(backend)
    expected = brute_force(points, num_samples)
    assert_same_samples(furthest_point_sample(points, num_samples), expected)


@pytest.mark.parametrize("dtype", REALS)
def test_one_large_cloud_equals_brute_force(backend, dtype):
    n, num_samples = (150_001, 1500) if backend.type == "cuda" else (9001, 150)
    points = every_kind(n, dtype).to(backend)
    samples = torch.cat([furthest_point_sample(cloud[None], num_samples) for cloud in points])
    assert_same_samples(samples, brute_force(points, num_samples))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize(
    ("copies", "n", "num_samples"), [(1, 9001, 9005), (2, 50_001, 700), (5, 40_003, 400)]
)
def test_batches_that_share_the_gpu(dtype, copies, n, num_samples):
    points = every_kind(n, dtype).cuda().repeat(copies, 1, 1)
    start = torch.randint(n, (len(points),), device="cuda")
    expected = brute_force(points, num_samples, start=start)
    assert_same_samples(furthest_point_sample(points, num_samples, start=start), expected)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize(
    ("batch", "n", "dims", "num_samples"),
    [
        *[(3, 250 << octave, 3, 40) for octave in range(5)],
        (3, 4200, 3, 3),
        (3, 300, 4, 9),
        (3, 8200, 3, 27),
        (1, 70_000, 3, 5),
        (1, 70_000, 3, 35),
        (20, 70_000, 3, 35),
        (67, 4200, 3, 122),
    ],
)
@pytest.mark.sanitizer
def test_each_kernel_agrees_with_the_cpu(dtype, batch, n, dims, num_samples):
    """Small enough for compute-sanitizer. Ties, starts and short clouds reach the rare steps."""
    points = torch.randn(batch, n, dims, dtype=dtype)
    points[1:2] = (points[1:2] / 3).round()
    lengths = torch.tensor([n, n - 1, 20] + [0] * batch)[:batch]
    start = torch.tensor([[7, 2]]).repeat(batch, 1)
    expected = furthest_point_sample(points, num_samples, lengths=lengths, start=start)
    points, lengths, start = points.cuda(), lengths.cuda(), start.cuda()
    samples = furthest_point_sample(points, num_samples, lengths=lengths, start=start)
    assert_same_samples(samples, expected)


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("kind", CLOUDS)
def test_threads_that_share_a_cloud(set_threads, dtype, kind):
    points = CLOUDS[kind](33_000).to(dtype)[None]
    set_threads(1)
    expected = furthest_point_sample(points, 2000)
    set_threads(2)
    assert_same_samples(furthest_point_sample(points, 2000), expected)


@pytest.mark.parametrize("threads", [1, 3, 7, 16])
def test_any_thread_count(set_threads, threads):
    points = torch.stack([CLOUDS[kind](270_000) for kind in ("not finite", "lattice")]).float()
    lengths, start = torch.tensor([270_000, 250]), torch.tensor([[9, 4, -1], [-1, 200, 7]])
    expected = brute_force(points, 300, lengths=lengths, start=start)
    set_threads(threads)
    for b in (slice(2), slice(1)):
        samples = furthest_point_sample(points[b], 300, lengths=lengths[b], start=start[b])
        assert_same_samples(samples, expected[b])


def test_half_a_million_points(device):
    points = (torch.randn(1, 500_000, 3) * torch.tensor([30, 30, 1])).to(device)
    samples = furthest_point_sample(points, 4096)
    checked = 4096 if device.type == "cuda" else 100
    assert_same_samples(samples[:, :checked], brute_force(points, checked))
    assert samples.unique().numel() == 4096


@pytest.mark.parametrize("n", [900, 9000])
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
def test_padded_clouds_get_their_solo_result(backend, n, index_type):
    points = torch.randn(5, n, 3, device=backend)
    lengths = [5, n, 0, 1, n // 2 + 1]
    padded = torch.tensor(lengths, dtype=index_type, device=backend)
    solo = [furthest_point_sample(points[b, None, :k], 500) for b, k in enumerate(lengths)]
    assert_same_samples(furthest_point_sample(points, 500, lengths=padded), torch.cat(solo))


@pytest.mark.parametrize("dims", [3, 4])
@pytest.mark.parametrize(("n", "size"), [(50, 1), (50, 0), (400, 37), (4200, 1100)])
def test_start_sets(backend, dims, n, size):
    points = torch.randn(2, n, dims)
    points[0, ::5] = NAN
    starts = torch.stack([torch.randperm(n)[:size] for _ in points])
    starts[1, 1::3] = -1
    expected = [plain_loop(points[b], size + 20, starts[b].tolist()) for b in range(2)]
    samples = furthest_point_sample(points.to(backend), size + 20, start=starts.to(backend).int())
    assert_same_samples(samples, torch.stack(expected))


@pytest.mark.parametrize("n", [300, 20_000])
def test_a_result_can_be_continued(backend, n):
    points = every_kind(n, torch.float32).to(backend)
    whole = furthest_point_sample(points, 700)
    assert_same_samples(furthest_point_sample(points, 700, start=whole[:, :290]), whole)
    assert_same_samples(furthest_point_sample(points, 700, start=whole), whole)


@pytest.mark.parametrize(("b", "n", "num_samples"), [(0, 5, 3), (2, 0, 3), (2, 5, 0), (0, 0, 0)])
@pytest.mark.parametrize("dims", [3, 4])
def test_empty(device, b, n, num_samples, dims):
    samples = furthest_point_sample(torch.zeros(b, n, dims, device=device), num_samples)
    assert_equal(samples, torch.full((b, num_samples), -1))


def test_function_is_not_differentiable(device):
    points = torch.randn(2, 30, 3, device=device, requires_grad=True)
    samples = FurthestPointSampleFunction.apply(points, 7)
    assert not samples.requires_grad
    assert_equal(samples, furthest_point_sample(points, 7))
    assert FurthestPointSampleFunction.apply(points, 7, None, 4)[:, 0].tolist() == [4, 4]


@pytest.mark.parametrize("n", [20, 5000])
@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"start": [0, 10**6]}, "start"),
        ({"start": [-2, 0]}, "start"),
        ({"start": [[0, 1], [2**40, 3]]}, "start"),
        ({"start": [[0, 1, 2], [3, 4, 3]]}, "twice"),
        ({"start": [3, 3], "lengths": [9, 3]}, "start"),
        ({"lengths": [3, 10**6]}, "length"),
        ({"lengths": [-1, 3]}, "length"),
    ],
)
def test_bad_values_are_faults(device, n, options, match):
    points = torch.randn(2, n, 3, device=device)
    options = {name: torch.tensor(value, device=device) for name, value in options.items()}
    with raises_fault(IndexError, match):
        furthest_point_sample(points, 8, **options)


@pytest.mark.parametrize(
    ("changes", "error", "match"),
    [
        ({"points": torch.zeros(9)}, ValueError, "points must have shape"),
        ({"points": torch.zeros(1, 1, 3).expand(1, 2**30 + 1, 3)}, ValueError, r"2\^30 points"),
        ({"points": torch.zeros(2, 9, 0)}, ValueError, "points must have at least one"),
        ({"points": torch.zeros(2, 9, 3).long()}, TypeError, "points"),
        ({"num_samples": -1}, ValueError, "num_samples"),
        ({"num_samples": 2.0}, TypeError, "num_samples"),
        ({"start": 9}, IndexError, "start must be from 0 to 8, got 9"),
        ({"start": -1}, IndexError, "start must be from 0 to 8, got -1"),
        ({"start": [0, 1]}, TypeError, "start"),
        ({"start": torch.zeros(2)}, TypeError, "start"),
        ({"start": torch.arange(3)}, ValueError, "start"),
        ({"start": torch.arange(5).repeat(2, 1)}, ValueError, "start .* num_samples"),
        ({"lengths": torch.arange(3)}, ValueError, "lengths"),
    ],
)
def test_bad_arguments(changes, error, match):
    with pytest.raises(error, match=match):
        furthest_point_sample(**{"points": torch.zeros(2, 9, 3), "num_samples": 4, **changes})


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("n", [1, 37, 1100])
@pytest.mark.sanitizer
def test_sampling_by_a_matrix(backend, dtype, n):
    dist = torch.randint(-3, 400, (2, n, n)).to(dtype)
    dist[:, ::3, 1::4] = NAN
    nearest, expected = torch.full((2, n), INF, dtype=dtype), [torch.zeros(2, dtype=torch.int64)]
    order = tie_order(dist.shape[1], 1024)
    for _ in range(49):
        nearest = nearest.fmin(dist[[0, 1], expected[-1]])
        expected.append(order[nearest[:, order].argmax(1)])
    samples = _furthest_point_sample_with_dist(dist.to(backend), 50)
    assert_same_samples(samples, torch.stack(expected, 1))
    empty = _furthest_point_sample_with_dist(dist[:, :0, :0].to(backend), 2)
    assert empty.tolist() == [[-1, -1]] * 2


@pytest.mark.cuda
@pytest.mark.huge
def test_ten_million_points():
    points = torch.randn(1, 10_000_000, 3, device="cuda")
    samples = furthest_point_sample(points, 100_000)
    assert_same_samples(samples[:, :100], brute_force(points, 100))
    assert samples.unique().numel() == 100_000
    resumed = furthest_point_sample(points, 100_000, start=samples[:, :77_777])
    assert_same_samples(resumed, samples)


@pytest.mark.cuda
@pytest.mark.huge
def test_past_two_to_the_31_elements():
    points = torch.rand(720, 1_000_000, 3, device="cuda")
    samples = furthest_point_sample(points, 64)
    assert_same_samples(samples[-2:], brute_force(points[-2:], 64))
