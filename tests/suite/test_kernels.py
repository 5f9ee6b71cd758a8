"""Every kernel among which a family chooses, forced onto inputs where it would not be chosen."""

import itertools

import pytest
import torch

from tests.cases import neighbors
from tests.points import test_gather, test_neighbors, test_sampling
from tests.sparse import test_conv
from tests.suite.table import CASES, assert_same, evaluate, exact, make_inputs
from tests.support import FLOATS, REALS, assert_equal, run_python
from torch_pcops import (
    ball_query,
    furthest_point_sample,
    gather_points,
    group_points,
    interpolate_points,
    knn,
)
from torch_pcops._core import kernels
from torch_pcops.compat import group_points_ext


def check_sampling(device):
    sizes = [(1, 3), (45, 50), (700, 150), (33_000, 20)]
    for dtype, kind, (n, samples) in itertools.product(REALS, ("lattice", "not finite"), sizes):
        cloud = test_sampling.CLOUDS[kind](n).to(dtype)
        found = furthest_point_sample(cloud[None].to(device), samples)
        assert_equal(found[0], test_sampling.plain_loop(cloud, samples))


def searches(device, dims):
    """Ragged clouds with ties and missing points, on `device`, and their exact distances."""
    for dtype, dim, (m, n) in itertools.product(REALS, dims, [(1, 1), (70, 20), (45, 1300)]):
        query, points = (test_neighbors.steps(2, size, dim).to(dtype) for size in (m, n))
        query[0, 5::9], points[0, 3::7] = torch.nan, torch.inf
        lengths = {"query_lengths": torch.tensor([m, m // 2]), "lengths": torch.tensor([n, n - 1])}
        options = {name: value.to(device) for name, value in lengths.items()}
        distances = neighbors.distances(query, points, **lengths)
        yield (query.to(device), points.to(device)), options, distances


def check_knn(device):
    for clouds, options, distances in searches(device, (2, 3, 5)):
        for k in (1, 3, 7, 16, 40):
            assert_equal(knn(*clouds, k, **options), neighbors.lowest(*distances, k))


def check_ball_query(device):
    for clouds, options, (dist2, allowed) in searches(device, (3,)):
        for radius, k in [(3, 5), (9, 30), (200, 64)]:
            inside = neighbors.lowest(torch.zeros_like(dist2), allowed & (dist2 < radius**2), k)
            assert_equal(ball_query(*clouds, radius, k, **options), inside[1])


def check_gather(device):
    ops = gather_points, group_points, interpolate_points
    shapes = [(1, 1, 1, 1, 1), (3, 2, 70, 129, 2), (2, 19, 301, 700, 3), (2, 5, 20011, 40, 7)]
    for op, dtype, (b, c, n, m, k) in itertools.product(ops, FLOATS, shapes):
        inputs = test_gather.arguments(op, torch.randint(-1, n, (b, m, k)), c, n, device, dtype)
        test_gather.assert_matches_reference(op, inputs)


def check_gather_backward(device):
    check_gather(device)
    for b, c, n, m, k in [(2, 3, 50, 40, 4), (1, 9, 5000, 30, 1)]:  # onto what a buffer holds
        idx, grad = torch.randint(n, (b, m, k)), torch.randint(-4, 5, (b, c, m, k)).float()
        sums = torch.ones(b, c, n, device=device)
        group_points_ext.backward(b, c, n, m, k, grad.to(device), idx.to(device), sums)
        targets = idx.view(b, 1, -1).expand(b, c, -1)
        assert_equal(sums, torch.ones(b, c, n).scatter_add(2, targets, grad.flatten(2)))


def check_convolution(device):
    for mode, channels in itertools.product(test_conv.MODES, [(5, 8), (32, 32), (72, 136)]):
        with test_conv.computing_in(mode) as dtype:
            kernel_map = test_conv.random_map(5, 209, 200, device)
            test_conv.check_exactly(kernel_map, *channels, dtype, fused=True)


def check_photometric(device):
    for case in (case for case in CASES if case.name.startswith("photometric")):
        inputs = make_inputs(case, 20, device, grad=True)
        assert_same(case, evaluate(case.function, inputs), evaluate(case.reference, exact(inputs)))


CHECKS = {
    "ball_query": check_ball_query,
    "gather": check_gather,
    "gather_backward": check_gather_backward,
    "interpolate": check_gather,
    "knn": check_knn,
    "loop": check_ball_query,
    "photometric": check_photometric,
    "sampling": check_sampling,
    "sparse_conv": check_convolution,
    "weight_grad": check_convolution,
}


@pytest.mark.sanitizer
@pytest.mark.parametrize("family", sorted({name.split(".")[1] for name in kernels.NAMES}))
def test_each_kernel_runs_and_is_right(backend, set_threads, family):
    names = [name for name in kernels.NAMES if name.startswith(f"{backend.type}.{family}.")]
    if not names:
        pytest.skip(f"{backend.type} has no choice to make")
    set_threads(2)
    for name in names:
        with kernels.forced(name), kernels.recorded() as ran:
            CHECKS[family](backend)
        assert name in ran


def test_a_kernel_that_cannot_serve_a_call_leaves_it_to_the_usual_one():
    with kernels.forced("cpu.sampling.tree"), kernels.recorded() as ran:
        furthest_point_sample(torch.rand(1, 9, 5), 2)
        furthest_point_sample(torch.rand(1, 9, 3), 2)
    with kernels.recorded() as afterwards:
        furthest_point_sample(torch.rand(1, 9, 3), 2)
    assert ran + afterwards == [f"cpu.sampling.{x}" for x in ("streamed", "tree", "streamed")]


def test_an_unknown_kernel_is_refused():
    with pytest.raises(ValueError, match=r"cpu\.sampling\.tree.*nope"), kernels.forced("nope"):
        pass


@pytest.mark.slow
def test_the_environment_forces_and_prints():
    code = "import torch, torch_pcops; torch_pcops.furthest_point_sample(torch.rand(1, 9, 3), 2)"
    finished = run_python("-c", code, PCOPS_KERNELS="cpu.sampling.tree", PCOPS_PRINT_KERNELS="1")
    assert finished.returncode == 0 and "torch_pcops: cpu.sampling.tree\n" in finished.stderr
