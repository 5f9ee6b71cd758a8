import itertools
import math

import pytest
import torch

from tests.support import assert_equal, assert_rounded, golden, golden_cases, raises_fault
from torch_pcops.compat import torch_scatter as ts
from torch_pcops.compat.torch_scatter.utils import broadcast

REDUCTIONS = ["sum", "mean", "min", "max"]
# The shape of an index into (2, 7, 3), and the dimension that it lies along.
INDICES = [
    ((2,), 0),
    ((7,), 1),
    ((3,), -1),
    ((2, 7), 1),
    ((1, 7, 3), -2),
    ((2, 7, 3), 0),
    ((2, 1, 1), 1),
]


def by_loops(src, index, dim, size, function, empty):
    """`function` of each segment's values and positions, one segment at a time."""
    src, index = (x.movedim(dim, -1) for x in (src, broadcast(index, src, dim)))
    results = []
    for values, line in zip(
        src.reshape(-1, src.shape[-1]), index.reshape(-1, src.shape[-1]), strict=True
    ):
        for segment in range(size):
            (places,) = (line == segment).nonzero(as_tuple=True)
            results.append(function(values[places], places) if len(places) else torch.tensor(empty))
    return torch.stack(results).view(*src.shape[:-1], size).movedim(-1, dim)


def reduced(src, index, dim, size, reduce):
    name = "prod" if reduce == "mul" else reduce
    return by_loops(src, index, dim, size, lambda x, _: getattr(x, name)(), float(reduce == "mul"))


def assert_same_with_gradient(found, expected, src):
    assert found.is_contiguous()
    assert_rounded(found, expected, 16)
    grad = torch.randn_like(expected)
    assert_rounded(
        *(torch.autograd.grad(y, src, grad.to(y.device))[0] for y in (found, expected)), 64
    )


@pytest.mark.parametrize(
    "case",
    golden_cases("packed_and_boxes", "segment_csr") + golden_cases("packed_and_boxes", "scatter_"),
)
def test_recorded_answers(device, case):
    g = golden("packed_and_boxes", case, device)
    src = g["src"].requires_grad_()
    if "indptr" in g:
        found = getattr(ts, f"segment_{case.split('_')[2]}_csr")(src, g["indptr"])
    else:
        found = getattr(ts, f"scatter_{case.split('_')[1]}")(
            src, g["index"], g["dim"], None, g["dim_size"]
        )
    out, arg = found if "arg" in g else (found, None)
    torch.testing.assert_close(out, g["out"])
    if case.startswith("scatter") and "ties" in case:  # the original lets any tied row win
        assert (arg <= g["arg"]).all()
        assert_equal(torch.cat([src, src[:1] * 0]).gather(0, arg), out)
        return
    assert_equal(arg, g.get("arg"))
    torch.testing.assert_close(torch.autograd.grad(out, src, g["grad_out"])[0], g["grad_src"])


@pytest.mark.parametrize("reduce", [*REDUCTIONS, "mul"])
def test_any_dimension_and_broadcast(device, reduce):
    src = torch.randn(2, 7, 3, dtype=torch.float64, requires_grad=True)
    for shape, dim in INDICES:
        index = torch.randint(-1, 4, shape)
        expected = reduced(src, index, dim, 5, reduce)
        for given in (index.to(device), broadcast(index.to(device), src, dim)):
            found = ts.scatter(src.to(device), given, dim, dim_size=5, reduce=reduce)
            assert_rounded(found, expected, 16)
        if expected.requires_grad:
            assert_same_with_gradient(found, expected, src)


@pytest.mark.parametrize("reduce", ["min", "max"])
def test_positions_of_integers(device, reduce):
    src = torch.randint(3, (2, 7, 3), dtype=torch.int32)
    for shape, dim in INDICES:
        index = torch.randint(4, shape)
        values, places = getattr(ts, f"scatter_{reduce}")(src.to(device), index.to(device), dim)
        size, best = int(index.max()) + 1, getattr(torch, f"arg{reduce}")
        assert_equal(values, reduced(src, index, dim, size, reduce).int())
        assert_equal(
            places,
            by_loops(src, index, dim, size, lambda x, at, best=best: at[best(x)], src.shape[dim]),
        )


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("indptr", [[[1, 3, 3, 6]], [[0, 2, 2, 7], [2, 3, 6, 6]]])
def test_offsets_may_leave_elements_out(device, reduce, indptr):
    src, indptr = (
        torch.randn(2, 7, 3, dtype=torch.float64, requires_grad=True),
        torch.tensor(indptr),
    )
    index = (torch.arange(7)[:, None] >= indptr[:, None]).sum(-1) - 1
    index[index == 3] = -1
    on_device = src.to(device)
    for found in (
        ts.segment_csr(on_device, indptr.to(device), reduce=reduce),
        ts.segment_coo(on_device, index.to(device), dim_size=3, reduce=reduce),
    ):
        assert_same_with_gradient(found, reduced(src, index, 1, 3, reduce), src)

    spread = ts.gather_coo(found, index.to(device))
    assert_equal(spread[1, 2], found[1, 0])
    out = ts.gather_csr(found, indptr.to(device), torch.full_like(spread, 9))
    assert_equal(out, spread.where(index.to(device)[..., None] >= 0, 9))
    assert_equal(ts.gather_csr(found, indptr.to(device)), spread[:, : indptr.max()])


