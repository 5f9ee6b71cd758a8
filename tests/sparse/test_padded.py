"""Padded levels, as a CUDA graph runs on, against the same voxels without padding."""

import copy

import pytest
import torch
from torch.nn import Sequential

from tests.sparse.test_graphed import Calls
from tests.sparse.test_unet import cloud, network, with_gradients
from tests.support import assert_equal, raises_fault
from torch_pcops import nn
from torch_pcops.nn._graphed.nested import flatten
from torch_pcops.nn._graphed.padding import PaddedInputs
from torch_pcops.nn._graphed.rehearsal import Rehearsal
from torch_pcops.sparse import SparseTensor, kernel_map


def rehearse(model, x):
    return Rehearsal(model, *flatten(((x,), {})))


def padded(model, x, room):
    survey = rehearse(model, x).survey
    return PaddedInputs([x], survey, [room(rows) for rows in survey.rows])


@pytest.mark.sanitizer
@pytest.mark.parametrize("spare", [0, 1, 700])
def test_a_padded_unet_is_the_unet(device, spare):
    model, x = network(device, torch.float64), cloud(300, device, torch.float64)
    inputs, twin = padded(model, x, lambda rows: rows + spare), copy.deepcopy(model)
    out = model(*inputs.build())
    assert inputs.sizes.tolist() == [*inputs.survey.rows, 0] and out.feats.isfinite().all()
    ours, eager = with_gradients(model, out.feats[: len(x)]), with_gradients(twin, twin(x).feats)
    torch.testing.assert_close([ours, model.state_dict()], [eager, twin.state_dict()])


@pytest.mark.parametrize("window", [(3,), (2, 2), (3, 2), (1, 3), (5, 1, 1, 2)])
def test_padded_maps_are_the_maps_and_then_nothing(backend, window):
    x = cloud(3000, backend)
    inputs = padded(nn.SparseConv3d(4, 1, *window).to(backend), x, lambda rows: rows + 300)
    for each in x, cloud(50, backend):
        assert inputs.load([each])
        found, voxels = kernel_map(*inputs.build(), *window)
        expected, expected_voxels = kernel_map(each, *window)
        for ours, theirs in (
            (found.table, expected.table),
            (found.transposed().table, expected.transposed().table),
            (voxels.coords.T, expected_voxels.coords.T),
        ):
            spare = ours.shape[1] - theirs.shape[1]
            assert_equal(ours, torch.nn.functional.pad(theirs, (0, spare), value=-1))


def test_a_level_without_room_says_how_much_it_needs(device):
    x = cloud(300, device)
    inputs = padded(network(device), x, lambda rows: rows if rows == len(x) else rows - 1)
    inputs.build()
    assert inputs.sizes.tolist() == [*inputs.survey.rows[:2], 0, 0, 0, 0]
    assert not inputs.fits([x], inputs.sizes.tolist())
    assert not inputs.load([cloud(900, device)])


@pytest.mark.parametrize("window", [(3,), (2, 2), (1, 2)])
def test_bad_voxels_are_not_taken_for_padding(device, window):
    x = cloud(300, device)
    inputs = padded(nn.SparseConv3d(4, 1, *window).to(device), x, lambda rows: rows + 9)
    for bad, why in (-1, "outside the supported range"), (x.coords[0], "duplicate"):
        coords = x.coords.clone()
        coords[-1] = bad
        inputs.load([SparseTensor(x.feats, coords)])
        with raises_fault(ValueError, why):
            inputs.build()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.feats.mean(0),
        lambda x: x.feats.relu().amax(0),
        lambda x: x / len(x),
        lambda x: x.with_feats(x.feats.softmax(0)),
        lambda x: x.with_feats(x.feats.roll(1, 0)),
    ],
)
def test_a_layer_that_would_see_the_padding_is_named(device, function):
    model = Sequential(nn.SparseConv3d(4, 4), Sequential(Calls(function))).to(device)
    with pytest.raises(RuntimeError, match=r"layer '1.0' \(Calls\) cannot .* rows that pad"):
        rehearse(model, cloud(300, device)).probe()


def test_the_probe_finds_the_row_axes_and_leaves_no_trace(device):
    def heads(down, norm, drop, x):
        coarse = norm(down(x))
        return drop(coarse.feats).T, x, nn.SparseGlobalAvgPool()(coarse)

    model = Calls(heads, nn.SparseConv3d(4, 4, 2, 2), nn.SparseBatchNorm(4), torch.nn.Dropout())
    before, x = copy.deepcopy(model.to(device).state_dict()), cloud(300, device)
    rehearsal = rehearse(model, x)
    rehearsal.warm_up()
    assert rehearsal.probe() == [[(1, 1)], [(0, 0)], []]
    assert_equal(model.state_dict(), before)
    assert not x._maps
    for function in (lambda x: x.feats.flatten()), (lambda x: (x, len(x))):
        with pytest.raises(RuntimeError, match="form depends on the number of voxels"):
            rehearse(Calls(function), x).probe()
