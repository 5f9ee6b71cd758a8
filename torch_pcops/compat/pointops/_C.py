"""The compiled module of pointops, whose functions fill their caller's buffers.

The sizes that they take first must be those of the tensors. As in the original, sums and gradients
are added to their buffers, but for `grad_position`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_pcops._core.arguments import tensor
from torch_pcops._ops.rows.gather import interpolate_rows
from torch_pcops._ops.rows.segments import segment_reduce
from torch_pcops.compat._shared.packed import add_to, buffer, check_sizes, fill, indices
from torch_pcops.compat.pointops import _features, _search


def _check_shape(name: str, value: Tensor, **sizes: int) -> None:
    actual = tensor(name, value, *sizes).shape
    check_sizes(**dict(zip(sizes, zip(sizes.values(), actual, strict=True), strict=True)))


def _gradients(
    function: Callable[..., Tensor], grad_output: Tensor, inputs: list[Tensor], *constants: Tensor
) -> tuple[Tensor, ...]:
    """Of ``function(*inputs, *constants)``. A linear function's input may be any of its shape."""
    if not all(isinstance(x, Tensor) and x.is_floating_point() for x in inputs):
        raise TypeError("features and their gradients must be floating tensors")
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in inputs]
        output = function(*leaves, *constants)
    return torch.autograd.grad(
        output, leaves, buffer("grad_output", grad_output.contiguous(), output)
    )


def _fill_neighbors(m: int, found: tuple[Tensor, Tensor], idx: Tensor, dist2: Tensor) -> None:
    check_sizes(m=(m, len(found[1])))
    fill("idx", idx, found[1])
    fill("dist2", dist2, found[0])


def farthest_point_sampling_cuda(
    b: int, n_max: int, xyz: Tensor, offset: Tensor, new_offset: Tensor, tmp: Tensor, idx: Tensor
) -> None:
    """`n_max` and `tmp` served the old kernel's launch, and change nothing."""
    _check_shape("offset", offset, b=b)
    fill("idx", idx, _search.samples(xyz, offset, new_offset, len(tensor("idx", idx, "M"))))


def knn_query_cuda(
    m: int,
    nsample: int,
    xyz: Tensor,
    new_xyz: Tensor,
    offset: Tensor,
    new_offset: Tensor,
    idx: Tensor,
    dist2: Tensor,
) -> None:
    found = _search.nearest(nsample, _search.search(xyz, offset, new_xyz, new_offset))
    _fill_neighbors(m, found, idx, dist2)


def ball_query_cuda(
    m: int,
    nsample: int,
    min_radius: float,
    max_radius: float,
    xyz: Tensor,
    new_xyz: Tensor,
    offset: Tensor,
    new_offset: Tensor,
    idx: Tensor,
    dist2: Tensor,
) -> None:
    clouds = _search.search(xyz, offset, new_xyz, new_offset)
    _fill_neighbors(m, _search.balls(nsample, max_radius, min_radius, clouds), idx, dist2)


def random_ball_query_cuda(
    m: int,
    nsample: int,
    min_radius: float,
    max_radius: float,
    order: Tensor,
    xyz: Tensor,
    new_xyz: Tensor,
    offset: Tensor,
    new_offset: Tensor,
    idx: Tensor,
    dist2: Tensor,
) -> None:
    clouds = _search.search(xyz, offset, new_xyz, new_offset)
    _check_shape("order", indices("order", order, "n"), n=len(xyz))
    _fill_neighbors(m, _search.balls(nsample, max_radius, min_radius, clouds, order), idx, dist2)


def grouping_forward_cuda(
    m: int, nsample: int, c: int, input: Tensor, idx: Tensor, output: Tensor
) -> None:
    _check_shape("output", output, m=m, nsample=nsample, c=c)
    fill("output", output, _features.grouping2(input, idx))


def grouping_backward_cuda(
    m: int, nsample: int, c: int, grad_output: Tensor, idx: Tensor, grad_input: Tensor
) -> None:
    _check_shape("grad_output", grad_output, m=m, nsample=nsample, c=c)
    _check_shape("idx", idx, m=m, nsample=nsample)
    n = len(tensor("grad_input", grad_input, "n", "c"))
    add_to(
        "grad_input", grad_input, segment_reduce(grad_output.flatten(0, 1), idx.flatten(), size=n)
    )


def interpolation_forward_cuda(
    n: int, c: int, k: int, input: Tensor, idx: Tensor, weight: Tensor, output: Tensor
) -> None:
    _check_shape("idx", idx, n=n, k=k)
    _check_shape("output", output, n=n, c=c)
    add_to("output", output, interpolate_rows(input, idx, weight))


