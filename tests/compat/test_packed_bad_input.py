"""Whatever a drop-in for packed clouds is given, it answers or raises a clear error."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.suite.test_bad_input import (
    attempt,
    odd_parameters,
    seeded,
    with_odd_form,
    with_odd_values,
)
from tests.support import assert_equal
from torch_pcops.compat import mmcv_ops, pointgroup_ops, pointops, pointops_cuda, torch_cluster
from torch_pcops.compat import pointnet2_stack_cuda as stack

RAW = torch.ops.torch_pcops_raw

# Each function, and the names of its arguments in `good_arguments`.
CALLS = {
    pointops.farthest_point_sampling: "xyz ends few",
    pointops.ball_query: "k radius zero xyz ends other ends",
    pointops.random_ball_query: "k radius zero xyz ends other ends",
    pointops.interpolation: "xyz other feat ends ends k",
    pointops.query_and_group: "k xyz other feat none ends ends one",
    pointops_cuda.knnquery_cuda: "n k xyz other ends ends idx feat",
    pointops_cuda.ballquery_cuda: "n radius k xyz other ends ends idx",
    pointops_cuda.interpolation_backward_cuda: "n k k feat idx xyz other",
    stack.voxel_query_wrapper: "n k k k k radius one one one xyz other cells grid idx",
    stack.three_nn_wrapper: "xyz counts other counts feat idx",
    mmcv_ops.ball_query: "zero radius k xyz other counts counts",
    mmcv_ops.grouping_operation: "feat idx counts counts",
    pointgroup_ops.ballquery_batch_p: "xyz batch ptr radius k",
    torch_cluster.fps: "xyz batch half",
    torch_cluster.knn: "xyz other k batch batch",
    torch_cluster.radius_graph: "xyz radius batch",
    torch_cluster.nearest: "xyz other batch batch",
    RAW.pointops_thin: "xyz other table zero radius yes idx feat",
    RAW.list_edges: "table k yes yes rows edges",
}


def good_arguments(device):
    def ints(high, *shape):
        return torch.randint(high, shape, dtype=torch.int32)

    torch.manual_seed(0)
    tensors = {
        **{name: torch.rand(9, 3) for name in ("xyz", "other", "feat")},
        **{"ends": [4, 9], "few": [2, 5], "counts": [4, 5], "ptr": [0, 4, 9]},
        **{"batch": [0] * 4 + [1] * 5, "idx": ints(4, 9, 3), "table": ints(9, 9, 3).long()},
        **{"cells": ints(2, 9, 4), "grid": ints(9, 2, 3, 3, 3)},
        **{"rows": range(3, 30, 3), "edges": ints(1, 2, 27).long()},
    }
    numbers = {"n": 9, "k": 3, "one": 1, "zero": 0.0, "half": 0.5, "radius": 0.6}
    on_device = {name: torch.as_tensor(value, device=device) for name, value in tensors.items()}
    return on_device | numbers | {"none": None, "yes": True}


@pytest.mark.parametrize("function", CALLS, ids=lambda function: function.__name__)
@settings(seeded, max_examples=25)
@given(data=st.data())
def test_odd_arguments(device, function, data):
    def arguments():
        good = good_arguments(device)
        return [good[name] for name in CALLS[function].split()]

    before, args = function(*arguments()), arguments()
    at = data.draw(st.integers(0, len(args) - 1))
    if torch.is_tensor(args[at]):
        args[at] = data.draw(with_odd_values(args[at]) | with_odd_form(args[at]))
    elif function not in (RAW.pointops_thin, RAW.list_edges):
        args[at] = data.draw(odd_parameters(args[at]))
    attempt(function, *args)
    assert_equal(function(*arguments()), before)
