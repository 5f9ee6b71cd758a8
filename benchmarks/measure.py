"""Runs one row: compares the answers, then times them."""

from dataclasses import dataclass, field

import torch

from benchmarks import timing
from benchmarks.rows import Row


@dataclass
class Result:
    """Times are in milliseconds, memory in MiB."""

    name: str
    ours: float
    target: float | None = None
    floor: float | None = None
    graph: float | None = None
    memory: float | None = None
    peers: dict[str, float] = field(default_factory=dict)
    # The GPU's share of those peers that are quick enough for the host to matter.
    peer_gpu: dict[str, float] = field(default_factory=dict)
    peer_memory: dict[str, float] = field(default_factory=dict)
    # Peers whose answer is not ours, and those that failed and so have no time, with the reasons.
    disagreeing: dict[str, str] = field(default_factory=dict)
    excluded: dict[str, str] = field(default_factory=dict)


def measure(
    row: Row, device: torch.device, ceilings: tuple[float, float], budget: float, peers: bool
) -> Result:
    cuda = device.type == "cuda"
    torch.manual_seed(0)
    contest = row.prepare()
    answer = contest.ours()
    running = {}
    disagreeing: dict[str, str] = {}
    excluded: dict[str, str] = {}
    for name, call in contest.peers.items() if peers else ():
        try:
            theirs = call()
            running[name] = call
            contest.agree(answer, theirs)
        except Exception as error:  # a peer may fail in any way
            why = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            (disagreeing if name in running else excluded)[name] = why
    answer = theirs = None

    ours, *others = timing.in_turns([contest.ours, *running.values()], device, budget)
    result = Result(row.name, ours, disagreeing=disagreeing, excluded=excluded)
    result.floor = max(contest.bytes / ceilings[0], contest.flops / ceilings[1]) or None
    result.peers = dict(zip(running, others, strict=True))
    for name, call in running.items():
        if cuda:
            result.peer_memory[name] = timing.peak_mebibytes(call)
            if row.profile:
                result.peer_gpu[name] = timing.busy_milliseconds(call)
            elif result.peers[name] < 1:
                result.peer_gpu[name] = timing.queued_milliseconds(call, device)
    if cuda:
        result.target = row.target
        result.memory = round(timing.peak_mebibytes(contest.ours), 1)
        if row.profile:
            result.graph = timing.busy_milliseconds(contest.ours)
        elif row.graph:
            repeats = 8 if result.ours < 1 else 1
            result.graph = timing.graph_milliseconds(contest.ours, device, budget, repeats)
        torch.cuda.empty_cache()  # a capture cannot free the memory of earlier ones
    return result
