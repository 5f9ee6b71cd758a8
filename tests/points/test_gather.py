import pytest
import torch

from tests.cases.gather import group, interpolate
from tests.suite.table import evaluate, exact
from tests.suite.test_values import misaligned
from tests.support import FLOATS, assert_equal, assert_rounded, golden, golden_cases, raises_fault
from torch_pcops import (
    GatherPointsFunction,
    GroupPointsFunction,
    InterpolatePointsFunction,
    gather_points,
    group_points,
    interpolate_points,
)

OPS = [gather_points, group_points, interpolate_points]
each_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.__name__)


@pytest.fixture(params=[False, True], ids=["free", "deterministic"])
def _either_mode(request):
    if request.param:
        request.getfixturevalue("deterministic")


def arguments(op, idx, channels, points, device, dtype=torch.float32):
    """Inputs for `op` from (B, M, K) indices. Small integers make every sum exact in any order."""
    features = torch.randint(-4, 5, (len(idx), channels, points)).to(device, dtype)
    inputs = {"features": features.requires_grad_(), "idx": idx.to(device)}
    if op is gather_points:
        inputs["idx"] = inputs["idx"].flatten(1)
    if op is interpolate_points:
        real = torch.promote_types(dtype, torch.float32)
        inputs["weight"] = torch.randint(-2, 3, idx.shape).to(device, real).requires_grad_()
    return inputs


def assert_matches_reference(op, inputs):
    wide = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
    wanted = evaluate(interpolate if op is interpolate_points else group, wide)
    for actual, expected in zip(evaluate(op, inputs), wanted, strict=True):
        assert_equal(actual, expected.to(actual.dtype))


@pytest.mark.parametrize(
    ("function", "case"),
    [
        pytest.param(function, case, id=case)
        for function, prefix in [
            (GatherPointsFunction, "gather"),
            (GroupPointsFunction, "group"),
            (InterpolatePointsFunction, "interpolate"),
        ]
        for case in golden_cases("pointnet2", prefix)
    ],
)
def test_recorded(backend, function, case):
    g = golden("pointnet2", case, backend)
    inputs = [g[name] for name in ("features", "idx", "weight") if name in g]
    out = function.apply(inputs[0].requires_grad_(), *inputs[1:])
    out.backward(g["grad_out"])
    assert_rounded(out, g["out"], 3)
    assert_rounded(inputs[0].grad, g["grad_features"], 64)


# (B, C, N, M, K), on both sides of each switch: dense or sparse reads, rows that fit in shared
# memory or do not, one tile of indices or many, one window of points or many, full or odd packs.
SHAPES = [
    (1, 1, 1, 1, 1),
    (3, 2, 70, 129, 2),
    (2, 19, 301, 700, 3),
    (2, 8, 4099, 516, 8),
    (1, 9, 7000, 1500, 4),
    (2, 5, 20011, 40, 7),
    (1, 3, 30000, 2001, 5),
    (2, 2, 60001, 30000, 1),
    (1, 3, 5, 20000, 3),
    (1, 4, 50, 9, 300),
    (1, 600, 9, 11, 3),
    (300, 17, 6, 5, 2),
]


@each_op
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_shapes_on_every_path(backend, _either_mode, op, dtype):
    for number, (b, c, n, m, k) in enumerate(SHAPES):
        idx = torch.randint(-1, n, (b, m, k), dtype=torch.int32 if number % 2 else torch.int64)
        assert_matches_reference(op, arguments(op, idx, c, n, backend, dtype))


@pytest.mark.cuda
@each_op
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_long_rows_that_are_read_often(_either_mode, op, dtype):
    idx = torch.randint(-1, 120_001, (2, 60_001, 5))
    assert_matches_reference(op, arguments(op, idx, 19, 120_001, "cuda", dtype))


@each_op
@pytest.mark.parametrize("columns", [1, 1003])
def test_few_reads_from_features_beyond_the_cache(device, op, columns):
    idx = torch.randint(-1, 40_003, (2, columns, 3))
    assert_matches_reference(op, arguments(op, idx, 17, 40_003, device))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("points", "columns"), [(40, 33), (2048, 2048), (1_500_000, 1999)])
