import pytest
import torch

from tests.cases.crosscheck import inputs, reference
from tests.support import assert_equal, golden, golden_cases, raises_fault
from torch_pcops import crosscheck


@pytest.mark.parametrize("case", golden_cases("stereo", "crosscheck"))
@pytest.mark.sanitizer
def test_recorded(backend, case):
    g = golden("stereo", case, backend)
    assert_equal(crosscheck(g["in0"], g["in1"]), g["out"].bool())


@pytest.mark.parametrize("there", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("back", [torch.int32, torch.int64], ids=str)
@pytest.mark.sanitizer
def test_long_rows_of_mixed_index_types(backend, there, back):
    forward, backward = inputs(50_001).values()
    mutual = crosscheck(forward.to(backend, there), backward.to(backend, back))
    assert_equal(mutual, reference(forward, backward))


@pytest.mark.sanitizer
def test_empty_lists(device):
    none = torch.full((3,), -1, device=device)
    assert crosscheck(none, none[:0]).tolist() == [False] * 3
    assert crosscheck(none[:0], none).shape == (0,)


@pytest.mark.parametrize("index", [2, 2**40])
@pytest.mark.sanitizer
def test_index_outside_the_second_list(device, index):
    with raises_fault(IndexError, "crosscheck: an index is out of range"):
        crosscheck(torch.tensor([0, index], device=device), torch.tensor([0, 1], device=device))


@pytest.mark.cuda
@pytest.mark.huge
@pytest.mark.sanitizer
def test_batch_past_two_to_the_31():
    lists = torch.arange(2**20, dtype=torch.int32, device="cuda").repeat(2049, 1)
    lists[-1, -1] = 0
    mutual = crosscheck(lists, lists)
    assert mutual[:-1].all() and mutual[-1, :-1].all() and not mutual[-1, -1]
