"""The convolution over a kernel map, and sparse_conv on top of it."""

import contextlib

import pytest
import torch

from tests.support import (
    FLOATS,
    assert_equal,
    assert_rounded,
    golden,
    golden_cases,
    gpu_kind,
    raises_fault,
)
from torch_pcops import SparseConvFunction, sparse_conv
from torch_pcops.sparse import KernelMap
from torch_pcops.sparse._convolve import convolve

MODES = [*FLOATS, "tf32"]


@contextlib.contextmanager
def computing_in(mode):
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = mode == "tf32"
    try:
        yield torch.float32 if mode == "tf32" else mode
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def random_map(offsets, rows_in, rows_out, device="cpu"):
    """Offsets range from empty to full."""
    table = torch.rand(offsets, max(rows_in, rows_out)).argsort()[:, :rows_out]
    kept = torch.rand(offsets, rows_out) < torch.rand(offsets, 1) ** 2 * 1.2 - 0.02
    return KernelMap(torch.where(kept & (table < rows_in), table, -1).int().to(device), rows_in)


def symmetric_map(offsets, rows, device="cpu"):
    half = random_map(offsets // 2, rows, rows)
    table = torch.cat([half.table, torch.arange(rows)[None].int(), half.transposed().table.flip(0)])
    return KernelMap(table.to(device), rows, symmetric=True)


def exact(*shape, like):
    """Small multiples of 1/4, whose sums of products are exact in every type's accumulator."""
    return (torch.randint(-4, 5, shape, device=like.device) / 4).to(like.dtype).requires_grad_()


def reference(feats, weight, table, bias=None, residual=None, relu=False):
    out = feats.new_zeros(table.shape[1], weight.shape[2])
    for matrix, inputs in zip(weight, table.long(), strict=True):
        outputs = (inputs >= 0).nonzero()[:, 0]
        out = out.index_add(0, outputs, feats[inputs[outputs]] @ matrix)
    out = out + (0 if bias is None else bias) + (0 if residual is None else residual)
    return out.relu() if relu else out


def check_exactly(kernel_map, channels_in, channels_out, dtype, fused=False):
    like = kernel_map.table.new_empty(0, dtype=dtype)
    offsets, rows = kernel_map.table.shape
    ours = [
        exact(kernel_map.rows_in, channels_in, like=like),
        exact(offsets, channels_in, channels_out, like=like),
    ]
    if fused:
        ours += [exact(channels_out, like=like), exact(rows, channels_out, like=like)]
    wide = [operand.detach().double().requires_grad_() for operand in ours]
    epilogue = dict(zip(("bias", "residual"), ours[2:], strict=False))
    out = convolve(*ours[:2], kernel_map, **epilogue, relu=fused)
    expected = reference(*wide[:2], kernel_map.table, *wide[2:], relu=fused)
    assert_equal(out, expected.to(dtype))
    grad = exact(rows, channels_out, like=like).detach()
    gradients = torch.autograd.grad(out, ours, grad)
    for actual, true in zip(
        gradients, torch.autograd.grad(expected, wide, grad.double()), strict=True
    ):
        assert_equal(actual, true.to(dtype))


CHANNELS = [
    (1, 1),
    (4, 32),
    (19, 5),
    (32, 40),
    (64, 64),
    (96, 96),
    (72, 136),
    (192, 256),
    (130, 261),
]


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_every_width_is_exact(backend, mode):
    rows = 700 if backend.type == "cuda" else 37
    with computing_in(mode) as dtype:
        for i, channels in enumerate(CHANNELS):
            check_exactly(
                random_map(5, rows + 9, rows, backend), *channels, dtype, fused=i % 2 == 0
            )
            check_exactly(symmetric_map(3, rows, backend), *channels, dtype, fused=i % 2 == 1)


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["cuda", "cuda-baseline"], indirect=True)
@pytest.mark.parametrize("mode", MODES, ids=str)
def test_maps_that_fill_the_gpu_are_exact(backend, mode):
    kernel_map = symmetric_map(9, 70_001, backend)
    with computing_in(mode) as dtype:
        for i, channels in enumerate(
            [(32, 32), (64, 64), (96, 96), (128, 128), (256, 256), (128, 384), (192, 160)]
        ):
            check_exactly(kernel_map, *channels, dtype, fused=i % 2 == 1)


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["cuda", "cuda-baseline"], indirect=True)
@pytest.mark.sanitizer
def test_each_kernel_once(backend):
    """Few launches and no cuBLAS, for the sanitizers. Wide tiles need rows that fill the GPU."""
    many, few, own = random_map(2, 300, 21_500), random_map(33, 150, 200), symmetric_map(3, 200)

    def results(kernel_map, *operands):
        feats, weight, bias, residual = operands
        out = convolve(feats, weight, kernel_map, bias=bias, residual=residual)
        if kernel_map.rows_out == many.rows_out:
            return out
        return out, *torch.autograd.grad(out, (feats, weight), residual)

    for kernel_map, mode, cin, cout in (
        (few, torch.float16, 5, 19),
        (own, torch.float16, 72, 128),
        (own, torch.float16, 64, 256),
        (own, torch.bfloat16, 64, 64),
        (own, "tf32", 40, 9),
        (own, torch.float32, 40, 40),
        (own, torch.float32, 8, 8),
        (own, torch.float64, 8, 8),
        (many, torch.float16, 8, 128),
        (many, torch.float16, 8, 256),
    ):
        offsets, rows = kernel_map.table.shape
        shapes = (kernel_map.rows_in, cin), (offsets, cin, cout), (cout,), (rows, cout)
        with computing_in(mode) as dtype:
            operands = [exact(*shape, like=torch.empty(0, dtype=dtype)) for shape in shapes]
            on_gpu = results(*(x.to(backend) for x in (kernel_map, *operands)))
            assert_equal(on_gpu, results(kernel_map, *operands))