def test_indices_that_never_repeat(dtype, points, columns):
    idx = torch.stack([torch.randperm(points)[:columns] for _ in range(3)])[..., None]
    idx[1, ::7] = -1
    idx[2, -1] = idx[2, 0]
    assert_matches_reference(gather_points, arguments(gather_points, idx, 5, points, "cuda", dtype))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.sanitizer
def test_every_kernel_once(dtype):
    """For compute-sanitizer: small, and with none of PyTorch's kernels."""
    raw = torch.ops.torch_pcops_raw

    def agree(op, *inputs):
        """`op` returns its result, or leaves it in its last tensor."""
        copies = [x.cuda() if torch.is_tensor(x) else x for x in inputs]
        results = [op(*copies), op(*inputs)]
        if results[0] is None:
            results = [[*filter(torch.is_tensor, x)][-1] for x in (copies, inputs)]
        assert_equal(results[0].cpu(), results[1])

    def small(*shape):
        return torch.randint(-2, 3, shape).to(dtype)

    # The last two are interleaved. Their gradients would add time, and no kernel.
    for b, c, n, m, k in [
        (2, 5, 9001, 20, 1),
        (2, 5, 70, 129, 1),
        (1, 5, 300, 700, 4),
        (1, 5, 50, 9, 300),
        (1, 48, 15_001, 35_001, 1),
        (1, 48, 120_001, 50_001, 2),
    ]:
        features, idx = small(b, c, n), torch.randint(-1, n, (b, m, k))
        weight, grad = small(b, m, k).float(), small(b, c, m)
        agree(group_points, features, idx)
        if n < 100_000:
            agree(interpolate_points, features, idx, weight)
            agree(torch.ops.torch_pcops.interpolate_points_weight_backward, grad, features, idx)
        for fixed_order, add in [(False, False), (False, True), (True, False)] * (c == 5):
            agree(raw.group_points_backward, small(b, c, m, k), idx, fixed_order, features, add)
            agree(raw.interpolate_points_backward, grad, idx, weight, fixed_order, features, add)


def _patterns(n, m, k):
    ramp = torch.arange(m * k).view(1, m, k)
    uniform = torch.randint(n, ramp.shape)
    short = torch.arange(k) >= torch.randint(k + 1, (1, m, 1))
    yield torch.full_like(ramp, n - 1)
    yield torch.full_like(ramp, -1)
    yield ramp % n
    yield uniform.masked_fill(short, -1)
    yield torch.where(short, uniform[..., :1], uniform)
    yield (torch.rand(ramp.shape) ** 12 * (n - 1)).long()
    for run in (4, 5, 128, 131, 2048):
        yield ramp // run % n


@pytest.mark.parametrize("op", OPS[1:], ids=lambda op: op.__name__)
@pytest.mark.parametrize("points", [100, 9000, 70000])
def test_runs_of_equal_indices(backend, _either_mode, op, points):
    idx = torch.cat(list(_patterns(points, 1100, 6)))
    assert_matches_reference(op, arguments(op, idx, 3, points, backend))


@each_op
def test_misaligned_inputs(backend, op):
    inputs = arguments(op, torch.randint(-1, 64, (2, 64, 4)), 8, 64, backend, torch.float16)
    assert_matches_reference(op, {name: misaligned(x) for name, x in inputs.items()})


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_both_index_types(device, dtype):
    features = torch.tensor([[[10.0, 20.0, 30.0]]], device=device)
    idx = torch.tensor([[[2, 0, 1]]], dtype=dtype, device=device)
    assert group_points(features, idx).flatten().tolist() == [30, 10, 20]


