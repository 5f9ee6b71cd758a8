"""pointops, its compiled module and the older pointops_cuda."""

import itertools

import pytest
import torch

from tests.support import assert_equal, assert_rounded, golden, golden_cases, raises_fault
from torch_pcops.compat import mmcv_ops, pointops, pointops2_cuda, pointops_cuda
from torch_pcops.compat._shared import packed
from torch_pcops.compat.pointops import _C


def each_recorded(prefix):
    return pytest.mark.parametrize("case", golden_cases("packed_and_boxes", prefix))


def recorded(case, device):
    return golden("packed_and_boxes", case, device)


def clouds_of(r):
    return r["xyz"], r["offset"], r["new_xyz"], r["new_offset"]


def distances(r, idx):
    return (r["xyz"][idx] - r["new_xyz"][:, None]).norm(dim=2).masked_fill(idx < 0, 1e5)


def assert_close(actual, expected):
    assert actual.dtype == expected.dtype
    assert_rounded(actual, expected, 16)


@each_recorded("pointops_fps")
@pytest.mark.sanitizer
def test_sampling(backend, case):
    r = recorded(case, backend)
    clouds = r["xyz"], r["offset"], r["new_offset"]
    assert_equal(pointops.farthest_point_sampling(*clouds), r["idx"])
    idx, scratch = torch.empty_like(r["idx"]), torch.empty_like(r["xyz"][:, 0])
    pointops_cuda.furthestsampling_cuda(len(r["offset"]), torch.tensor(9), *clouds, scratch, idx)
    assert_equal(idx, r["idx"])


def test_sampling_large_and_empty_clouds_as_the_dense_original(device):
    xyz = torch.randint(12, (9100, 3), device=device).float()
    ends = torch.tensor([[100, 100, 9100], [30, 31, 2031]], device=device)
    dense = mmcv_ops.furthest_point_sample
    parts = dense(xyz[None, :100], 30)[0], torch.tensor([-1]), dense(xyz[None, 100:], 2000)[0] + 100
    expected = torch.cat([part.cpu().int() for part in parts])
    assert_equal(pointops.farthest_point_sampling(xyz, *ends), expected)


@each_recorded("pointops_knn")
def test_knn(device, case):
    r = recorded(case, device)
    idx, dist = pointops.knn_query(r["nsample"], *clouds_of(r)[: 2 if "self" in case else 4])
    assert_close(dist, r["dist"])
    assert_close(distances(r, idx), r["dist"])
    if "lattice" not in case:
        assert_equal(idx, r["idx"])

    found, dist2 = torch.empty_like(idx), torch.empty_like(dist)
    arguments = *idx.shape, r["xyz"], r["new_xyz"], r["offset"], r["new_offset"], found, dist2
    _C.knn_query_cuda(*arguments)
    assert_equal((found, dist2), (idx, r["dist2"]))
    pointops_cuda.knnquery_cuda(*arguments)
    firsts = packed.ptr_of_ends("", r["offset"])[pointops.offset2batch(r["new_offset"]), None]
    assert_equal((found, dist2), (idx.where(idx >= 0, firsts), r["dist2"]))


@each_recorded("pointops_ball")
@pytest.mark.sanitizer
def test_ball_query(backend, case):
    r = recorded(case, backend)
    idx, dist = pointops.ball_query(r["nsample"], r["max_radius"], r["min_radius"], *clouds_of(r))
    assert_equal(idx, r["idx"])
    assert_close(dist, distances(r, idx))
    found, dist2 = torch.empty_like(idx), torch.empty_like(dist)
    clouds = r["xyz"], r["new_xyz"], r["offset"], r["new_offset"]
    _C.ball_query_cuda(*idx.shape, r["min_radius"], r["max_radius"], *clouds, found, dist2)
    roomy = r["idx"][:, -1] < 0  # in a ball that overflows, the original gives no distances
    assert_equal((found, dist2[roomy]), (idx, r["dist2"][roomy]))


