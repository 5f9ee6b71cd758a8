from functools import partial

import pytest
import torch

from tests.cases.rows import segments_reduced, softmaxed
from tests.rows.test_reduce import compare
from tests.suite.table import evaluate
from tests.support import FLOATS, assert_equal, assert_rounded, raises_fault
from torch_pcops import (
    SegmentReduceFunction,
    SegmentSoftmaxFunction,
    segment_reduce,
    segment_softmax,
)
from torch_pcops._ops.rows.segments import reduce_segments, segment_extremes, segment_index

REDUCTIONS = ["sum", "mean", "min", "max"]
each_op = pytest.mark.parametrize("op", [*REDUCTIONS, "softmax"])
NAN, INF = float("nan"), float("inf")


def functions(op):
    if op == "softmax":
        return segment_softmax, softmaxed
    return partial(segment_reduce, reduce=op), partial(segments_reduced, reduce=op)


def both_forms(sizes, device):
    """Segments of these sizes: by their offsets, and by a shuffled index."""
    sizes = torch.tensor(sizes)
    index = torch.arange(len(sizes)).repeat_interleave(sizes)
    yield {"ptr": torch.cat([sizes[:1] * 0, sizes.cumsum(0)]).to(device)}
    yield {"index": index[torch.randperm(len(index))].int().to(device), "size": len(sizes)}


@each_op
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.sanitizer
def test_short_long_and_empty_segments(backend, op, dtype):
    sizes = [0, 7, 1, 127, 128, 0, 0, 129, 700, 28, 160, 3, 0]
    for channels in (1, 3, 19, 24):
        for segments in both_forms(sizes, backend):
            feats = torch.randn(sum(sizes), channels).to(backend, dtype).requires_grad_()
            compare(*functions(op), 700, feats=feats, **segments)


@each_op
@pytest.mark.parametrize("sizes", [[77, 4095, 4097, 8115, 4096, 130, 0], [5, 290_000, 4200, 1]])
def test_huge_segments_beside_tiny_ones(device, set_threads, op, sizes):
    for segments in both_forms(sizes, device):
        inputs = {
            "feats": torch.randn(sum(sizes), 5, device=device, requires_grad=True),
            **segments,
        }
        set_threads(1)
        compare(*functions(op), 1500, **inputs)
        alone = evaluate(functions(op)[0], inputs)
        set_threads(3)
        assert_equal(evaluate(functions(op)[0], inputs), alone)


@pytest.mark.parametrize("op", ["sum", "mean", "softmax"])
def test_an_outliers_place_changes_only_the_rounding(device, op):
    rows = 400_000
    for place in (0, rows // 2, rows - 1):
        feats = torch.full((rows, 1), 0.1)
        feats[place] = 12.0 if op == "softmax" else 1e6
        segments = {"ptr": torch.tensor([0, rows])}
        function, reference = functions(op)
        found = function(feats.to(device), ptr=segments["ptr"].to(device))
        assert_rounded(found, reference(feats.double(), **segments), 256)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool])
def test_integers(device, reduce, dtype):
    sizes = [3, 0, 9000, 1, 200]
    for segments in both_forms(sizes, device):
        feats = torch.randint(-100, 100, (sum(sizes), 3)).to(dtype)
        on_host = {name: torch.as_tensor(x).cpu() for name, x in segments.items()}
        found = segment_reduce(feats.to(device), reduce=reduce, **segments)
        assert_equal(found, segments_reduced(feats, reduce=reduce, **on_host))


def test_int64_is_exact_at_its_limits(device):
    feats = torch.tensor([[2**63 - 1], [2**63 - 2], [-(2**63)], [2**53 + 1], [2]], device=device)
    ptr = torch.tensor([0, 2, 3, 5], device=device)
    found = {op: segment_reduce(feats, ptr=ptr, reduce=op).flatten().tolist() for op in REDUCTIONS}
    assert found["max"] == [2**63 - 1, -(2**63), 2**53 + 1]
    assert found["min"] == [2**63 - 2, -(2**63), 2]
    assert found["sum"] == [-3, -(2**63), 2**53 + 3] and found["mean"][2] == 2**52 + 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("reduce", ["min", "max"])
def test_the_first_row_wins_a_tie(backend, dtype, reduce):
    ptr = torch.tensor([0, 3, 3, 9000], device=backend)
    values, rows = segment_extremes(
        torch.ones(9000, 5, dtype=dtype, device=backend), None, ptr, None, reduce
    )
    assert_equal(rows, torch.tensor([[0], [-1], [3]], dtype=torch.int32).expand(3, 5))
    assert values[:, 0].tolist() == [1, 0, 1] and not values.signbit().any()


