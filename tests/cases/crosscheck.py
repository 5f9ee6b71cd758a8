import torch

import torch_pcops
from tests.cases import Case


def reference(forward, backward):
    padded = torch.nn.functional.pad(backward, (1, 0), value=-1)
    return padded.gather(-1, forward.long().clamp(min=-1) + 1) == torch.arange(forward.shape[-1])


def inputs(n):
    forward = torch.stack([torch.randperm(n + 2)[:n] - 1 for _ in range(2)])
    backward = torch.randint(-1, n, (2, n + 2))
    backward.scatter_(1, forward[:, ::2] + 1, torch.arange(0, n, 2).expand(2, -1))
    return {"forward": forward, "backward": backward[:, 1:].contiguous()}


CASES = [Case("crosscheck", torch_pcops.crosscheck, inputs, reference, dtypes=(torch.float32,))]
