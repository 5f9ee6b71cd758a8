import copy
import itertools
import math
import pickle

import numpy as np
import pytest
import torch

from tests.compat import references
from tests.support import assert_equal, assert_rounded, golden, golden_cases, raises_fault
from torch_pcops.compat import torchsparse, torchsparse_backend, torchsparse_cuda
from torch_pcops.compat.torchsparse import PointTensor, SparseTensor
from torch_pcops.compat.torchsparse import nn as spnn
from torch_pcops.compat.torchsparse.backbones import SparseResUNet42
from torch_pcops.compat.torchsparse.nn import functional as F
from torch_pcops.compat.torchsparse.nn.functional.conv import ConvolutionFunction
from torch_pcops.compat.torchsparse.nn.utils import get_kernel_offsets
from torch_pcops.compat.torchsparse.utils.collate import sparse_collate_fn
from torch_pcops.compat.torchsparse.utils.quantize import sparse_quantize


def recorded(prefix):
    return pytest.mark.parametrize("case", golden_cases("sparse", prefix))


def cloud(device, channels=3, stride=(1, 1, 1), low=-4, high=5):
    cells = torch.cat([torch.randint(low, high, (150, 3)), torch.randint(2, (150, 1))], 1).unique(
        dim=0
    )
    coords = (cells[torch.randperm(len(cells))] * torch.tensor([*stride, 1])).int()
    feats = torch.randn(len(coords), channels, dtype=torch.float64)
    return SparseTensor(feats, coords, stride).to(device, non_blocking=False)


@recorded("raw_")
@pytest.mark.sanitizer
def test_recorded_pair_convolutions(device, case):
    g = golden("sparse", case, device)
    feats, weight = g["feats"].requires_grad_(), g["weight"].requires_grad_()
    pairs = g["neighbor_map"], g["neighbor_offset"].cpu(), g["transpose"]
    out, grads = torch.ones_like(g["out"]), [torch.ones_like(feats), torch.ones_like(weight)]
    torchsparse.backend.convolution_forward_cuda(feats, out, weight, *pairs)
    assert_equal(out, g["out"] + 1)
    torchsparse_cuda.sparseconv_forward(feats, out, weight, *pairs)
    assert_equal(out, g["out"])
    torchsparse_backend.sparseconv_backward(
        feats, grads[0], g["grad_out"], weight, grads[1], *pairs
    )
    assert_equal(grads, [g["grad_feats"], g["grad_weight"]])
    out = ConvolutionFunction.apply(feats, weight, *pairs[:2], g["sizes"].tolist(), pairs[2])
    assert_equal(torch.autograd.grad(out, [feats, weight], g["grad_out"]), grads)
    if "table" in g:
        found = (g["table"] != -1).nonzero().int()
        listed = torchsparse_cuda.convert_map_forward(g["table"].int(), *found.T)
        assert_equal(listed, g["neighbor_map"])


