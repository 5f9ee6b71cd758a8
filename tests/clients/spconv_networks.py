"""A program: runs clients' networks on the installed spconv and then on ours, and compares them.

It takes Pointcept's folder, OpenPCDet's, and the folder of the scans if there is one.
"""

import importlib
import sys
from pathlib import Path

import numpy as np
import torch

import torch_pcops.compat
from benchmarks import workloads
from benchmarks.rows.spconv import front_view
from tests.clients.driver import bare_packages


def forget(*roots):
    for name in [name for name in sys.modules if name.partition(".")[0] in roots]:
        del sys.modules[name]


def pointcept_model(root, **options):
    sys.path.insert(0, root)
    return importlib.import_module("pointcept.models").build_model(options)


def spunet(root):
    return pointcept_model(root, type="SpUNet-v1m1", in_channels=6, num_classes=20)


def point_transformer(root):
    options = {"enable_flash": False, "drop_path": 0.0, "shuffle_orders": False}
    return pointcept_model(root, type="PT-v3m1", **options)


def second(root):
    bare_packages(root, "pcdet", "pcdet.utils", "pcdet.models", "pcdet.models.backbones_3d")
    module = importlib.import_module("pcdet.models.backbones_3d.spconv_backbone")
    return module.VoxelBackBone8x({}, 4, np.array([1408, 1600, 40]))


def on_a_room(model, device):
    cells = workloads.voxels("scannet", 1, 0.05)[:, 1:]
    batch = {"grid_coord": cells.long(), "coord": cells * 0.05, "feat": torch.randn(len(cells), 6)}
    batch["offset"] = torch.tensor([len(cells)])
    out = model({name: value.to(device) for name, value in batch.items()})
    return out if isinstance(out, torch.Tensor) else out.feat


def on_a_street(model, device):
    coords = front_view(1).coords.to(device)
    feats = torch.randn(len(coords), 4).to(device)
    batch = model({"voxel_features": feats, "voxel_coords": coords, "batch_size": 1})
    return batch["encoded_spconv_tensor"].dense()


def answer(model, run, device):
    """The output and, where the original can give it, the gradient of all the parameters."""
    torch.manual_seed(0)
    with torch.set_grad_enabled(device == "cuda"):
        out = run(model.to(device), device)
    if device != "cuda":
        return [out]
    grads = torch.autograd.grad(out, list(model.parameters()), torch.randn(out.shape).to(device))
    return [out.detach(), torch.cat([grad.flatten() for grad in grads])]


def main(pointcept, openpcdet, scans=None):
    workloads.scan_folder = scans and Path(scans)
    from spconv.cppconstants import CPU_ONLY_BUILD

    device = "cpu" if CPU_ONLY_BUILD else "cuda"
    torch.set_num_threads(1)  # the original's CPU loops race
    torch_pcops.compat.install(placeholders=["open3d", "wandb"])
    networks = [(spunet, pointcept, on_a_room), (point_transformer, pointcept, on_a_room)]
    networks.append((second, openpcdet, on_a_street))
    real = []
    for build, root, run in networks:
        model = build(root)
        state = {key: value.clone() for key, value in model.state_dict().items()}
        real.append((state, answer(model, run, device)))
    forget("spconv", "cumm", "pointcept", "pcdet")
    torch_pcops.compat.install(override=["spconv", "cumm"])
    for (build, root, run), (state, expected) in zip(networks, real, strict=True):
        (model := build(root)).load_state_dict(state)
        assert any(type(layer).__module__.startswith("torch_pcops") for layer in model.modules())
        pairs = zip(answer(model, run, device), expected, strict=True)
        errors = [((a - b).norm() / b.norm()).item() for a, b in pairs]
        print(build.__name__, "differs by", errors)
        # A ReLU that rounding opens or shuts changes a gradient by far more than it does an output.
        assert all(error < limit for error, limit in zip(errors, (1e-4, 1e-2), strict=False))


if __name__ == "__main__":
    main(*sys.argv[1:])
