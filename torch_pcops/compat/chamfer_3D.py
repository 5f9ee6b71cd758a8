"""ChamferDistancePytorch's `chamfer_3D`, which also serves as `chamfer_2D`, `_5D` and `_6D`."""

from torch_pcops.compat.chamfer import backward as backward
from torch_pcops.compat.chamfer import forward as forward