@pytest.mark.filterwarnings("ignore:torchsparse 1.4 ignores dilation")
@recorded("conv_")
def test_recorded_layers(device, case):
    g = golden("sparse", case, device)
    size, stride, dilation = g["kernel_size"], g["stride"], g["dilation"]
    layer = spnn.Conv3d(
        *g["weight"].shape[1:], size, stride, dilation, "bias" in g, g["transposed"]
    )
    layer.to(device).load_state_dict(
        {"kernel": g["weight"]} | ({"bias": g["bias"]} if "bias" in g else {})
    )
    x = SparseTensor(g["feats"].requires_grad_(), g["coords"], g["tensor_stride"])
    if g["transposed"]:
        spacing = [total // step for total, step in zip(x.s, layer.stride, strict=True)]
        fine = SparseTensor(g["out"], g["out_coords"], spacing)
        coarse = F.conv3d(fine, g["weight"].mT, size, stride=stride)
        assert_equal(coarse.C, g["coords"])
        x = coarse + SparseTensor(g["feats"] - coarse.F, coarse.C)
    out = layer(x)
    assert_equal(out.C, g["out_coords"])
    assert_rounded(out.F, g["out"], 27)
    out.F.backward(g["grad_out"])
    assert_rounded(g["feats"].grad, g["grad_feats"], 27)
    assert_rounded(layer.kernel.grad, g["grad_weight"], 27)
    if "bias" in g:
        assert_rounded(layer.bias.grad, g["grad_bias"], 27)


def assert_as_recorded(g, functions, *where):
    feats = g["feats"].requires_grad_()
    for function in functions:
        out = function(feats, *where)
        assert_rounded(out, g["out"], 8)
        assert_rounded(torch.autograd.grad(out, feats, g["grad_out"])[0], g["grad_feats"], 64)


@pytest.mark.sanitizer
def test_recorded_voxelization(backend):
    g = golden("sparse", "voxelize", backend)
    idx = F.sphashquery(F.sphash(g["point_coords"]), F.sphash(g["voxel_coords"]))
    assert_equal(idx, g["idx"].long())
    assert_equal(F.spcount(idx.int(), len(g["counts"])), g["counts"])
    assert_as_recorded(g, [F.spvoxelize, F.VoxelizeFunction.apply], idx, g["counts"])


@recorded("devoxelize_")
def test_recorded_devoxelization(device, case):
    g = golden("sparse", case, device)
    points, scale = g["points"], g["scale"]
    cells = torch.cat([(points[:, :3] / scale).floor() * scale, points[:, 3:]], 1).int()
    corners = F.sphash(cells, get_kernel_offsets(2, scale, device=device))
    idx = F.sphashquery(corners, F.sphash(g["voxel_coords"]))
    assert_equal(idx, g["idx"].long())
    assert_rounded(F.calc_ti_weights(points, idx, scale), g["weights"], 8)
    assert_as_recorded(g, [F.spdevoxelize, F.DevoxelizeFunction.apply], idx.T, g["weights"].T)


@pytest.mark.parametrize("scale", [3, 41])
def test_weights_of_points_on_a_face_follow_the_callers_cell(device, scale):
    faces = torch.arange(1, 400, device=device).float() * scale
    x = torch.cat([faces.nextafter(faces - 1), faces, faces.nextafter(faces + 1)])
    points, idx = torch.nn.functional.pad(x[:, None], (0, 3)), torch.zeros(8, len(x)).long()
    upper = F.calc_ti_weights(points, idx.to(device), scale)[4]
    assert_rounded(((x / scale).floor() + upper) * scale, x)


@pytest.mark.cuda
@pytest.mark.huge
def test_hashes_past_two_to_the_31():
    coords = torch.randint(-999, 999, (80_000_000, 4), dtype=torch.int32, device="cuda")
    offsets = get_kernel_offsets(3)
    last = F.sphash(coords, offsets.cuda())[:, -9:]
    assert_equal(last, references.hashes(coords[-9:].cpu(), offsets))


def test_recorded_hashes(backend):
    g = golden("sparse", "hash", backend)
    assert_equal(torchsparse_cuda.hash_forward(g["coords"]), g["hash"])
    assert_equal(F.sphash(g["coords"], g["offsets"]), g["kernel_hash"])


def test_recorded_offsets_and_quantization():
    for name, offsets in golden("sparse", "offsets").items():
        size = [int(digit) for digit in name[1:]]
        assert_equal(get_kernel_offsets(size if len(size) == 3 else size[0]), offsets)
    g = golden("sparse", "quantize")
    points = g["points"].numpy()
    found = sparse_quantize(points, g["voxel_size"], return_index=True, return_inverse=True)
    assert_equal([torch.tensor(x) for x in found], [g["coords"], g["index"], g["inverse"]])
    assert np.array_equal(sparse_quantize(points, (g["voxel_size"],) * 3), found[0])
    assert sparse_quantize(points[:0]).shape == (0, 3)
    with pytest.raises(ValueError, match="finite"):
        sparse_quantize(points * math.nan)


@pytest.mark.parametrize("n", [0, 1, 30_000])
def test_query_finds_the_first_of_any_keys(backend, n):
    keys = torch.randint(-n // 2, n // 2 + 1, (n,)) << 40
    queries = torch.cat([torch.randint(-n - 1, n + 1, (9000,)) << 40, torch.tensor([0, -1])])
    expected = references.positions(queries, keys)
    queries, keys = queries.to(backend), keys.to(backend)
    assert_equal(F.sphashquery(queries.view(2, -1), keys), expected.view(2, -1))
    values = torch.arange(n, device=backend) * 3
    found, _, _, _ = torchsparse_cuda.query_forward(queries, keys, values)
    assert_equal(found, (expected * 3 + 1).clamp(min=0))


@pytest.mark.parametrize("spacing", [(1, 1, 1), (2, 4, 3)])
@pytest.mark.parametrize(
    ("size", "stride"),
    [
        *itertools.product([(1, 1, 1), (2, 2, 2), (3, 3, 3), (4, 3, 2)], [(1, 1, 1), (2, 2, 2)]),
        ((3, 3, 3), (3, 3, 3)),
        ((3, 1, 5), (1, 1, 1)),
        ((3, 1, 5), (2, 1, 3)),
        ((2, 3, 2), (2, 1, 2)),
    ],
)
def test_any_geometry_down_and_up(device, size, stride, spacing):
    x = cloud(device, stride=spacing)
    offsets, coords, feats = get_kernel_offsets(size, spacing), x.C.cpu(), x.F.cpu()
    weight = torch.randn(len(offsets), 3, 3, dtype=torch.float64)
    coarse = (
        coords if stride == (1, 1, 1) else references.downsampled(coords, size, stride, spacing)
    )
    down = references.voxel_conv(feats, coords, weight, offsets, coarse)
    up = references.voxel_conv(down, coarse, weight, -offsets, coords)
    for _ in ("building the map", "finding it cached"):
        y = F.conv3d(x, weight.to(device), size, stride=stride)
        z = F.conv3d(y, weight.to(device), size, stride=stride, transposed=True)
        assert_equal([y.C, z.C], [coarse, coords])
        assert y.s == tuple(s * t for s, t in zip(stride, spacing, strict=True)) and z.s == spacing
        assert_rounded(y.F, down, 81)
        assert_rounded(z.F, up, 81 * 81)


@pytest.mark.parametrize("low", [-9, -8])
@pytest.mark.parametrize("sizes", [(2, 2, 2), (3, 3, 2), (2, 4, 3)])
@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.sanitizer
def test_strided_layers_in_a_row(device, low, sizes, shift):
    x = cloud(device, low=low, high=9)
    for size in sizes:
        coords, weight = x.C.cpu(), torch.randn(size**3, 3, 3, dtype=torch.float64)
        coarse = references.downsampled(coords, (size,) * 3, (2, 2, 2), x.s)
        feats = references.voxel_conv(
            x.F.cpu(), coords, weight, get_kernel_offsets(size, x.s), coarse
        )
        x = F.conv3d(x, weight.to(device), size, stride=2)
        assert_equal(x.C, coarse)
        assert_rounded(x.F, feats, 192)
        if shift:  # in place, and off the grid
            x.C[:, 0] += shift


def test_maps_are_shared_and_read_as_pair_lists(device):
    x, layer = cloud(device), spnn.Conv3d(3, 3).to(device, torch.float64)
    y = layer(x)
    (entry,) = x.kmaps.values()
    layer(torchsparse.cat([spnn.ReLU()(y + x)]).detach())
    assert list(x.kmaps) == [((1, 1, 1), (3, 3, 3), (1, 1, 1), (1, 1, 1))]
    assert next(iter(x.kmaps.values())) is entry
    assert_rounded(ConvolutionFunction.apply(x.F, layer.kernel, *entry), y.F, 81)
    for twin in (copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        assert_equal(layer(twin).F, y.F)


def test_a_cached_map_is_not_used_for_other_voxels(device):
    x, layer = cloud(device), spnn.Conv3d(3, 2).to(device, torch.float64)
    expected = layer(x).F.flip(0)
    x.F, x.C = x.F.flip(0), x.C.flip(0)
    assert_rounded(layer(x).F, expected, 81)


def test_a_cached_map_is_not_used_after_a_write(device):
    x, weight = cloud(device), torch.randn(8, 3, 3, dtype=torch.float64, device=device)
    coarse = F.conv3d(x, weight, 2, stride=2)
    F.conv3d(x, weight, 2), F.conv3d(coarse, weight, 2, stride=2, transposed=True)
    x.C[:, 0] *= -1
    fresh, again = SparseTensor(x.F, x.C.clone()), SparseTensor(coarse.F, coarse.C, 2)
    again.cmaps[x.s] = fresh.C
    ups = [F.conv3d(y, weight, 2, stride=2, transposed=True).F for y in (coarse, again)]
    assert_equal(*ups)
    for stride in (1, 2):
        expected = F.conv3d(fresh, weight, 2, stride=stride).F
        for y in (copy.deepcopy(x), x):
            assert_equal(F.conv3d(y, weight, 2, stride=stride).F, expected)


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (2, 2), (3, 2), (4, 2)])
def test_duplicate_voxels_are_their_first_rows(device, size, stride):
    x, weight = cloud(device), torch.randn(size**3, 3, 3, dtype=torch.float64, device=device)
    coords = torch.cat([x.C, x.C[:5]])

    def there_and_back(feats, weight, coords=coords):
        y = F.conv3d(SparseTensor(feats, coords), weight, size, stride=stride)
        return F.conv3d(y, weight, size, stride=stride, transposed=True).F

    feats, alone = torch.cat([x.F, x.F[:5] + (stride > 1)]), there_and_back(x.F, weight, x.C)
    assert_rounded(there_and_back(feats, weight), torch.cat([alone, alone[:5]]), 192)
    inputs = feats.requires_grad_(), weight.requires_grad_()
    assert torch.autograd.gradcheck(there_and_back, inputs, fast_mode=True)


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (2, 2), (3, 2)])
def test_dilation_as_the_later_commits_apply_it(device, size, stride):
    x, weight = cloud(device), torch.randn(size**3, 3, 3, dtype=torch.float64)
    F.apply_dilation()
    try:
        y = F.conv3d(x, weight.to(device), size, stride=stride, dilation=2)
    finally:
        F.apply_dilation(False)
    assert_equal(y.C, F.conv3d(x, weight.to(device), size, stride=stride).C)
    offsets = get_kernel_offsets(size, dilation=2)
    assert_rounded(y.F, references.voxel_conv(x.F.cpu(), x.C.cpu(), weight, offsets, y.C.cpu()), 81)


