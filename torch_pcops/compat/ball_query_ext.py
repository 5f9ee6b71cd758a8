"""mmdetection3d 0.x's `ball_query_ext`."""

from torch import Tensor

from torch_pcops.compat._shared import buffers


def ball_query_wrapper(
    b: int,
    n: int,
    m: int,
    min_radius: float,
    max_radius: float,
    nsample: int,
    new_xyz: Tensor,
    xyz: Tensor,
    idx: Tensor,
) -> int:
    """Fills `idx` (b, m, nsample). A point at the query counts even inside `min_radius`."""
    sizes, radii = (b, n, m, nsample), (min_radius, max_radius)
    return buffers.fill_balls(sizes, radii, True, new_xyz, xyz, idx)
