"""A cached map never outlives what it was built from, nor keeps what nobody needs."""

import gc
import weakref

import pytest
import torch

import torch_pcops
from tests.cases.sparse_tensor import random_voxels
from tests.sparse.test_tensor import UNet, afresh, cloud, with_maps
from tests.support import assert_equal, assert_rounded, raises_fault
from torch_pcops import nn, sparse
from torch_pcops.sparse import KernelMap, SparseTensor, conv3d, kernel_map
from torch_pcops.sparse._convolve import convolve


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def two_voxels(device):
    coords = torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]], dtype=torch.int32, device=device)
    return SparseTensor(torch.ones(2, 1, device=device), coords)


def count_neighbours(x):
    return conv3d(x, x.feats.new_ones(27, 1, 1)).feats[:, 0]


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, **(options or {"backend": "aot_eager"}))


@pytest.mark.slow
@pytest.mark.parametrize("prebuilt", [False, True])
def test_compiled_code_notices_a_write_to_the_coordinates(device, prebuilt):
    x, function = two_voxels(device), compiled(count_neighbours)
    if prebuilt:
        kernel_map(x)
    assert function(x).tolist() == function(x).tolist() == [2, 2]
    x.coords[1, 1] = 50
    assert function(x).tolist() == count_neighbours(x).tolist() == [1, 1]
    x.coords[1, 1] = 1
    assert function(x).tolist() == [2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("prebuilt", [False, True])
@pytest.mark.parametrize("through_a_view", [False, True])
def test_compiled_code_notices_its_own_write(device, prebuilt, through_a_view):
    def moving(x):
        before = count_neighbours(x)
        (x.coords[:, :2] if through_a_view else x.coords)[1, 1] = 50
        return torch.cat([before, count_neighbours(x)])

    x = two_voxels(device)
    if prebuilt:
        kernel_map(x)
    assert compiled(moving)(x).tolist() == [2, 2, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("prebuilt", [False, True])
def test_a_graph_builds_each_map_and_plan_at_most_once(device, prebuilt):
    graphs, x = [], two_voxels(device)
    x.coords[1, 1] = 2
    if prebuilt:
        kernel_map(x)
    twice = compiled(
        lambda x: count_neighbours(x) + count_neighbours(x),
        backend=lambda graph, _: graphs.append(graph) or graph,
    )
    twice(x)
    called = [str(node.target) for node in graphs[0].graph.nodes if node.op == "call_function"]
    assert sum("voxel_table" in name for name in called) == (not prebuilt)
    assert sum("sparse_plan" in name for name in called) == (device.type == "cuda")


@pytest.mark.slow
def test_export_leaves_no_fake_map_in_a_real_tensor():
    x = two_voxels("cpu")

    class Closure(torch.nn.Module):
        def forward(self, feats):
            return count_neighbours(x.with_feats(feats))

    program = torch.export.export(Closure(), (x.feats.clone(),))
    assert program.module()(x.feats).tolist() == count_neighbours(x).tolist() == [2, 2]


@pytest.mark.cuda
@pytest.mark.slow
def test_a_map_keeps_nothing_that_a_cuda_graph_owns():
    network, clouds = UNet().cuda(), [with_maps(cloud(80, "cuda")) for _ in range(2)]
    function = compiled(lambda x: network(x).feats, mode="reduce-overhead")
    with torch.no_grad():
        for x in clouds * 4:
            assert_rounded(function(x), network(afresh(x)).feats, 256)
        for x in clouds:
            assert_equal(network(x).feats, network(afresh(x)).feats)


@pytest.mark.slow
def test_voxelize_compiles_whole(device):
    layer = nn.SparseConv3d(3, 4).to(device)

    def function(points):
        return layer(sparse.voxelize(points, points, 0.1)[0]).feats

    whole = compiled(function)
    for _ in range(2):
        points = torch.rand(200, 3, device=device)
        assert_equal(whole(points), function(points))


@pytest.mark.parametrize("stride", [1, 2])
def test_duplicate_voxels_raise_every_time_and_name_a_row(device, stride):
    x = SparseTensor(torch.ones(3, 1), torch.tensor([[0, 0, 0, 0], [0, 4, 0, 0], [0, 4, 0, 0]]))
    x = x.to(device)
    for _ in range(3):
        with raises_fault(ValueError, "duplicate voxels.*row [12]"):
            conv3d(x, x.feats.new_ones(8, 1, 1), stride=stride)
    torch_pcops.check_errors()


def test_a_bad_table_raises_every_time(device):
    bad = KernelMap(torch.tensor([[0, 7]], dtype=torch.int32, device=device), 2)
    for _ in range(3):
        with raises_fault(IndexError, "out of range"):
            convolve(torch.ones(2, 1, device=device), torch.ones(1, 1, 1, device=device), bad)


def test_moving_a_tensor_leaves_nothing_for_the_garbage_collector(no_collector):
    x = with_maps(cloud())
    coords = weakref.ref(x.coords)
    x = x.to("meta")
    assert coords() is None


STEPS = {
    "given": lambda x: kernel_map(x, out_coords=random_voxels(50))[1],
    "given as int64": lambda x: kernel_map(x, out_coords=x.coords.long())[1],
    "down and up": lambda x: kernel_map(
        kernel_map(x, 2, 2)[1], 2, 2, transposed=True, out_coords=random_voxels(50)
    )[1],
    "grown and pruned": lambda x: (y := kernel_map(x, generative=True)[1])[
        torch.arange(len(y)) < 9
    ],
    "united": lambda x: sparse.union([x, x]),
}


@pytest.mark.parametrize("step", STEPS)
def test_a_loop_keeps_only_its_latest_maps(no_collector, step):
    x, kept = cloud(), []
    for _ in range(20):
        x = STEPS[step](x)
        kept.append((weakref.ref(x.coords), weakref.ref(kernel_map(x)[0].table)))
    assert all(ref() is None for refs in kept[2:-3] for ref in refs)
    assert len(x._maps) < 10
