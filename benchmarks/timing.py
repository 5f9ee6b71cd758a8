"""How one call is timed and its memory measured."""

import statistics
import time

import torch

from benchmarks.rows import Call


def _once(call: Call, device: torch.device, head_start: int = 0) -> float:
    if device.type == "cpu":
        begin = time.perf_counter()
        call()
        return (time.perf_counter() - begin) * 1e3
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    stream = torch.cuda.current_stream()
    stream.synchronize()
    if head_start:
        torch.cuda._sleep(head_start)
    start.record(stream)
    call()
    end.record(stream)
    end.synchronize()
    return start.elapsed_time(end)


def milliseconds(call: Call, device: torch.device, budget: float) -> float:
    """The median of whole warm calls on an idle device, repeated for about `budget` seconds."""
    deadline = time.perf_counter() + budget
    times = [_once(call, device)]
    while len(times) < 200 and time.perf_counter() < deadline + budget * 4 * (len(times) < 5):
        times.append(_once(call, device))
    return statistics.median(times)


def queued_milliseconds(call: Call, device: torch.device) -> float:
    """The GPU's share of a short call, without capturing it: the host gets 2 ms to queue it."""
    return statistics.median(_once(call, device, head_start=4_000_000) for _ in range(9))


def graph_milliseconds(call: Call, device: torch.device, budget: float, repeats: int) -> float:
    """The GPU's share of a call: `repeats` of them replayed from one CUDA graph."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            for _ in range(repeats):
                call()
        finally:
            graph.capture_end()
    graph.replay()
    return milliseconds(graph.replay, device, budget) / repeats


def peak_mebibytes(call: Call) -> float:
    """The most GPU memory that one call holds beyond its inputs."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def ceilings(device: torch.device) -> tuple[float, float]:
    """Bytes and half-precision (on the CPU, float32) matrix operations per millisecond."""
    cuda = device.type == "cuda"
    source = torch.rand(2**28 if cuda else 2**26, device=device)
    target = source.clone()
    n = 8192 if cuda else 1024
    matrix = torch.randn(n, n, device=device, dtype=torch.float16 if cuda else torch.float32)
    torch.mm(matrix, matrix)
    copy = milliseconds(lambda: target.copy_(source), device, 0.05)
    product = milliseconds(lambda: torch.mm(matrix, matrix), device, 0.05)
    return 2 * source.nbytes / copy, 2 * n**3 / product
