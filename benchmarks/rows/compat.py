"""Each adapter beside its native op. It should cost at most 25% or 20 µs more."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import torch_pcops as ops
from benchmarks import workloads
from benchmarks.rows import Call, Contest, Row
from torch_pcops import _gather, sparse
from torch_pcops.compat import (
    chamfer,
    extrude_tensor_ext,
    knn_cuda,
    mmcv_ops,
    pointnet2_batch_cuda,
    torchsparse,
    torchsparse_cuda,
)
from torch_pcops.compat.pointnet2_ops import pointnet2_utils
from torch_pcops.compat.torchsparse.nn import functional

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
def _voxels(device: torch.device) -> Tensor:
    return workloads.voxels("semantickitti", 4 if device.type == "cuda" else 1, 0.05).to(device)


def _sample(name: str, device: torch.device) -> _Pair:
    xyz, idx, _ = _cloud(device, name)
    functions = pointnet2_utils.furthest_point_sample, ops.furthest_point_sample
    return partial(functions[0], xyz, idx.shape[1]), partial(functions[1], xyz, idx.shape[1])


def _ball(device: torch.device) -> _Pair:
    xyz, _, centres = _cloud(device, "room")
    native = partial(ops.ball_query, centres, xyz, 0.2, 64)
    return partial(pointnet2_utils.ball_query, 0.2, 64, xyz, centres), native


def _three_nn(device: torch.device) -> _Pair:
    xyz, _, centres = _cloud(device, "lidar")
    return partial(pointnet2_utils.three_nn, xyz, centres), partial(ops.knn, xyz, centres, 3)


def _knn(adapter: Callable[[Tensor], Any], device: torch.device) -> _Pair:
    xyz = _cloud(device, "small")[0]
    return partial(adapter, xyz), partial(ops.knn, xyz, xyz, 20)


def _chamfer(device: torch.device) -> _Pair:
    xyz, _, centres = _cloud(device, "lidar")
    return partial(chamfer.forward, xyz, centres), partial(ops.chamfer_distance, xyz, centres)


def _gathering(backward: bool, device: torch.device) -> _Pair:
    xyz, idx, _ = _cloud(device, "room")
    features, out = xyz.new_zeros(8, 128, 40000), xyz.new_zeros(8, 128, 2048)
    sizes = 8, 128, 40000, 2048
    if backward:
        adapter = partial(pointnet2_batch_cuda.gather_points_grad_wrapper, *sizes)
        return partial(adapter, out, idx, features), partial(
            _gather._gather_backward, out, idx, 40000
        )
    adapter = partial(pointnet2_batch_cuda.gather_points_wrapper, *sizes)
    return partial(adapter, features, idx, out), partial(ops.gather_points, features, idx)


def _grouping_backward(device: torch.device) -> _Pair:
    centres = _cloud(device, "room")[2]
    idx = pointnet2_utils.ball_query(0.4, 32, centres, centres[:, :1024])
    grad, sums = torch.randn(8, 128, 1024, 32, device=device), centres.new_zeros(8, 128, 2048)
    adapter = partial(pointnet2_batch_cuda.group_points_grad_wrapper, 8, 128, 2048, 1024, 32)
    return partial(adapter, grad, idx, sums), partial(_gather._group_backward, grad, idx, 2048)


def _interpolation(device: torch.device) -> _Pair:
    xyz, _, centres = _cloud(device, "lidar")
    weight, idx = pointnet2_utils.three_nn(xyz, centres)
    args = torch.randn(4, 256, 4096, device=device), idx, weight
    return partial(pointnet2_utils.three_interpolate, *args), partial(ops.interpolate_points, *args)


def _extrusion(device: torch.device) -> _Pair:
    labels, heights = workloads.city(480, 640)
    args = labels.to(device), heights.to(device), 640
    return partial(extrude_tensor_ext.forward, *args), partial(ops.extrude, *args)


def _layer(size: int, stride: int, cached: bool, device: torch.device) -> _Pair:
    coords, dtype = _voxels(device), torch.float16 if device.type == "cuda" else torch.float32
    feats = torch.randn(len(coords), 64, device=device, dtype=dtype)
    weight = torch.randn(size**3, 64, 64, device=device, dtype=dtype)
    old = partial(torchsparse.SparseTensor, feats, coords.roll(-1, 1))
    new = partial(sparse.SparseTensor, feats, coords)
    old_input, new_input = (cache(old), cache(new)) if cached else (old, new)
    return (
        lambda: functional.conv3d(old_input(), weight, size, stride=stride),
        lambda: sparse.conv3d(new_input(), weight, stride=stride),
    )


def _pair_lists(device: torch.device) -> _Pair:
    coords = _voxels(device)
    feats, weight = torch.randn(len(coords), 64).to(device), torch.randn(27, 64, 64).to(device)
    x = torchsparse.SparseTensor(feats, coords.roll(-1, 1))
    functional.conv3d(x, weight, 3)
    ((pairs, counts, sizes),) = x.kmaps.values()
    args = weight, pairs.int(), counts.int().cpu()
    out = torch.empty_like(feats)
    adapter = partial(torchsparse_cuda.sparseconv_forward, feats, out, *args, False)
    return adapter, partial(ops.sparse_conv, feats, *args, sizes)


def _devoxelization(device: torch.device) -> _Pair:
    coords = _voxels(device)
    feats, old = torch.randn(len(coords), 64, device=device), coords.roll(-1, 1)
    points = coords[:, 1:] + torch.rand(len(coords), 3, device=device)
    offsets = torchsparse.nn.utils.get_kernel_offsets(2, device=device)

    def adapter() -> Tensor:
        idx = functional.sphashquery(functional.sphash(old, offsets), functional.sphash(old))
        return functional.spdevoxelize(feats, idx.T, functional.calc_ti_weights(points, idx).T)

    x = partial(sparse.SparseTensor, feats, coords)
    return adapter, lambda: sparse.devoxelize(x(), points, 1.0, batch=coords[:, 0])


def _contest(pair: Callable[[torch.device], _Pair], device: torch.device) -> Contest:
    adapter, native = pair(device)
    # The two differ by design. tests/compat checks the adapter's answers.
    return Contest(adapter, {"native": native}, agree=lambda ours, theirs: None)


def rows(device: torch.device) -> Iterator[Row]:
    finder = knn_cuda.KNN(20, transpose_mode=True)
    pairs: dict[str, Callable[[torch.device], _Pair]] = {
        **{f"FPS {name}": partial(_sample, name) for name in _CLOUDS},
        "ball query room": _ball,
        "three_nn lidar": _three_nn,
        "mmcv knn small": partial(_knn, partial(mmcv_ops.knn, 20)),
        "knn_cuda small": partial(_knn, lambda xyz: finder(xyz, xyz)),
        "chamfer lidar": _chamfer,
        "gather room, into a buffer": partial(_gathering, False),
        "gather room backward, onto a buffer": partial(_gathering, True),
        "group backward, onto a buffer": _grouping_backward,
        "three_interpolate lidar": _interpolation,
        "extrude city 480": _extrusion,
        "torchsparse Conv3d lidar 64": partial(_layer, 3, 1, True),
        "torchsparse Conv3d lidar 64, with its map": partial(_layer, 3, 1, False),
        "torchsparse Conv3d lidar 64, stride 2, with its map": partial(_layer, 2, 2, False),
        "sparseconv_forward lidar 64": _pair_lists,
        "torchsparse hash, query, weights and devoxelize": _devoxelization,
    }
    for name, pair in pairs.items():
        yield Row(f"compat {name}", partial(_contest, pair, device), graph=False, extra=True)
