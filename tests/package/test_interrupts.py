"""Long calls on the CPU run Python's signal handlers, and so answer Ctrl-C."""

import signal

import pytest
import torch

import torch_pcops as ops

# Each would take minutes, so that a missed signal hangs rather than passing by luck.
LONG = {
    "knn": lambda: ops.knn(x := torch.rand(1, 150_000, 256), x, 4),
    "census": lambda: ops.photometric_loss(*torch.rand(2, 1, 1, 500, 500), 4001, "census_sad"),
}


@pytest.fixture
def alarm():
    """alarm(handler) has it called after each 0.3 s of this process's CPU time."""

    def start(handler):
        signal.signal(signal.SIGPROF, handler)
        signal.setitimer(signal.ITIMER_PROF, 0.3, 0.3)

    before = signal.getsignal(signal.SIGPROF)
    yield start
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, before)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", LONG)
def test_a_handler_that_raises_ends_the_call(alarm, set_threads, name, threads):
    calls = []

    def on_the_third_time_inside(_, frame):
        if frame.f_code.co_name != "fill":
            return  # the timer also fires while the interrupt unwinds, and must not raise again
        calls.append(frame)
        if len(calls) == 3:  # the first two have shown that a handler may also just return
            raise KeyboardInterrupt

    set_threads(threads)
    alarm(on_the_third_time_inside)
    with pytest.raises(KeyboardInterrupt):
        LONG[name]()
    signal.setitimer(signal.ITIMER_PROF, 0)
    assert ops.knn(x := torch.eye(5)[None], x, 1)[1].flatten().tolist() == [0, 1, 2, 3, 4]
