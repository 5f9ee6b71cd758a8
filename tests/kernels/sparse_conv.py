"""Sparse convolution and its weight gradient."""

import itertools

from tests.sparse import test_conv


def check_convolution(device):
    for mode, channels in itertools.product(test_conv.MODES, [(5, 8), (32, 32), (72, 136)]):
        with test_conv.computing_in(mode) as dtype:
            kernel_map = test_conv.random_map(5, 209, 200, device)
            test_conv.check_exactly(kernel_map, *channels, dtype, fused=True)


CHECKS = {"sparse_conv": check_convolution, "weight_grad": check_convolution}
