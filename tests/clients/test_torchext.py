"""Connecting the Dots' torchext and CityDreamer's extruder, with nothing compiled."""

import pytest
import torch

from tests.clients.driver import drive

pytestmark = pytest.mark.slow


def connecting_the_dots(device):
    import torchext

    estimate, target = torch.rand(2, 2, 1, 24, 32, device=device)
    estimate.requires_grad_()
    for kind in "mse", "sad", "census_mse", "census_sad":
        functions = torchext.photometric_loss, torchext.photometric_loss_pytorch
        losses = [function(estimate, target, 5, kind) for function in functions]
        torch.testing.assert_close(*((x, torch.autograd.grad(x.sum(), estimate)) for x in losses))
    a, b = torch.rand(2, 300, 3, device=device)
    there, back = torchext.nn(a, b), torchext.nn(b, a)
    assert there.equal((a[:, None] - b).square().sum(2).argmin(1))
    assert torchext.crosscheck(there, back).bool().equal(back[there] == torch.arange(300).to(back))
    volume = torchext.xcorrvol(target[0], target[0].roll(-3, 2), 6, 5)
    assert (volume.argmax(0)[:, 8:-8] == 3).all()
    pixels = torch.cartesian_prod(torch.arange(6.0), torch.arange(8.0)).flip(1).view(1, 6, 8, 2)
    plane = torch.nn.functional.pad(pixels, (0, 1), value=1).to(device)
    matches = torchext.proj_nn(plane, plane, torch.eye(3, device=device), 3)
    assert matches.flatten().tolist() == list(range(48))


def test_connecting_the_dots(checkout, device):
    drive(connecting_the_dots, device, path=[checkout("connecting_the_dots")])


def citydreamer(device):
    from extensions.extrude_tensor import TensorExtruder

    labels, heights = torch.randint(1, 7, (2, 2, 1, 20, 30), dtype=torch.int32, device=device)
    volume = TensorExtruder(8)(labels, heights)
    assert volume.shape == (2, 20, 30, 8)
    assert volume[..., 0].equal(labels[:, 0])
    assert volume.count_nonzero(3).equal(heights[:, 0].long() + 1)


def test_citydreamer(checkout, device):
    drive(citydreamer, device, path=[checkout("citydreamer")])