def test_interpolation_gradients(backend):
    features = torch.tensor([[[1.0, 2.0, 4.0, 8.0]]], device=backend, requires_grad=True)
    weight = torch.tensor([[[0.5, 0.25, 0.25]] * 2], device=backend, requires_grad=True)
    idx = torch.tensor([[[0, 1, 2], [2, 2, 3]]], device=backend)
    interpolate_points(features, idx, weight).sum().backward()
    assert features.grad.flatten().tolist() == [0.5, 0.25, 1, 0.25]
    assert weight.grad.flatten().tolist() == [1, 2, 4, 4, 4, 8]


@each_op
@pytest.mark.parametrize("points", [40, 70000])
def test_nothing_passes_through_minus_one(backend, _either_mode, op, points):
    idx = torch.randint(1, points - 1, (2, 5000, 2))
    idx[:, ::3] = -1
    clean = arguments(op, idx, 5, points, backend)
    upstream = torch.ones_like(op(**clean))
    leaves = [name for name in clean if name != "idx"]

    def results(inputs, upstream):
        out = op(**inputs)
        return out, *torch.autograd.grad(out, [inputs[name] for name in leaves], upstream)

    dirty = {name: x.detach().clone() for name, x in clean.items()}
    dirty["features"][..., [0, -1]] = torch.nan
    none = clean["idx"] < 0
    if op is interpolate_points:
        dirty["weight"][none] = torch.nan
        none = none.all(2)
    for name in leaves:
        dirty[name].requires_grad_()
    poisoned = upstream.masked_fill(none[:, None], torch.nan)
    assert_equal(results(dirty, poisoned), results(clean, upstream))


@pytest.mark.parametrize("points", [3, 70000])
def test_one_index_used_100000_times_repeats_bit_for_bit(backend, deterministic, points):
    features = torch.randn(1, 4, points, device=backend, requires_grad=True)
    out = gather_points(features, torch.zeros(1, 100_000, dtype=torch.long, device=backend))
    upstream = torch.rand_like(out)
    runs = [torch.autograd.grad(out, features, upstream, retain_graph=True)[0] for _ in range(20)]
    assert all(torch.equal(run, runs[0]) for run in runs)
    assert_rounded(runs[0][..., 0], upstream.double().sum(2), 100_000)


@each_op
def test_any_thread_count_gives_the_same_bits(set_threads, op):
    inputs = arguments(op, torch.randint(-1, 500, (1, 9000, 3)), 7, 500, "cpu")
    for x in inputs.values():
        if x.is_floating_point():
            x.detach().normal_()
    set_threads(1)
    first = evaluate(op, inputs)
    for threads in (2, 3, 9):
        set_threads(threads)
        assert_equal(evaluate(op, inputs), first)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_weights_of_any_type_are_applied_unrounded(device, dtype):
    features = torch.tensor([[[1024.0, -1024.0]]], device=device).half()
    weight = torch.tensor([[[1 + 2**-14, 1]]], device=device).to(dtype).requires_grad_()
    out = interpolate_points(features, torch.tensor([[[0, 1]]], device=device), weight)
    out.sum().backward()
    assert out.dtype == torch.float16
    assert out.item() == (2**-4 if dtype.itemsize > 2 else 0)
    assert_equal(weight.grad, features.to(dtype))


@each_op
@pytest.mark.parametrize("empty", range(5), ids=list("BCNMK"))
def test_empty(device, op, empty):
    b, c, n, m, k = (0 if i == empty else 4 for i in range(5))
    assert_matches_reference(op, arguments(op, torch.randint(-1, n, (b, m, k)), c, n, device))


@each_op
@pytest.mark.parametrize(("points", "bad"), [(7, 7), (7, -2), (0, 0), (9000, 2**32), (7, -(2**63))])
def test_index_out_of_range_is_raised_under_the_ops_name(backend, op, points, bad):
    idx = torch.full((2, 9, 3), -1)
    idx[1, 8, 2] = bad
    with raises_fault(IndexError, f"{op.__name__}: an index is out of range"):
        op(**arguments(op, idx, 4, points, backend))


