"""The convolution over a kernel map, and sparse_conv on top of it."""

import contextlib

import pytest
import torch

from tests.support import FLOATS, assert_equal, golden, golden_cases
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
            [(32, 32), (64, 64), (96, 96), (128, 128), (256, 256), (128, 384)]
        ):
            check_exactly(kernel_map, *channels, dtype, fused=i % 2 == 1)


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
