"""Faults on the GPU are deferred, named, raised once, and leave the device usable."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from torch_pcops import (
    check_errors,
    crosscheck,
    extrude,
    furthest_point_sample,
    gather_points,
    group_points,
)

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


def test_a_call_with_many_bad_indices_raises_once():
    features = torch.ones(8, 64, 100, device="cuda")
    bad = torch.full((8, 20_000, 32), 100, device="cuda")
    good, raised = torch.zeros_like(bad[:, :1]), 0
    group_points(features, bad)
    for step in range(200):
        try:
            group_points(features, good) if step < 199 else check_errors()
        except IndexError:
            raised += 1
    assert raised == 1


def queue_two_faults():
    bad, points = torch.tensor([5], device="cuda"), torch.ones(1, 2, 3, device="cuda")
    crosscheck(bad * 0, bad * 0), furthest_point_sample(points, 1)  # loading a kernel would wait
    torch.cuda._sleep(200_000_000)
    crosscheck(bad, bad)
    furthest_point_sample(points, 1, lengths=bad)


def test_queued_faults_are_raised_oldest_first():
    queue_two_faults()
    for name in ("crosscheck", "furthest_point_sample"):
        with pytest.raises(IndexError, match=f"^{name}: "):
            check_errors()
    check_errors()


def test_a_fault_goes_to_its_own_thread_while_that_lives():
    good = torch.tensor([0], device="cuda")
    with ThreadPoolExecutor(1) as other:
        other.submit(queue_two_faults).result()
        check_errors()
        crosscheck(good, good)
        with pytest.raises(IndexError, match="crosscheck"):
            other.submit(check_errors).result()
    with pytest.raises(IndexError, match="furthest_point_sample"):
        for _ in range(100):  # Python joins a thread just before it ends
            time.sleep(0.01)
            check_errors()


def test_a_fault_in_a_backward_pass_reaches_the_user():
    features = torch.ones(1, 1, 2, device="cuda", requires_grad=True)
    idx = torch.zeros(1, 1, dtype=torch.int64, device="cuda")
    out = gather_points(features, idx)
    idx.data.fill_(7)
    out.sum().backward()
    with pytest.raises(IndexError, match="gather_points"):
        check_errors()


def test_scratch_that_cannot_fit_fails_without_a_trace(capfd):
    points = torch.ones(1, 2**26, 4, device="cuda")
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**26) / total)
    try:
        with pytest.raises(torch.OutOfMemoryError, match="scratch"):
            furthest_point_sample(points, 2)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert capfd.readouterr().err == ""
