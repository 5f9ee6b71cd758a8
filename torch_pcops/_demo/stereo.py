"""From the Middlebury motorcycle pair to a disparity map and a point cloud."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from skimage import color, data
from torch import Tensor

from torch_pcops import crosscheck, photometric_loss, xcorrvol

# The calibration that scikit-image documents for its downscaled pair, in pixels and metres.
FOCAL, CENTRE_X, CENTRE_Y, CENTRE_SHIFT, BASELINE = 994.978, 311.193, 254.877, 31.086, 0.193001
DISPARITIES = 64
REFINE_STEPS = 100


@dataclass
class Pair:
    colour: Tensor  # (H, W, 3), the left view
    left: Tensor  # (1, 1, H, W), grey
    right: Tensor
    truth: Tensor  # (H, W) disparity, NaN where it is unknown


def load(device: torch.device) -> Pair:
    left, right, truth = data.stereo_motorcycle()
    greys = [torch.from_numpy(color.rgb2gray(x)).float()[None, None] for x in (left, right)]
    known = torch.from_numpy(truth).nan_to_num(torch.nan, torch.nan, torch.nan)
    return Pair(*(x.to(device) for x in (torch.from_numpy(left) / 255, *greys, known)))


def match(pair: Pair) -> tuple[Tensor, Tensor, Tensor]:
    """The best disparity, its correlation, and whether the right view agrees; each (H, W)."""
    score, disparity = xcorrvol(pair.left[0], pair.right[0], DISPARITIES, 9).max(0)
    mirrored = xcorrvol(pair.right[0].flip(-1), pair.left[0].flip(-1), DISPARITIES, 9)
    columns = torch.arange(disparity.shape[1], device=disparity.device)
    agreed = crosscheck(columns - disparity, columns + mirrored.max(0).indices.flip(-1))
    return disparity.float(), score, agreed


def residual(pair: Pair, disparity: Tensor) -> Tensor:
    """The census loss between the left view and the right one warped onto it, (H, W)."""
    width = disparity.shape[1]
    source = (torch.arange(width, device=disparity.device) - disparity).clamp(0, width - 1)
    before = source.detach().long().clamp(max=width - 2)
    row = pair.right[0, 0]
    warped = row.gather(1, before).lerp(row.gather(1, before + 1), source - before)
    return photometric_loss(warped[None, None], pair.left, 5, "census_sad", 1e-3)[0, 0]


def refine(pair: Pair, disparity: Tensor, progress: Callable[[int, int], None]) -> Tensor:
    """Descends the photometric loss, with a smoothness prior that gives way at image edges."""
    refined = disparity.clone().requires_grad_()
    optimizer = torch.optim.Adam([refined], lr=3.0, betas=(0.8, 0.9))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.015 ** (1 / REFINE_STEPS))
    flatness = [torch.exp(-10 * pair.left[0, 0].diff(dim=axis).abs()) for axis in (0, 1)]
    for step in range(REFINE_STEPS):
        loss = residual(pair, refined).sum()
        for axis, weight in enumerate(flatness):
            steps = refined.diff(dim=axis)
            roughness = F.smooth_l1_loss(steps, torch.zeros_like(steps), reduction="none", beta=0.2)
            loss = loss + 0.2 * (weight * roughness).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        progress(step + 1, REFINE_STEPS)
    return refined.detach().clamp(0, DISPARITIES - 1)


def unproject(disparity: Tensor) -> Tensor:
    """(H * W, 3) points in metres: x to the right, y down, z away from the camera."""
    rows, columns = (torch.arange(n, device=disparity.device) for n in disparity.shape)
    z = FOCAL * BASELINE / (disparity + CENTRE_SHIFT)
    x, y = (columns - CENTRE_X) * z / FOCAL, (rows[:, None] - CENTRE_Y) * z / FOCAL
    return torch.stack([x, y, z], -1).flatten(0, 1)
