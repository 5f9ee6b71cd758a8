"""What the map builder and the convolution offer to drop-ins: grids, twins and weight layouts."""

import itertools

import pytest
import torch
from torch.nn import functional

from tests.cases.sparse_tensor import random_voxels
from tests.support import FLOATS, assert_equal, assert_rounded
from torch_pcops.sparse import _engine as engine


def first_rows(coords, wanted):
    rows = {tuple(voxel): row for row, voxel in reversed(list(enumerate(coords.tolist())))}
    return torch.tensor([rows.get(tuple(voxel), -1) for voxel in wanted.tolist()]).int()


def table_by_rule(inputs, outputs, geometry):
    stride = torch.tensor([1, *geometry.stride])
    moves = (
        torch.tensor([0, *j]) * torch.tensor([0, *geometry.dilation])
        - torch.tensor([0, *geometry.padding])
        for j in itertools.product(*map(range, geometry.kernel_size))
    )
    return torch.stack([first_rows(inputs, outputs * stride + move) for move in moves])


def with_twins(count, repeats):
    coords = random_voxels(count, 3)
    coords = torch.cat([coords, coords[torch.randint(len(coords) // 3, (repeats,))]])
    return coords[torch.randperm(len(coords))]


def check_convolution(kernel_map, table, outputs_first=False):
    """Values, and first and second derivatives, against plain indexing."""
    assert_equal(kernel_map.table, table)
    feats = torch.randn(kernel_map.rows_in, 3, dtype=torch.float64)
    weight = torch.randn(len(table), 3, 2, dtype=torch.float64)
    if outputs_first:
        weight = weight.permute(2, 0, 1).contiguous()

    def plain(x, w):
        rows = functional.pad(x, (0, 0, 0, 1))[table.long()]
        return torch.einsum("kni,oki->no" if outputs_first else "kni,kio->no", rows, w)

    def ours(x, w):
        return engine.convolve(x, w, kernel_map, outputs_first=outputs_first)

    def results(function, device):
        inputs = [each.to(device, copy=True).requires_grad_() for each in (feats, weight)]
        out = function(*inputs)
        once = torch.autograd.grad(out.square().sum(), inputs, retain_graph=True)
        grads = torch.autograd.grad(out.square().sum(), inputs, create_graph=True)
        return out, *once, *torch.autograd.grad(sum(g.square().sum() for g in grads), inputs)

    for pair in zip(results(ours, kernel_map.device), results(plain, "cpu"), strict=True):
        assert_rounded(*pair, terms=10_000)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "window", [(3, 2, 1, 1), (2, 2, 0, 1), (3, 1, 0, 1), (3, 1, 1, 2), ((3, 1, 2), (2, 1, 3), 0, 1)]
)
@pytest.mark.sanitizer
def test_a_bounded_grid_gives_the_voxels_of_a_dense_layer(backend, window, transposed):
    mask = torch.rand(2, 7, 6, 9) < 0.05
    geometry = engine.make_geometry(*window, transposed, True)
    dense = functional.conv_transpose3d if transposed else functional.conv3d
    ones = torch.ones(1, 1, *geometry.kernel_size)
    reached = dense(mask[:, None].float(), ones, None, *window[1:3], dilation=window[3])[:, 0]
    shape, coords = geometry.output_shape(mask.shape[1:]), mask.nonzero().int()
    assert shape == reached.shape[1:]
    voxels, kernel_map, _ = engine.map_to_new_voxels(coords.to(backend), geometry, shape=shape)
    assert_equal(voxels, reached.nonzero().int())
    if transposed:
        assert_equal(kernel_map.transposed().table, table_by_rule(voxels.cpu(), coords, geometry))
    else:
        assert_equal(kernel_map.table, table_by_rule(coords, voxels.cpu(), geometry))


def test_later_counts_mind_the_later_grids(device):
    mask, geometry = torch.rand(2, 23, 31, 19) < 0.2, engine.make_geometry(2, 2)
    coords, counts = mask.nonzero().int().to(device), ()
    for _ in range(4):
        shape = geometry.output_shape(mask.shape[1:])
        coords, _, counts = engine.map_to_new_voxels(coords, geometry, counts, shape=shape)
        mask = functional.max_pool3d(mask.float(), 2)
        assert_equal(coords, mask.nonzero().int())


@pytest.mark.parametrize("repeats", [0, 60])
@pytest.mark.parametrize(("size", "centre"), [(3, 13), (1, 0), (2, 0), ((5, 1, 3), 7)])
@pytest.mark.sanitizer
def test_a_twin_reads_itself_at_the_centre_and_first_rows_elsewhere(backend, size, centre, repeats):
    coords, geometry = with_twins(150, repeats), engine.make_geometry(size)
    table = table_by_rule(coords, coords, geometry)
    table[centre] = torch.arange(len(coords))
    kernel_map = engine.map_between(coords.to(backend), None, geometry.window, duplicates=True)
    check_convolution(kernel_map, table)
    if size == 3:
        check_convolution(engine.inverse_map(kernel_map, coords.to(backend)), table.flip(0))
    order = torch.arange(len(table)).view(geometry.kernel_size).permute(2, 1, 0).flatten()
    check_convolution(engine.reordered_map(kernel_map, order), table[order])


def test_the_first_of_many_twins_wins_whatever_the_threads_do(backend, set_threads):
    set_threads(3)
    coords, geometry = with_twins(300, 5000), engine.make_geometry(3)
    table = table_by_rule(coords, coords, geometry)
    table[13] = torch.arange(len(coords))
    on = coords.to(backend)
    assert_equal(engine.map_between(on, None, geometry.window, duplicates=True).table, table)
    assert_equal(engine.lookup_rows(on, on), first_rows(coords, coords))


@pytest.mark.parametrize("repeats", [0, 60])
@pytest.mark.parametrize("window", [(2, 2), (3, 2), (1, 2)])
def test_a_strided_layer_reads_first_rows_and_its_inverse_serves_twins(device, window, repeats):
    coords, geometry = with_twins(150, repeats), engine.make_geometry(*window)
    voxels, down, _ = engine.map_to_new_voxels(coords.to(device), geometry, duplicates=True)
    table = table_by_rule(coords, voxels.cpu(), geometry)
    check_convolution(down, table)
    up = engine.KernelMap(table, len(coords)).transposed().table[:, first_rows(coords, coords)]
    check_convolution(engine.inverse_map(down), up)
    known = engine.map_between(coords.to(device), voxels, geometry.window, duplicates=True)
    check_convolution(engine.inverse_map(known, coords.to(device)), up)


@pytest.mark.parametrize("reduce", ["max", "mean"])
def test_pooling_over_twins_has_its_true_gradient(device, reduce):
    coords = with_twins(30, 10).to(device)
    kernel_map = engine.map_between(coords, None, engine.make_geometry(3).window, duplicates=True)
    feats = torch.randn(len(coords), 2, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: engine.pool_windows(x, kernel_map, reduce), feats)


def test_weights_with_the_outputs_first_have_second_derivatives(device):
    coords, geometry = random_voxels(100, 3), engine.make_geometry(3)
    kernel_map = engine.map_between(coords.to(device), None, geometry.window)
    check_convolution(kernel_map, table_by_rule(coords, coords, geometry), outputs_first=True)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("cin", "cout", "stride"), [(5, 19, 1), (72, 40, 2)])
@pytest.mark.sanitizer
def test_the_layout_of_the_weights_changes_no_bit(device, dtype, cin, cout, stride):
    coords, geometry = random_voxels(400).to(device), engine.make_geometry((3, 1, 3), stride)
    if stride == 1:
        kernel_map = engine.map_between(coords, None, geometry.window)
    else:
        kernel_map = engine.map_to_new_voxels(coords, geometry).kernel_map
    feats = torch.randn(len(coords), cin, device=device).to(dtype).requires_grad_()
    weight = torch.randn(cout, 3, 1, 3, cin, device=device).to(dtype).requires_grad_()
    ours = engine.convolve(feats, weight, kernel_map, outputs_first=True)
    usual = engine.convolve(feats, weight.flatten(1, 3).permute(1, 2, 0), kernel_map)
    grad = torch.randn_like(ours)
    assert_equal(ours, usual)
    assert_equal(*(torch.autograd.grad(out, (feats, weight), grad) for out in (ours, usual)))
