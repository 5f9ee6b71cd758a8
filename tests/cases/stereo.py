from functools import partial

import torch

import torch_pcops
from tests.cases import Case

KINDS = ["mse", "sad", "census_mse", "census_sad"]


def windows(image, block_size, shift=0):
    """(..., H, W, block_size²): the window at each (y, x - shift), with borders replicated."""
    h, w = image.shape[-2:]
    offsets = torch.arange(block_size, device=image.device) - block_size // 2
    rows = (torch.arange(h, device=image.device)[:, None] + offsets).clamp(0, h - 1)
    columns = (torch.arange(w, device=image.device)[:, None] + offsets - shift).clamp(0, w - 1)
    return image[..., rows[:, None, :, None], columns[None, :, None, :]].flatten(-2)


def centred(window):
    """Subtracting a member first leaves a flat window exactly 0."""
    window = window - window[..., :1]
    return window - window.mean(-1, keepdim=True)


def correlation(left, right, block_size, disparity):
    a, b = centred(windows(left, block_size)), centred(windows(right, block_size, disparity))
    energy = a.square().sum(-1) * b.square().sum(-1)
    flat = energy == 0
    score = (a * b).sum(-1) / (energy.masked_fill(flat, 1).sqrt() + 1e-8)
    return score.masked_fill(flat, 0).sum(-3)


def xcorrvol(left, right, n_disps, block_size):
    return torch.stack([correlation(left, right, block_size, d) for d in range(n_disps)], -3)


def photometric_loss(estimate, target, block_size, kind="mse", eps=0.1):
    def features(image):
        if not kind.startswith("census"):
            return windows(image, block_size)
        t = windows(image, block_size) - image[..., None]
        return 0.5 * (1 + t / (t * t + eps).sqrt())

    gap = features(estimate) - features(target)
    return (gap.square() if kind.endswith("mse") else gap.abs()).mean(-1).sum(1, keepdim=True)


def proj_nn(xyz0, xyz1, intrinsics, patch_size):
    b, h, w, _ = xyz0.shape
    if xyz0.numel() == 0:
        return torch.zeros(b, h, w, dtype=torch.int64)
    projected = (intrinsics.view(-1, 1, 1, 3, 3) * xyz0[..., None, :]).sum(-1)
    pixel = (projected[..., :2] / projected[..., 2:] + 0.5).floor()
    offsets = torch.arange(patch_size, device=xyz0.device) - patch_size // 2
    u = pixel[..., :1] + offsets.repeat(patch_size)
    v = pixel[..., 1:] + offsets.repeat_interleave(patch_size)
    inside = (projected[..., 2:] > 0) & (u >= 0) & (u < w) & (v >= 0) & (v < h)
    idx = torch.where(inside, v * w + u, 0).long()
    candidates = xyz1.flatten(1, 2)[torch.arange(b).view(b, 1, 1, 1), idx]
    dist2 = (candidates - xyz0[..., None, :]).square().sum(-1)
    least, at = dist2.masked_fill(~inside | dist2.isnan(), torch.inf).min(-1, keepdim=True)
    return torch.where(least.isfinite(), idx.gather(-1, at), -1)[..., 0]


def xcorrvol_inputs(n):
    left, right = torch.randn(2, 2, 2, n // 2 + 2, n + 1, dtype=torch.float64)
    # A window at the corner holds only two values, which must not be nearly equal.
    stripes = 6 * (torch.arange(n // 2 + 2)[:, None] % 2) - 3
    return {"left": left + stripes, "right": right - stripes, "n_disps": 5, "block_size": 4}


def photometric_inputs(kind, n):
    estimate, target = torch.randn(2, 2, 3, n, n + 2, dtype=torch.float64)
    images = {"estimate": estimate.clone(), "target": target.clone()}
    return images | {"block_size": 3 if "sad" in kind else 4, "kind": kind, "eps": 0.5}


def depth_maps(b, h, w, spread=2):
    """Two sets of points near the rays of a camera, on a grid that keeps every distance exact."""
    v, u = torch.meshgrid(torch.arange(h), torch.arange(w), indexing="ij")
    rays = torch.stack([u, v, torch.ones_like(u)], -1).double()
    jitter = torch.randint(-4 * spread, 4 * spread + 1, (2, b, h, w, 3)) * torch.tensor([1, 1, 0])
    xyz0, xyz1 = (rays + jitter / 4) * 2.0 ** torch.randint(0, 2, (2, b, h, w, 1))
    return xyz0.clone(), xyz1.clone()


def proj_nn_inputs(n):
    xyz0, xyz1 = depth_maps(2, n, n + 1)
    cameras = torch.eye(3, dtype=torch.float64).repeat(2, 1, 1)
    cameras[1, :2, 2] = torch.tensor([1, -0.5])
    return {"xyz0": xyz0, "xyz1": xyz1, "intrinsics": cameras, "patch_size": 3}


CASES = [
    Case("xcorrvol", torch_pcops.xcorrvol, xcorrvol_inputs, xcorrvol, ("left", "right"), terms=256),
    *(
        Case(
            f"photometric_{kind}",
            torch_pcops.photometric_loss,
            partial(photometric_inputs, kind),
            photometric_loss,
            ("estimate", "target"),
        )
        for kind in KINDS
    ),
    Case("proj_nn", torch_pcops.proj_nn, proj_nn_inputs, proj_nn),
]