def test_balls_of_very_different_sizes(device, monkeypatch):
    """A ball's points do not depend on how many tables it took to find them all."""
    xyz = torch.cat([torch.randn(400, 3) * 0.05, torch.randn(300, 3)]).to(device)
    offset = torch.tensor([600, 700], device=device)
    clouds = [xyz, xyz, 0.3, *[packed.ptr_of_ends("", offset)] * 2]
    ((_, table),) = packed.whole_balls(*clouds, 700, 700)
    assert table[:, 300].max() >= 0 > table[:, 2].min()
    expected = pointops.ball_query(4, 0.3, 0, xyz, offset)
    monkeypatch.setattr(packed, "_MOST_CANDIDATES", 20_000)
    rows, counts = zip(
        *[(r, (t >= 0).sum(1)) for r, t in packed.whole_balls(*clouds, 2, 700)], strict=True
    )
    order = torch.cat(rows).argsort()
    assert_equal(torch.cat(counts)[order], (table >= 0).sum(1))
    assert_equal(pointops.ball_query(4, 0.3, 0, xyz, offset), expected)


@pytest.mark.parametrize("low", [0, 0.4])
def test_random_ball_query(device, low):
    r = recorded("pointops_ball_full", device)
    xyz, offset, new_xyz, new_offset = clouds_of(r)
    new_xyz[0] = xyz[5] + 0.001
    dist = (new_xyz[:, None] - xyz).norm(dim=2)
    inside = pointops.offset2batch(new_offset)[:, None] == pointops.offset2batch(offset)
    inside &= (dist < 0.003) | ((dist >= low) & (dist < 0.9))
    assert inside[0, 5]

    idx, found = pointops.random_ball_query(6, 0.9, low, *clouds_of(r))
    assert_equal((idx >= 0).sum(1), inside.sum(1).clamp(max=6))
    assert inside.gather(1, idx.long().clamp(min=0))[idx >= 0].all()
    assert_close(found, distances(r, idx))
    assert not idx.equal(pointops.random_ball_query(6, 0.9, low, *clouds_of(r))[0])

    bounds = itertools.pairwise([0, *offset.tolist()])
    order = torch.cat([torch.arange(end - 1, first - 1, -1) for first, end in bounds]).to(idx)
    _C.random_ball_query_cuda(30, 6, low, 0.9, order, xyz, new_xyz, offset, new_offset, idx, found)
    assert_equal(idx.long(), torch.arange(len(xyz), device=device).where(inside, -1).topk(6)[0])


def test_older_ball_query_keeps_empty_rows(device):
    xyz = torch.tensor([[0.0, 0, 0], [9, 0, 0], [1, 0, 0], [0, 0, 0], [5, 0, 0]], device=device)
    new_xyz = torch.tensor([[0.0, 0, 0], [5, 0, 0], [5, 0, 0]], device=device)
    offset, new_offset = torch.tensor([[3, 5], [2, 3]], device=device).int()
    idx = torch.full((3, 3), 7, dtype=torch.int32, device=device)
    pointops_cuda.ballquery_cuda(3, 2.0, 3, xyz, new_xyz, offset, new_offset, idx)
    assert idx.tolist() == [[0, 2, 0], [7, 7, 7], [4, 4, 4]]


def check_recorded(r, function, *names):
    leaves = [r[name].requires_grad_() for name in names]
    out = function()
    assert_close(out, r["out"])
    for name, grad in zip(names, torch.autograd.grad(out, leaves, r["grad_out"]), strict=True):
        assert_close(grad, r[f"grad_{name}"])


def test_grouping(device):
    r = recorded("pointops_grouping", device)
    inputs = r["idx"], r["feat"], r["xyz"], r["new_xyz"]
    check_recorded(r, lambda: pointops.grouping(*inputs, True), "feat", "xyz", "new_xyz")
    assert_equal(pointops.grouping(*inputs), r["out"][..., 3:])
    assert pointops.grouping(r["idx"], r["feat"].half(), *inputs[2:], True).dtype == torch.float32
    r = recorded("pointops_grouping2", device)
    check_recorded(r, lambda: pointops.grouping2(r["input"], r["idx"]), "input")


