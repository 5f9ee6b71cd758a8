"""Results as a Markdown table and a chart."""

import dataclasses
import re
from pathlib import Path

from benchmarks.measure import Result

HEADER = (
    "| Case | Ours | GPU alone | Target | Floor | Peak MiB | Speed-up | Peers (GPU alone) |\n"
    "|---|--:|--:|--:|--:|--:|--:|---|"
)
# The cases of the chart, whole networks first, beside which it always shows the worst one.
_CHARTED = re.compile(
    "SECOND (inference, float16|AMP step)|SpUNet inference|PointNet.* step, [^,]*$"
    "|^FPS lidar|^ball query lidar, r 0.5, k 32$|^kNN lidar on its samples, k 3$"
    "|^pointops.knn_query large|^boxes: NMS, 4096|^xcorrvol .*block 9$"
)
_NETWORK = re.compile("SECOND|SpUNet|PointNet")
# Contenders that are no library to choose in place of this one.
_NO_LIBRARY = re.compile("^PyTorch|^padded|native layers|our MLPs")


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _speed_up(result: Result) -> float:
    return min(result.peers.values()) / result.ours


def _marked(result: Result, peer: str) -> str:
    return f"{peer} (answer disagrees)" if peer in result.disagreeing else peer


def table_row(result: Result) -> str:
    shares = {name: f" ({_number(time)})" for name, time in result.peer_gpu.items()}
    peers = [
        f"{_marked(result, name)} {_number(time)}{shares.get(name, '')}"
        for name, time in result.peers.items()
    ]
    peers += [f"{name} not timed ({why})" for name, why in result.excluded.items()]
    figures = (result.ours, result.graph, result.target, result.floor, result.memory)
    speed_up = f"{_number(_speed_up(result))}×" if result.peers else ""
    return f"| {' | '.join([result.name, *map(_number, figures), speed_up, ', '.join(peers)])} |"


def charted(results: list[Result]) -> list[Result]:
    """The results to draw, with only real libraries as their peers."""
    compared = []
    for result in results:
        if peers := {name: t for name, t in result.peers.items() if not _NO_LIBRARY.search(name)}:
            compared.append(dataclasses.replace(result, peers=peers))
    worst = min(compared, key=_speed_up, default=None)
    chosen = [x for x in compared if _CHARTED.search(x.name) and x is not worst]
    return sorted(chosen, key=lambda x: not _NETWORK.search(x.name)) + ([worst] if worst else [])


def save_chart(results: list[Result], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    compared = charted(results)
    ratios = [_speed_up(result) for result in compared]
    figure = Figure(figsize=(10, 1.2 + 0.3 * len(compared)), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios]
    axes.barh([r.name for r in compared], [r - 1 for r in ratios], left=1, color=colours)
    fastest = [_marked(x, min(x.peers, key=x.peers.__getitem__)) for x in compared]
    labels = [f"{_number(ratio)}× {peer}" for ratio, peer in zip(ratios, fastest, strict=True)]
    for place, (ratio, label) in enumerate(zip(ratios, labels, strict=True)):
        axes.text(max(ratio, 1) * 1.05, place, label, fontsize=9, va="center")
    axes.set(
        xscale="log",
        xlabel="speed-up over the fastest library that was timed beside it",
        title=title,
    )
    axes.set_xlim(min([1, *ratios]) / 1.3, max([1, *ratios]) * 5)
    axes.set_ylim(len(compared) - 0.4, -0.6)
    axes.tick_params(axis="y", labelsize=9)
    figure.savefig(path, dpi=110)