def test_non_finite_values_stay_in_their_segment_and_channel(backend):
    feats = torch.tensor([[1, INF, -INF, -INF, 1e30], [NAN, 2, -INF, 2, -1e30], [1, 1, 1, 1, 1]])
    feats, ptr = (
        feats.repeat_interleave(torch.tensor([150, 150, 1]), 0),
        torch.tensor([0, 300, 301]),
    )
    for op in ("min", "max", "softmax"):
        function, reference = functions(op)
        assert_rounded(
            function(feats.to(backend), ptr=ptr.to(backend)), reference(feats.double(), ptr=ptr)
        )


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_softmax_keeps_the_relative_accuracy_of_small_shares(backend, dtype):
    feats = torch.stack([torch.zeros(500), torch.linspace(-80, 0, 500)]).to(dtype)
    found = segment_softmax(feats.to(backend), ptr=torch.tensor([0, 2], device=backend)).cpu()
    torch.testing.assert_close(
        found.double(), feats.double().softmax(0), rtol=4 * torch.finfo(dtype).eps, atol=0
    )


def test_a_partial_ptr_leaves_rows_out(device):
    feats = torch.ones(9000, 2, device=device, requires_grad=True)
    ptr = torch.tensor([70, 72, 8000], device=device)
    sums = reduce_segments(feats, None, ptr, None, "sum", partial=True)
    assert sums[:, 0].tolist() == [2, 7928]
    index = torch.tensor([-1, 0, 1, -1]).repeat_interleave(torch.tensor([70, 2, 7928, 1000]))
    assert_equal(segment_index(ptr, 9000, True), index.int())
    assert_equal(torch.autograd.grad(sums.sum(), feats)[0][:, 0], (index >= 0).float())


@each_op
@pytest.mark.parametrize(
    "ptr", [[1, 900], [0, 899], [0, 901], [0, 800, 200, 900], [0, -1, 900], [0], [0, 2**40, 900]]
)
@pytest.mark.sanitizer
def test_a_bad_ptr_is_an_error(device, op, ptr):
    with raises_fault(ValueError, "ptr"):
        functions(op)[0](torch.ones(900, 2, device=device), ptr=torch.tensor(ptr, device=device))


@each_op
@pytest.mark.parametrize("index", [-2, 3, 2**32])
def test_an_index_out_of_range_is_an_error(device, op, index):
    with raises_fault(IndexError, "out of range"):
        functions(op)[0](
            torch.ones(2, 2, device=device), torch.tensor([0, index], device=device), size=3
        )


@each_op
@pytest.mark.parametrize(("rows", "size", "channels"), [(0, 0, 2), (0, 3, 2), (3, 0, 2), (3, 2, 0)])
def test_empty(device, op, rows, size, channels):
    feats = torch.ones(rows, channels, device=device, requires_grad=True)
    out = functions(op)[0](feats, torch.full((rows,), -1, device=device), size=size)
    assert_equal(out, torch.zeros(rows if op == "softmax" else size, channels))
    assert_equal(torch.autograd.grad(out.sum(), feats)[0], torch.zeros(rows, channels))


def test_the_size_defaults_to_the_largest_index(device):
    feats = torch.ones(2, 1, device=device)
    for index, size in [([4, -1], 5), ([-1, -1], 0)]:
        assert segment_reduce(feats, torch.tensor(index, device=device)).shape == (size, 1)


def test_the_functions_apply():
    feats, index = torch.randn(6, 2, requires_grad=True), torch.tensor([0, 2, 0, 2, 2, -1])
    for function, same in [
        (
            lambda feats: SegmentReduceFunction.apply(feats, index, None, None, "min"),
            functions("min")[0],
        ),
        (lambda feats: SegmentSoftmaxFunction.apply(feats, index), segment_softmax),
    ]:
        assert_equal(
            evaluate(function, {"feats": feats}), evaluate(same, {"feats": feats, "index": index})
        )


def test_bad_arguments():
    feats, index, ptr = torch.ones(2, 2), torch.tensor([0, 1]), torch.tensor([0, 2])
    for match, options in [
        ("either index or ptr", {}),
        ("either index or ptr", {"index": index, "ptr": ptr}),
        ("size must be 1", {"ptr": ptr, "size": 2}),
        ("at least one element", {"ptr": ptr[:0]}),
        ("reduce must be", {"index": index, "reduce": "prod"}),
        ("index must have shape", {"index": index[:1]}),
    ]:
        with pytest.raises(ValueError, match=match):
            segment_reduce(feats, **options)
