"""mmdetection3d 0.x's `gather_points_ext`."""

from torch_pcops.compat._shared.buffers import (
    gather_points_grad_wrapper as gather_points_grad_wrapper,
)
from torch_pcops.compat._shared.buffers import gather_points_wrapper as gather_points_wrapper
