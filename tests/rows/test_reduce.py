import pytest
import torch

from tests.cases.reduce_rows import gathered, pooled, scattered
from tests.suite.table import evaluate, exact
from tests.support import FLOATS, assert_equal, assert_rounded, raises_fault
from torch_pcops._ops.rows.reduce import pool_rows, reduce_gathered, reduce_scattered

each_reduction = pytest.mark.parametrize("reduce", ["sum", "mean", "max"])


def compare(function, reference, terms, **inputs):
    wanted = evaluate(reference, exact(inputs))
    for actual, expected in zip(evaluate(function, inputs), wanted, strict=True):
        assert_rounded(actual, expected, terms)


@each_reduction
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.sanitizer
def test_rows_with_very_many_terms_and_with_none(backend, reduce, dtype):
    sizes = torch.tensor([7, 1, 256, 255, 0, 1500, 512, 3])
    table = torch.arange(-1, 7).repeat_interleave(sizes)[torch.randperm(2534)].view(2, -1)
    for channels in (3, 9, 24):
        many, few = (
            torch.randn(rows, channels).to(backend, dtype).requires_grad_() for rows in (1267, 8)
        )
        common = {"table": table.int().to(backend), "reduce": reduce}
        compare(reduce_scattered, scattered, 1500, feats=many, rows=8, **common)
        compare(reduce_gathered, gathered, 1500, feats=few, **common)


@each_reduction
def test_rows_that_span_every_length_of_run(backend, reduce):
    table = torch.arange(3).repeat_interleave(torch.tensor([77, 2**15 + 1500, 2**14]))[None]
    feats = torch.randn(table.shape[1], 8, device=backend, requires_grad=True)
    inputs = {"feats": feats, "table": table.to(backend), "rows": 3, "reduce": reduce}
    compare(reduce_scattered, scattered, 1500, **inputs)


@pytest.mark.parametrize(
    ("entries", "rows"),
    [(2049, 1), (70_001, 1023), (70_001, 1024), (10**6, 2**20 + 5), (1_400_000, 300)],
)
def test_scattering_keeps_the_order_of_entries_at_any_size(device, entries, rows):
    table = torch.randint(-1, rows, (1, entries))
    first = torch.full((rows + 1,), entries).scatter_reduce(
        0, table[0] + 1, torch.arange(entries), "amin"
    )[1:]
    ones, table = torch.ones(entries, 1, device=device), table.to(device)
    winners = pool_rows(ones, table, None, rows, True, True)[1]
    assert_equal(winners[:, 0].long(), first.where(first < entries, -1))
    counts = (table[0] + 1).bincount(minlength=rows + 1)[1:]
    assert_equal(reduce_scattered(ones, table, rows)[:, 0], counts.float())


def test_a_table_deeper_than_a_run(backend):
    feats = torch.randn(50, 5, device=backend, requires_grad=True)
    table = torch.randint(-1, 50, (343, 9), device=backend)
    for reduce in ("sum", "mean", "max"):
        compare(reduce_gathered, gathered, 343, feats=feats, table=table, reduce=reduce)


@pytest.mark.parametrize("reduce", ["mean", "max"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_windows_send_their_gradient_through_the_reverse_table(backend, reduce, dtype):
    table = torch.stack([torch.randperm(90)[:37] - 40 for _ in range(27)]).clamp(min=-1)
    for channels in (3, 24, 2056):
        feats = torch.randint(4, (50, channels)).to(backend, dtype).requires_grad_()
        compare(pooled, gathered, 27, feats=feats, table=table.int().to(backend), reduce=reduce)


def test_max_keeps_nan_and_negative_infinity(backend):
    nan, inf = float("nan"), float("inf")
    feats = torch.tensor([[1, -inf, nan], [nan, -inf, 2], [3, -inf, inf]], device=backend)
    table = torch.zeros(1, 3, dtype=torch.int32, device=backend)
    largest = reduce_scattered(feats, table, 2, reduce="max")
    assert_equal(largest, torch.tensor([[nan, -inf, nan], [0, 0, 0]]))


def test_a_missing_entry_hides_its_weight(backend):
    feats = torch.tensor([[2.0]], device=backend)
    weights = torch.tensor([[float("nan")], [3.0]], device=backend)
    table = torch.tensor([[-1], [0]], device=backend)
    assert reduce_gathered(feats, table, weights).item() == 6
    assert reduce_scattered(feats, table, 1, weights).item() == 6


@each_reduction
@pytest.mark.parametrize("shape", [(0, 3, 2, 4), (3, 0, 2, 4), (3, 3, 0, 4), (3, 3, 2, 0)])
def test_empty(device, reduce, shape):
    named, width, depth, channels = shape
    table = torch.full((depth, width), -1, device=device)
    feats = torch.ones(named, channels, device=device, requires_grad=True)
    out = reduce_gathered(feats, table, reduce=reduce)
    back = reduce_scattered(out, table, named, reduce=reduce)
    assert_equal(out, torch.zeros(width, channels))
    assert_equal(back, torch.zeros(named, channels))
    assert_equal(torch.autograd.grad(back.sum(), feats)[0], torch.zeros(named, channels))


@pytest.mark.parametrize("index", [-2, 3, 2**32])
def test_index_out_of_range(device, index):
    feats, table = torch.ones(3, 2, device=device), torch.tensor([[0, index, 1]], device=device)
    with raises_fault(IndexError, "out of range"):
        reduce_gathered(feats, table)
    with raises_fault(IndexError, "out of range"):
        reduce_scattered(feats, table, 3)


def test_bad_arguments():
    feats, table = torch.ones(3, 2), torch.zeros(1, 3, dtype=torch.int32)
    with pytest.raises(ValueError, match="reduce must be"):
        reduce_gathered(feats, table, reduce="min")
    with pytest.raises(ValueError, match="weights need"):
        reduce_gathered(feats, table, torch.ones(1, 3), "max")
    with pytest.raises(ValueError, match="table must have shape"):
        reduce_scattered(feats[:2], table, 1)


@pytest.mark.cuda
@pytest.mark.huge
def test_past_2_to_the_31_elements():
    rows = 2**31 // 192 + 1000
    feats = torch.zeros(rows, 192, dtype=torch.float16, device="cuda")
    feats[-1] = 3
    table = torch.arange(rows, device="cuda").flip(0)[None]
    flipped = reduce_gathered(feats, table)
    assert flipped[0].eq(3).all() and flipped[-1].eq(0).all()
    assert reduce_scattered(flipped, table, rows)[-1].eq(3).all()
    assert reduce_scattered(feats, torch.zeros_like(table), 1, reduce="max").eq(3).all()
