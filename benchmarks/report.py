"""Results as a Markdown table and a chart."""

from pathlib import Path

from benchmarks.measure import Result

HEADER = (
    "| Case | Ours | In a graph | Target | Floor | Peak MiB | Speed-up | Peers (GPU alone) |\n"
    "|---|--:|--:|--:|--:|--:|--:|---|"
)


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _speed_up(result: Result) -> float:
    return min(result.peers.values()) / result.ours


def table_row(result: Result) -> str:
    shares = {name: f" ({_number(time)})" for name, time in result.peer_gpu.items()}
    peers = [f"{name} {_number(time)}{shares.get(name, '')}" for name, time in result.peers.items()]
    peers += [f"{name} not timed ({why})" for name, why in result.excluded.items()]
    figures = (result.ours, result.graph, result.target, result.floor, result.memory)
    speed_up = f"{_number(_speed_up(result))}×" if result.peers else ""
    return f"| {' | '.join([result.name, *map(_number, figures), speed_up, ', '.join(peers)])} |"


def save_chart(results: list[Result], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    compared = [result for result in results if result.peers]
    ratios = [_speed_up(result) for result in compared]
    figure = Figure(figsize=(10, 1.2 + 0.22 * len(compared)), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios]
    axes.barh([r.name for r in compared], [r - 1 for r in ratios], left=1, color=colours)
    fastest = [min(result.peers, key=result.peers.__getitem__) for result in compared]
    labels = [f"{_number(ratio)}× {peer}" for ratio, peer in zip(ratios, fastest, strict=True)]
    for place, (ratio, label) in enumerate(zip(ratios, labels, strict=True)):
        axes.text(max(ratio, 1) * 1.05, place, label, fontsize=8, va="center")
    axes.set(xscale="log", xlabel="speed-up over the fastest peer in the run", title=title)
    axes.set_xlim(min([1, *ratios]) / 1.3, max([1, *ratios]) * 4)
    axes.set_ylim(len(compared), -1)
    axes.tick_params(axis="y", labelsize=8)
    figure.savefig(path, dpi=110)
