"""Neighbour searches on packed clouds, beside the same clouds padded or searched one by one."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.rows import Contest, Row, _packed
from benchmarks.rows._neighbor_peers import ball_peers, knn_peers
from torch_pcops import ball_query, knn

# Makes clouds end to end, on the CPU, and their `ptr`.
Packed = Callable[[], tuple[Tensor, Tensor]]


def _nearest(query: Tensor, points: Tensor, **sizes: Any) -> Tensor:
    return knn(query, points, 16, **sizes)[1]


def _as_many(ours: Tensor, theirs: Any) -> None:
    """A padded call finds as many neighbours. The other peers are checked in the padded rows."""
    if isinstance(theirs, Tensor):
        assert (ours >= 0).sum() == (theirs >= 0).sum(), "the numbers of neighbours differ"


def _contest(device: torch.device, queries: Packed, clouds: Packed, ball: bool) -> Contest:
    points, ptr = (x.to(device) for x in clouds())
    query, query_ptr = (points, ptr) if queries is clouds else (x.to(device) for x in queries())
    query_sizes, sizes = query_ptr.diff().tolist(), ptr.diff().tolist()
    search = partial(ball_query, radius=0.4, k=32) if ball else _nearest
    traffic = query.nbytes + points.nbytes + len(query) * (8 * 32 if ball else 12 * 16)
    contest = Contest(
        partial(search, query, points, query_ptr=query_ptr, ptr=ptr), {}, _as_many, traffic
    )
    if len(sizes) * max(sizes) > 4 * len(points):
        return contest
    parts = list(query.split(query_sizes)), list(points.split(sizes))
    padded = [pad_sequence(side, batch_first=True) for side in parts]
    lengths = {"query_lengths": query_ptr.diff(), "lengths": ptr.diff()}
    if queries is clouds:
        padded, lengths = [padded[0]] * 2, dict.fromkeys(lengths, ptr.diff())
    contest.peers["padded"] = partial(search, *padded, **lengths)
    each = [
        ball_peers(q[None], p[None], 0.4, 32) if ball else knn_peers(q[None], p[None], 16)
        for q, p in zip(*parts, strict=True)
    ]
    for name in set.intersection(*map(set, each)):
        contest.peers[name] = partial(lambda key: [peers[key]() for peers in each], name)
    return contest


def _million_and(tiny: list[int]) -> tuple[Tensor, Tensor]:
    points = torch.cat([_packed.million(), torch.rand(sum(tiny), 3)])
    return points, torch.tensor([0, 10**6, *tiny]).cumsum(0)


def rows(device: torch.device) -> Iterator[Row]:
    for name, targets in [("large", (0.5, 0.3)), ("small", (0.16, 0.09))]:
        clouds, centres = partial(_packed.packed, name), partial(_packed.quarter, name)
        yield Row(
            f"packed kNN {name}, k 16", partial(_contest, device, clouds, clouds, False), targets[0]
        )
        balls = partial(_contest, device, centres, clouds, True)
        yield Row(f"packed ball query {name}, r 0.4, k 32", balls, targets[1])
    for name, tiny in [
        ("1000 tiny or empty clouds", [0, 10] * 500),
        ("50,000 tiny", [10] * 50_000),
    ]:
        clouds = partial(_million_and, tiny)
        skewed = partial(_contest, device, clouds, clouds, False)
        yield Row(f"packed kNN, a million beside {name}", skewed, extra=True)
