"""Faults on the GPU are deferred, named, and leave the device usable."""

import pytest
import torch

from torch_pcops import check_errors, crosscheck, extrude

pytestmark = pytest.mark.cuda


def test_a_later_op_raises_under_the_first_name_and_clears_the_fault():
    bad, one = torch.tensor([5], device="cuda"), torch.ones(1, 1, 1, 1, device="cuda").int()
    assert crosscheck(bad, bad).tolist() == [False]
    with pytest.raises(IndexError, match=r"^crosscheck: .* reported after that call"):
        extrude(one, one, 2)
    assert extrude(one, one, 2).flatten().tolist() == [1, 1]
    check_errors()


def test_a_graph_replay_reports_its_fault():
    index = torch.tensor([0], device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        crosscheck(index, index)
    graph.replay()
    check_errors()
    index.fill_(5)
    graph.replay()
    with pytest.raises(IndexError, match="crosscheck"):
        check_errors()


def test_a_request_that_cannot_fit_fails_at_once():
    image = torch.ones(1, 1, 1000, 1000, device="cuda", dtype=torch.int32)
    with pytest.raises(torch.OutOfMemoryError):
        extrude(image, image, 2**30)
