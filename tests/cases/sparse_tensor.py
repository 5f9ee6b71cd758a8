import itertools
import math

import torch

from tests.cases import Case
from torch_pcops import nn, sparse


def random_voxels(count, span=4, batches=2):
    """Up to `count` distinct voxels around the origin, in random order."""
    xyz = torch.randint(-span, span, (count, 3))
    voxels = torch.cat([torch.randint(batches, (count, 1)), xyz], 1).unique(dim=0)
    return voxels[torch.randperm(len(voxels))].int()


def crowded_voxels(count):
    """Exactly `count` voxels, of the smallest pair of cubes that they fill at most half."""
    side = max(math.ceil(count ** (1 / 3)), 2)
    places = torch.randperm(2 * side**3)[:count]
    batch, *xyz = torch.unravel_index(places, (2, side, side, side))
    return torch.stack([batch, *(x - side // 2 for x in xyz)], 1).int()


def rows_of(coords, wanted):
    """The row of `coords` that holds each of the lists in `wanted`, or -1."""
    rows = {tuple(voxel): row for row, voxel in enumerate(coords.tolist())}
    return torch.tensor([rows.get(tuple(voxel), -1) for voxel in wanted], dtype=torch.int64)


def rows_or_zero(feats, rows):
    return torch.cat([feats, feats.new_zeros(1, feats.shape[1])])[rows]


def conv_reference(feats, coords, weight, stride):
    offsets = list(itertools.product((-1, 0, 1), repeat=3))
    outputs = coords.tolist()
    if stride > 1:
        moved = ((b, x - i, y - j, z - k) for b, x, y, z in outputs for i, j, k in offsets)
        on_grid = (v for v in moved if all(x % stride == 0 for x in v[1:]))
        outputs = sorted({(b, *(x // stride for x in xyz)) for b, *xyz in on_grid})
    out = feats.new_zeros(len(outputs), weight.shape[2])
    for matrix, (i, j, k) in zip(weight, offsets, strict=True):
        read = [(b, stride * x + i, stride * y + j, stride * z + k) for b, x, y, z in outputs]
        rows = rows_of(coords, read)
        out = out.index_add(0, (rows >= 0).nonzero()[:, 0], feats[rows[rows >= 0]] @ matrix)
    return out


def conv_inputs(n):
    coords = crowded_voxels(2 * n)
    return {
        "feats": torch.randn(len(coords), 3, dtype=torch.float64),
        "coords": coords,
        "weight": torch.randn(27, 3, 5, dtype=torch.float64),
    }


def conv_case(name, stride):
    def function(feats, coords, weight):
        return sparse.conv3d(sparse.SparseTensor(feats, coords), weight, None, 3, stride).feats

    def reference(feats, coords, weight):
        return conv_reference(feats, coords, weight, stride)

    options = {"terms": 256, "double_backward": True, "static_shape": stride == 1}
    return Case(name, function, conv_inputs, reference, ("feats", "weight"), **options)


def grouped_case(name, stride):
    def function(feats, coords, weight):
        x = sparse.SparseTensor(feats, coords)
        return sparse.conv3d(x, weight, None, 3, stride, groups=3).feats

    def reference(feats, coords, weight):
        parts = zip(feats.chunk(3, 1), weight.chunk(3, 2), strict=True)
        return torch.cat([conv_reference(x, coords, w, stride) for x, w in parts], 1)

    def inputs(n):
        return conv_inputs(n) | {"weight": torch.randn(27, 1, 6, dtype=torch.float64)}

    options = {"terms": 256, "double_backward": True, "static_shape": stride == 1}
    return Case(name, function, inputs, reference, ("feats", "weight"), **options)


def dense_case():
    """Behind a pool of one voxel, which refuses the complex features that `dense` alone takes."""

    def function(feats, coords):
        return pool(sparse.SparseTensor(feats, coords)).dense((3, 2, 4), origin=-1, batch_size=2)

    def reference(feats, coords):
        cells = itertools.product(range(2), range(-1, 2), range(-1, 1), range(-1, 3))
        return rows_or_zero(feats, rows_of(coords, cells)).unflatten(0, (2, 3, 2, 4)).movedim(4, 1)

    def inputs(n):
        return {name: value for name, value in conv_inputs(n).items() if name != "weight"}

    pool = nn.SparseAvgPool3d(1)
    return Case("dense", function, inputs, reference, ("feats",), double_backward=True)


def cells_of(points, batch, size):
    """Each point's (batch, x, y, z), which for one that is not finite no voxel has."""
    return [
        (b, *map(math.floor, xyz)) if all(map(math.isfinite, xyz)) else (-1, 0, 0, 0)
        for b, xyz in zip(batch.tolist(), (points / size).tolist(), strict=True)
    ]


def voxelize_reference(points, feats, batch, voxel_size, reduce):
    cells = cells_of(points, batch, voxel_size)
    coords = torch.tensor(sorted({cell for cell in cells if cell[0] >= 0})).view(-1, 4).int()
    inverse = rows_of(coords, cells)
    pool = {"mean": lambda x: x.mean(0), "max": lambda x: x.max(0)[0], "first": lambda x: x[0]}
    pooled = [pool[reduce](feats[inverse == row])[None] for row in range(len(coords))]
    return torch.cat([feats[:0], *pooled]), coords, inverse


def point_inputs(n):
    """Points away from the faces of voxels of size 0.5, also once rounded to half precision."""
    cells = torch.randint(-2, 2, (3 * n, 3))
    points = (cells + torch.rand(3 * n, 3, dtype=torch.float64) * 0.6 + 0.2) / 2
    return {"points": points, "batch": torch.randint(2, (3 * n,)), "voxel_size": 0.5}


def voxelize_case(reduce):
    def function(points, feats, batch, voxel_size):
        x, inverse = sparse.voxelize(points, feats, voxel_size, batch=batch, reduce=reduce)
        return x.feats, x.coords, inverse

    return Case(
        f"voxelize_{reduce}",
        function,
        lambda n: point_inputs(n) | {"feats": torch.randn(3 * n, 5, dtype=torch.float64)},
        lambda **inputs: voxelize_reference(**inputs, reduce=reduce),
        ("feats",),
        ("points",),
        double_backward=True,
        static_shape=False,
    )


def devoxelize_reference(feats, coords, points, batch, voxel_size, mode):
    cells = cells_of(points, batch, voxel_size)
    if mode == "nearest":
        return rows_or_zero(feats, rows_of(coords, cells))
    fraction = (points / voxel_size).nan_to_num(0, 0, 0) % 1
    total, sums = 0, 1e-8
    for i, j, k in itertools.product((0, 1), repeat=3):
        rows = rows_of(coords, [(b, x + i, y + j, z + k) for b, x, y, z in cells])
        weight = fraction.where(torch.tensor([i, j, k]) == 1, 1 - fraction).prod(1) * (rows >= 0)
        total, sums = total + weight[:, None] * rows_or_zero(feats, rows), sums + weight
    return total / sums[:, None]


def devoxelize_inputs(n):
    coords = crowded_voxels(40 + n)
    feats = torch.randn(len(coords), 5, dtype=torch.float64)
    return {"feats": feats, "coords": coords} | point_inputs(n)


def devoxelize_case(mode, differentiable):
    def function(feats, coords, points, batch, voxel_size):
        x = sparse.SparseTensor(feats, coords)
        return sparse.devoxelize(x, points, voxel_size, batch=batch, mode=mode)

    return Case(
        f"devoxelize_{mode}",
        function,
        devoxelize_inputs,
        lambda **inputs: devoxelize_reference(**inputs, mode=mode),
        differentiable,
        ("points",),
        double_backward=mode == "nearest",
    )


CASES = [
    conv_case("conv3d_submanifold", 1),
    conv_case("conv3d_strided", 2),
    grouped_case("conv3d_depthwise", 1),
    grouped_case("conv3d_depthwise_strided", 2),
    dense_case(),
    *map(voxelize_case, ("mean", "max", "first")),
    devoxelize_case("nearest", ("feats",)),
    devoxelize_case("trilinear", ("feats", "points")),
]
