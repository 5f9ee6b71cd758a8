"""How one call is timed and its memory measured."""

import functools
import statistics
import time

import torch

from benchmarks.rows import Call


@functools.cache
def _filler() -> torch.Tensor:
    return torch.zeros(torch.cuda.get_device_properties().L2_cache_size // 2, device="cuda")


def _flush_cache() -> None:
    """Reads twice the size of the GPU's L2, which leaves nothing there to be written back."""
    _filler().amax()


def _once(call: Call, device: torch.device, head_start: int = 0) -> float:
    if device.type == "cpu":
        begin = time.perf_counter()
        call()
        return (time.perf_counter() - begin) * 1e3
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    stream = torch.cuda.current_stream()
    _flush_cache()
    stream.synchronize()
    if head_start:
        torch.cuda._sleep(head_start)
    start.record(stream)
    call()
    end.record(stream)
    end.synchronize()
    return start.elapsed_time(end)


def milliseconds(call: Call, device: torch.device, budget: float) -> float:
    """The median of whole calls, for about `budget` seconds. A GPU is idle and its L2 flushed."""
    deadline = time.perf_counter() + budget
    times = [_once(call, device)]
    while len(times) < 200 and time.perf_counter() < deadline + budget * 4 * (len(times) < 5):
        times.append(_once(call, device))
    return statistics.median(times)


def in_turns(calls: list[Call], device: torch.device, budget: float) -> list[float]:
    """`milliseconds` of each call. They take three turns, since a host's speed drifts."""
    turns = [[milliseconds(call, device, budget / 3) for call in calls] for _ in range(3)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def queued_milliseconds(call: Call, device: torch.device) -> float:
    """The GPU's share of a short call, without capturing it: the host gets 2 ms to queue it."""
    return statistics.median(_once(call, device, head_start=4_000_000) for _ in range(9))


def graph_milliseconds(call: Call, device: torch.device, budget: float, repeats: int) -> float:
    """The GPU's share of a call: `repeats` of them in one CUDA graph, less the flushes between."""

    def replayed(work: Call) -> float:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            try:
                for _ in range(repeats):
                    _flush_cache()
                    work()
            finally:
                graph.capture_end()
        graph.replay()
        return milliseconds(graph.replay, device, budget / 2)

    return (replayed(call) - replayed(lambda: None)) / repeats


def busy_milliseconds(call: Call, repeats: int = 4) -> float:
    """How long the GPU works for a call, by the profiler. Kernels that overlap count once."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
    on_gpu = (x for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA)
    busy = reached = 0.0
    for start, end in sorted((x.time_range.start, x.time_range.end) for x in on_gpu):
        busy, reached = busy + max(end - max(start, reached), 0), max(end, reached)
    return busy / 1e3 / repeats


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