@pytest.mark.cuda
@pytest.mark.parametrize("offsets, rows", [(27, 4096), (27, 30_000), (8, 600_000), (125, 9000)])
def test_a_plan_holds_each_row_once(offsets, rows):
    """The sizes cross the sort's windows and its segments."""
    kept = torch.rand(offsets, rows, device="cuda") < torch.rand(offsets, 1, device="cuda") ** 3
    table = torch.where(kept, torch.arange(rows, dtype=torch.int32, device="cuda"), -1)
    feats = torch.arange(rows, dtype=torch.float64, device="cuda")[:, None] + 1
    weight = torch.arange(offsets, dtype=torch.float64, device="cuda")[:, None, None] + 1
    expected = feats * (kept.T * weight.flatten()).sum(1, keepdim=True)
    assert_equal(convolve(feats, weight, KernelMap(table, rows)), expected)


@pytest.mark.parametrize("offsets", [1, 2, 8, 27, 32, 33, 125, 343, 729])
def test_any_number_of_offsets(device, offsets):
    check_exactly(random_map(offsets, 150, 200, device), 8, 8, torch.float32)
    check_exactly(random_map(offsets, 60, 40, device), 72, 48, torch.float16)


@pytest.mark.parametrize("rows_in, rows_out", [(0, 0), (0, 5), (5, 0), (1, 1), (3, 129)])
@pytest.mark.parametrize("channels", [(4, 8), (0, 8), (8, 0), (0, 128), (128, 128)])
def test_empty_and_tiny(device, rows_in, rows_out, channels):
    check_exactly(random_map(27, rows_in, rows_out, device), *channels, torch.float16, fused=True)


@pytest.mark.parametrize("case", golden_cases("sparse", "raw_"))
@pytest.mark.parametrize("call", [sparse_conv, SparseConvFunction.apply], ids=["function", "apply"])
def test_recorded_outputs(device, case, call):
    data = golden("sparse", case, device)
    feats, weight = data["feats"].requires_grad_(), data["weight"].requires_grad_()
    pairs = data["neighbor_map"], data["neighbor_offset"].cpu(), data["sizes"].tolist()
    out = call(feats, weight, *pairs, bool(data["transpose"]))
    out.backward(data["grad_out"])
    assert_equal(out, data["out"])
    assert_equal(feats.grad, data["grad_feats"])
    assert_equal(weight.grad, data["grad_weight"])


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("channels", [24, 128])
def test_a_row_does_not_depend_on_its_batch_mates(backend, mode, channels):
    """More rows also change the tiles' width on a GPU."""
    mates = 40_000 if backend.type == "cuda" else 100
    both = random_map(9, 50, 50).table, random_map(9, mates, mates).table
    table = torch.cat([both[0], torch.where(both[1] < 0, -1, both[1] + 50)], 1).to(backend)
    with computing_in(mode) as dtype:
        feats = torch.randn(50 + mates, channels, device=backend).to(dtype)
        feats[50:, 0] = torch.nan
        weight = torch.randn(9, channels, channels, device=backend).to(dtype)
        alone = convolve(feats[:50], weight, KernelMap(table[:, :50], 50))
        assert_equal(convolve(feats, weight, KernelMap(table, 50 + mates))[:50], alone)
    assert alone.isfinite().all()