@pytest.mark.parametrize("points", [7, 70000])
def test_backward_operators_check_indices_too(backend, _either_mode, points):
    ops, idx = torch.ops.torch_pcops, torch.full((1, 5000, 2), points, device=backend)
    grad, features = (torch.ones(1, 4, n, device=backend) for n in (5000, points))
    with raises_fault(IndexError, "gather_points: an index"):
        ops.gather_points_backward(grad, idx[..., 0], points)
    with raises_fault(IndexError, "interpolate_points: an index"):
        ops.interpolate_points_backward(grad, idx, idx.float(), points)
    with raises_fault(IndexError, "interpolate_points: an index"):
        ops.interpolate_points_weight_backward(grad, features, idx)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("points", "columns"), [(50, 0), (50, 900), (9000, 20), (70000, 50000)])
def test_raw_backward_can_add_to_its_output(backend, _either_mode, dtype, points, columns):
    idx = torch.randint(-1, points, (2, columns), device=backend)
    grad, sums = (torch.randint(4, (2, 5, n)).to(backend, dtype) for n in (columns, points))
    expected = sums + torch.ops.torch_pcops.gather_points_backward(grad, idx, points)
    deterministic = torch.are_deterministic_algorithms_enabled()
    torch.ops.torch_pcops_raw.gather_points_backward(grad, idx, deterministic, sums, True)
    assert_equal(sums, expected)


def test_errors_name_the_argument(device):
    features, idx = torch.ones(2, 3, 4, device=device), torch.zeros(2, 5, 3, device=device).long()
    with pytest.raises(ValueError, match=r"idx must have shape \(B, M\), got \(2, 5, 3\)"):
        gather_points(features, idx)
    with pytest.raises(ValueError, match=r"group_points: idx .* \(B=2, M, K\), got \(1, 5, 3\)"):
        group_points(features, idx[:1])
    with pytest.raises(TypeError, match="idx must be int32 or int64, got float32"):
        group_points(features, idx.float())
    with pytest.raises(TypeError, match=r"features must be .* got int64"):
        group_points(features.long(), idx)
    with pytest.raises(TypeError, match="weight must be float32, got int64"):
        interpolate_points(features, idx, idx)
    with pytest.raises(ValueError, match=r"weight .* \(B=2, M=5, K=3\), got \(2, 5, 2\)"):
        interpolate_points(features, idx, idx[..., :2].float())


@pytest.mark.cuda
@pytest.mark.huge
@each_op
def test_output_past_two_to_the_31(op):
    idx = torch.randint(-1, 1000, (2, 2**20, 2))
    inputs = arguments(op, idx, 1040 if op is interpolate_points else 520, 1000, "cuda", torch.half)
    out = op(**inputs)
    assert out.numel() > 2**31
    upstream = torch.zeros_like(out)
    upstream[-1, -1] = 1
    out.backward(upstream)

    last = {name: x[-1:] for name, x in inputs.items()} | {"features": inputs["features"][-1:, -1:]}
    last = exact(last)
    expected = (interpolate if op is interpolate_points else group)(**last)
    expected.sum().backward()
    assert_equal(out[-1:, -1:], expected.half())
    assert_equal(inputs["features"].grad[-1:, -1:], last["features"].grad.half())
    if op is interpolate_points:
        assert_equal(inputs["weight"].grad[-1:], last["weight"].grad.float())


@pytest.mark.cuda
@pytest.mark.huge
def test_features_past_two_to_the_32():
    n = 1_500_000_001
    features = torch.zeros(3, 1, n, dtype=torch.half, device="cuda")
    features[:, 0, -1] = torch.tensor([1, 2, 3])
    out = gather_points(features.requires_grad_(), torch.tensor([[n - 1, 5, n - 1]] * 3).cuda())
    assert out[:, 0].tolist() == [[1, 0, 1], [2, 0, 2], [3, 0, 3]]
    (grad,) = torch.autograd.grad(out, features, out.detach() + 1)
    assert grad[:, 0, [5, -1]].tolist() == [[1, 4], [1, 6], [1, 8]]
    assert grad.sum(dtype=torch.float32) == 21
