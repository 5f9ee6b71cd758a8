"""KernelMap: what it keeps, how it is stored, and how it is traced."""

import copy
import io
import pickle
import weakref

import pytest
import torch

from tests.sparse.test_conv import exact, random_map, symmetric_map
from tests.support import assert_equal
from torch_pcops.sparse import KernelMap
from torch_pcops.sparse._convolve import convolve


def through_a_file(kernel_map):
    file = io.BytesIO()
    torch.save(kernel_map, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_a_file]
)
def test_is_stored_as_its_table_and_sizes(device, clone):
    for original in (random_map(4, 9, 6, device), symmetric_map(3, 6, device)):
        original.transposed()
        assert original.__getstate__().keys() == {"table", "rows_in", "symmetric"}
        copied = clone(original)
        assert_equal(copied.table, original.table)
        assert repr(copied) == repr(original)


def test_moves_between_devices(device):
    original = random_map(4, 9, 6)
    moved = (original.pin_memory() if device.type == "cuda" else original).to(
        device, non_blocking=True
    )
    assert (moved.device, moved.rows_in, moved.rows_out) == (device, 9, 6)
    assert moved.to(device) is moved
    assert_equal(moved.table, original.table)


def test_transposes_share_their_tables_and_are_freed_at_once(device):
    kernel_map = random_map(4, 9, 6, device)
    transposed = kernel_map.transposed()
    assert kernel_map.transposed() is transposed
    assert transposed.transposed().table is kernel_map.table
    tables = [weakref.ref(kernel_map.table), weakref.ref(transposed.table)]
    del kernel_map, transposed
    assert [table() for table in tables] == [None, None]


@pytest.mark.parametrize(
    "table, rows_in, error, match",
    [
        ([[0]], 1, TypeError, "table must be a tensor"),
        (torch.zeros(3, dtype=torch.int32), 3, ValueError, "table must have shape"),
        (torch.zeros(1, 3, dtype=torch.int64), 3, TypeError, "table must be int32"),
        (torch.zeros(1, 3, dtype=torch.int32), -1, ValueError, "rows_in"),
        (torch.zeros(1, 3, dtype=torch.int32), 4, ValueError, "symmetric"),
    ],
)
def test_bad_arguments(table, rows_in, error, match):
    with pytest.raises(error, match=match):
        KernelMap(table, rows_in, symmetric=True)


class DownAndUp(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        like = torch.empty(0, device=device)
        self.weights = torch.nn.ParameterList(exact(k, 4, 4, like=like) for k in (3, 2, 2))

    def forward(self, feats, same, down):
        fine = convolve(feats, self.weights[0], same, relu=True)
        coarse = convolve(fine, self.weights[1], down)
        return convolve(coarse, self.weights[2], down.transposed(), residual=fine)


def network_inputs(rows, device):
    feats = exact(rows, 4, like=torch.empty(0, device=device))
    return feats, symmetric_map(3, rows, device), random_map(2, rows, rows // 2 + 3, device)


def results(network, inputs):
    out = network(*inputs)
    return out, *torch.autograd.grad(out.sum(), (inputs[0], *network.parameters()))


@pytest.mark.slow
def test_a_network_given_its_maps_compiles_once_for_all_sizes(device):
    torch.compiler.reset()
    network = DownAndUp(device)
    compiled = torch.compile(network, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, stance in ((200, "default"), (333, "fail_on_recompile")):
        inputs = network_inputs(rows, device)
        with torch.compiler.set_stance(stance):
            traced = results(compiled, inputs)
        assert_equal(traced, results(network, inputs))
    assert_equal(results(compiled, inputs), traced)


@pytest.mark.slow
def test_a_network_given_its_maps_exports_for_all_sizes(device):
    network, any_size = DownAndUp(device), torch.export.Dim.DYNAMIC
    shapes = {0: any_size}, [{1: any_size}], [{1: any_size}, {0: any_size}]
    file = io.BytesIO()
    torch.export.save(
        torch.export.export(network, network_inputs(200, device), dynamic_shapes=shapes), file
    )
    file.seek(0)
    loaded, inputs = torch.export.load(file).module(), network_inputs(333, device)
    assert_equal(results(loaded, inputs), results(network, inputs))
