from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.rows import Contest, Row, installed
from torch_pcops import crosscheck


def _near_identity(device: torch.device, n: int) -> Contest:
    """Matches as two depth maps give them: each index within a few places of its own."""
    own = torch.arange(n, device=device)
    there, back = ((own + torch.randint_like(own, -2, 3)).clamp(0, n - 1) for _ in range(2))
    contest = Contest(partial(crosscheck, there, back), {"PyTorch": lambda: back[there] == own})
    contest.bytes = 17 * n
    if device.type == "cuda" and (peer := installed("ext_cuda")):
        contest.peers["torchext"] = lambda: peer.crosscheck_cuda(there, back).view(torch.bool)
    return contest


def rows(device: torch.device) -> Iterator[Row]:
    yield Row("crosscheck 2,457,600", partial(_near_identity, device, 2_457_600), 0.030)
