"""The maximum over groups of rows after a batch norm and a ReLU, without normalising every row.

A norm whose scale is not negative keeps the order of its inputs, so it is enough to normalise each
group's largest. The other rows reach the gradient only through the statistics.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import BatchNorm1d

from torch_pcops._core.torch_internals import members
from torch_pcops._ops.rows.batch_norm import batch_norm, norm_gradients, statistics


class _NormalizeLargest(Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        groups, scale, shift, mean, variance, ctx.own_statistics, ctx.eps, valid, count = args
        largest, places = groups.max(1)
        ctx.save_for_backward(largest, mean, variance, scale, shift, groups, places, valid, count)
        ctx.mask = valid[:, 0].contiguous(), count  # which only statistics would read
        running = mean, variance, None
        return batch_norm(largest, scale, shift, None, running, False, 0, ctx.eps, True, ctx.mask)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *saved, groups, places, valid, count = ctx.saved_tensors
        options = ctx.eps, True, False, *ctx.mask
        of_largest, *sums, _ = norm_gradients(grad, [*saved, None], options, (True, True, False))
        if ctx.own_statistics:
            # What passes through the statistics is itself an affine function of the normalised row.
            _, mean, variance, scale, _ = saved
            factor = scale * (variance + ctx.eps).rsqrt() / -count.clamp(min=1)
            given = None, (mean, variance, None), False, 0, ctx.eps, False, (valid.flatten(), count)
            rows = batch_norm(groups.flatten(0, 1), sums[0] * factor, sums[1] * factor, *given)
            of_groups = rows.view_as(groups)
        else:
            of_groups = torch.zeros_like(groups)
        return of_groups.scatter_add_(1, places[:, None], of_largest[:, None]), *sums, *[None] * 6


def normalized_max(
    rows: Tensor, weight: Tensor, norm: BatchNorm1d, valid: Tensor, count: Tensor
) -> Tensor:
    """(G, C): each group's maximum of ``relu(norm(rows @ weight.T))``, for an eager call.

    `norm` is affine. `valid` is (G, k), the same along a group, and `count` is its sum.
    """
    state = members(norm)
    # A channel with a negative scale is mirrored, and so is its running mean for the moment.
    sign = torch.ones_like(state["weight"]).copysign_(state["weight"].detach())
    rows = torch.nn.functional.linear(rows, weight * sign[:, None])
    if (running_mean := state["running_mean"]) is not None:
        state["running_mean"] = running_mean * sign
    mean, variance, own_statistics = statistics(rows.detach(), state, (valid.flatten(), count))
    if state["training"] and running_mean is not None:
        torch.mul(state["running_mean"], sign, out=running_mean)
    groups, scale = rows.view(*valid.shape, rows.shape[1]), state["weight"] * sign
    constants = mean, variance, own_statistics, state["eps"], valid, count
    return _NormalizeLargest.apply(groups, scale, state["bias"], *constants)
