"""GraspNet's cylinder query."""

import torch
from torch import Tensor

from torch_pcops._core.arguments import coordinates, integer, number
from torch_pcops._core.operator import operator, raw

_fill = raw("graspnet_cylinders")


@operator(
    "graspnet_cylinders(Tensor new_xyz, Tensor xyz, Tensor rot, float radius, float hmin, "
    "float hmax, SymInt nsample) -> Tensor"
)
def cylinders(
    new_xyz: Tensor, xyz: Tensor, rot: Tensor, radius: float, hmin: float, hmax: float, nsample: int
) -> Tensor:
    queries = coordinates("new_xyz", new_xyz, "B", "M", "3")
    points, rot = coordinates("xyz", xyz, "B", "N", "3"), coordinates("rot", rot, "B", "M", "9")
    idx = queries.new_empty(*queries.shape[:2], integer("nsample", nsample), dtype=torch.int32)
    sizes = number("radius", radius), number("hmin", hmin), number("hmax", hmax)
    _fill(queries, points, rot, *sizes, idx)
    return idx
