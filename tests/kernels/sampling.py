"""Furthest point sampling."""

import itertools

from tests.points import test_sampling
from tests.support import REALS, assert_equal
from torch_pcops import (
    furthest_point_sample,
)


def check_sampling(device):
    sizes = [(1, 3), (45, 50), (700, 150), (33_000, 20)]
    for dtype, kind, (n, samples) in itertools.product(REALS, ("lattice", "not finite"), sizes):
        cloud = test_sampling.CLOUDS[kind](n).to(dtype)
        found = furthest_point_sample(cloud[None].to(device), samples)
        assert_equal(found[0], test_sampling.plain_loop(cloud, samples))


CHECKS = {"sampling": check_sampling}