def test_synchronised_norms(device):
    x = cloud(device)
    model = torch.nn.Sequential(spnn.Conv3d(3, 4), spnn.BatchNorm(4)).to(x.F)
    expected = model(x).F
    for _ in range(2):
        model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)
        assert isinstance(model[1], torch.nn.SyncBatchNorm)
        torch.testing.assert_close(pickle.loads(pickle.dumps(model))(x).F, expected)
    plain = torch.nn.SyncBatchNorm.convert_sync_batchnorm(
        torch.nn.Sequential(torch.nn.BatchNorm1d(4))
    )
    assert type(plain[0]) is torch.nn.SyncBatchNorm


def test_later_additions(device):
    x = cloud(device, 4, low=0, high=20)
    outputs = SparseResUNet42(width_multiplier=0.125).to(x.F)(x)
    assert [y.s[0] for y in outputs] == [1, 2, 4, 8, 16, 8, 4, 2, 1] and outputs[-1].C is x.C
    assert x.cpu() is x and x.F.device.type == x.C.device.type == "cpu"


def test_dilation_is_ignored_with_a_warning(device):
    coords = torch.tensor([[0, 0, 0, 0], [2, 0, 0, 0]], dtype=torch.int32, device=device)
    x = SparseTensor(torch.tensor([[1.0], [10.0]], device=device), coords)
    with pytest.warns(UserWarning, match="ignores dilation"):
        assert_equal(F.conv3d(x, torch.ones(27, 1, 1, device=device), 3, dilation=2).F, x.F)


