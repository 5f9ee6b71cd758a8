import pytest
import torch

from tests.cases.rows import grouped, interpolated, padded_rows
from tests.rows.test_reduce import compare
from tests.suite.table import evaluate
from tests.support import FLOATS, REALS, assert_equal, raises_fault
from torch_pcops import GatherRowsFunction, InterpolateRowsFunction, gather_rows, interpolate_rows
from torch_pcops._ops.rows.gather import group_rows


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int64, torch.int8, torch.bool])
@pytest.mark.sanitizer
def test_any_type_width_and_shape_of_index(backend, dtype):
    for channels in (0, 1, 2, 3, 16, 67, 2500):
        feats = torch.randint(-100, 100, (40, channels)).to(dtype)
        for shape, kind in [
            ((), torch.int64),
            ((0, 2), torch.int64),
            ((301,), torch.int32),
            ((3, 5, 7), torch.int64),
        ]:
            idx = torch.randint(-1, 40, shape, dtype=kind)
            assert_equal(gather_rows(feats.to(backend), idx.to(backend)), padded_rows(feats, idx))


def test_bits_are_copied(backend):
    bits = torch.tensor([[-(2**31), 0x7FA00001, 1]], dtype=torch.int32, device=backend)
    found = gather_rows(bits.view(torch.float32), torch.tensor([0], device=backend))
    assert_equal(found.view(torch.int32), bits)


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("k", [1, 16])
@pytest.mark.sanitizer
def test_groups_about_their_centres(backend, dtype, k):
    feats, centres = (
        torch.randn(shape).to(backend, dtype).requires_grad_() for shape in [(9, 67), (300, 3)]
    )
    idx = torch.randint(-1, 9, (300, k), device=backend)
    compare(group_rows, grouped, 600, feats=feats, idx=idx, centres=centres)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("k", [0, 1, 3, 70])
@pytest.mark.sanitizer
def test_interpolation_from_any_number_of_neighbours(backend, dtype, k):
    for channels in (5, 13, 72):
        feats = torch.randn(11, channels).to(backend, dtype).requires_grad_()
        weight = torch.randn(90, k, device=backend, requires_grad=True)
        idx = torch.randint(-1, 11, (90, k), device=backend)
        compare(interpolate_rows, interpolated, 600, feats=feats, idx=idx, weight=weight)


def test_no_rows_to_read(device):
    feats, idx = torch.ones(0, 2, device=device), torch.full((3, 1), -1, device=device)
    assert_equal(gather_rows(feats, idx), torch.zeros(3, 1, 2))
    assert_equal(interpolate_rows(feats, idx, idx * torch.nan), torch.zeros(3, 2))


@pytest.mark.parametrize("index", [-2, 3, 2**32])
def test_index_out_of_range(device, index):
    feats, idx = torch.ones(3, 2, device=device), torch.tensor([[0, index]], device=device)
    with raises_fault(IndexError, "gather_rows.*out of range"):
        gather_rows(feats, idx)
    with raises_fault(IndexError, "interpolate_rows.*out of range"):
        interpolate_rows(feats, idx, idx.float())


def test_too_many_indices_are_refused_before_they_are_copied():
    with pytest.raises(ValueError, match="idx must have at most"):
        gather_rows(torch.ones(1, 1), torch.tensor(0).expand(2**20, 2**20))


def test_the_functions_apply():
    inputs = {"feats": torch.randn(4, 3, requires_grad=True), "idx": torch.randint(-1, 4, (5, 2))}
    weighted = inputs | {"weight": torch.randn(5, 2, dtype=torch.float64, requires_grad=True)}
    for function, same, given in [
        (GatherRowsFunction, gather_rows, inputs),
        (InterpolateRowsFunction, interpolate_rows, weighted),
    ]:
        applied = evaluate(
            lambda function=function, **named: function.apply(*named.values()), given
        )
        assert_equal(applied, evaluate(same, given))


@pytest.mark.cuda
@pytest.mark.huge
def test_past_2_to_the_31_units():
    feats = torch.arange(2 * 67, dtype=torch.uint8, device="cuda").view(2, 67)
    idx = torch.zeros(2**32 // 67 + 1000, dtype=torch.int32, device="cuda")
    idx[-1] = 1
    assert_equal(gather_rows(feats, idx)[-2:], feats)
