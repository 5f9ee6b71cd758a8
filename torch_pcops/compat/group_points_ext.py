"""mmdetection3d 0.x's `group_points_ext`."""

from torch_pcops.compat._shared import buffers

forward = buffers.group_points_wrapper
backward = buffers.group_points_grad_wrapper
