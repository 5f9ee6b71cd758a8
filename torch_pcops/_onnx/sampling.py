"""Furthest point sampling in ONNX: a loop that takes one sample in each step."""

import math

import torch
from torch import Tensor

from torch_pcops._onnx.parts import (
    as_batch,
    checked,
    counting,
    finite_only,
    first_indices,
    form_of,
    padded,
    scan,
    segment_of_rows,
    squared_distances,
)

_TAKEN = -1.0


def _step(
    nearest: Tensor, cloud: Tensor, start: Tensor, points: Tensor, clouds: Tensor
) -> list[Tensor]:
    own = clouds == cloud
    best, furthest = nearest.where(own, _TAKEN).topk(1)
    pick = start[:, None].where(start[:, None] > 0, furthest)
    centre = points.gather(1, pick[..., None].expand(-1, -1, points.shape[2]))
    distance = squared_distances(points, centre)
    nearest = distance.where(own & (distance < nearest), nearest)
    return [nearest.scatter(1, pick, _TAKEN), pick[:, 0] - 1, best[:, 0]]


def take_samples(
    points: Tensor, clouds: Tensor, cloud_of_slots: Tensor, starts: Tensor
) -> tuple[Tensor, Tensor]:
    """For each of S slots in turn, its start, or else the furthest point of its cloud, or else -1.

    `clouds` (B, N) is -1 for a point that cannot be taken, and `starts` (B, S) for no start. Also
    returns the squared distance of the furthest point, as (B, S) too.
    """
    # A cloud that has run out takes the point that is put in front.
    points = torch.cat([points.new_zeros(points.shape[0], 1, points.shape[2]), points], 1)
    clouds = torch.cat([clouds.new_full((clouds.shape[0], 1), -1), clouds], 1)
    slots = [padded(cloud_of_slots, 0, 1, 0), padded(starts + 1, 1, 1, 0).T]
    picks, best = scan(_step, [points.new_full(clouds.shape, math.inf)], slots, [points, clouds])
    return picks[:-1].T, best[:-1].T


def _usable_starts(starts: Tensor, clouds: Tensor, usable: Tensor, own: Tensor) -> Tensor:
    """`starts` (B, S) into `clouds` (B, N), with those that are usable moved to the front.

    `own` (B, 1) is the cloud that each row's starts must lie in, or -1 if that is empty.
    """
    starts = starts.where(own >= 0, -1)
    at = starts.where(starts >= 0, clouds.shape[1])
    inside = padded(clouds, 1, 1, -1).expand(starts.shape[0], -1).gather(1, at) == own
    repeats = (starts[:, :, None] == starts[:, None]).long().sum(2) > 1
    keep = padded(usable, 1, 1, -1).expand(starts.shape[0], -1).gather(1, at) >= 0
    order = first_indices(keep, starts.shape[1])
    kept = starts.gather(1, order.clamp(min=0)).where(order >= 0, -1)
    return checked(kept, (starts == -1) | (inside & ~repeats))


@form_of("furthest_point_sample")
def _sample(
    points: Tensor,
    num_samples: int,
    lengths: Tensor | None,
    starts: Tensor | None,
    start: int,
    ptr: Tensor | None = None,
    sample_ptr: Tensor | None = None,
    max_points: int | None = None,
) -> Tensor:
    points, clouds = as_batch(points, lengths, ptr)
    usable = finite_only(points, clouds)
    if ptr is None:
        sizes = (clouds + 1).sum(1, keepdim=True)
        first = own = torch.zeros_like(sizes)
    else:
        first, sizes = ptr[:-1, None].long(), (ptr[1:] - ptr[:-1])[:, None]
        own = counting(sizes.shape[0], ptr)[:, None]
    starts = first + start if starts is None else starts.long()
    starts = starts if starts.dim() == 2 else starts[:, None]
    starts = _usable_starts(starts, clouds, usable, own.where(sizes > 0, -1))
    count = starts.shape[1]
    starts = padded(starts, 1, 1, -1)

    if ptr is None:
        slots = counting(num_samples, points)
        opening = starts.index_select(1, slots.clamp(max=count))
        return take_samples(points, usable, torch.zeros_like(slots), opening)[0]
    # Packed clouds take their turns one after another.
    bounds = counting(ptr.shape[0], ptr) * num_samples if sample_ptr is None else sample_ptr.long()
    total = sizes.shape[0] * num_samples if sample_ptr is None else num_samples
    cloud_of_slots = segment_of_rows(bounds, total)
    place = counting(total, ptr) - bounds[cloud_of_slots]
    opening = starts[cloud_of_slots, place.clamp(max=count)]
    picks = take_samples(points, usable, cloud_of_slots, opening[None])[0][0]
    return picks.reshape(sizes.shape[0], num_samples) if sample_ptr is None else picks