def test_convolution_errors(device):
    x = cloud(device, stride=(2, 2, 2))
    with pytest.raises(ValueError, match="no such level"):
        spnn.Conv3d(3, 3, 2, 2, transposed=True).to(device, torch.float64)(x)
    x.C[1, 3] = -1
    with raises_fault(ValueError, "batch index"):
        spnn.Conv3d(3, 3).to(device, torch.float64)(x)


def test_no_voxels(device):
    x = SparseTensor(torch.zeros(0, 4), torch.zeros(0, 4, dtype=torch.int32)).to(device)
    layers = torch.nn.Sequential(spnn.Conv3d(4, 4, 3, 2), spnn.Conv3d(4, 8, 3, 2, transposed=True))
    out = layers.to(device)(x).F
    out.sum().backward()
    assert out.shape == (0, 8) and not layers[0].kernel.grad.any()


def test_state_dict_keys():
    def shapes(layer):
        return {key: tuple(value.shape) for key, value in layer.state_dict().items()}

    assert shapes(spnn.Conv3d(2, 5, (1, 3, 3), bias=True)) == {"kernel": (9, 2, 5), "bias": (5,)}
    assert shapes(spnn.Conv3d(2, 5, 1)) == {"kernel": (2, 5)}
    assert shapes(spnn.BatchNorm(3)) == shapes(torch.nn.BatchNorm1d(3))
    dense = spnn.ToDenseBEVConvolution(2, 5, (4, 6, 8), bias=True)
    assert shapes(dense) == {"kernel": (6, 2, 5), "bias": (1, 5), "offset": (1, 4), "shape": (3,)}


