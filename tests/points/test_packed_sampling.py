"""Furthest point sampling of clouds that lie end to end."""

import itertools

import pytest
import torch

from tests.points.test_sampling import CLOUDS, NAN
from tests.support import REALS, assert_equal, raises_fault
from torch_pcops import FurthestPointSampleFunction, furthest_point_sample


def ptr_of(sizes, device="cpu"):
    return torch.tensor([0, *itertools.accumulate(sizes)], device=device)


def one_by_one(points, sizes, counts, starts=None):
    """What each cloud gets alone on the CPU, as rows of the whole."""
    rows = []
    for b, (first, n, count) in enumerate(zip(ptr_of(sizes), sizes, counts, strict=False)):
        start = 0 if starts is None else (starts[b, None] - first).clamp(min=-1)
        least = 0 if starts is None else starts.shape[1]
        cloud = points[None, first : first + n].cpu()
        row = furthest_point_sample(cloud, max(count, least), start=start)[0, :count]
        rows.append(row.where(row < 0, row + first))
    return torch.cat(rows)


def mixed_clouds(sizes, dims=3, dtype=torch.float32):
    kinds = itertools.cycle(["uniform", "lattice", "not finite", "duplicates", "dense centre"])
    points = torch.cat([CLOUDS[kind](n) for kind, n in zip(kinds, sizes, strict=False)])
    return points.repeat(1, dims // 3 + 1)[:, :dims].to(dtype)


def check_counts(device, points, sizes, counts, **options):
    division = {"ptr": ptr_of(sizes, device), "sample_ptr": ptr_of(counts, device).int()}
    samples = furthest_point_sample(points.to(device), sum(counts), **division, **options).cpu()
    parts = zip(samples.split(counts), one_by_one(points, sizes, counts).split(counts), strict=True)
    assert [b for b, (ours, alone) in enumerate(parts) if not ours.equal(alone)] == []


BATCHES = {
    "tiny": ([5, 0, 1, 40, 0], [9, 2, 1, 0, 0]),
    "every size of small": ([200, 400, 1000, 2000, 4096, 257], [50, 410, 99, 300, 200, 1]),
    "too many samples for registers": ([3000, 4096, 500], [1500, 9, 500]),
    "large beside a few": ([3, 35_000, 0, 700, 18_000, 4097], [5, 400, 2, 80, 90, 0]),
    "large beside many": ([17, 0, 300] * 20 + [40_000] + [5000] * 3, [20, 1, 9] * 20 + [300] * 4),
    "crowd": ([30, 0, 11] * 100 + [1025, 3000], [8, 0, 12] * 100 + [60, 70]),
}


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("dims", [2, 3, 8])
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.sanitizer
def test_each_cloud_gets_its_solo_result(backend, batch, dims, dtype):
    sizes, counts = BATCHES[batch]
    points = mixed_clouds(sizes, dims, dtype)
    check_counts(backend, points, sizes, counts)
    check_counts(backend, points, sizes, counts, max_points=max(sizes))


@pytest.mark.parametrize("count", [1, 3, 70])
@pytest.mark.parametrize("batch", BATCHES)
def test_one_count_for_all(device, batch, count):
    sizes, _ = BATCHES[batch]
    points = mixed_clouds(sizes)
    samples = furthest_point_sample(points.to(device), count, ptr=ptr_of(sizes, device))
    assert_equal(samples, one_by_one(points, sizes, [count] * len(sizes)).view(-1, count))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize(
    "sizes",
    [[5000] * 300, [13, 1_500_001, 20_000, 13_001], [12_345] * 140 + [400_000]],
    ids=["more than blocks", "beyond shared memory", "queued beyond shared memory"],
)
def test_large_batches_on_the_gpu(dtype, sizes):
    check_counts("cuda", torch.randn(sum(sizes), 3, dtype=dtype), sizes, [150] * len(sizes))


@pytest.mark.parametrize("threads", [2, 5, 16])
@pytest.mark.parametrize("dims", [3, 4])
def test_threads_are_dealt_by_size(set_threads, threads, dims):
    sizes, counts = [17_000, 0, 100_000, 300, 34_000], [200, 3, 300, 310, 0]
    points = mixed_clouds(sizes, dims)
    set_threads(1)
    expected = one_by_one(points, sizes, counts)
    set_threads(threads)
    samples = furthest_point_sample(points, 813, ptr=ptr_of(sizes), sample_ptr=ptr_of(counts))
    assert_equal(samples, expected)


@pytest.mark.parametrize("dims", [3, 4])
@pytest.mark.parametrize("size", [1, 4])
def test_starts_are_rows(backend, dims, size):
    sizes, counts = [50, 9000, 0, 20, 600], [30, 200, 2, 2, 0]
    points, ptr = torch.randn(sum(sizes), dims), ptr_of(sizes)
    starts = ptr[:-1, None] + torch.tensor([7, 3, 19, 0])[:size]
    starts[2] = starts[0, -1] = -1
    points[starts[1, 0]] = NAN
    options = {"start": starts, "ptr": ptr, "sample_ptr": ptr_of(counts)}
    options = {name: value.to(backend) for name, value in options.items()}
    samples = furthest_point_sample(points.to(backend), sum(counts), **options)
    assert_equal(samples, one_by_one(points, sizes, counts, starts))


def test_an_integer_start_counts_within_each_cloud(device):
    points, ptr = torch.randn(30, 3, device=device), ptr_of([10, 0, 20], device)
    samples = FurthestPointSampleFunction.apply(points, 2, None, 4, ptr)
    assert samples[:, 0].tolist() == [4, -1, 14]


def test_without_ptr_the_points_are_one_cloud(device):
    points = torch.randn(30, 3, device=device)
    assert_equal(furthest_point_sample(points, 9), furthest_point_sample(points[None], 9))


@pytest.mark.parametrize("sizes", [[], [0, 0]])
def test_no_points(device, sizes):
    samples = furthest_point_sample(torch.zeros(0, 3, device=device), 2, ptr=ptr_of(sizes, device))
    assert_equal(samples, torch.full((len(sizes), 2), -1))


@pytest.mark.parametrize("n", [20, 9000])
@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        (lambda n: {"ptr": [1, 5, n]}, ValueError, "ptr"),
        (lambda n: {"ptr": [0, n + 1, n]}, ValueError, "ptr"),
        (lambda n: {"ptr": [0, 5, n - 1]}, ValueError, "ptr"),
        (lambda n: {"sample_ptr": [0, 9, 8]}, ValueError, "ptr"),
        (lambda n: {"sample_ptr": [0, 3, 7]}, ValueError, "ptr"),
        (lambda n: {"max_points": n - 6}, ValueError, "max_points"),
        (lambda n: {"start": [5, 6]}, IndexError, "start"),
        (lambda n: {"start": [0, 4]}, IndexError, "start"),
        (lambda n: {"start": 5}, IndexError, "start"),
        (lambda n: {"ptr": None, "sample_ptr": [0, 8]}, ValueError, "sample_ptr needs ptr"),
        (lambda n: {"sample_ptr": [0, 8]}, ValueError, "sample_ptr"),
        (lambda n: {"lengths": [5, 5]}, ValueError, "lengths"),
    ],
)
def test_bad_divisions(device, n, options, error, match):
    options = {"ptr": [0, 5, n], **options(n)}
    options = {
        k: torch.tensor(v, device=device) if type(v) is list else v for k, v in options.items()
    }
    with raises_fault(error, match):
        furthest_point_sample(torch.randn(n, 3, device=device), 8, **options)