def interpolation_backward_cuda(
    n: int, c: int, k: int, grad_output: Tensor, idx: Tensor, weight: Tensor, grad_input: Tensor
) -> None:
    _check_shape("idx", idx, n=n, k=k)
    _check_shape("grad_output", grad_output, n=n, c=c)
    add_to(
        "grad_input",
        grad_input,
        *_gradients(interpolate_rows, grad_output, [grad_input], idx, weight),
    )


def subtraction_forward_cuda(
    n: int, nsample: int, c: int, input1: Tensor, input2: Tensor, idx: Tensor, output: Tensor
) -> None:
    _check_shape("output", output, n=n, nsample=nsample, c=c)
    fill("output", output, _features.subtraction(input1, input2, idx))


def subtraction_backward_cuda(
    n: int,
    nsample: int,
    c: int,
    idx: Tensor,
    grad_output: Tensor,
    grad_input1: Tensor,
    grad_input2: Tensor,
) -> None:
    _check_shape("grad_output", grad_output, n=n, nsample=nsample, c=c)
    grouping_backward_cuda(n, nsample, c, -grad_output, idx, grad_input2)
    add_to("grad_input1", grad_input1, grad_output.sum(1))


def aggregation_forward_cuda(
    n: int,
    nsample: int,
    c: int,
    w_c: int,
    input: Tensor,
    position: Tensor,
    weight: Tensor,
    idx: Tensor,
    output: Tensor,
) -> None:
    _check_shape("weight", weight, n=n, nsample=nsample, w_c=w_c)
    _check_shape("output", output, n=n, c=c)
    add_to("output", output, _features.aggregation(input, position, weight, idx))


def aggregation_backward_cuda(
    n: int,
    nsample: int,
    c: int,
    w_c: int,
    input: Tensor,
    position: Tensor,
    weight: Tensor,
    idx: Tensor,
    grad_output: Tensor,
    grad_input: Tensor,
    grad_position: Tensor,
    grad_weight: Tensor,
) -> None:
    _check_shape("weight", weight, n=n, nsample=nsample, w_c=w_c)
    _check_shape("grad_output", grad_output, n=n, c=c)
    grads = _gradients(_features.aggregation, grad_output, [input, position, weight], idx)
    add_to("grad_input", grad_input, grads[0])
    fill("grad_position", grad_position, grads[1])
    add_to("grad_weight", grad_weight, grads[2])


def attention_relation_step_forward_cuda(
    m: int,
    g: int,
    c: int,
    query: Tensor,
    key: Tensor,
    weight: Tensor,
    index_target: Tensor,
    index_refer: Tensor,
    output: Tensor,
) -> None:
    _check_shape("weight", weight, c=c)
    _check_shape("output", output, m=m, g=g)
    add_to(
        "output",
        output,
        _features.attention_relation_step(query, key, weight, index_target, index_refer),
    )


def attention_relation_step_backward_cuda(
    m: int,
    g: int,
    c: int,
    query: Tensor,
    grad_query: Tensor,
    key: Tensor,
    grad_key: Tensor,
    weight: Tensor,
    grad_weight: Tensor,
    index_target: Tensor,
    index_refer: Tensor,
    grad_output: Tensor,
) -> None:
    _check_shape("weight", weight, c=c)
    _check_shape("grad_output", grad_output, m=m, g=g)
    grads = _gradients(
        _features.attention_relation_step,
        grad_output,
        [query, key, weight],
        index_target,
        index_refer,
    )
    add_to("grad_query", grad_query, grads[0])
    add_to("grad_key", grad_key, grads[1])
    add_to("grad_weight", grad_weight, grads[2])


def attention_fusion_step_forward_cuda(
    m: int,
    g: int,
    c: int,
    weight: Tensor,
    value: Tensor,
    index_target: Tensor,
    index_refer: Tensor,
    output: Tensor,
) -> None:
    _check_shape("weight", weight, m=m, g=g)
    check_sizes(c=(c, tensor("value", value, "n", "g", "c").shape[2]))
    add_to(
        "output", output, _features.attention_fusion_step(weight, value, index_target, index_refer)
    )


def attention_fusion_step_backward_cuda(
    m: int,
    g: int,
    c: int,
    weight: Tensor,
    grad_weight: Tensor,
    value: Tensor,
    grad_value: Tensor,
    index_target: Tensor,
    index_refer: Tensor,
    grad_output: Tensor,
) -> None:
    _check_shape("weight", weight, m=m, g=g)
    check_sizes(c=(c, tensor("grad_output", grad_output, "n", "g", "c").shape[2]))
    grads = _gradients(
        _features.attention_fusion_step, grad_output, [weight, value], index_target, index_refer
    )
    add_to("grad_weight", grad_weight, grads[0])
    add_to("grad_value", grad_value, grads[1])
