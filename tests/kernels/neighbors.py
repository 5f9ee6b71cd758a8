"""The neighbour searches."""

import itertools
from functools import partial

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


def packed(clouds, options):
    """The valid rows of padded `clouds` end to end, and their two `ptr`."""
    rows, ptrs = [], {}
    for cloud, prefix in zip(clouds, ("query_", ""), strict=True):
        lengths = options[f"{prefix}lengths"]
        rows.append(torch.arange(cloud.shape[1], device=cloud.device) < lengths[:, None])
        ptrs[f"{prefix}ptr"] = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    return [cloud[valid] for cloud, valid in zip(clouds, rows, strict=True)], ptrs, rows[0].cpu()


def assert_both_layouts(search, clouds, options, expected):
    assert_equal(search(*clouds, **options), expected)
    flat, ptrs, valid = packed(clouds, options)
    *dist2, idx = expected
    idx = idx.where(idx < 0, idx + ptrs["ptr"][:-1, None, None].cpu())
    assert_equal(search(*flat, **ptrs), [x[valid] for x in (*dist2, idx)])


def check_knn(device):
    for clouds, options, distances in searches(device, (2, 3, 5)):
        for k in (1, 3, 7, 16, 40):
            assert_both_layouts(partial(knn, k=k), clouds, options, neighbors.lowest(*distances, k))


def balls(*clouds, **options):
    return [ball_query(*clouds, **options)]


def check_ball_query(device):
    for clouds, options, (dist2, allowed) in searches(device, (2, 3, 4)):
        for radius, k in [(3, 5), (9, 30), (200, 64)]:
            inside = neighbors.lowest(torch.zeros_like(dist2), allowed & (dist2 < radius**2), k)
            assert_both_layouts(partial(balls, radius=radius, k=k), clouds, options, inside[1:])


CHECKS = {"knn": check_knn, "ball_query": check_ball_query, "loop": check_ball_query}
