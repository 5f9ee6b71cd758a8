"""Host time: calls so small that the GPU waits for them. 1000 calls in ms is one call in µs."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

import torch_pcops
from benchmarks.rows import Contest, Row

CALLS = 1000


def _calls(device: torch.device, grad: bool) -> dict[str, Callable[[], object]]:
    features = torch.rand(1, 4, 32, device=device, requires_grad=grad)
    points = torch.rand(1, 32, 3, device=device, requires_grad=grad)
    image = torch.rand(1, 1, 8, 8, device=device, requires_grad=grad)
    idx, heights = torch.zeros(1, 8, dtype=torch.int64, device=device), image.long()
    return {
        "torch.add, for scale": partial(torch.add, features, features),
        "gather_points": partial(torch_pcops.gather_points, features, idx),
        "furthest_point_sample": partial(torch_pcops.furthest_point_sample, points, 2),
        "knn": partial(torch_pcops.knn, points, points, 2),
        "photometric_loss": partial(torch_pcops.photometric_loss, image, image, 3),
        "extrude": partial(torch_pcops.extrude, image, heights, 4),
    }


def _repeated(device: torch.device, grad: bool, name: str) -> Contest:
    call = _calls(device, grad)[name]

    def repeat() -> None:
        for _ in range(CALLS):
            call()

    return Contest(repeat)


def rows(device: torch.device) -> Iterator[Row]:
    for grad, target in ((False, 12), (True, 25)):
        for name in _calls(torch.device("cpu"), grad):
            title = f"host µs: {name}" + (", with gradients" if grad else "")
            goal = None if name.startswith("torch.") else target
            yield Row(title, partial(_repeated, device, grad, name), goal, graph=False)
