"""The vector pooling of PV-RCNN++, against plain loops."""

import pytest
import torch

from tests.support import assert_equal
from torch_pcops.compat import pointnet2_stack_cuda as stack

N, M, DISTANCE, GRID = 400, 9, 0.75, (3, 1, 2)


def scene(device):
    """Lattice points, so that many lie on a face. The last centre has no neighbour."""
    xyz, new_xyz = torch.randint(6, (N, 3)) / 4, torch.randint(6, (M, 3)) / 4
    new_xyz[-1] = 50
    counts = torch.tensor([[N - 2, 2], [5, M - 5]], dtype=torch.int32)
    return xyz.to(device), counts[0].to(device), new_xyz.to(device), counts[1].to(device)


def neighbors(xyz, new_xyz, centre, ball):
    rows = torch.arange(N - 2) if centre < 5 else torch.arange(N - 2, N)
    offsets = xyz.cpu()[rows] - new_xyz.cpu()[centre]
    inside = offsets.square().sum(1) <= DISTANCE**2 if ball else offsets.abs().amax(1) <= DISTANCE
    return rows[inside], offsets[inside]


@pytest.mark.parametrize("nsample", [-1, 4])
@pytest.mark.parametrize("ball", [0, 1])
def test_three_nearest_of_each_list(device, ball, nsample):
    xyz, counts, new_xyz, new_counts = scene(device)
    listed, spans, total = (counts.new_zeros(shape) for shape in [(N * M,), (M, 2), (1,)])
    stack.query_stacked_local_neighbor_idxs_wrapper_stack(
        xyz, counts, new_xyz, new_counts, listed, spans, total, N, DISTANCE, nsample, ball
    )
    cells = new_xyz[:, None] + torch.randint(-2, 3, (M, 4, 3), device=device) / 4
    idx, dist2 = torch.empty_like(cells, dtype=torch.int32), torch.empty_like(cells)
    stack.query_three_nn_by_stacked_local_idxs_wrapper_stack(
        xyz, new_xyz, cells, idx, dist2, listed[:total], spans, M, 4
    )
    assert total == spans[:, 1].sum()
    for centre, (first, count) in enumerate(spans.tolist()):
        rows = neighbors(xyz, new_xyz, centre, ball)[0][: nsample if nsample > 0 else N]
        assert listed[first : first + count].tolist() == rows.tolist()
        if count == 0:
            assert (idx[centre] == -1).all() and dist2[centre].isinf().all()
            continue
        distances, order = (
            (cells[centre, :, None] - xyz[rows]).square().sum(2).cpu().sort(stable=True)
        )
        ranks = [rank if rank < count else 0 for rank in range(3)]
        assert_equal(
            (dist2[centre], idx[centre].long()), (distances[:, ranks], rows[order[:, ranks]])
        )


@pytest.mark.parametrize(("pooling", "channels"), [(0, 4), (1, 2)])
@pytest.mark.parametrize("nsample", [-1, 4])
@pytest.mark.parametrize("ball", [0, 1])
def test_pooling(device, ball, nsample, pooling, channels):
    xyz, counts, new_xyz, new_counts = scene(device)
    features = torch.randint(9, (N, channels)).float().requires_grad_()
    sums, places, used = (
        torch.zeros(M, 6, 2),
        torch.zeros(M, 6, 3),
        torch.zeros(M, 6, dtype=torch.int32),
    )
    for centre in range(M):
        for row, offset in zip(*neighbors(xyz, new_xyz, centre, ball), strict=True):
            x, y, z = (
                int((o + DISTANCE) // (2 * DISTANCE / n))
                for o, n in zip(offset.tolist(), GRID, strict=True)
            )
            cell = min((x + y) * 2 + z, 5)
            if used[centre].sum() != nsample and not (pooling and used[centre, cell]):
                sums[centre, cell] += features[row].view(-1, 2).sum(0)
                places[centre, cell] += offset
                used[centre, cell] += 1

    expected = sums.detach().view(M, 12), places.view(M, 18), used
    buffers = [torch.zeros_like(x, device=device) for x in expected]
    grouped = counts.new_zeros(N * M, 3)
    inputs = (
        xyz,
        counts,
        features.to(device),
        new_xyz,
        new_counts,
        *buffers,
        grouped,
        *GRID,
        DISTANCE,
        True,
    )
    assert stack.vector_pool_wrapper(*inputs, 1, nsample, ball, pooling) == used.sum()
    total = stack.vector_pool_wrapper(*inputs, N * M, nsample, ball, pooling)
    assert_equal(buffers, expected)

    upstream, grad = torch.randn(M, 6, 2), xyz.new_zeros(N, channels)
    stack.vector_pool_grad_wrapper(
        upstream.view(M, 12).to(device), buffers[2], grouped[:total], grad
    )
    (wanted,) = torch.autograd.grad(sums / used.clamp(min=1)[..., None], features, upstream)
    torch.testing.assert_close(grad.cpu(), wanted)