@pytest.mark.parametrize("channels", [24, 128])
def test_results_repeat_bit_for_bit(backend, channels):
    rows = 30_000 if backend.type == "cuda" else 300
    table = random_map(27, rows, rows, backend).table
    feats = torch.randn(rows, channels, device=backend, requires_grad=True)
    weight = torch.randn(27, channels, channels, device=backend, requires_grad=True)

    def run():
        with torch.autocast(backend.type, torch.bfloat16):
            out = convolve(feats, weight, KernelMap(table, rows))
        return out, *torch.autograd.grad(out, (feats, weight), out)

    first = run()
    for _ in range(3):
        assert_equal(run(), first)


@pytest.mark.parametrize("mode", [torch.float32, "tf32"], ids=str)
def test_float32_follows_the_matmul_switch(backend, mode):
    kernel_map = random_map(27, 300, 300, backend)
    feats, weight = torch.randn(300, 64, device=backend), torch.randn(27, 64, 64, device=backend)
    true = reference(feats.double(), weight.double(), kernel_map.table)
    with computing_in(mode):
        error = (convolve(feats, weight, kernel_map) - true).norm() / true.norm()
    narrowed = mode == "tf32" and backend.type == "cuda" and gpu_kind() != "turing"
    assert 1e-5 < error < 1e-3 if narrowed else error < 1e-6


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("channels", [12, 72])
def test_autocast_narrows_the_operands_but_not_their_gradients(device, dtype, channels):
    kernel_map = symmetric_map(7, 90, device)
    shapes = (90, channels), (7, channels, channels), (channels,), (90, channels)
    operands = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    feats, weight, bias, residual = operands
    with torch.autocast(device.type, dtype):
        out = convolve(feats, weight, kernel_map, bias=bias, residual=residual)
    narrowed = [
        x.detach().to(x.dtype if x is bias else dtype).double().requires_grad_() for x in operands
    ]
    true = reference(*narrowed[:2], kernel_map.table, *narrowed[2:])
    grad = torch.randn_like(out)
    out.backward(grad)
    true.backward(grad.double())
    assert out.dtype == dtype
    assert_rounded(out, true, 7 * channels)
    assert_rounded(feats.grad.to(dtype), narrowed[0].grad, 7 * channels)
    assert_rounded(weight.grad, narrowed[1].grad, 90)
    assert_rounded(bias.grad, narrowed[2].grad, 90)


@pytest.mark.parametrize("symmetric", [False, True])
def test_second_derivatives_through_the_epilogue(device, symmetric):
    kernel_map = symmetric_map(5, 6, device) if symmetric else random_map(4, 7, 6, device)
    shapes = (kernel_map.rows_in, 2), (len(kernel_map.table), 2, 3), (3,), (6, 3)
    operands = [
        torch.randn(s, dtype=torch.float64, device=device, requires_grad=True) for s in shapes
    ]

    def layer(feats, weight, bias, residual):
        return convolve(feats, weight, kernel_map, bias=bias, residual=residual, relu=True)

    assert torch.autograd.gradgradcheck(layer, operands)


@pytest.mark.parametrize("channels", [8, 128])
def test_misaligned_views_and_nan_through_relu(backend, channels):
    kernel_map = symmetric_map(3, 40, backend)
    flat = torch.randn(2 * 40 * channels + 1, device=backend).half()
    feats, residual = flat[1:].view(2, 40, channels)
    residual[3, 5] = torch.nan
    weight = torch.randn(3, channels, channels, device=backend).half()
    out = convolve(feats, weight, kernel_map, residual=residual, relu=True)
    assert_equal(
        out, convolve(feats.clone(), weight, kernel_map, residual=residual.clone(), relu=True)
    )
    assert out.isnan().nonzero().tolist() == [[3, 5]]