@each_recorded("pointops_interpolation")
def test_interpolation(device, case):
    r = recorded(case, device)
    function = pointops.interpolation2 if case.endswith("2") else pointops.interpolation
    inputs = [r[name] for name in ("xyz", "new_xyz", "feat", "offset", "new_offset", "k")]
    check_recorded(r, lambda: function(*inputs), "feat")


def test_searches_with_their_grouping(device):
    r = recorded("pointops_knn_short", device)
    feat, (xyz, offset, new_xyz, new_offset) = torch.randn(46, 2, device=device), clouds_of(r)
    out, idx = pointops.knn_query_and_group(feat, *clouds_of(r), nsample=16, with_xyz=True)
    assert_equal((out, idx), (pointops.grouping(idx, feat, xyz, new_xyz, True), r["idx"]))
    out, idx = pointops.ball_query_and_group(feat, xyz, offset, max_radio=0.5, nsample=3)
    assert_equal(idx, pointops.ball_query(3, 0.5, 0, xyz, offset)[0])
    assert_equal(out, pointops.grouping2(feat, idx))
    out, idx = pointops.query_and_group(4, xyz, new_xyz, feat, None, offset, new_offset, dilation=2)
    ranks = [[0, 3, 6, 9]] * 6 + [[0, 1, 2, 4]] * 4 + [[0, 0, 0, 0]] * 2
    assert_equal(idx, r["idx"].gather(1, torch.tensor(ranks, device=device)))
    assert_equal(out, pointops.grouping(idx, feat, xyz, new_xyz, True))


def test_offsets_and_batches(device):
    offset = torch.tensor([2, 2, 5], dtype=torch.int32, device=device)
    assert_equal(pointops.offset2batch(offset), torch.tensor([0, 0, 2, 2, 2]))
    assert_equal(pointops.batch2offset(pointops.offset2batch(offset)), offset)


N, K, C, G, M = 7, 3, 6, 2, 11

