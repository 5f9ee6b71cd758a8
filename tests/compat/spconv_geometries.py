"""Layers of random geometry, on whichever spconv is given. As a program: on the installed one."""

import random
import sys

import numpy as np
import torch

KINDS = "SubMConv", "SparseConv", "SparseConvTranspose", "SparseInverseConv", "SparseMaxPool"


def sixteenths(generator, *shape):
    return torch.randint(-32, 33, shape, generator=generator) / 16


def network(spconv, kind, ndim, draw):
    def each_axis(*values):
        return [draw.choice(values) for _ in range(ndim)]

    size = each_axis(1, 3, 3, 5) if kind == "SubMConv" else each_axis(1, 2, 3, 4)
    window = size, each_axis(1, 2, 2, 3), each_axis(0, 1, 2), each_axis(1, 1, 2)
    if max(size) == 1 and kind != "SubMConv":
        window = size, window[1], 0, 1

    def layer(kind):
        return getattr(spconv, f"{kind}{ndim}d")

    if kind == "SparseMaxPool":
        return spconv.SparseSequential(layer(kind)(*window), layer("SubMConv")(3, 2, 3))
    if kind == "SparseInverseConv":
        down = layer("SparseConv")(3, 4, *window, indice_key="down")
        return spconv.SparseSequential(down, layer(kind)(4, 2, size, "down"))
    return spconv.SparseSequential(layer(kind)(3, 4, *window), layer("SubMConv")(4, 2, 3))


def layer_answers(spconv, seed, device="cpu"):
    """The sorted voxels, their features and the shape. Every sum is exact."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    ndim = 1 + seed // len(KINDS) % 3
    model = network(spconv, KINDS[seed % len(KINDS)], ndim, draw)
    state = model.state_dict()
    model.load_state_dict({key: sixteenths(generator, *state[key].shape) for key in sorted(state)})
    shape = [draw.randint(9, (60, 20, 12)[ndim - 1]) for _ in range(ndim)]
    indices = (torch.rand(2, *shape, generator=generator) < 0.4 / ndim).nonzero().int()
    indices = indices[torch.randperm(len(indices), generator=generator)].contiguous()
    feats = sixteenths(generator, len(indices), 3)
    with torch.no_grad():
        out = model.to(device)(
            spconv.SparseConvTensor(feats.to(device), indices.to(device), shape, 2)
        )
    order = torch.from_numpy(np.lexsort(out.indices.cpu().numpy().T[::-1]))
    return out.indices[order], out.features[order], torch.tensor(out.spatial_shape)


def voxel_answers(utils, seed, device="cpu"):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    size = [draw.choice([0.05, 0.16, 0.3, 1.0]) for _ in range(3)]
    corners = [draw.uniform(-2, -0.5) for _ in size] + [draw.uniform(0.5, 2) for _ in size]
    limits = draw.choice([20, 5000]), draw.choice([1, 5])
    voxelize = utils.PointToVoxel(size, corners, 4, *limits, torch.device(device))
    points = torch.randn(2000, 4, generator=generator).to(device)
    return *voxelize.generate_voxel_with_id(points), torch.tensor(voxelize.grid_size)


def answers(spconv, utils, device="cpu"):
    layers = {f"layers {seed}": layer_answers(spconv, seed, device) for seed in range(300)}
    return layers | {f"voxels {seed}": voxel_answers(utils, seed, device) for seed in range(30)}


if __name__ == "__main__":
    import spconv.pytorch.utils

    assert spconv.__name__ == "spconv"
    torch.set_num_threads(1)  # its CPU loops race
    torch.save(answers(spconv.pytorch, spconv.pytorch.utils), sys.argv[1])
