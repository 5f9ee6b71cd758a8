"""A float32 convolution is as exact on the tensor cores as by plain multiply-adds."""

import pytest
import torch

from tests.sparse.test_conv import computing_in, random_map, reference
from tests.support import assert_equal
from torch_pcops._core import kernels
from torch_pcops.sparse import KernelMap
from torch_pcops.sparse._convolve import convolve


def identity(rows, device):
    return KernelMap(torch.arange(rows, dtype=torch.int32, device=device)[None], rows)


@pytest.mark.cuda
@pytest.mark.parametrize("offsets", [1, 8, 27])
@pytest.mark.parametrize("channels", [4, 16, 24, 32, 64, 100, 512])
@pytest.mark.parametrize("positive", [False, True])
def test_the_error_is_no_larger_than_that_of_multiply_adds(offsets, channels, positive):
    kernel_map = identity(4000, "cuda") if offsets == 1 else random_map(offsets, 4000, 4000, "cuda")
    draw = torch.rand if positive else torch.randn
    feats, weight = draw(4000, channels, device="cuda"), draw(offsets, channels, 96, device="cuda")
    true = reference(feats.double(), weight.double(), kernel_map.table)
    error = (convolve(feats, weight, kernel_map) - true).norm() / true.norm()
    with kernels.forced("cuda.sparse_conv.warp"):
        plain = (convolve(feats, weight, kernel_map) - true).norm() / true.norm()
    print(f"{error:.2e} against {plain:.2e}")
    assert error <= plain


@pytest.mark.parametrize("channels", [16, 72])
def test_an_identity_copies_every_bit(backend, channels):
    scales = 2.0 ** torch.randint(-100, 120, (300, channels))
    feats = ((1 + torch.rand(300, channels)) * scales * torch.randn(300, 1).sign()).to(backend)
    feats[0, :3] = torch.tensor([torch.finfo().max, -torch.finfo().max, 0])
    eye = torch.eye(channels, device=backend)
    assert_equal(convolve(feats, eye[None], identity(300, backend)), feats)
    square = feats[:channels]
    assert_equal(convolve(eye, square[None], identity(channels, backend)), square)


@pytest.mark.parametrize("where", ["feats", "weight", "both"])
def test_values_that_are_not_finite_follow_ieee(backend, where):
    feats, weight = torch.randn(64, 48), torch.randn(48, 48)
    feats[:, 5] = feats[:, 5].round()  # zeros, and values whose lower parts are zero
    weight[5] = weight[5].round()
    odd = torch.tensor([torch.inf, -torch.inf, torch.nan])
    if where != "weight":
        feats[:3, 5] = odd
    if where != "feats":
        weight[5, :3] = odd
    expected = (feats.double()[:, :, None] * weight.double()).sum(1).float()
    out = convolve(feats.to(backend), weight.to(backend)[None], identity(64, backend))
    torch.testing.assert_close(out.cpu(), expected, equal_nan=True)


def test_tf32_does_not_shrink_the_result(backend):
    feats, weight = torch.rand(999, 64, device=backend), torch.rand(1, 64, 64, device=backend)
    grad = torch.rand_like(feats)
    with computing_in("tf32"):
        out = convolve(feats, weight.requires_grad_(), identity(999, backend))
        (of_weight,) = torch.autograd.grad(out, weight, grad)
    truths = feats.double() @ weight[0].double(), feats.double().T @ grad.double()
    for ours, true in zip((out, of_weight[0]), truths, strict=True):
        assert (ours / true).mean().item() == pytest.approx(1, abs=3e-5)
