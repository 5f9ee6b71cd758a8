"""mmdetection3d 0.x's `group_points_ext`."""

from torch_pcops.compat import _buffers

forward = _buffers.group_points_wrapper
backward = _buffers.group_points_grad_wrapper