@pytest.mark.cuda
@pytest.mark.huge
@pytest.mark.parametrize("backend", ["cuda", "cuda-baseline"], indirect=True)
def test_features_past_two_billion_elements(backend):
    rows, channels, tail = 11_500_000, 192, 1000
    order = torch.arange(rows, dtype=torch.int32, device=backend)
    table = torch.stack([order - 1, order, torch.where(order < rows - 1, order + 1, -1)])
    feats = torch.zeros(rows, channels, dtype=torch.float16, device=backend)
    weight, last = exact(3, channels, channels, like=feats), exact(tail, channels, like=feats)
    feats[-tail:] = last.detach()
    out = convolve(feats.requires_grad_(), weight, KernelMap(table, rows, symmetric=True))
    grad_feats, grad_weight = torch.autograd.grad(out, (feats, weight), feats.detach())
    wide = last.double(), weight.double()
    true = reference(*wide, (table[:, -tail:] - rows + tail).clamp(min=-1))
    expected = true, *torch.autograd.grad(true, wide, last.double())
    assert_equal((out[-tail:], grad_feats[-tail:], grad_weight), [x.half() for x in expected])


def pair_call(device, pairs, counts, sizes=(3, 3)):
    feats = torch.ones(3, 2, device=device, requires_grad=True)
    weight = torch.ones(len(counts), 2, 2, device=device)
    return sparse_conv(
        feats, weight, torch.tensor(pairs, device=device), torch.tensor(counts), sizes
    )


@pytest.mark.parametrize("pair", [(3, 0), (0, 3), (-1, 0), (0, -1), (2**32, 0)])
def test_a_pair_out_of_range_is_an_error(device, pair):
    with raises_fault(IndexError, "sparse_conv.*out of range"):
        pair_call(device, [(1, 1), pair], [2])


@pytest.mark.parametrize("pairs", [[(0, 1), (2, 1)], [(1, 0), (1, 2)]], ids=["output", "input"])
@pytest.mark.sanitizer
def test_a_row_twice_in_one_offset_is_an_error(device, pairs):
    pair_call(device, pairs, [1, 1]).sum().backward()
    with raises_fault(ValueError, "twice within one kernel offset"):
        pair_call(device, pairs, [2]).sum().backward()


@pytest.mark.parametrize("counts", [[1, 0], [1, 2], [3, -1], [2**62, 2**62]])
def test_counts_must_add_up(device, counts):
    with pytest.raises(ValueError, match="neighbor_offset"):
        pair_call(device, [(0, 0), (1, 1)], counts)


def test_counts_must_hold_values(device):
    feats, pairs = torch.ones(1, 1, device=device), torch.zeros(1, 2, device=device).long()
    with pytest.raises(ValueError, match="neighbor_offset"):
        sparse_conv(feats, feats[None], pairs, torch.ones(1, device="meta").long(), (1, 1))


@pytest.mark.sanitizer
def test_pairs_of_many_offsets(device):
    table = random_map(343, 30, 20, device).table
    offset, output = (table >= 0).nonzero().unbind(1)
    pairs = torch.stack([table[offset, output].long(), output], 1)
    feats, weight = exact(30, 3, like=table.float()), exact(343, 3, 2, like=table.float())
    out = sparse_conv(feats, weight, pairs, (table >= 0).sum(1), (30, 20))
    assert_equal(out, reference(feats, weight, table))


@pytest.mark.parametrize("entry", [3, -2, 2**31 - 1, -(2**31)])
def test_a_table_entry_out_of_range_is_an_error(device, entry):
    kernel_map = KernelMap(torch.tensor([[0, entry]], dtype=torch.int32, device=device), 3)
    with raises_fault(IndexError, "out of range"):
        convolve(torch.ones(3, 2, device=device), torch.ones(1, 2, 2, device=device), kernel_map)


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["cuda", "cuda-baseline"], indirect=True)
@pytest.mark.parametrize("channels", [8, 128])
def test_kernels_survive_any_plan(backend, channels):
    kernel_map = random_map(40, 300, 300, backend)
    for low, high in ((-(2**31), 2**31 - 1), (-2, 303)):
        kernel_map._plan().random_(low, high)
        kernel_map._pairs().random_(low, high)
        weight = torch.ones(
            40, channels, channels, dtype=torch.float16, device=backend, requires_grad=True
        )
        out = convolve(weight.new_zeros(300, channels), weight, kernel_map)
        out.backward(torch.ones_like(out))
        assert not weight.grad.any()