def test_norms_pools_and_crop(device):
    x = cloud(device, 6)
    clouds = [x.C[:, 3] == b for b in range(2)]
    ours, plain = (kind(6).to(x.F) for kind in (spnn.BatchNorm, torch.nn.BatchNorm1d))
    for training in (True, False):
        torch.testing.assert_close(ours.train(training)(x).F, plain.train(training)(x.F))
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())

    norm = spnn.GroupNorm(2, 6).to(x.F)
    torch.nn.init.normal_(norm.weight), torch.nn.init.normal_(norm.bias)
    for rows in clouds:
        alone = torch.nn.GroupNorm.forward(norm, x.F[rows].T[None])[0].T
        torch.testing.assert_close(norm(x).F[rows], alone)
    for pool, reduce in ((spnn.GlobalAvgPool(), torch.mean), (spnn.GlobalMaxPool(), torch.amax)):
        torch.testing.assert_close(pool(x), torch.stack([reduce(x.F[rows], 0) for rows in clouds]))

    kept = (x.C[:, 0] >= 0) & (x.C[:, 2] < 2)
    cropped = spnn.SparseCrop((0, -9, -9), (9, 9, 2))(x)
    assert_equal([cropped.F, cropped.C], [x.F[kept], x.C[kept]])
    assert_equal(F.leaky_relu(x, inplace=False).F, spnn.LeakyReLU(0.1)(x).F)


def test_views_from_above(device):
    x = cloud(device, stride=(2, 2, 2), low=0, high=4)
    volume = x.F.new_zeros(2, 4, 4, 4, 3)  # batch, x, y, z, channel
    volume[(x.C[:, 3], *(x.C[:, :3] // 2).T)] = x.F
    stacked = spnn.ToBEVHeightCompression(3, (4, 4, 4)).to(device)(x)
    assert_equal(stacked, volume.permute(0, 2, 4, 1, 3).flatten(1, 2))

    def at_voxels(image, y):
        assert not y.C[:, 1].any() and len(y.C) == image.any(3).sum()
        return image[y.C[:, 3], y.C[:, 0] // y.s[0], y.C[:, 2] // y.s[2]]

    mean = spnn.ToBEVReduction()(x)
    counts = volume.any(4, keepdim=True).sum(2).clamp(min=1)
    torch.testing.assert_close(mean.F, at_voxels(volume.sum(2) / counts, mean))

    dense = spnn.ToDenseBEVConvolution(3, 5, (4, 4, 4)).to(x.F)
    image = torch.einsum("bxyzc,ycd->bxzd", volume, dense.kernel)
    torch.testing.assert_close(dense(x), image.permute(0, 3, 1, 2))
    sparse = spnn.ToBEVConvolution(3, 5, 4).to(x.F)
    sparse.kernel = dense.kernel
    torch.testing.assert_close(sparse(x).F, at_voxels(image, sparse(x)))
    with pytest.raises(IndexError, match="outside"):
        spnn.ToBEVHeightCompression(3, (4, 4, 3)).to(device)(x)


def test_collation():
    def sample(n):
        voxels = SparseTensor(np.ones((n, 2), np.float32), np.full((n, 3), n, np.int32))
        return {"x": voxels, "more": {"pose": np.eye(2)}, "name": str(n)}

    batch = sparse_collate_fn([sample(1), sample(2)])
    assert_equal(batch["x"].C, torch.tensor([[1, 1, 1, 0], [2, 2, 2, 1], [2, 2, 2, 1]]).int())
    assert_equal(batch["x"].F, torch.ones(3, 2))
    assert batch["more"]["pose"].shape == (2, 2, 2) and batch["name"] == ["1", "2"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_point_voxel_block_trains_under_autocast(device, dtype):
    coords = torch.cat([torch.rand(300, 3) * 6 + 3000, torch.randint(2, (300, 1))], 1)
    z = PointTensor(torch.randn(300, 4), coords).to(device)
    body = torch.nn.Sequential(
        spnn.Conv3d(4, 8, 2, 2),
        spnn.BatchNorm(8),
        spnn.ReLU(True),
        spnn.Conv3d(8, 8, 1, bias=True),
        spnn.Conv3d(8, 4, 2, 2, transposed=True),
    ).to(device)

    def block():
        cells = z.C.floor()
        hashes = F.sphash(cells.int())
        idx = F.sphashquery(hashes, hashes.unique())
        counts = F.spcount(idx.int(), int(idx.max()) + 1)
        voxels = F.spvoxelize(cells, idx, counts).round().int()
        y = body(SparseTensor(F.spvoxelize(z.F, idx, counts), voxels))
        corners = F.sphash(cells.int(), get_kernel_offsets(2, y.s, device=device))
        near = F.sphashquery(corners, F.sphash(y.C))
        feats = F.spdevoxelize(y.F, near.T, F.calc_ti_weights(z.C, near).T)
        return (z + PointTensor(feats, z.C)).F

    with torch.autocast(device.type, dtype):
        narrow = block()
    narrow.square().sum().backward()
    assert body[0].kernel.grad.isfinite().all() and body[0].kernel.grad.any()
    torch.testing.assert_close(narrow, block(), rtol=0, atol=8 * torch.finfo(dtype).eps)
