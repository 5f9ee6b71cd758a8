"""The repositories that are built on the PointNet++ extensions, with nothing compiled."""

import importlib
import sys
import types

import pytest
import torch
from torch.nn import functional as F

from benchmarks import workloads
from tests.clients.driver import assert_learns, bare_packages, drive, placeholders

pytestmark = pytest.mark.slow


def rooms(device, count=2048):
    points = workloads.clouds("scannet", 4, count).to(device)
    points = points - points.mean(1, keepdim=True)
    return points / points.abs().max()


def four_networks(device, package):
    # Their trainer's base class no longer accepts them, and plays no part in the networks.
    sys.modules["pytorch_lightning"] = types.SimpleNamespace(LightningModule=torch.nn.Module)
    from pointnet2 import models
    from pointnet2_ops import pointnet2_modules

    assert pointnet2_modules.__name__.startswith("torch_pcops") == (package == "ours")
    points = rooms(device, 1200)
    for name in "ClassificationSSG", "ClassificationMSG", "SemSegSSG", "SemSegMSG":
        model = getattr(models, f"PointNet2{name}")({"model.use_xyz": True}).to(device)
        if "SemSeg" in name:
            inputs, labels = points.repeat(1, 1, 3), (points[..., 2] > 0).long()
        else:
            inputs, labels = points.repeat(1, 1, 2), torch.arange(4, device=device)
        assert_learns(model, lambda m=model, x=inputs, y=labels: F.cross_entropy(m(x), y))


@pytest.mark.parametrize("package", ["ours", "theirs"])
def test_pointnet2_pytorch(checkout, device, package):
    root = checkout("pointnet2_pytorch")
    path = [root, root / "pointnet2_ops_lib"][: 1 + (package == "theirs")]
    unused = placeholders("h5py", "lmdb", "msgpack_numpy", "torchvision", "tqdm")
    drive(four_networks, device, package, path=path, options=unused)


def votenet_backbone(device):
    from backbone_module import Pointnet2Backbone

    model, points = Pointnet2Backbone().to(device), rooms(device, 4096)[:2] * 3
    assert_learns(model, lambda: (model(points)["fp2_features"] - 1).square().mean(), 8, 0.02)


def test_votenet(checkout, device):
    drive(votenet_backbone, device, path=[checkout("votenet") / "models"])


def chamfer_loss(device):
    from extensions.chamfer_dist import ChamferDistanceL2

    a, b = (x.requires_grad_() for x in torch.rand(2, 3, 200, 3, device=device))
    squares = (a[:, :, None] - b[:, None]).square().sum(3)
    losses = ChamferDistanceL2()(a, b), squares.amin(1).mean() + squares.amin(2).mean()
    torch.testing.assert_close(*((x, *torch.autograd.grad(x, (a, b))) for x in losses))


def test_point_mae(checkout, device):
    drive(chamfer_loss, device, path=[checkout("point_mae")])


def mmdetection3d_ops(device, root):
    inner = "mmdet3d.ops.furthest_point_sample", "mmdet3d.ops.group_points"
    bare_packages(root, "mmdet3d", "mmdet3d.ops", *inner)

    def op(folder, name, file=None):
        return getattr(importlib.import_module(f"mmdet3d.ops.{folder}.{file or folder}"), name)

    points, features = rooms(device, 500), torch.randn(4, 8, 500, device=device)
    picks = op("furthest_point_sample", "furthest_point_sample")(points, 50)
    centres = op("gather_points", "gather_points")(points.mT.contiguous(), picks).mT.contiguous()
    assert centres.equal(points.take_along_dim(picks.long()[..., None], 1))
    distances = (centres[:, :, None] - points[:, None]).norm(dim=3)
    assert picks[:, 1].equal(distances[:, 0].argmax(1).int())
    nearest = distances.topk(3, largest=False)
    assert op("knn", "knn")(3, points, centres).mT.equal(nearest.indices.int())
    found, idx = op("interpolate", "three_nn", "three_nn")(centres, points)
    torch.testing.assert_close((found, idx.long()), tuple(nearest))
    grouped = op("group_points", "grouping_operation")(features, idx)
    blended = op("interpolate", "three_interpolate", "three_interpolate")(features, idx, found)
    torch.testing.assert_close(blended, (grouped * found[:, None]).sum(3))
    balls = op("ball_query", "ball_query")(0, 0.3, 4, points, centres)
    assert balls[..., 0].equal((distances < 0.3).int().argmax(2).int())


def test_mmdetection3d_0_17(checkout, device):
    drive(mmdetection3d_ops, device, checkout("mmdetection3d_0_17"))
