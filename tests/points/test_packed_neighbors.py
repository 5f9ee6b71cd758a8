"""The neighbour searches on clouds that lie end to end."""

import itertools
import math
from functools import partial

import pytest
import torch

from tests.points.test_neighbors import spoiled, steps, with_gaps
from tests.support import REALS, assert_equal, assert_rounded, raises_fault
from torch_pcops import ball_query, chamfer_distance, knn, nearest_neighbor

# The sizes of the clouds of queries, and of points. They straddle leaves, groups and tiles.
BATCHES = {
    "tiny": ([0, 1, 3, 0, 31, 2, 0], [2, 0, 33, 0, 1, 32, 0]),
    "mixed": ([70, 0, 1025, 5, 33, 200], [1024, 9, 600, 4500, 0, 1025]),
    "skewed": ([2] * 40 + [300] + [0, 1] * 20, [0, 3] * 20 + [33_000] + [1] * 40),
}


def ptr_of(sizes, device="cpu", dtype=torch.int64):
    return torch.tensor([0, *itertools.accumulate(sizes)], dtype=dtype, device=device)


def alone(search, query, points, sizes):
    """What `search` gives each pair on the CPU, as a batch of one, with its indices made rows."""
    results = []
    pairs = query.split(sizes[0]), points.split(sizes[1]), ptr_of(sizes[1])
    for a, b, first in zip(*pairs, strict=False):
        *dist2, idx = (x[0] for x in search(a[None], b[None]))
        results.append((*dist2, idx.where(idx < 0, idx + first)))
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


def searches(dim):
    for k in (1, 7, 40):
        yield lambda *clouds, k=k, **sizes: knn(*clouds, k, **sizes)
    yield lambda *clouds, **sizes: [ball_query(*clouds, 3.0 * dim, 9, min_radius=1, **sizes)]


@pytest.mark.sanitizer
@pytest.mark.parametrize("dim", [2, 3, 5])
@pytest.mark.parametrize("batch", BATCHES)
def test_each_cloud_gets_its_solo_result(backend, set_threads, batch, dim):
    set_threads(2)
    sizes = BATCHES[batch]
    query, points = (spoiled(steps(sum(side), dim)).to(REALS[dim == 2]) for side in sizes)
    ptrs = {"query_ptr": ptr_of(sizes[0], backend, torch.int32), "ptr": ptr_of(sizes[1], backend)}
    for search in searches(dim):
        expected = alone(search, query, points, sizes)
        for bound in (None, max(sizes[1])):
            found = search(query.to(backend), points.to(backend), max_points=bound, **ptrs)
            assert_equal(list(found), expected)


@pytest.mark.parametrize("sizes", [[40, 0, 1100, 1, 5000], [3] * 50])
def test_clouds_on_themselves(backend, sizes):
    points = steps(sum(sizes), 3)
    moved, ptr = points.to(backend), ptr_of(sizes, backend)
    for search in searches(3):
        found = search(moved, moved, query_ptr=ptr, ptr=ptr)
        assert_equal(list(found), alone(search, points, points, (sizes, sizes)))


def test_one_array_may_be_cut_in_two_ways(device):
    points, sizes = steps(3000, 3), ([2000, 1000], [700, 2300])
    moved, ptrs = points.to(device), [ptr_of(side, device) for side in sizes]
    found = nearest_neighbor(moved, moved, query_ptr=ptrs[0], ptr=ptrs[1])
    assert_equal(list(found), alone(nearest_neighbor, points, points, sizes))


@pytest.mark.cuda
@pytest.mark.parametrize("sizes", [[1_100_000] + [0, 1, 40] * 300, [700, 30, 1, 0] * 150])
def test_large_batches(sizes):
    points, ptr = torch.rand(sum(sizes), 3), ptr_of(sizes)
    both = partial(knn, k=7), lambda *clouds, **sizes: [ball_query(*clouds, 0.02, 9, **sizes)]
    for bound, search in itertools.product((None, max(sizes)), both):
        found, expected = (
            search(x, x, query_ptr=p, ptr=p, max_points=bound)
            for x, p in ((points.cuda(), ptr.cuda()), (points, ptr))
        )
        assert all(torch.equal(a.cpu(), b) for a, b in zip(found, expected, strict=True))


