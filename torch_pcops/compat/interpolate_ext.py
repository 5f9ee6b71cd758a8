"""mmdetection3d 0.x's `interpolate_ext`."""

from torch_pcops.compat._shared.buffers import (
    three_interpolate_grad_wrapper as three_interpolate_grad_wrapper,
)
from torch_pcops.compat._shared.buffers import (
    three_interpolate_wrapper as three_interpolate_wrapper,
)
from torch_pcops.compat._shared.buffers import three_nn_wrapper as three_nn_wrapper