# name: the plain formula, the shapes of its floating inputs and of its indices, the sizes that the
# compiled functions take first, and the order of the backward one's tensors. Among those, x and d
# stand for an input and its gradient, i for an index and g for the upstream gradient.
FORMULAS = {
    "grouping": (lambda x, i: x[i], [(N, C)], [(M, K)], (M, K, C), "g i0 d0"),
    "subtraction": (
        lambda a, b, i: a[:, None] - b[i],
        [(N, C)] * 2,
        [(N, K)],
        (N, K, C),
        "i0 g d0 d1",
    ),
    "aggregation": (
        lambda x, p, w, i: ((x[i] + p) * w[..., torch.arange(C) % w.shape[2]]).sum(1),
        [(N, C), (N, K, C), (N, K, 2)],
        [(N, K)],
        (N, K, C, 2),
        "x0 x1 x2 i0 g d0 d1 d2",
    ),
    "attention_relation_step": (
        lambda q, k, w, i, j: torch.einsum("mgc,mgc,c->mg", q[i], k[j], w),
        [(N, G, C), (N, G, C), (C,)],
        [(M,)] * 2,
        (M, G, C),
        "x0 d0 x1 d1 x2 d2 i0 i1 g",
    ),
    "attention_fusion_step": (
        lambda w, v, i, j: torch.zeros_like(v).index_add(0, i, w[..., None] * v[j]),
        [(M, G), (N, G, C)],
        [(M,)] * 2,
        (M, G, C),
        "x0 d0 x1 d1 i0 i1 g",
    ),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_feature_functions_follow_their_formulas(device, name):
    formula, shapes, index_shapes, sizes, order = FORMULAS[name]
    x = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    i = [torch.randint(N, shape, device=device, dtype=torch.int32) for shape in index_shapes]
    expected = formula(*x, *i)
    g = torch.randn_like(expected)
    grads = torch.autograd.grad(expected, x, g)

    out = getattr(pointops, name.replace("grouping", "grouping2"))(*x, *i)
    torch.testing.assert_close((out, *torch.autograd.grad(out, x, g)), (expected, *grads))

    out, d = torch.zeros_like(expected), [torch.zeros_like(leaf) for leaf in x]
    getattr(_C, f"{name}_forward_cuda")(*sizes, *x, *i, out)
    named = {"x": x, "i": i, "d": d, "g": [g]}
    getattr(_C, f"{name}_backward_cuda")(
        *sizes, *(named[w[0]][int(w[1:] or 0)] for w in order.split())
    )
    torch.testing.assert_close((out, *d), (expected, *grads))
    with pytest.raises(ValueError, match="as the tensors' shapes say"):
        getattr(_C, f"{name}_forward_cuda")(sizes[0] + 1, *sizes[1:], *x, *i, out)


def test_aggregation_whose_weights_do_not_divide_the_channels():
    inputs = torch.randn(N, C), torch.randn(N, K, C), torch.randn(N, K, 4), torch.randint(N, (N, K))
    torch.testing.assert_close(pointops.aggregation(*inputs), FORMULAS["aggregation"][0](*inputs))


def test_compiled_interpolation_adds_to_its_buffers(device):
    r = recorded("stack_interpolate", device)
    out, grad = torch.ones_like(r["out"]), torch.ones_like(r["features"])
    _C.interpolation_forward_cuda(40, 5, 3, r["features"], r["idx"], r["weight"], out)
    _C.interpolation_backward_cuda(40, 5, 3, r["grad_out"], r["idx"], r["weight"], grad)
    torch.testing.assert_close((out, grad), (r["out"] + 1, r["grad_features"] + 1))


@pytest.mark.parametrize("ends", [[5, 9], [5, 11], [11, 10], [-1, 10]])
@pytest.mark.parametrize(
    "call",
    [
        lambda xyz, bad, good: pointops.knn_query(2, xyz, bad),
        lambda xyz, bad, good: pointops.ball_query(2, 1.0, 0, xyz, good, xyz, bad),
        lambda xyz, bad, good: pointops.random_ball_query(2, 1.0, 0, xyz, bad, xyz, good),
        lambda xyz, bad, good: pointops.farthest_point_sampling(xyz, bad, good),
        lambda xyz, bad, good: pointops.interpolation(xyz, xyz, xyz, good, bad),
    ],
)
def test_bad_offsets(device, call, ends):
    bad, good = torch.tensor([ends, [5, 10]], device=device)
    with raises_fault(ValueError, "ptr|offset"):
        call(torch.randn(10, 3, device=device), bad, good)


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda x, o: pointops.knn_query(2, x[:, :2], o), ValueError, "xyz"),
        (lambda x, o: pointops.knn_query(2, x, [10]), TypeError, "offset"),
        (lambda x, o: pointops.knn_query(2, x, o, x[:4]), ValueError, "new_offset"),
        (lambda x, o: pointops.knn_query(2, x, o, x, o.repeat(2)), ValueError, "same number"),
        (lambda x, o: pointops.ball_query(2, 1.0, 0, x, o, x.to("meta"), o), ValueError, "new_xyz"),
        (lambda x, o: pointops.ball_query(2, 1.0, 1.0, x, o), ValueError, "min_radius"),
        (lambda x, o: pointops.knn_query_and_group(x, x, o), ValueError, "nsample"),
        (lambda x, o: pointops.grouping(o[None] - 1, x, x, None, True), ValueError, "new_xyz"),
        (lambda x, o: pointops.grouping2(x, o[None]), IndexError, "index"),
        (lambda x, o: pointops.interpolation(x, x, x[:9], o, o), ValueError, "feat"),
        (lambda x, o: _C.knn_query_cuda(10, 3, x, x, o, o, x, x), TypeError, "idx"),
        (lambda x, o: _C.knn_query_cuda(10, 2, x, x, o, o, x.int(), x), ValueError, "idx"),
        (lambda x, o: pointops2_cuda.attention_step1_forward_cuda_v2(), NotImplementedError, "v2"),
    ],
)
def test_bad_arguments(call, error, match):
    with pytest.raises(error, match=match):
        call(torch.randn(10, 3), torch.tensor([10]))
