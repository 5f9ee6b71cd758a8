"""The benchmarks say of their peers only what is so."""

import torch

from benchmarks import report
from benchmarks.measure import Result, measure
from benchmarks.rows import Contest, Row


def test_a_peer_that_disagrees_is_timed_and_marked():
    peers = {
        "right": lambda: torch.ones(1),
        "wrong": lambda: torch.zeros(1),
        "broken": lambda: 1 / 0,
    }
    row = Row("case", lambda: Contest(peers["right"], peers))
    result = measure(row, torch.device("cpu"), (1, 1), 0, True)
    assert list(result.peers) == ["right", "wrong"]
    line = report.table_row(result)
    assert "wrong (answer disagrees)" in line and line.count("disagrees") == 1
    assert "broken not timed (ZeroDivisionError" in line


def test_the_chart_has_libraries_only_networks_first_and_the_worst_case():
    results = [
        Result("FPS lidar", 1, peers={"PyTorch": 0.1, "mmcv": 30}),
        Result("ball query lidar, r 0.5, k 32", 1, peers={"PyTorch": 80}),
        Result("a case that is lost", 1, peers={"spconv": 0.7}),
        Result("a case that is won", 1, peers={"spconv": 7}),
        Result("spconv: SECOND AMP step", 1, peers={"spconv": 2, "native layers": 1}),
    ]
    drawn = [x.peers for x in report.charted(results)]
    assert drawn == [{"spconv": 2}, {"mmcv": 30}, {"spconv": 0.7}]