@pytest.mark.parametrize("in_order", [False, True])
@pytest.mark.parametrize("batch", BATCHES)
def test_chamfer_gives_each_pair_its_solo_result(device, deterministic, batch, in_order):
    torch.use_deterministic_algorithms(in_order)
    sizes = BATCHES[batch]
    clouds = [torch.randn(sum(side), 3, device=device, requires_grad=True) for side in sizes]
    ptrs = {"a_ptr": ptr_of(sizes[0], device), "b_ptr": ptr_of(sizes[1], device)}
    found = chamfer_distance(*clouds, reduction="none", **ptrs)
    pairs = zip(clouds[0].split(sizes[0]), clouds[1].split(sizes[1]), strict=True)
    expected = torch.stack([chamfer_distance(a[None], b[None]) for a, b in pairs])
    assert_equal(found, expected)
    grads = [torch.autograd.grad(x.square().sum(), clouds) for x in (found, expected)]
    for actual, exact in zip(*grads, strict=True):
        assert_rounded(actual, exact, 33_000)


def test_without_a_ptr_the_points_are_one_cloud(device):
    a, b = (with_gaps(torch.rand(1, n, 3, device=device)) for n in (9, 40))
    assert_equal(knn(a[0], b[0], 3), tuple(x[0] for x in knn(a, b, 3)))
    assert_equal(ball_query(a[0], b[0], 0.4, 3, max_points=40), ball_query(a, b, 0.4, 3)[0])
    assert_equal(*(chamfer_distance(*x, reduction="none") for x in ((a[0], b[0]), (a, b))))


def test_a_batch_of_no_clouds(device):
    points, ptr = torch.rand(0, 3, device=device), ptr_of([], device)
    assert knn(points, points, 2, query_ptr=ptr, ptr=ptr)[1].shape == (0, 2)
    assert chamfer_distance(points, points, a_ptr=ptr, b_ptr=ptr, reduction="none").shape == (0,)


N = 3000
BAD_PTRS = [
    [1, 5, 9, N],
    [0, 5, 9, N - 1],
    [0, 5, 9, N + 1],
    [0, N, 0, N],
    [0, -(2**63), 2**63 - 1, N],
    [0, 2**32 + 1, 2**32 + 2, 2**32 + N],
]


@pytest.mark.sanitizer
@pytest.mark.parametrize("dim", [3, 4])
@pytest.mark.parametrize("bad", BAD_PTRS, ids=str)
def test_a_bad_ptr_is_an_error(device, bad, dim):
    points = torch.rand(N, dim, device=device)
    good, bad = ptr_of([5, 4, N - 9], device), torch.tensor(bad, device=device)
    for query_ptr, ptr in [(good, bad), (bad, good), (bad, bad)]:
        with raises_fault(ValueError, "knn: .*ptr must"):
            knn(points, points, 2, query_ptr=query_ptr, ptr=ptr)
    with raises_fault(ValueError, "ball_query: .*ptr must"):
        ball_query(points[:0], points, 0.1, 2, query_ptr=0 * good, ptr=bad)
    with raises_fault(ValueError, "chamfer_distance: .*ptr must"):
        chamfer_distance(points, points, a_ptr=bad, b_ptr=good)


@pytest.mark.sanitizer
@pytest.mark.parametrize("bound", [0, 10, 1000, N - 10])
def test_a_false_max_points_is_an_error(device, bound):
    points, ptr = torch.rand(N, 3, device=device), ptr_of([5, 4, N - 9], device)
    with raises_fault(ValueError, "max_points"):
        knn(points[:3], points, 2, query_ptr=ptr_of([1] * 3, device), ptr=ptr, max_points=bound)
    with raises_fault(ValueError, "max_points"):
        chamfer_distance(points, points, a_ptr=ptr, b_ptr=ptr, max_points=bound)
    with pytest.raises(ValueError, match="max_points"):
        knn(points, points, 2, max_points=bound)


