import itertools

import torch

import torch_pcops
from tests.cases import Case


def padded_reference(points, num_samples, lengths=None, start=0):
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


def reference(
    points, num_samples, lengths=None, start=0, ptr=None, sample_ptr=None, max_points=None
):
    """Packed clouds one at a time."""
    if points.dim() == 3:
        return padded_reference(points, num_samples, lengths, start)
    rows = []
    for b, (first, end) in enumerate(itertools.pairwise([0, len(points)] if ptr is None else ptr)):
        count = num_samples if sample_ptr is None else int(sample_ptr[b + 1] - sample_ptr[b])
        own = start[b, None] - first if torch.is_tensor(start) else start
        row = padded_reference(points[None, first:end], count, start=own)[0]
        rows.append(row.where(row < 0, row + first))
    return torch.stack(rows) if sample_ptr is None else torch.cat(rows)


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


def packed(n):
    return {"points": cloud(3 * n)[0], "num_samples": n, "ptr": torch.tensor([0, 2, 2, 3 * n])}


def packed_with_counts(n):
    return {
        **packed(n),
        "sample_ptr": torch.tensor([0, 1, 1, n], dtype=torch.int32),
        "start": torch.tensor([1, -1, n]),
        "max_points": 3 * n - 1,
    }


CASES = [
    Case(f"furthest_point_sample{suffix}", torch_pcops.furthest_point_sample, inputs, reference)
    for suffix, inputs in [
        ("", plain),
        ("_ragged", ragged_with_start_set),
        ("_5d", five_dimensions),
        ("_packed", packed),
        ("_packed_counts", packed_with_counts),
    ]
]
