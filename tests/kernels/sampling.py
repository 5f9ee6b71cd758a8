"""Furthest point sampling."""

import itertools

from tests.points import test_packed_sampling, test_sampling
from tests.support import REALS, assert_equal
from torch_pcops import furthest_point_sample


def check_sampling(device):
    sizes = [(1, 3), (45, 50), (700, 150), (33_000, 20)]
    for dtype, kind, (n, samples) in itertools.product(REALS, ("lattice", "not finite"), sizes):
        cloud = test_sampling.CLOUDS[kind](n).to(dtype)
        found = furthest_point_sample(cloud[None].to(device), samples)
        assert_equal(found[0], test_sampling.plain_loop(cloud, samples))
    for sizes in [300, 0, 1500, 7], [50_000, 0, 1500, 7]:
        points = test_packed_sampling.mixed_clouds(sizes)
        test_packed_sampling.check_counts(
            device, points, sizes, [60, 2, 9, 8], max_points=max(sizes)
        )


CHECKS = {"sampling": check_sampling}
