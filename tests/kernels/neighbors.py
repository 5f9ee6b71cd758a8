"""The neighbour searches."""

import itertools

import torch

from tests.cases import neighbors
from tests.points import test_neighbors
from tests.support import REALS, assert_equal
from torch_pcops import (
    ball_query,
    knn,
)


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


CHECKS = {"knn": check_knn, "ball_query": check_ball_query, "loop": check_ball_query}
