"""Neighbour tables and voxel sets: large, far apart, and malformed."""

import itertools

import pytest
import torch

from tests.cases.sparse_tensor import random_voxels
from tests.support import assert_equal, raises_fault
from torch_pcops.sparse import KernelMap, SparseTensor, _build_map, conv3d, kernel_map
from torch_pcops.sparse._coords import POINT, count_voxels, link_counted_voxels, link_voxels
from torch_pcops.sparse._geometry import make_geometry

LIMIT = 2**30


def on(coords, device):
    coords = torch.as_tensor(coords, device=device)
    return SparseTensor(torch.ones(len(coords), 1, device=device), coords)


def table_by_volume(coords, queries, size, stride, span, dilation=1):
    """Looks each neighbour up in a dense volume of row numbers."""
    margin = span + 2 * size * dilation
    volume = coords.new_full((2, *[2 * margin] * 3), -1)
    volume[(coords[:, 0], *(coords[:, 1:] + margin).T)] = torch.arange(len(coords)).int()
    first = queries[:, 1:] * stride - (size - 1) // 2 * dilation + margin
    offsets = itertools.product(range(0, size * dilation, dilation), repeat=3)
    return torch.stack([volume[(queries[:, 0], *(first + torch.tensor(j)).T)] for j in offsets])


