import torch

import torch_pcops
from tests.cases import Case


def reference(points, num_samples, lengths=None, start=0):
    """The plain loop, for points whose distances are exact or far from ties."""
    batch, n, _ = points.shape
    lengths = torch.full((batch,), n) if lengths is None else lengths
    starts = start if torch.is_tensor(start) else torch.full((batch,), start)
    samples = torch.full((batch, num_samples), -1)
    for b, cloud in enumerate(points.detach()):
        free = cloud.isfinite().all(1) & (torch.arange(n) < lengths[b])
        opening = [i for i in starts[b].reshape(-1).tolist() if 0 <= i < n and free[i]]
        nearest = torch.full((n,), torch.inf, dtype=cloud.dtype)
        for m in range(min(num_samples, free.sum())):
            samples[b, m] = i = opening[m] if m < len(opening) else nearest.where(free, -1).argmax()
            nearest = nearest.fmin((cloud - cloud[i]).square().sum(1))
            free[i] = False
    return samples


def cloud(n, dims=3):
    """Small integers, which every floating type holds exactly."""
    return torch.randint(-60, 60, (2, n, dims)).double()


def plain(n):
    return {"points": cloud(3 * n), "num_samples": n}


def ragged_with_start_set(n):
    start = torch.stack([torch.randperm(n - 1)[:2] for _ in range(2)])
    return {**plain(n), "lengths": torch.tensor([3 * n, n - 1]), "start": start}


def five_dimensions(n):
    return {"points": cloud(2 * n, 5), "num_samples": n, "start": torch.tensor([1, n])}


CASES = [
    Case(f"furthest_point_sample{suffix}", torch_pcops.furthest_point_sample, inputs, reference)
    for suffix, inputs in [
        ("", plain),
        ("_ragged", ragged_with_start_set),
        ("_5d", five_dimensions),
    ]
]
