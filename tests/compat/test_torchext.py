import pytest
import torch

from tests.cases.stereo import KINDS
from tests.support import assert_equal, assert_rounded, golden, golden_cases, raises_fault
from torch_pcops.compat import ext_cpu, ext_cuda, torchext

# The Function class and the arguments of each operator that has no gradient.
OPERATORS = {
    "nn": (torchext.NNFunction, ["in0", "in1"]),
    "crosscheck": (torchext.CrossCheckFunction, ["in0", "in1"]),
    "proj_nn": (torchext.ProjNNFunction, ["xyz0", "xyz1", "K", "patch_size"]),
    "xcorrvol": (torchext.XCorrVolFunction, ["in0", "in1", "n_disps", "block_size"]),
}
RECORDED = [(name, case) for name in OPERATORS for case in golden_cases("stereo", name)]
LOSSES = golden_cases("stereo", "photometric")


def compiled_module(device):
    return ext_cuda if device.type == "cuda" else ext_cpu


def test_no_recorded_case_is_left_out():
    assert len(RECORDED) + len(LOSSES) == len(golden_cases("stereo"))


@pytest.mark.parametrize(("name", "case"), RECORDED)
def test_recorded(device, name, case):
    g = golden("stereo", case, device)
    function, names = OPERATORS[name]
    arguments = {key: g[key] for key in names}
    for result in (
        getattr(compiled_module(device), f"{name}_{device.type}")(*arguments.values()),
        getattr(torchext, name)(**arguments),
        function.apply(*arguments.values()),
    ):
        atol = {torch.float32: 1e-5, torch.float64: 1e-13}.get(result.dtype, 0)
        torch.testing.assert_close(result, g["out"], rtol=0, atol=atol)


@pytest.mark.parametrize("case", LOSSES)
def test_recorded_loss(device, case):
    g, ext = golden("stereo", case, device), compiled_module(device)
    es, ta = g["es"].requires_grad_(), g["ta"].requires_grad_()
    settings = g["block_size"], g["type"], g["eps"]
    loss = ext.photometric_loss_forward(es, ta, *settings)
    grad = ext.photometric_loss_backward(es, ta, g["grad_out"], *settings)
    assert_rounded(loss, g["out"], 256)
    assert_rounded(grad, g["grad_es"], 256)
    assert not loss.requires_grad and not grad.requires_grad

    kind = KINDS[g["type"]].upper()
    tracked = torchext.photometric_loss(es, ta, g["block_size"], type=kind, eps=g["eps"])
    tracked.backward(g["grad_out"])
    assert_equal((tracked, es.grad), (loss, grad))
    assert ta.grad is None


def test_xcorrvol_passes_no_gradient(device):
    image = torch.rand(1, 4, 5, device=device, requires_grad=True)
    torchext.xcorrvol(image, image, 2, 3).sum().backward()
    assert image.grad is None


def test_proj_nn_keeps_its_quirks(backend):
    xyz1 = torch.tensor([[0.0, 0, 1], [1e5, 0, 1]], device=backend).expand(2, 1, 2, 3)
    # Truncated up to column 0; too far; behind the camera; on the camera's plane.
    xyz0 = torch.tensor([[-1.25, 0, 1], [1, 0, 1], [0, 0, -1], [0, 0, 0]], device=backend)
    idx = torchext.proj_nn(xyz0.view(2, 1, 2, 3), xyz1, torch.eye(3, device=backend), 1)
    assert idx.flatten().tolist() == [0, -1, 2, -1]


def test_eps_matters_only_to_census(device):
    image = torch.ones(1, 1, 2, 2, device=device)
    assert_equal(torchext.photometric_loss(image, 0 * image, 1, "sad", eps=0), image)
    with pytest.raises(ValueError, match="eps must be positive"):
        torchext.photometric_loss(image, image, 1, "census_sad", eps=0)


def test_bad_input_raises(device):
    image = torch.ones(1, 1, 2, 2, device=device)
    with raises_fault(IndexError, "crosscheck"):
        torchext.crosscheck(*torch.tensor([[2], [0]], device=device))
    with pytest.raises(ValueError, match=r"in0 must have shape \(C, H, W\)"):
        torchext.xcorrvol(image, image, 2, 3)
    with pytest.raises(ValueError, match=r"in1 must have shape \(M, 3\)"):
        torchext.nn(image[0, 0], image)
    with pytest.raises(ValueError, match=r"type must be one of .* got 'l1'"):
        torchext.photometric_loss(image, image, 3, "l1")
    with pytest.raises(ValueError, match="type must be from 0 to 3, got 4"):
        ext_cpu.photometric_loss_forward(image, image, 3, 4, 0.1)
