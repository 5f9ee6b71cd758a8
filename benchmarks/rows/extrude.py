from collections.abc import Iterator
from functools import partial

import torch

from benchmarks import workloads
from benchmarks.rows import Contest, Row, installed
from torch_pcops import extrude


def _plain(labels: torch.Tensor, heights: torch.Tensor, depth: int) -> torch.Tensor:
    levels = torch.arange(depth, dtype=heights.dtype, device=heights.device)
    return labels[:, 0, :, :, None] * (levels <= heights[:, 0, :, :, None])


def _identical(ours: torch.Tensor, theirs: torch.Tensor) -> None:
    assert torch.equal(ours, theirs)


def _city(device: torch.device, size: int, dtype: torch.dtype) -> Contest:
    labels, heights = workloads.city(size, 640)
    args = labels.to(device, dtype), heights.to(device), 640
    contest = Contest(partial(extrude, *args), {"PyTorch": partial(_plain, *args)}, _identical)
    contest.bytes = labels.numel() * 640 * dtype.itemsize
    if device.type == "cuda" and dtype == torch.int32 and (peer := installed("extrude_tensor_ext")):
        contest.peers["CityDreamer"] = partial(peer.forward, *args)
    return contest


def rows(device: torch.device) -> Iterator[Row]:
    size = 1536 if device.type == "cuda" else 512
    yield Row(f"extrude city {size}, int32", partial(_city, device, size, torch.int32), 1.92)
    yield Row(f"extrude city {size}, uint8", partial(_city, device, size, torch.uint8))
    yield Row("extrude city 480, int32", partial(_city, device, 480, torch.int32), extra=True)
