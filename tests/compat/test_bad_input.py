"""Whatever a drop-in is given, it answers as the original would or raises a clear error."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cases import stereo
from tests.compat import references as ref
from tests.suite.test_bad_input import (
    RawCalls,
    attempt,
    odd_parameters,
    seeded,
    with_odd_form,
    with_odd_values,
)
from torch_pcops.compat import (
    ball_query_ext,
    chamfer,
    ext_cpu,
    extrude_tensor_ext,
    furthest_point_sample_ext,
    knn_cuda,
    knn_ext,
    mmcv_ops,
    pointnet2_cuda,
    torchsparse,
    torchsparse_cuda,
)
from torch_pcops.compat.pointnet2_ops import _ext, pointnet2_utils
from torch_pcops.compat.torchsparse.nn import functional as F
from torch_pcops.compat.torchsparse.nn.utils import get_kernel_offsets


@dataclass
class Case:
    function: Callable
    # The names of its arguments in `good_arguments`. A "!" marks a buffer, which is its result.
    arguments: str
    # Takes the same arguments on the CPU, with floating tensors as float64.
    reference: Callable


def good_arguments():
    """Coordinates lie on a lattice and features are small integers, so that sums are exact."""

    def ints(high, *shape, low=0):
        return torch.randint(low, high, shape, dtype=torch.int32)

    def floats(*shape):
        return ints(5, *shape, low=-4) / 4

    torch.manual_seed(0)
    b, c, n, m, k = 2, 4, 9, 6, 3
    return {
        **{"b": b, "c": c, "n": n, "m": m, "k": k, "low": 0.5, "radius": 1.25, "no": False},
        **{"xyz": floats(b, n, 3), "centres": floats(b, m, 3), "matrix": floats(b, n, n)},
        **{"bn": floats(b, n), "bm": floats(b, m), "bmk": floats(b, m, k)},
        **{"bcn": floats(b, c, n), "bcm": floats(b, c, m), "bcmk": floats(b, c, m, k)},
        **{"idx": ints(n, b, m), "back": ints(m, b, n), "groups": ints(n, b, m, k)},
        **{"labels": ints(9, b, 1, 2, 3), "heights": ints(4, b, 1, 2, 3)},
        "voxels": torch.cartesian_prod(*map(torch.arange, (3, 1, 3, 1))).int(),
        **{"moves": ints(2, k, 3), "keys": ints(9, n).long(), "values": ints(9, n).long()},
        **{"queries": ints(12, m).long(), "bins": ints(m, n, low=-1), "counts": ints(3, m)},
        **{"nc": floats(n, c), "mc": floats(m, c), "nc2": floats(n, c), "points": floats(n, 4)},
        **{"corners": ints(m, n, 8, low=-1), "weights": floats(n, 8), "found": ints(2, 8, n) - 1},
        **{"table": ints(n, k, m), "offset": ints(k, 5), "row": ints(m, 5)},
        **{"kernel": floats(k, c, c), "kernel2": floats(k, c, c), "cube": floats(27, c, c)},
        "pairs": torch.stack([torch.randperm(n)[:m], torch.randperm(m)], 1).int(),
        **{"n3": floats(n, 3), "m3": floats(m, 3), "kind": 2},
        **{"es": floats(b, 2, 3, m), "ta": floats(b, 2, 3, m)},
        "per_offset": torch.tensor([1, 3, 2], dtype=torch.int32),
    }


def after_sizes(count, reference):
    return lambda *args: reference(*args[count:])


def read_back(read):
    """The reference of a gradient function: (grad, *where, n)."""

    def gradient(grad, *rest):
        return ref.adjoint(lambda x: read(x, *rest[:-1]), (*grad.shape[:2], rest[-1]), grad)

    return gradient


def added_back(read):
    return lambda *args: args[-1] + read_back(read)(*args[:-1], args[-1].shape[2])


def filled_balls(low, high, k, centres, xyz, idx, coincident=True):
    # Among points that come after one at infinity, index 0 can only mean an empty ball.
    shifted = torch.nn.functional.pad(xyz, (0, 0, 1, 0), value=math.inf)
    found = ref.balls(centres, shifted, low, high, k, coincident)
    return torch.where(found > 0, found - 1, idx)


def nearest_roots(query, points, k):
    dist2, idx = ref.nearest(query, points, k)
    return dist2.sqrt(), idx


def knn_buffers(k, xyz, centres, *buffers):
    dist2, idx = ref.nearest(centres, xyz, k)
    return idx, dist2.nan_to_num(posinf=1e10)


def chamfer_forward(a, b):
    (d1, i1), (d2, i2) = ref.nearest(a, b, 1), ref.nearest(b, a, 1)
    found = d1 if b.shape[1] else d1.zero_(), d2 if a.shape[1] else d2.zero_(), i1, i2
    return [x[..., 0] for x in found]


def chamfer_backward(a, b, a_idx, b_idx, a_grad, b_grad):
    def pulls(query, points, idx, grad):
        offsets = (query.mT - ref.gather(points.mT, idx)).masked_fill(idx[:, None] < 0, 0)
        own = 2 * offsets * grad.masked_fill(idx < 0, 0)[:, None]
        return own.mT, -read_back(ref.gather)(own, idx, points.shape[1]).mT

    first, second = pulls(a, b, a_idx, a_grad), pulls(b, a, b_idx, b_grad)
    return first[0] + second[1], first[1] + second[0]


def extruded(labels, heights, depth):
    return torch.where(torch.arange(depth) <= heights[:, 0, ..., None], labels[:, 0, ..., None], 0)


def nearest_within_reach(query, points):
    dist2, idx = ref.nearest(query[None], points[None], 1)
    return idx.masked_fill(dist2 >= 1e9, -1)[0, :, 0]


def crosschecked(forward, backward):
    return ref.rows_at(backward + 1, forward.clamp(min=-1)) == torch.arange(len(forward)) + 1


def loss(es, ta, block_size, kind, eps):
    return stereo.photometric_loss(es, ta, block_size, stereo.KINDS[kind], eps)


def queried(queries, keys, values):
    found = ref.positions(queries, keys)
    return torch.where(found < 0, 0, ref.rows_at(values, found) + 1)


def trilinear(points, found, scale):
    part = (points[:, :3] / scale).frac() % 1
    corners = get_kernel_offsets(2)[:, None]
    weights = torch.where(corners == 1, part, 1 - part).prod(2).masked_fill(found == -1, 0)
    return weights / (weights.sum(0) + 1e-8)


def pair_conv(feats, out, kernel, pairs, counts, swap):
    return ref.pair_conv(feats, kernel, pairs.flip(1) if swap else pairs, counts, len(out))


def pair_conv_backward(feats, _, grad, kernel, __, *pairs):
    return (
        ref.adjoint(lambda x: pair_conv(x, grad, kernel, *pairs), feats.shape, grad),
        ref.adjoint(lambda x: pair_conv(feats, grad, x, *pairs), kernel.shape, grad),
    )


def on_voxels(function):
    def call(feats, voxels, *args):
        result = function(torchsparse.SparseTensor(feats, voxels), *args)
        return result if torch.is_tensor(result) else result.F

    return call


def strided_conv(feats, voxels, weight, k):
    coarse = ref.downsampled(voxels, (k,) * 3, (2, 2, 2), (1, 1, 1))
    return ref.voxel_conv(feats, voxels, weight, get_kernel_offsets(k), coarse)


def pooled(reduce):
    def pool(feats, voxels):
        batch = voxels[:, -1]
        out = feats.new_zeros(int(batch.max()) + 1 if len(batch) else 0, feats.shape[1])
        for b in batch[batch >= 0].unique():
            out[b] = reduce(feats[batch == b], 0)
        return out

    return pool


CASES = {
    "_ext.furthest_point_sampling": Case(
        _ext.furthest_point_sampling, "xyz m", lambda *args: ref.sample(*args, 512, True)
    ),
    "_ext.ball_query": Case(
        _ext.ball_query, "centres xyz radius k", lambda q, p, *rest: ref.balls(q, p, 0, *rest)
    ),
    "_ext.three_nn": Case(_ext.three_nn, "centres xyz", lambda *args: ref.nearest(*args, 3)),
    "_ext.gather_points_grad": Case(_ext.gather_points_grad, "bcm idx n", read_back(ref.gather)),
    "_ext.group_points_grad": Case(_ext.group_points_grad, "bcmk groups n", read_back(ref.gather)),
    "_ext.three_interpolate_grad": Case(
        _ext.three_interpolate_grad, "bcm groups bmk n", read_back(ref.interpolate)
    ),
    "gather_operation": Case(pointnet2_utils.gather_operation, "bcn idx", ref.gather),
    "grouping_operation": Case(pointnet2_utils.grouping_operation, "bcn groups", ref.gather),
    "mmcv.gather_points": Case(mmcv_ops.gather_points, "bcn idx", ref.gather),
    "mmcv.grouping_operation": Case(mmcv_ops.grouping_operation, "bcn groups", ref.gather),
    "mmcv.three_interpolate": Case(mmcv_ops.three_interpolate, "bcn groups bmk", ref.interpolate),
    "mmcv.furthest_point_sample": Case(mmcv_ops.furthest_point_sample, "xyz m", ref.sample),
    "mmcv.furthest_point_sample_with_dist": Case(
        mmcv_ops.furthest_point_sample_with_dist, "matrix m", ref.sample_by_matrix
    ),
    "mmcv.ball_query": Case(
        mmcv_ops.ball_query,
        "low radius k xyz centres",
        lambda low, high, k, p, q: ref.balls(q, p, low, high, k, True),
    ),
    "mmcv.knn": Case(mmcv_ops.knn, "k xyz centres", lambda k, p, q: ref.nearest(q, p, k)[1].mT),
    "mmcv.three_nn": Case(mmcv_ops.three_nn, "centres xyz", lambda *args: nearest_roots(*args, 3)),
    "gather_points_wrapper": Case(
        pointnet2_cuda.gather_points_wrapper,
        "b c n m bcn idx bcm!",
        lambda *args: ref.gather(*args[4:6]),
    ),
    "gather_points_grad_wrapper": Case(
        pointnet2_cuda.gather_points_grad_wrapper,
        "b c n m bcm idx bcn!",
        after_sizes(4, added_back(ref.gather)),
    ),
    "group_points_wrapper": Case(
        pointnet2_cuda.group_points_wrapper,
        "b c n m k bcn groups bcmk!",
        lambda *args: ref.gather(*args[5:7]),
    ),
    "group_points_grad_wrapper": Case(
        pointnet2_cuda.group_points_grad_wrapper,
        "b c n m k bcmk groups bcn!",
        after_sizes(5, added_back(ref.gather)),
    ),
    "three_interpolate_wrapper": Case(
        pointnet2_cuda.three_interpolate_wrapper,
        "b c n m bcn groups bmk bcm!",
        lambda *args: ref.interpolate(*args[4:7]),
    ),
    "three_interpolate_grad_wrapper": Case(
        pointnet2_cuda.three_interpolate_grad_wrapper,
        "b c m n bcm groups bmk bcn!",
        after_sizes(4, added_back(ref.interpolate)),
    ),
    "furthest_point_sampling_wrapper": Case(
        pointnet2_cuda.furthest_point_sampling_wrapper,
        "b n m xyz bn idx!",
        lambda *args: ref.sample(args[3], args[2]),
    ),
    "furthest_point_sampling_with_dist_wrapper": Case(
        furthest_point_sample_ext.furthest_point_sampling_with_dist_wrapper,
        "b n m matrix bn idx!",
        lambda *args: ref.sample_by_matrix(args[3], args[2]),
    ),
    "ball_query_wrapper": Case(
        pointnet2_cuda.ball_query_wrapper,
        "b n m radius k centres xyz groups!",
        lambda *args: filled_balls(0, *args[3:], coincident=False),
    ),
    "ball_query_ext": Case(
        ball_query_ext.ball_query_wrapper,
        "b n m low radius k centres xyz groups!",
        after_sizes(3, filled_balls),
    ),
    "three_nn_wrapper": Case(
        pointnet2_cuda.three_nn_wrapper,
        "b m n centres xyz bmk! groups!",
        lambda *args: ref.nearest(*args[3:5], 3),
    ),
    "knn_wrapper": Case(
        knn_ext.knn_wrapper, "b n m k xyz centres groups! bmk!", after_sizes(3, knn_buffers)
    ),
    "knn_cuda.KNN": Case(
        lambda k, *clouds: knn_cuda.KNN(k, True)(*clouds),
        "k xyz centres",
        lambda k, p, q: nearest_roots(q, p, k),
    ),
    "chamfer.forward": Case(chamfer.forward, "centres xyz", chamfer_forward),
    "chamfer.backward": Case(chamfer.backward, "centres xyz idx back bm bn", chamfer_backward),
    "extrude_tensor_ext": Case(extrude_tensor_ext.forward, "labels heights k", extruded),
    "nn_cpu": Case(ext_cpu.nn_cpu, "n3 m3", nearest_within_reach),
    "crosscheck_cpu": Case(ext_cpu.crosscheck_cpu, "keys values", crosschecked),
    "photometric_loss_forward": Case(ext_cpu.photometric_loss_forward, "es ta k kind low", loss),
    "sphash": Case(F.sphash, "voxels moves", ref.hashes),
    "sphashquery": Case(F.sphashquery, "queries keys", ref.positions),
    "query_forward": Case(
        lambda *args: torchsparse_cuda.query_forward(*args)[0], "queries keys values", queried
    ),
    "spcount": Case(F.spcount, "bins m", lambda idx, n: idx[idx >= 0].bincount(minlength=n)),
    "spvoxelize": Case(F.spvoxelize, "nc bins counts", ref.voxelize),
    "insertion_backward": Case(
        torchsparse_cuda.insertion_backward,
        "mc bins counts n",
        lambda g, idx, counts, n: ref.adjoint(
            lambda x: ref.voxelize(x, idx, counts), (n, g.shape[1]), g
        ),
    ),
    "spdevoxelize": Case(F.spdevoxelize, "mc corners weights", ref.devoxelize),
    "devoxelize_backward": Case(
        torchsparse_cuda.devoxelize_backward,
        "nc corners weights m",
        lambda g, idx, w, n: ref.adjoint(lambda x: ref.devoxelize(x, idx, w), (n, g.shape[1]), g),
    ),
    "calc_ti_weights": Case(F.calc_ti_weights, "points found low", trilinear),
    "convert_map_forward": Case(
        torchsparse_cuda.convert_map_forward,
        "table offset row",
        lambda table, k, row: torch.stack([table[k, row], row], 1),
    ),
    "sparseconv_forward": Case(
        torchsparse_cuda.sparseconv_forward, "nc mc! kernel pairs per_offset no", pair_conv
    ),
    "convolution_forward_cuda": Case(
        torchsparse.backend.convolution_forward_cuda,
        "nc mc! kernel pairs per_offset no",
        lambda *args: args[1] + pair_conv(*args),
    ),
    "sparseconv_backward": Case(
        torchsparse_cuda.sparseconv_backward,
        "nc nc2! mc kernel kernel2! pairs per_offset no",
        pair_conv_backward,
    ),
    "conv3d": Case(
        on_voxels(F.conv3d),
        "nc voxels cube k",
        lambda x, at, weight, k: ref.voxel_conv(x, at, weight, get_kernel_offsets(k), at),
    ),
    "strided_conv3d": Case(
        on_voxels(partial(F.conv3d, stride=2)), "nc voxels cube k", strided_conv
    ),
    "spdownsample": Case(
        F.spdownsample,
        "voxels b k",
        lambda voxels, stride, k: ref.downsampled(voxels, (k,) * 3, (stride,) * 3, (1, 1, 1)),
    ),
    "global_avg_pool": Case(on_voxels(F.global_avg_pool), "nc voxels", pooled(torch.mean)),
    "global_max_pool": Case(on_voxels(F.global_max_pool), "nc voxels", pooled(torch.amax)),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def make_arguments(case, device):
    good, names = good_arguments(), case.arguments.replace("!", "").split()
    return [good[x].to(device) if torch.is_tensor(good[x]) else good[x] for x in names]


def as_list(results):
    return [results] if torch.is_tensor(results) else list(results)


def evaluate(case, args):
    buffers = [x for x, name in zip(args, case.arguments.split(), strict=True) if "!" in name]
    results = case.function(*args)
    return buffers or as_list(results)


def exact(x):
    if not torch.is_tensor(x) or x.is_meta:
        return x
    return x.to("cpu", torch.float64 if x.is_floating_point() else x.dtype, copy=True)


def assert_answers(case, results, inputs, spread=False):
    """With `spread`, a channel that is not finite in one row need not be finite in the others."""
    for ours, expected in zip(results, as_list(case.reference(*inputs)), strict=True):
        # Sums in two orders need not agree on whether a non-finite result is NaN or infinite.
        sides = [x.cpu().to(torch.complex128).real for x in (ours, expected)]
        if spread:
            sides[1] = sides[1].masked_fill(
                ~sides[0].isfinite() & ~sides[1].isfinite().all(0), math.nan
            )
        rounding = 4 * torch.finfo(ours.dtype).eps if ours.is_floating_point() else 0
        torch.testing.assert_close(
            *(x.nan_to_num(math.nan, math.nan, math.nan) for x in sides),
            rtol=rounding,
            atol=rounding,
            equal_nan=True,
        )
        assert ours.is_floating_point() or torch.equal(ours.cpu(), expected.to(ours.dtype))


@each_case
@settings(seeded, max_examples=40)
@given(data=st.data())
def test_function(device, case, data):
    args = make_arguments(case, device)
    at = data.draw(st.integers(0, len(args) - 1))
    if torch.is_tensor(args[at]):
        args[at] = data.draw(with_odd_values(args[at]) | with_odd_form(args[at]) | st.just([1]))
    else:
        args[at] = data.draw(odd_parameters(args[at]))
    inputs = [exact(x) for x in args]
    results = attempt(evaluate, case, args)
    if results is not None and not results[0].is_meta:
        # A GPU multiplies the zeros of missing neighbours by the weights too.
        weights = case.arguments.split()[at] in ("kernel", "cube")
        assert_answers(case, results, inputs, spread=weights and device.type == "cuda")

    args = make_arguments(case, device)
    inputs = [exact(x) for x in args]
    assert_answers(case, evaluate(case, args), inputs)


@settings(seeded, max_examples=250)
@given(data=st.data())
def test_helper_operators(device, data):
    names = "_ext.furthest_point_sampling mmcv.knn mmcv.ball_query chamfer.forward sphash "
    names += "query_forward spcount spvoxelize calc_ti_weights convert_map_forward strided_conv3d"
    case = CASES[data.draw(st.sampled_from(names.split()))]
    with RawCalls() as recorder:
        before = evaluate(case, make_arguments(case, device))
    upstreams = "pointnet2_", "chamfer_ext_", "torchsparse_"
    helpers = [call for call in recorder.calls if any(name in str(call[0]) for name in upstreams)]
    op, args = data.draw(st.sampled_from(helpers))
    args = [x.clone() if torch.is_tensor(x) else x for x in args]
    at = data.draw(st.integers(0, len(args) - 1))
    if torch.is_tensor(args[at]):
        args[at] = data.draw(with_odd_values(args[at]) | with_odd_form(args[at]))
    elif type(args[at]) is int:
        args[at] = data.draw(st.sampled_from([-1, 0, 1, 3, 1025, 2**62]))
    attempt(op, *args)
    assert all(map(torch.equal, before, evaluate(case, make_arguments(case, device))))
