"""The point operators of `mmcv._ext`: those of mmdetection3d 0.x and OpenPCDet, sizes last."""

from torch import Tensor

from torch_pcops.compat._shared import buffers, packed, stacked
from torch_pcops.compat._shared.detection import buffer

__all__ = [
    "ball_query_forward",
    "furthest_point_sampling_forward",
    "furthest_point_sampling_with_dist_forward",
    "gather_points_backward",
    "gather_points_forward",
    "group_points_backward",
    "group_points_forward",
    "knn_forward",
    "stack_ball_query_forward",
    "stack_group_points_backward",
    "stack_group_points_forward",
    "three_interpolate_backward",
    "three_interpolate_forward",
    "three_nn_forward",
]


def furthest_point_sampling_forward(*tensors: Tensor, b: int, n: int, m: int) -> None:
    buffers.furthest_point_sampling_wrapper(b, n, m, *tensors)


def furthest_point_sampling_with_dist_forward(*tensors: Tensor, b: int, n: int, m: int) -> None:
    buffers.furthest_point_sampling_with_dist_wrapper(b, n, m, *tensors)


def gather_points_forward(*tensors: Tensor, b: int, c: int, n: int, npoints: int) -> None:
    buffers.gather_points_wrapper(b, c, n, npoints, *tensors)


def gather_points_backward(*tensors: Tensor, b: int, c: int, n: int, npoints: int) -> None:
    buffers.gather_points_grad_wrapper(b, c, n, npoints, *tensors)


def group_points_forward(
    *tensors: Tensor, b: int, c: int, n: int, npoints: int, nsample: int
) -> None:
    buffers.group_points_wrapper(b, c, n, npoints, nsample, *tensors)


def group_points_backward(
    *tensors: Tensor, b: int, c: int, n: int, npoints: int, nsample: int
) -> None:
    buffers.group_points_grad_wrapper(b, c, n, npoints, nsample, *tensors)


def ball_query_forward(
    *tensors: Tensor, b: int, n: int, m: int, min_radius: float, max_radius: float, nsample: int
) -> None:
    buffers.fill_balls((b, n, m, nsample), (min_radius, max_radius), True, *tensors)


def knn_forward(*tensors: Tensor, b: int, n: int, m: int, nsample: int) -> None:
    buffers.knn_wrapper(b, n, m, nsample, *tensors)


def three_nn_forward(
    unknown: Tensor, known: Tensor, dist2: Tensor, idx: Tensor, *, b: int, n: int, m: int
) -> None:
    """mmcv allocates `dist2` in the points' type, which may be narrower than the kernel's."""
    wide = dist2.float() if dist2.element_size() == 2 else dist2
    buffers.three_nn_wrapper(b, n, m, unknown, known, wide, idx)
    if wide is not dist2:
        dist2.copy_(wide)


def three_interpolate_forward(*tensors: Tensor, b: int, c: int, m: int, n: int) -> None:
    buffers.three_interpolate_wrapper(b, c, m, n, *tensors)


def three_interpolate_backward(*tensors: Tensor, b: int, c: int, n: int, m: int) -> None:
    buffers.three_interpolate_grad_wrapper(b, c, n, m, *tensors)


def stack_ball_query_forward(*tensors: Tensor, max_radius: float, nsample: int) -> None:
    stacked.fill_balls(max_radius, nsample, *tensors)


def stack_group_points_forward(
    features: Tensor,
    features_batch_cnt: Tensor,
    idx: Tensor,
    idx_batch_cnt: Tensor,
    out: Tensor,
    *,
    b: int,
    c: int,
    m: int,
    nsample: int,
) -> None:
    """An index outside its cloud reads zeros."""
    grouped = stacked.group(features, features_batch_cnt, idx, idx_batch_cnt, True)
    packed.check_sizes(b=(b, len(idx_batch_cnt)))
    buffer("out", out, features.dtype, m, c, nsample)
    packed.fill("out", out, grouped)


def stack_group_points_backward(
    grad_out: Tensor,
    idx: Tensor,
    idx_batch_cnt: Tensor,
    features_batch_cnt: Tensor,
    grad_features: Tensor,
    *,
    b: int,
    c: int,
    m: int,
    n: int,
    nsample: int,
) -> None:
    packed.check_sizes(b=(b, len(idx_batch_cnt)), n=(n, len(grad_features)))
    buffer("grad_out", grad_out, grad_features.dtype, m, c, nsample)
    stacked.add_group_gradient(
        grad_out, idx, idx_batch_cnt, features_batch_cnt, grad_features, True
    )
