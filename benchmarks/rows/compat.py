"""Each adapter beside its native op. It should cost at most 25% or 20 µs more."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import torch
from torch import Tensor

import torch_pcops as ops
from benchmarks import workloads
from benchmarks.rows import Call, Contest, Row
from torch_pcops import sparse
from torch_pcops._ops import gather
from torch_pcops.compat import (
    ball_query_ext,
    chamfer,
    extrude_tensor_ext,
    knn_cuda,
    knn_ext,
    mmcv_ops,
    pointnet2_cuda,
    torchext,
    torchsparse,
    torchsparse_cuda,
)
from torch_pcops.compat.pointnet2_ops import pointnet2_utils
from torch_pcops.compat.torchsparse import nn as spnn
from torch_pcops.compat.torchsparse.nn import functional

# The adapter's call, then the native one.
_Pair = tuple[Call, Call]
# The scan, batch size, points and samples.
_CLOUDS = {
    "small": ("scannet", 32, 1024, 512),
    "room": ("scannet", 8, 40000, 2048),
    "lidar": ("semantickitti", 4, 16384, 4096),
}


@cache
def _cloud(device: torch.device, name: str) -> tuple[Tensor, Tensor, Tensor]:
    """Points, the int32 indices of their samples, and those samples."""
    scan, batch, n, m = _CLOUDS[name]
    xyz = workloads.clouds(scan, batch, n).to(device)
    idx = ops.furthest_point_sample(xyz, m).int()
    return xyz, idx, ops.gather_points(xyz.mT, idx).mT.contiguous()


@cache
def _voxels(device: torch.device) -> tuple[Tensor, Tensor]:
    """The same voxels with the batch index last and first."""
    coords = workloads.voxels("semantickitti", 4 if device.type == "cuda" else 1, 0.05).to(device)
    return coords.roll(-1, 1), coords


def _sample(name: str, buffer: bool, device: torch.device) -> _Pair:
    xyz, idx, _ = _cloud(device, name)
    (b, n, _), m = xyz.shape, idx.shape[1]
    native = partial(ops.furthest_point_sample, xyz, m)
    if buffer:
        args = b, n, m, xyz, xyz.new_empty(b, n), idx.clone()
        return partial(pointnet2_cuda.furthest_point_sampling_wrapper, *args), native
    return partial(pointnet2_utils.furthest_point_sample, xyz, m), native


def _ball(name: str, radius: float, k: int, buffer: bool, device: torch.device) -> _Pair:
    xyz, _, centres = _cloud(device, name)
    adapter: Call = partial(pointnet2_utils.ball_query, radius, k, xyz, centres)
    if buffer:
        args: tuple = *xyz.shape[:2], centres.shape[1], 0.0, radius, k, centres, xyz, adapter()
        adapter = partial(ball_query_ext.ball_query_wrapper, *args)
    return adapter, partial(ops.ball_query, centres, xyz, radius, k)


def _three_nn(name: str, buffer: bool, device: torch.device) -> _Pair:
    xyz, _, centres = _cloud(device, name)
    adapter: Call = partial(pointnet2_utils.three_nn, xyz, centres)
    if buffer:
        args: tuple = *xyz.shape[:2], centres.shape[1], xyz, centres, *adapter()
        adapter = partial(pointnet2_cuda.three_nn_wrapper, *args)
    return adapter, partial(ops.knn, xyz, centres, 3)


def _knn(module: str, device: torch.device) -> _Pair:
    xyz = _cloud(device, "small")[0]
    native = partial(ops.knn, xyz, xyz, 20)
    dist2, idx = native()
    adapters: dict[str, Call] = {
        "mmcv_ops": partial(mmcv_ops.knn, 20, xyz),
        "knn_cuda": partial(knn_cuda.KNN(20, transpose_mode=True), xyz, xyz),
        "knn_ext": partial(knn_ext.knn_wrapper, 32, 1024, 1024, 20, xyz, xyz, idx.int(), dist2),
    }
    return adapters[module], native


def _chamfer(name: str, backward: bool, device: torch.device) -> _Pair:
    a, _, samples = _cloud(device, name)
    b = a + 0.05 if name == "room" else samples
    if not backward:
        return partial(chamfer.forward, a, b), partial(ops.chamfer_distance, a, b)
    dist1, dist2, idx1, idx2 = chamfer.forward(a, b)
    leaves = [cloud.clone().requires_grad_() for cloud in (a, b)]
    loss = ops.chamfer_distance(*leaves)
    native = partial(torch.autograd.grad, loss, leaves, torch.ones_like(loss), retain_graph=True)
    return partial(chamfer.backward, a, b, idx1, idx2, dist1, dist2), native


def _reading(kind: str, form: str, device: torch.device) -> _Pair:
    """`form` is "function", "buffer" or "backward"."""
    xyz, idx, centres = _cloud(device, "lidar" if kind == "interpolate" else "room")
    where: tuple[Tensor, ...]
    calls: list[Callable]
    if kind == "gather":
        shape, where = (8, 128, 40000), (idx,)
        calls = [ops.gather_points, gather.gather_backward, pointnet2_utils.gather_operation]
    elif kind == "group":
        shape = 8, 128, 2048
        where = (pointnet2_utils.ball_query(0.4, 32, centres, centres[:, :1024]),)
        calls = [ops.group_points, gather.group_backward, pointnet2_utils.grouping_operation]
    else:
        shape, where = (4, 256, 4096), pointnet2_utils.three_nn(xyz, centres)[::-1]
        calls = [
            ops.interpolate_points,
            gather.interpolate_backward,
            pointnet2_utils.three_interpolate,
        ]
    features = torch.randn(shape, device=device)
    native = partial(calls[0], features, *where)
    if form == "function":
        return partial(calls[2], features, *where), native
    out, name = native(), "three_interpolate" if kind == "interpolate" else f"{kind}_points"
    sizes = *shape, *out.shape[2:]
    if form == "buffer":
        fill = getattr(pointnet2_cuda, f"{name}_wrapper")
        return partial(fill, *sizes, features, *where, out), native
    if kind == "interpolate":
        sizes = *out.shape, shape[2]
    add = getattr(pointnet2_cuda, f"{name}_grad_wrapper")
    return partial(add, *sizes, out, *where, features), partial(calls[1], out, *where, shape[2])


def _extrusion(layer: bool, device: torch.device) -> _Pair:
    size = 1536 if device.type == "cuda" else 480
    labels, heights = (image.to(device) for image in workloads.city(size, 640))
    native = partial(ops.extrude, labels, heights, 640)
    if layer:
        return partial(extrude_tensor_ext.TensorExtruder(640), labels, heights), native
    return partial(extrude_tensor_ext.forward, labels, heights, 640), native


def _stereo(op: str, device: torch.device) -> _Pair:
    args: tuple
    if op == "nn":
        a = workloads.scan("semantickitti")[:, :3].contiguous().to(device)
        b = a + 0.05
        return partial(torchext.nn, a, b), partial(ops.nearest_neighbor, a[None], b[None])
    if op == "crosscheck":
        args = tuple(torch.randperm(2_457_600, device=device) for _ in range(2))
    elif op == "proj_nn":
        args = *(x.to(device) for x in workloads.depth_pair(8)), 5
    elif op == "xcorrvol":
        args = *(image[0].to(device) for image in workloads.stereo_pair()), 128, 9
    else:
        args = *(image.to(device) for image in workloads.stereo_pair(8)), 9, "mse", 0.5
    return partial(getattr(torchext, op), *args), partial(getattr(ops, op), *args)


def _features(device: torch.device, *shape: int) -> Tensor:
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    return torch.randn(shape, device=device, dtype=dtype)


def _layer(size: int, stride: int, cached: bool, device: torch.device) -> _Pair:
    last, first = _voxels(device)
    feats, weight = _features(device, len(last), 64), _features(device, size**3, 64, 64)
    old = partial(torchsparse.SparseTensor, feats, last)
    new = partial(sparse.SparseTensor, feats, first)
    old_input, new_input = (cache(old), cache(new)) if cached else (old, new)
    return (
        lambda: functional.conv3d(old_input(), weight, size, stride=stride),
        lambda: sparse.conv3d(new_input(), weight, stride=stride),
    )


def _norm(device: torch.device) -> _Pair:
    last, first = _voxels(device)
    feats = _features(device, len(last), 64)
    return (
        partial(spnn.BatchNorm(64).to(device), torchsparse.SparseTensor(feats, last)),
        partial(ops.nn.SparseBatchNorm(64).to(device), sparse.SparseTensor(feats, first)),
    )


def _pair_lists(form: str, device: torch.device) -> _Pair:
    """`form` is "overwrite", "add" (version 1.4, which also takes float16) or "backward"."""
    last = _voxels(device)[0]
    feats, weight = _features(device, len(last), 64), _features(device, 27, 64, 64)
    x = torchsparse.SparseTensor(feats, last)
    functional.conv3d(x, weight, 3)
    ((pairs, counts, sizes),) = x.kmaps.values()
    lists = pairs.int(), counts.int().cpu()
    if form != "add":
        feats, weight = feats.float(), weight.float()
    out, native = torch.zeros_like(feats), partial(ops.sparse_conv, feats, weight, *lists, sizes)
    if form == "overwrite":
        forward = torchsparse_cuda.sparseconv_forward
    else:
        forward = torchsparse.backend.convolution_forward_cuda
    if form != "backward":
        return partial(forward, feats, out, weight, *lists, False), native
    grad, grad_weight = torch.randn_like(feats), torch.empty_like(weight)
    leaves = feats.requires_grad_(), weight.requires_grad_()

    # The old functions cannot keep anything from one call for the next, so time both.
    def adapter() -> None:
        torchsparse_cuda.sparseconv_forward(feats, out, weight, *lists, False)
        torchsparse_cuda.sparseconv_backward(feats, out, grad, weight, grad_weight, *lists, False)

    return adapter, lambda: torch.autograd.grad(native(), leaves, grad)


def _voxelization(device: torch.device) -> _Pair:
    first = _voxels(device)[1]
    points, feats = first[:, 1:] / 2, torch.randn(len(first), 64, device=device)
    cells = torch.cat([points.floor().int(), first[:, :1]], 1)

    def adapter() -> Tensor:
        hashes = functional.sphash(cells)
        voxels = hashes.unique()
        idx = functional.sphashquery(hashes, voxels)
        return functional.spvoxelize(feats, idx, functional.spcount(idx, len(voxels)))

    return adapter, partial(sparse.voxelize, points, feats, 1.0, batch=first[:, 0])


def _devoxelization(device: torch.device) -> _Pair:
    last, first = _voxels(device)
    feats = torch.randn(len(last), 64, device=device)
    points = first[:, 1:] + torch.rand(len(last), 3, device=device)
    offsets = spnn.utils.get_kernel_offsets(2, device=device)

    def adapter() -> Tensor:
        idx = functional.sphashquery(functional.sphash(last, offsets), functional.sphash(last))
        return functional.spdevoxelize(feats, idx.T, functional.calc_ti_weights(points, idx).T)

    x = partial(sparse.SparseTensor, feats, first)
    return adapter, lambda: sparse.devoxelize(x(), points, 1.0, batch=first[:, 0])


def _pairs() -> Iterator[tuple[str, Callable[[torch.device], _Pair]]]:
    for buffer, form in ((False, ""), (True, ", into buffers")):
        for name in _CLOUDS:
            yield f"FPS {name}{form}", partial(_sample, name, buffer)
        yield f"ball query small{form}", partial(_ball, "small", 0.2, 32, buffer)
        yield f"ball query room{form}", partial(_ball, "room", 0.2, 64, buffer)
        for name in ("small", "lidar"):
            yield f"three_nn {name}{form}", partial(_three_nn, name, buffer)
    for module in ("mmcv_ops", "knn_cuda", "knn_ext"):
        yield f"kNN small, {module}", partial(_knn, module)
    for name in _CLOUDS:
        yield f"chamfer {name}", partial(_chamfer, name, False)
        yield f"chamfer {name} backward", partial(_chamfer, name, True)
    for kind in ("gather", "group", "interpolate"):
        yield kind, partial(_reading, kind, "function")
        yield f"{kind}, into a buffer", partial(_reading, kind, "buffer")
        yield f"{kind} backward, onto a buffer", partial(_reading, kind, "backward")
    yield "extrude city", partial(_extrusion, False)
    yield "extrude city, TensorExtruder", partial(_extrusion, True)
    for op in ("nn", "crosscheck", "proj_nn", "xcorrvol", "photometric_loss"):
        yield f"torchext {op}", partial(_stereo, op)
    yield "Conv3d lidar 64", partial(_layer, 3, 1, True)
    yield "Conv3d lidar 64, with its map", partial(_layer, 3, 1, False)
    yield "Conv3d lidar 64, kernel 2, stride 2, with its map", partial(_layer, 2, 2, False)
    yield "Conv3d lidar 64, kernel 3, stride 2, with its map", partial(_layer, 3, 2, False)
    yield "BatchNorm lidar 64", _norm
    yield "sparseconv_forward lidar 64", partial(_pair_lists, "overwrite")
    yield "sparseconv_forward and backward lidar 64", partial(_pair_lists, "backward")
    yield "convolution_forward lidar 64", partial(_pair_lists, "add")
    yield "hash, unique, query, count and voxelize", _voxelization
    yield "hash, query, weights and devoxelize", _devoxelization


def _contest(pair: Callable[[torch.device], _Pair], device: torch.device) -> Contest:
    adapter, native = pair(device)
    # The two differ by design. tests/compat checks the adapter's answers.
    return Contest(adapter, {"native": native}, agree=lambda ours, theirs: None)


def rows(device: torch.device) -> Iterator[Row]:
    for name, pair in _pairs():
        yield Row(f"compat {name}", partial(_contest, pair, device), graph=False, extra=True)