@pytest.mark.parametrize("count", [1, 2, 33, 1025, 20_000])
@pytest.mark.sanitizer
def test_tables_and_voxel_sets_at_many_sizes(backend, set_threads, count):
    set_threads(3)
    coords = random_voxels(count, 20)
    x = on(coords, backend)
    assert_equal(kernel_map(x, 3)[0].table, table_by_volume(coords, coords, 3, 1, 20))
    down, coarse = kernel_map(x, 2, 2)
    halved = (coords // torch.tensor([1, 2, 2, 2])).unique(dim=0).int()
    assert_equal(coarse.coords, halved)
    assert_equal(down.table, table_by_volume(coords, halved, 2, 2, 20))
    assert_equal(down.transposed().table, KernelMap(down.table, len(coords)).transposed().table)


@pytest.mark.parametrize(("size", "dilation"), [(3, 1), (4, 1), (4, 3), (5, 2), (9, 1)])
@pytest.mark.sanitizer
def test_windows_in_a_nearly_full_grid_anywhere(backend, size, dilation):
    coords = random_voxels(9000, 5)
    expected = table_by_volume(coords, coords, size, 1, 5, dilation)
    for shift in (0, LIMIT - 5, 5 - LIMIT):
        x = on(coords + torch.tensor([0, shift, -shift, shift]), backend)
        assert_equal(kernel_map(x, size, dilation=dilation)[0].table, expected)


@pytest.mark.parametrize(("reach", "batches"), [(2**17, 1024), (2**20, 1), (LIMIT - 4, LIMIT)])
def test_far_coordinates_do_not_alias(backend, reach, batches):
    # Pairs of neighbours along z, at places that differ only in their high bits.
    places = -reach, -reach // 4 * 2, 0, reach
    clouds = sorted({0, batches // 2, batches - 1})
    pairs = torch.tensor(list(itertools.product(clouds, places, places, places)))
    coords = torch.stack([pairs, pairs + torch.tensor([0, 0, 0, 1])], 1).flatten(0, 1)
    order = torch.randperm(len(coords))
    x = on(coords[order], backend).with_feats(order[:, None].double().to(backend))
    ones = torch.ones(27, 1, 1, dtype=torch.float64, device=backend)
    assert_equal(conv3d(x, ones).feats[:, 0], (order // 2 * 4 + 1).double())
    y = conv3d(x, ones[:8], stride=2)
    assert_equal(y.coords, (pairs // torch.tensor([1, 2, 2, 2])).int())
    assert_equal(y.feats[:, 0], torch.arange(len(pairs)).double() * 4 + 1)


def test_the_ends_of_the_range_do_not_meet(backend):
    x = on([[0, -LIMIT, 0, 0], [0, LIMIT - 1, 0, 0]], backend)
    assert (kernel_map(x, 3)[0].table >= 0).sum() == 2
    # Stride 4 takes this output to 2^32, which is 0 in 32 bits.
    far = torch.tensor([[0, -LIMIT, 0, 0]], device=backend)
    assert kernel_map(on([[0, 0, 0, 0]], backend), 1, 4, out_coords=far)[0].table.item() == -1


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(
    "voxel",
    [[-1, 0, 0, 0], [LIMIT, 0, 0, 0], [0, LIMIT, 0, 0], [0, 0, 0, -LIMIT - 1], [0, 0, 2**32, 0]],
)
def test_coordinates_beyond_the_limits_are_an_error(device, voxel, stride):
    with raises_fault(ValueError, "outside the supported range"):
        kernel_map(on([[0, 1, 1, 1], voxel], device), 3, stride)


def test_generating_voxels_beyond_the_limits_is_an_error(device):
    with raises_fault(ValueError, "outside the supported range"):
        kernel_map(on([[0, LIMIT // 2, 0, 0]], device), 2, 2, transposed=True, generative=True)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 1},
        {"kernel_size": 3},
        {"kernel_size": 2, "stride": 2},
        {"kernel_size": 2, "stride": 2, "transposed": True, "generative": True},
    ],
    ids=str,
)
def test_duplicate_voxels_are_an_error(backend, options):
    coords = random_voxels(3000, 10)
    with raises_fault(ValueError, "duplicate voxels"):
        kernel_map(on(torch.cat([coords, coords[7:8]]), backend), **options)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.sanitizer
def test_duplicate_output_voxels_are_an_error(device, transposed):
    twice = torch.full((2, 4), 9, device=device)
    with raises_fault(ValueError, "duplicate voxels"):
        kernel_map(on([[0, 0, 0, 0]], device), transposed=transposed, out_coords=twice)


def test_duplicates_that_a_stride_skips_are_an_error(device):
    with raises_fault(ValueError, "duplicate voxels"):
        kernel_map(on([[0, 1, 1, 1]] * 2, device), 1, 2)


@pytest.mark.parametrize("span", [1, 3, 300, 2**12, 2**19, LIMIT])
def test_distinct_voxels_are_sorted_whatever_their_extent(backend, set_threads, span):
    set_threads(3)
    voxels = random_voxels(5000, span, 3)
    repeated = voxels[torch.randint(len(voxels), (9000,))]
    distinct, inverse = repeated.unique(dim=0, return_inverse=True)
    first = torch.full((len(distinct),), 9000).scatter_reduce(
        0, inverse, torch.arange(9000), "amin"
    )
    expected = distinct, first[None].int(), inverse[None].int()
    assert_equal(link_voxels(repeated.to(backend), POINT, False, False), expected)


def test_six_halvings_wait_for_the_gpu_twice(device, monkeypatch):
    calls = []
    monkeypatch.setattr(_build_map, "count_voxels", lambda *a: calls.append(a) or count_voxels(*a))
    coords = random_voxels(5000, 70)
    x = on(coords, device)
    for _ in range(6):
        x, coords = kernel_map(x, 2, 2)[1], (coords // torch.tensor([1, 2, 2, 2])).unique(dim=0)
        assert_equal(x.coords, coords.int())
    assert len(calls) == (2 if device.type == "cuda" else 6)


@pytest.mark.sanitizer
def test_levels_are_counted_together(backend):
    coords, window = random_voxels(5000, 70), make_geometry((2, 3, 1), (2, 3, 1), 0).window
    boxes = [torch.tensor([1, 2**level, 3**level, 1]) for level in range(1, 9)]
    expected = [len((coords // box).unique(dim=0)) for box in boxes]
    assert count_voxels(coords.to(backend), window, False, 8) == expected
    with pytest.raises(ValueError, match="levels must be 1"):
        count_voxels(coords.to(backend), window, True, 2)


def test_counts_serve_only_their_own_layer_and_voxels(device):
    coarse = kernel_map(on(random_voxels(500, 20), device), 2, 2)[1]
    assert_equal(
        kernel_map(coarse, 3, 3)[1].coords, kernel_map(on(coarse.coords, device), 3, 3)[1].coords
    )
    coarse.coords[:, 1:] *= 2
    assert len(kernel_map(coarse, 2, 2)[1].coords) == len(coarse.coords)


@pytest.mark.parametrize("error", [-1, 1])
@pytest.mark.sanitizer
def test_a_wrong_count_is_an_error(backend, error):
    coords = random_voxels(2000, 20).repeat(2, 1).to(backend)
    with raises_fault(IndexError, "out of range"):
        link_counted_voxels(coords, POINT, False, False, len(coords) // 2 + error)


def test_a_cloud_does_not_depend_on_its_batch_mates(device):
    cloud = random_voxels(150, batches=1)
    mate = random_voxels(400, 9, batches=1) + torch.tensor([1, -5, 7, 10**6]).int()
    feats = torch.randn(len(cloud) + len(mate), 4, device=device)
    weight = torch.randn(27, 4, 4, device=device)

    def network(x):
        coarse = conv3d(conv3d(x, weight), weight, stride=2)
        return coarse, conv3d(coarse, weight, stride=2, transposed=True)

    alone = network(SparseTensor(feats[: len(cloud)], cloud.to(device)))
    together = network(SparseTensor(feats, torch.cat([cloud, mate]).to(device)))
    for one, both in zip(alone, together, strict=True):
        own = both.coords[:, 0] == 0
        assert_equal((both.coords[own], both.feats[own]), (one.coords, one.feats))


@pytest.mark.cuda
def test_a_million_voxels_get_the_same_maps_on_both_devices():
    places = torch.randperm(4 * 128**3)[: 10**6]
    coords = torch.stack(torch.unravel_index(places, (4, 128, 128, 128)), 1)
    for size, stride in ((3, 1), (2, 2), (3, 2)):
        (cpu, there), (gpu, here) = (
            kernel_map(on(coords, d), size, stride) for d in ("cpu", "cuda")
        )
        assert torch.equal(gpu.table.cpu(), cpu.table) and torch.equal(
            here.coords.cpu(), there.coords
        )


@pytest.mark.cuda
@pytest.mark.huge
def test_a_table_past_2_to_the_31_entries():
    side = 186
    coords = torch.ones(1, side, side, side, dtype=torch.bool, device="cuda").nonzero()
    table = kernel_map(on(coords, "cuda"), 7)[0].table
    assert table.numel() > 2**31
    rows, step = torch.arange(side**3, device="cuda"), 3 * (side * side + side + 1)
    assert torch.equal(table[-1], (rows + step).where((coords[:, 1:] < side - 3).all(1), -1))
    assert torch.equal(table[0], (rows - step).where((coords[:, 1:] >= 3).all(1), -1))


@pytest.mark.cuda
@pytest.mark.huge
def test_a_strided_map_past_2_to_the_31_entries():
    cells = torch.ones(1, 162, 162, 162, dtype=torch.bool, device="cuda").nonzero().int()
    last_corners = cells.flip(0) * cells.new_tensor([1, 8, 8, 8]) + cells.new_tensor([0, 7, 7, 7])
    down, coarse = kernel_map(on(last_corners, "cuda"), 8, 8, 0)
    assert torch.equal(coarse.coords, cells)
    for table in (down.table, down.transposed().table):
        assert table.numel() > 2**31 and table[:-1].amax() == -1
        assert torch.equal(table[-1].flip(0), torch.arange(len(cells), device="cuda"))