def test_out_takes_part_unless_offsets_overwrite_it(device):
    src, index, indptr = (
        torch.tensor(x, device=device) for x in ([1, -8, 3], [0, 0, 2], [0, 2, 2, 3])
    )
    wanted = {
        "sum": [-5, 2, 5],
        "mul": [-16, 2, 6],
        "mean": [-3, 2, 5],
        "min": [-8, 2, 2],
        "max": [2, 2, 3],
    }
    for reduce, values in wanted.items():
        out = torch.full((3,), 2, device=device)
        assert ts.scatter(src, index, 0, out, reduce=reduce) is out and out.tolist() == values
    assert ts.scatter_max(src, index, 0, out.fill_(2))[1].tolist() == [3, 3, 2]
    assert ts.segment_mean_csr(src, indptr, out) is out and out.tolist() == [-4, 0, 3]


def test_composites(device):
    src = torch.randn(2, 7, 3, dtype=torch.float64, requires_grad=True)
    for shape, dim in INDICES:
        index = torch.randint(3, shape)
        args = src.to(device), index.to(device), dim

        def totals(function, index=index, dim=dim):
            return by_loops(src, index, dim, 4, lambda x, _: function(x), 0.0)

        def logs(index=index, dim=dim):
            return src - totals(lambda x: x.logsumexp(0)).gather(dim, broadcast(index, src, dim))

        def deviation(x):
            return x.std() / math.sqrt(1 + 1e-6 / (len(x) - 1)) if len(x) > 1 else x.sum() * 0

        for found, expected in [
            (ts.scatter_logsumexp(*args, dim_size=4, eps=0), totals(lambda x: x.logsumexp(0))),
            (ts.scatter_log_softmax(*args, eps=0), logs()),
            (ts.scatter_softmax(*args), logs().exp()),
            (ts.scatter_std(*args, dim_size=4), totals(deviation)),
        ]:
            assert_same_with_gradient(found, expected, src)


def test_empty_tensors(device):
    for shape, reduce in itertools.product([(0, 4, 2), (3, 0, 2), (3, 4, 0)], REDUCTIONS):
        src, index = (
            torch.ones(shape, device=device),
            torch.zeros(shape[:2], dtype=torch.int64, device=device),
        )
        indptr = torch.tensor([0, shape[1]], device=device).repeat(shape[0], 1)
        for found in (
            ts.scatter(src, index, 1, None, 1, reduce),
            ts.segment_csr(src, indptr, None, reduce),
        ):
            assert_equal(found, torch.zeros(shape[0], 1, shape[2]))


def test_bad_values_never_reach_another_batch(device):
    src = torch.ones(2, 2, device=device)
    for reduce in ("sum", "mul"):
        with raises_fault(IndexError, "out of range"):
            ts.scatter(src, torch.tensor([[0, 2], [0, 0]], device=device), 1, None, 2, reduce)
    with raises_fault(ValueError, "ptr"):
        ts.segment_csr(src, torch.tensor([[0, 3], [1, 2]], device=device))


def test_bad_arguments():
    src, index = torch.ones(3, 2), torch.tensor([0, 1, 1])
    for error, match, call in [
        (ValueError, "does not broadcast", lambda: ts.scatter(src, index)),
        (ValueError, "does not broadcast", lambda: ts.scatter(src, index.expand(3, 3), 0)),
        (ValueError, "dim must be", lambda: ts.scatter(src, index, 2)),
        (ValueError, "reduce must be", lambda: ts.segment_coo(src, index, reduce="mul")),
        (ValueError, "out must have shape", lambda: ts.scatter(src, index, 0, torch.ones(2, 2), 3)),
        (TypeError, "out must be", lambda: ts.scatter(src, index, 0, torch.ones(2, 2).long())),
        (TypeError, "index must be", lambda: ts.scatter(src, index.float(), 0)),
        (TypeError, "src must be", lambda: ts.segment_csr([1.0], index)),
        (ValueError, "floating", lambda: ts.scatter_softmax(index, index)),
    ]:
        with pytest.raises(error, match=match):
            call()
