"""What the originals compute, in slow and plain PyTorch on the CPU."""

import math

import torch

from torch_pcops.compat.torchsparse.nn.utils import get_kernel_offsets


def dist2(query, points):
    """(B, M, N), inf where a point is not finite. Exact on the lattices that the tests use."""
    squares = (query.double()[:, :, None] - points.double()[:, None]).square().sum(3)
    return squares.nan_to_num(math.inf, math.inf)


def tie_order(n, threads):
    bits = min(n, threads).bit_length() - 1
    return torch.tensor(sorted(range(n), key=lambda k: (f"{k % 2**bits:0{bits}b}"[::-1], k)))


def sample_rows(row_of, eligible, first, m, threads):
    """One cloud's samples, given the distances from a sample to all the points."""
    order = tie_order(len(eligible), threads)
    running, samples = torch.where(eligible, math.inf, -math.inf).double(), [first]
    while len(samples) < m:
        running = running.fmin(row_of(samples[-1]))
        samples.append(int(order[running[order].argmax()]))
    return samples[:m]


def sample(xyz, m, threads=1024, skip_origin=False):
    out = torch.zeros(len(xyz), m, dtype=torch.int32)
    for cloud, row in zip(xyz.double(), out, strict=True):
        finite = cloud.isfinite().all(1)
        eligible = finite & ~(skip_origin & (cloud.square().sum(1) <= 1e-3))
        if eligible.any():
            first = next(
                k for k in tie_order(len(cloud), threads).tolist() if (eligible if k else finite)[k]
            )

            def row_of(k, cloud=cloud):
                return (cloud - cloud[k]).square().sum(1)

            row[:] = torch.tensor(sample_rows(row_of, eligible, first, m, threads))
    return out


def sample_by_matrix(dist, m):
    out = torch.zeros(len(dist), m, dtype=torch.int32)
    for matrix, row in zip(dist.double(), out, strict=True):
        if len(matrix):
            everyone = torch.ones(len(matrix), dtype=torch.bool)
            row[:] = torch.tensor(sample_rows(matrix.__getitem__, everyone, 0, m, 1024))
    return out


def balls(new_xyz, xyz, low, high, k, coincident=False):
    d2 = dist2(new_xyz, xyz)
    inside = ((d2 >= low**2) & (d2 < high**2)) | (coincident & (d2 == 0))
    out = torch.zeros(*d2.shape[:2], k, dtype=torch.int32)
    for mask, row in zip(inside.flatten(0, 1), out.flatten(0, 1), strict=True):
        if hits := mask.nonzero()[:, 0].tolist():
            row[:] = torch.tensor((hits + hits[:1] * k)[:k])
    return out


def nearest(query, points, k):
    """Squared distances and int32 indices, with inf and 0 for a missing neighbour."""
    d2 = torch.nn.functional.pad(dist2(query, points), (0, k), value=math.inf)
    d2, idx = (x[..., :k] for x in d2.sort(dim=2, stable=True))
    return d2, idx.masked_fill(d2.isinf(), 0).int()


def rows_at(rows, idx):
    """rows[idx], with zeros for -1."""
    assert ((idx >= -1) & (idx < len(rows))).all()
    return torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])[idx.long()]


def gather(features, idx):
    out = features.new_zeros(*features.shape[:2], *idx.shape[1:])
    for b in range(len(features)):
        out[b] = rows_at(features[b].T, idx[b]).movedim(-1, 0)
    return out


def interpolate(features, idx, weight):
    return (gather(features, idx) * weight.masked_fill(idx < 0, 0)[:, None]).sum(3)


def adjoint(function, shape, grad):
    """The gradient of a linear function of one tensor of this shape."""
    x = torch.zeros(shape, dtype=torch.float64, requires_grad=True)
    if not x.numel() or not (out := function(x)).requires_grad:
        return x.detach()
    return torch.autograd.grad(out, x, grad.double())[0]


def fnv(coords):
    hashes = []
    for row in coords.tolist():
        value = 0xCBF29CE484222325
        for word in row:
            value = (value ^ word % 2**32) * 0x100000001B3 % 2**64
        hashes.append((value >> 60) ^ (value % 2**60))
    return torch.tensor(hashes, dtype=torch.int64)


def hashes(coords, offsets):
    if offsets is None:
        return fnv(coords)
    moved = coords.long() + torch.nn.functional.pad(offsets, (0, 1))[:, None]
    return fnv(moved.flatten(0, 1)).view(len(offsets), len(coords))


def positions(queries, references):
    first = {key: i for i, key in reversed(list(enumerate(references.tolist())))}
    found = [first.get(key, -1) for key in queries.flatten().tolist()]
    return torch.tensor(found, dtype=torch.int64).view(queries.shape)


def voxelize(feats, idx, counts):
    sums = feats.new_zeros(len(counts), feats.shape[1])
    divisor = rows_at(counts, idx)
    used = idx >= 0
    share = torch.where(divisor == 0, 0, 1 / divisor.double())
    return sums.index_add(0, idx[used].long(), (feats * share[:, None])[used])


def devoxelize(feats, idx, weights):
    return (rows_at(feats, idx) * weights.masked_fill(idx < 0, 0)[..., None]).sum(1)


def pair_conv(feats, kernel, pairs, counts, rows):
    out = feats.new_zeros(rows, kernel.shape[2])
    for weight, group in zip(kernel, pairs.long().split(counts.tolist()), strict=True):
        out = out.index_add(0, group[:, 1], feats[group[:, 0]] @ weight)
    return out


def voxel_conv(feats, coords, weight, offsets, out_coords):
    """Output p sums feats[p + offsets[k]] @ weight[k].

    A voxel is its first row, except that a row reads itself where the outputs are the inputs.
    """
    row = {tuple(voxel): i for i, voxel in reversed(list(enumerate(coords.tolist())))}
    out = feats.new_zeros(len(out_coords), weight.shape[2])
    for matrix, (dx, dy, dz) in zip(weight, offsets.tolist(), strict=True):
        read = [row.get((x + dx, y + dy, z + dz, b), -1) for x, y, z, b in out_coords.tolist()]
        if out_coords is coords and dx == dy == dz == 0:
            read = list(range(len(coords)))
        out = out + rows_at(feats @ matrix, torch.tensor(read, dtype=torch.int64))
    return out


def downsampled(coords, size, stride, spacing):
    """The original's rule for the output voxels."""
    step = torch.tensor([*(s * t for s, t in zip(stride, spacing, strict=True)), 1])
    if not len(coords) or all(s in (1, k) for s, k in zip(stride, size, strict=True)):
        voxels = coords // step * step
    else:
        moves = torch.nn.functional.pad(get_kernel_offsets(size, spacing), (0, 1))
        voxels = (coords[:, None] + moves).flatten(0, 1)
        voxels = voxels[((voxels % step == 0) & (voxels >= coords.amin(0))).all(1)]
    return voxels.roll(1, 1).unique(dim=0).roll(-1, 1).int()
