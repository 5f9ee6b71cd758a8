"""The vector pooling of PV-RCNN++, which divides the neighbourhood of each centre into cells.

A neighbourhood is a cube of half side `distance`, or with `neighbor_type` 1 a ball, faces included.
"""

import math

import torch
from torch import Tensor

from torch_pcops._core.arguments import coordinates, integer, tensor
from torch_pcops._ops.neighbors import knn
from torch_pcops._ops.rows.gather import gather_rows
from torch_pcops._ops.rows.segments import segment_reduce
from torch_pcops.compat._shared import packed, stacked

_MOST_LISTED = 1000


def _neighbors(
    xyz: Tensor,
    counts: Tensor,
    new_xyz: Tensor,
    new_counts: Tensor,
    distance: float,
    neighbor_type: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each pair's centre, point and offset, ordered by centre and then by point."""
    points = coordinates("support_xyz", packed.points3("support_xyz", xyz), "N", "3")
    query = coordinates("new_xyz", packed.points3("new_xyz", new_xyz), "M", "3")
    query_ptr, ptr = stacked.divisions(
        "new_xyz_batch_cnt", new_counts, "xyz_batch_cnt", counts, points
    )
    packed.host_ptr("new_xyz_batch_cnt", query_ptr, len(query))
    distance = packed.radius_of("max_neighbour_distance", distance)
    ball = integer("neighbor_type", neighbor_type, 0, 1) == 1
    reach = distance * (1 if ball else math.sqrt(3)) * 1.001 + 1e-18
    pairs = [ptr.new_empty(2, 0)]
    for rows, table in packed.whole_balls(query, points, reach, query_ptr, ptr, 256, len(points)):
        row, column = (table >= 0).nonzero().T
        pairs.append(torch.stack([rows[row], table[row, column]]))
    centre, point = torch.cat(pairs, 1)
    offset = points[point] - query[centre]
    limit = offset.new_tensor(distance)
    inside = offset.square().sum(1) <= limit * limit if ball else offset.abs().amax(1) <= limit
    kept = inside.nonzero()[:, 0]
    kept = kept[centre[kept].argsort(stable=True)]
    return centre[kept], point[kept], offset[kept]


def _first(centre: Tensor, most: int) -> Tensor:
    """The places of each centre's first `most` pairs, or of all if that is not positive."""
    places = torch.arange(len(centre), device=centre.device)
    return places[places - torch.searchsorted(centre, centre) < most] if most > 0 else places


def query_stacked_local_neighbor_idxs_wrapper_stack(
    support_xyz: Tensor,
    xyz_batch_cnt: Tensor,
    new_xyz: Tensor,
    new_xyz_batch_cnt: Tensor,
    stack_neighbor_idxs: Tensor,
    start_len: Tensor,
    cumsum: Tensor,
    avg_length_of_neighbor_idxs: int,
    max_neighbour_distance: float,
    nsample: int,
    neighbor_type: int,
) -> int:
    """Lists each centre's first `nsample` neighbours, at most 1000, as far as there is room.

    `start_len` gets each one's place in the list, and `cumsum` the length of the whole.
    """
    centre, point, _ = _neighbors(
        support_xyz,
        xyz_batch_cnt,
        new_xyz,
        new_xyz_batch_cnt,
        max_neighbour_distance,
        neighbor_type,
    )
    most = integer("nsample", nsample, -1)
    kept = _first(centre, most if 0 < most < _MOST_LISTED else _MOST_LISTED)
    ptr = torch.searchsorted(centre[kept], torch.arange(len(new_xyz) + 1, device=centre.device))
    room = integer("avg_length_of_neighbor_idxs", avg_length_of_neighbor_idxs) * len(new_xyz)
    listed = point[kept[:room]]
    packed.fill(
        "stack_neighbor_idxs",
        tensor("stack_neighbor_idxs", stack_neighbor_idxs, "L")[: len(listed)],
        listed,
    )
    packed.fill("start_len", start_len, torch.stack([ptr[:-1], ptr.diff()], 1))
    packed.fill("cumsum", cumsum, ptr[-1:])
    return 0


def query_three_nn_by_stacked_local_idxs_wrapper_stack(
    support_xyz: Tensor,
    new_xyz: Tensor,
    new_xyz_grid_centers: Tensor,
    new_xyz_grid_idxs: Tensor,
    new_xyz_grid_dist2: Tensor,
    stack_neighbor_idxs: Tensor,
    start_len: Tensor,
    M: int,
    num_total_grids: int,
) -> int:
    """Each cell's three nearest in its centre's list. The nearest stands in for a missing one."""
    cells = tensor("new_xyz_grid_centers", new_xyz_grid_centers, "M", "G", "3").detach()
    packed.check_sizes(
        M=(M, len(packed.points3("new_xyz", new_xyz))),
        num_total_grids=(num_total_grids, cells.shape[1]),
    )
    if packed.indices("start_len", start_len, "M", "2").shape != (M, 2) or len(cells) != M:
        raise ValueError(f"start_len and new_xyz_grid_centers must have M = {M} rows")
    ptr = packed.ptr_of_counts("start_len", start_len[:, 1])
    total = packed.host_ptr("start_len", ptr, int(ptr[-1]))[-1]
    places = (
        torch.arange(total, device=ptr.device)
        + (start_len[:, 0] - ptr[:-1])[packed.cloud_of_rows(ptr, total)]
    )
    listed = gather_rows(
        packed.indices("stack_neighbor_idxs", stack_neighbor_idxs, "L")[:, None], places
    )[:, 0]
    # Each list is a cloud of its own.
    points = gather_rows(packed.points3("support_xyz", support_xyz), listed)
    query_ptr = torch.arange(M + 1, device=ptr.device) * num_total_grids
    dist2, found = knn(cells.flatten(0, 1), points, 3, query_ptr=query_ptr, ptr=ptr)
    dist2, found = dist2.where(found >= 0, dist2[:, :1]), found.where(found >= 0, found[:, :1])
    idx = torch.constant_pad_nd(listed, (0, 1), -1)[found]
    packed.fill("new_xyz_grid_idxs", new_xyz_grid_idxs, idx.view(cells.shape))
    packed.fill("new_xyz_grid_dist2", new_xyz_grid_dist2, dist2.view(cells.shape))
    return 0


def _channels_of_a_cell(name: str, pooled: Tensor, cells: int, channels: int) -> int:
    width = tensor(name, pooled, "M", "G * c").shape[1]
    if width == 0 or cells == 0 or width % cells or channels % (width // cells):
        raise ValueError(
            f"{name} must have {cells} times a divisor of {channels} channels, got {width}"
        )
    return width // cells


def vector_pool_wrapper(
    support_xyz: Tensor,
    xyz_batch_cnt: Tensor,
    support_features: Tensor,
    new_xyz: Tensor,
    new_xyz_batch_cnt: Tensor,
    new_features: Tensor,
    new_local_xyz: Tensor,
    point_cnt_of_grid: Tensor,
    grouped_idxs: Tensor,
    num_grid_x: int,
    num_grid_y: int,
    num_grid_z: int,
    max_neighbour_distance: float,
    use_xyz: int,
    num_max_sum_points: int,
    nsample: int,
    neighbor_type: int,
    pooling_type: int,
) -> int:
    """Sums each cell's points, or with `pooling_type` 1 takes its first. Returns how many it used.

    `grouped_idxs` gets their (point, centre, cell) rows, as far as it has room.
    """
    centre, point, offset = _neighbors(
        support_xyz,
        xyz_batch_cnt,
        new_xyz,
        new_xyz_batch_cnt,
        max_neighbour_distance,
        neighbor_type,
    )
    x, y, z = (
        integer("num_grid_x, _y and _z", n, 1, 1024) for n in (num_grid_x, num_grid_y, num_grid_z)
    )
    m, cells = len(new_xyz), x * y * z
    features = tensor("support_features", support_features, "N", "C").detach()
    if len(features) != len(support_xyz):
        raise ValueError(f"support_features must have {len(support_xyz)} rows, got {len(features)}")
    width = _channels_of_a_cell("new_features", new_features, cells, features.shape[1])
    limit = offset.new_tensor(max_neighbour_distance)
    steps = (
        ((offset + limit) / (limit * 2 / offset.new_tensor([x, y, z]))).floor().nan_to_num().long()
    )
    cell = ((steps[:, 0] * y + steps[:, 1]) * z + steps[:, 2]).clamp(0, cells - 1)
    key, kept = centre * cells + cell, torch.arange(len(centre), device=centre.device)
    groups = features.unflatten(1, (-1, width))
    if integer("pooling_type", pooling_type, 0, 1) == 1:
        firsts = segment_reduce(kept[:, None], key, size=m * cells, reduce="min")
        kept, groups = kept[firsts[key, 0] == kept], groups[:, -1:]
    kept = kept[_first(centre[kept], integer("nsample", nsample, -1))]

    def fill_sums(name: str, out: Tensor, terms: Tensor) -> None:
        packed.fill(
            name,
            out,
            segment_reduce(terms, key[kept], size=m * cells).view(m, cells * terms.shape[1]),
        )

    fill_sums("new_features", new_features, groups.sum(1)[point[kept]])
    fill_sums("point_cnt_of_grid", point_cnt_of_grid, torch.ones_like(kept)[:, None])
    if use_xyz:
        fill_sums("new_local_xyz", new_local_xyz, offset[kept])
    listed = torch.stack([point, centre, cell], 1)[
        kept[: integer("num_max_sum_points", num_max_sum_points)]
    ]
    packed.fill(
        "grouped_idxs", tensor("grouped_idxs", grouped_idxs, "L", "3")[: len(listed)], listed
    )
    return len(kept)


def vector_pool_grad_wrapper(
    grad_new_features: Tensor,
    point_cnt_of_grid: Tensor,
    grouped_idxs: Tensor,
    grad_support_features: Tensor,
) -> int:
    """Adds the gradient of the cells' means to `grad_support_features`."""
    counts = packed.indices("point_cnt_of_grid", point_cnt_of_grid, "M", "G")
    (m, cells), (n, channels) = (
        counts.shape,
        tensor("grad_support_features", grad_support_features, "N", "C").shape,
    )
    width = _channels_of_a_cell("grad_new_features", grad_new_features, cells, channels)
    if (
        packed.indices("grouped_idxs", grouped_idxs, "L", "3").shape[1] != 3
        or len(grad_new_features) != m
    ):
        raise ValueError(f"grouped_idxs must have 3 columns, and grad_new_features {m} rows")
    point, centre, cell = grouped_idxs.long().T
    shares = grad_new_features.detach().reshape(-1, width) / counts.reshape(-1, 1).clamp(min=1)
    sums = segment_reduce(gather_rows(shares, centre * cells + cell), point, size=n)
    packed.add_to("grad_support_features", grad_support_features, sums.repeat(1, channels // width))
    return 1