def test_arguments_of_the_other_layout_are_refused():
    points, ptr, one = torch.rand(4, 3), ptr_of([4]), torch.tensor([4])
    for match, clouds, options in [
        ("query_ptr and ptr", points, {"ptr": ptr}),
        ("query_ptr and ptr", points, {"query_ptr": ptr}),
        ("lengths is for padded", points, {"lengths": one}),
        ("lengths is for padded", points, {"query_ptr": ptr, "ptr": ptr, "query_lengths": one}),
        (r"query must have shape \(M, D\)", points[None], {"query_ptr": ptr, "ptr": ptr}),
        ("max_points is for packed", points[None], {"max_points": 4}),
        (r"ptr must have shape \(B \+ 1=2\)", points, {"query_ptr": ptr, "ptr": ptr_of([1, 3])}),
        ("query_ptr must have an entry", points, {"query_ptr": ptr[:0], "ptr": ptr[:0]}),
        ("ptr must start at 0", points, {"query_ptr": ptr[:1], "ptr": ptr[:1]}),
    ]:
        with pytest.raises(ValueError, match=match):
            knn(clouds, clouds, 1, **options)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("n", [4, 5000])
@pytest.mark.parametrize("flaw", ["all NaN", "inf", "inf beside NaN"])
def test_chamfer_never_rewards_a_diverged_cloud(device, flaw, n, packed):
    a, b = (torch.rand(3, size, 3, device=device) for size in (n, 7))
    sound = chamfer_distance(a, b, reduction="none")
    if flaw == "all NaN":
        a[1, :, 2] = math.nan
    else:
        a[1, -1, :2] = torch.tensor([math.nan if "NaN" in flaw else 0, -math.inf])
    for clouds in ((a, b), (b, a)):
        leaves = [x.clone().requires_grad_() for x in clouds]
        ptrs = [ptr_of([x.shape[1]] * 3, device) if packed else None for x in leaves]
        inputs = [x.flatten(0, 1) if packed else x for x in leaves]
        distance = chamfer_distance(*inputs, a_ptr=ptrs[0], b_ptr=ptrs[1], reduction="none")
        assert distance[1].isnan()
        assert_rounded(distance[::2], sound[::2], n)
        for grad in torch.autograd.grad(distance.sum(), leaves):
            assert grad[1].isnan().all() and grad[::2].isfinite().all()


def test_chamfer_looks_for_divergence_only_within_the_lengths(device):
    a = torch.tensor([[0, math.inf], [math.nan, 0], [math.nan, 0], [2, 2]], device=device)[
        ..., None
    ]
    lengths = {"a_lengths": torch.tensor([1, 0, 1, 2]), "b_lengths": torch.tensor([1, 1, 0, 0])}
    lengths = {name: value.to(device) for name, value in lengths.items()}
    distance = chamfer_distance(a, torch.ones_like(a[:, :1]), reduction="none", **lengths)
    assert_equal(distance, torch.tensor([2, 0, math.nan, 0]))


@pytest.mark.parametrize("shape", [(2**20, 2**20, 3), (2**40, 3)])
def test_expanded_clouds_are_refused_before_they_are_copied(device, shape):
    huge = torch.zeros(3, device=device).expand(shape)
    large = huge[: 2**10] if len(shape) == 3 else huge[: 2**30]
    large = large[..., :1].expand(*large.shape[:-1], 2**10)
    with pytest.raises(ValueError, match=r"points must hold fewer than 2\^31"):
        knn(large, huge, 1)
    with pytest.raises(ValueError, match=r"a must hold fewer than 2\^31"):
        chamfer_distance(huge, large)
    with pytest.raises(ValueError, match="k must"):
        ball_query(large, large, 1.0, -1)
    with pytest.raises(ValueError, match="points must have shape"):
        nearest_neighbor(large, large[..., 1:])
