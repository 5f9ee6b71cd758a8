"""mmdetection3d 0.x's `furthest_point_sample_ext`."""

from torch_pcops.compat._shared.buffers import (
    furthest_point_sampling_with_dist_wrapper as furthest_point_sampling_with_dist_wrapper,
)
from torch_pcops.compat._shared.buffers import (
    furthest_point_sampling_wrapper as furthest_point_sampling_wrapper,
)
