"""Runs one row: checks that the answers agree, then times them."""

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
    # Peers that failed or gave another answer, and so were not timed.
    excluded: dict[str, str] = field(default_factory=dict)


def measure(
    row: Row, device: torch.device, ceilings: tuple[float, float], budget: float, peers: bool
) -> Result:
    cuda = device.type == "cuda"
    torch.manual_seed(0)
    contest = row.prepare()
    answer = contest.ours()
    agreeing, excluded = {}, {}
    for name, call in contest.peers.items() if peers else ():
        try:
            contest.agree(answer, call())
            agreeing[name] = call
        except Exception as error:  # a peer may fail in any way
            excluded[name] = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    del answer

    result = Result(row.name, timing.milliseconds(contest.ours, device, budget), excluded=excluded)
    result.floor = max(contest.bytes / ceilings[0], contest.flops / ceilings[1]) or None
    for name, call in agreeing.items():
        result.peers[name] = timing.milliseconds(call, device, budget)
        if cuda:
            result.peer_memory[name] = timing.peak_mebibytes(call)
            if result.peers[name] < 1:
                result.peer_gpu[name] = timing.queued_milliseconds(call, device)
    if cuda:
        result.target = row.target
        result.memory = round(timing.peak_mebibytes(contest.ours), 1)
        if row.graph:
            repeats = 8 if result.ours < 1 else 1
            result.graph = timing.graph_milliseconds(contest.ours, device, budget, repeats)
    return result
