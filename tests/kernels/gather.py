"""Gathering, interpolation and their gradients."""

import itertools

import torch

from tests.points import test_gather
from tests.support import FLOATS, assert_equal
from torch_pcops import (
    gather_points,
    group_points,
    interpolate_points,
)
from torch_pcops.compat import group_points_ext


def check_gather(device):
    ops = gather_points, group_points, interpolate_points
    shapes = [(1, 1, 1, 1, 1), (3, 2, 70, 129, 2), (2, 19, 301, 700, 3), (2, 5, 20011, 40, 7)]
    shapes += [(45, 6, 8, 5, 3)]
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


CHECKS = {
    "gather": check_gather,
    "interpolate": check_gather,
    "gather_backward": check_gather_backward,
}
