"""The scenes on which detectors are driven. PCOPS_CLIENT_SCANS is the folder of the real scans."""

import numpy as np
import torch

from torch_pcops import boxes

# The x, y and yaw of cars that are put into the street scan.
_CARS = [(9, -2, 0.1), (14, 4, 1.3), (21, -5, -0.6), (27, 2, 2.9), (33, -9, 0.7), (12, -10, -1.9)]


def street(scans):
    """(N, 4) points of a lidar scan with cars standing in it, and the cars' (T, 7) boxes."""
    points = torch.from_numpy(np.fromfile(scans / "semantickitti.bin", np.float32)).view(-1, 4)
    cars = torch.tensor([[x, y, -0.9, 3.9, 1.6, 1.56, yaw] for x, y, yaw in _CARS])
    cars[:, 3:6] *= 0.9 + 0.2 * torch.rand(len(cars), 3)
    parts = [points[boxes.points_in_boxes(points[:, :3], cars, margin=0.3) < 0]]
    for car in cars:
        local = torch.rand(400, 3) - 0.5
        local[torch.arange(400), torch.randint(3, (400,))] = torch.randn(400).sign() / 2
        u, v, w = (0.98 * local * car[3:6]).unbind(1)
        c, s = car[6].cos(), car[6].sin()
        xyz = torch.stack([c * u - s * v, s * u + c * v, w], 1) + car[:3]
        parts.append(torch.cat([xyz, 0.5 + local[:, :1]], 1))
    points = torch.cat(parts)
    return points[torch.randperm(len(points))], cars


def room(scans):
    """(N, 3) points of an indoor scan, and upright (T, 6) boxes around some of them."""
    points = torch.from_numpy(np.fromfile(scans / "scannet.bin", np.float32)).view(-1, 6)[:, :3]
    centres = points[torch.randperm(len(points))[:5]]
    return points, torch.cat([centres, 0.6 + torch.rand(5, 3)], 1)


def take_steps(model, loss_of_step, steps, rate):
    """The losses of `steps` steps of Adam, each with finite gradients that are not all zero."""
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps + 3)
    for module in model.modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.momentum = 0.3  # so that so few steps leave statistics to detect with
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := loss_of_step()).backward()
        assert 0 < torch.nn.utils.clip_grad_norm_(model.parameters(), 10) < torch.inf
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses


def assert_detections(found, scores):
    assert len(found) == len(scores) > 0
    assert found.isfinite().all() and scores.isfinite().all()


def assert_finds(cars, found, scores):
    """The best detections, as many as there are cars, match them at a 3D IoU above 0.7."""
    best = found[scores.argsort(descending=True)[: len(cars)]]
    overlaps = boxes.iou(cars, best.cpu()).amax(1)
    print("IoU of each car:", overlaps.tolist())
    assert overlaps.min() > 0.7
