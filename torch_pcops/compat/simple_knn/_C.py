"""The compiled module of simple-knn."""

import torch
from torch import Tensor

from torch_pcops._ops.neighbors import knn
from torch_pcops.compat._shared.packed import points3

_LARGEST_FLOAT = torch.finfo(torch.float32).max


def distCUDA2(points: Tensor) -> Tensor:
    """(N, 3) -> (N,): the mean squared distance to the three nearest other points.

    A neighbour that is missing counts as the largest float32.
    """
    points = points3("points", points)
    # The nearest of the four is the point itself or its twin, and adds nothing.
    dist2, _ = knn(points, points, 4)
    if points.shape[0] < 4:
        dist2.nan_to_num_(posinf=_LARGEST_FLOAT)
    return dist2.sum(1).div_(3)
