"""Merging the rows that share a voxel."""

import torch

from torch_pcops import sparse


def check_merging(device):
    for count, span in (1, 1), (129, 2), (5000, 30), (5000, 2**18):
        cells = torch.randint(-span, span, (count, 3))[torch.randint(count, (count,))]
        batch = torch.randint(3, (count,))
        voxels, inverse = torch.cat([batch[:, None], cells], 1).unique(dim=0, return_inverse=True)
        points, rows = (cells + 0.5).to(device), torch.arange(count, device=device)[:, None]
        x, found = sparse.voxelize(points, rows, 1.0, batch=batch.to(device), reduce="first")
        assert x.coords.cpu().equal(voxels.int()) and found.cpu().equal(inverse)
        firsts = torch.full((len(voxels),), count).scatter_reduce(
            0, inverse, rows.cpu()[:, 0], "amin"
        )
        assert x.feats[:, 0].cpu().equal(firsts)


CHECKS = {"merge_voxels": check_merging}
