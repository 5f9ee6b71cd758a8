"""Pointcept's `pointgroup_ops`, which clusters the points of one label into instances."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from torch_pcops._core.arguments import contiguous, integer
from torch_pcops._core.operator import raw
from torch_pcops.compat._shared import packed

__all__ = ["Clustering", "ballquery_batch_p", "bfs_cluster"]

_fill_clusters = raw("pointgroup_cluster")

_MOST_NEIGHBORS = 1000


def ballquery_batch_p(
    coords: Tensor, batch_idxs: Tensor, batch_offsets: Tensor, radius: float, meanActive: int
) -> tuple[Tensor, Tensor]:
    """All balls' points in one int32 list, and (N, 2) each ball's start and length in it.

    A ball holds its first 1000 points, its centre included. `meanActive` is a guess at its usual
    size, which decides only the speed.
    """
    coords, ptr = (
        packed.points3("coords", coords),
        packed.indices("batch_offsets", batch_offsets, "B + 1"),
    )
    radius, width = packed.radius_of("radius", radius), max(integer("meanActive", meanActive), 32)
    packed.host_ptr("batch_offsets", ptr, len(coords))
    clouds = packed.indices("batch_idxs", batch_idxs, "N")
    if not clouds.device == ptr.device == coords.device:
        raise ValueError(f"batch_idxs and batch_offsets must be on {coords.device}")
    if not torch.equal(clouds.long(), packed.cloud_of_rows(ptr, len(coords))):
        raise ValueError("batch_idxs must hold each point's cloud, as batch_offsets divides them")
    start_len = coords.new_empty(len(coords), 2, dtype=torch.int32)
    lists, total = [start_len.new_empty(0)], 0
    for rows, table in packed.whole_balls(coords, coords, radius, ptr, ptr, width, _MOST_NEIGHBORS):
        found = table >= 0
        counts = found.sum(1)
        start_len[rows] = torch.stack([counts.cumsum(0) - counts + total, counts], 1).int()
        lists.append(table[found].int())
        if (total := total + len(lists[-1])) >= 2**31:
            raise ValueError(
                "radius is too large: the balls must hold fewer than 2^31 points in all"
            )
    return torch.cat(lists), start_len


def bfs_cluster(
    semantic_label: Tensor, ball_query_idxs: Tensor, start_len: Tensor, threshold: int
) -> tuple[Tensor, Tensor]:
    """The connected components of one label that have at least `threshold` points, on the CPU.

    Returns their (cluster, point) rows, and where each cluster starts among them.
    """
    labels = contiguous("semantic_label", semantic_label, "N")
    members, ptr = labels.new_empty(len(labels)), labels.new_empty(len(labels) + 1)
    _fill_clusters(
        labels,
        contiguous("ball_query_idxs", ball_query_idxs, "nActive"),
        contiguous("start_len", start_len, "N", "2"),
        integer("threshold", threshold, -(2**31)),
        members,
        ptr,
    )
    ptr = ptr[ptr >= 0]
    members = members[: int(ptr[-1])]
    return torch.stack([packed.cloud_of_rows(ptr, len(members)).int(), members], 1), ptr


class Clustering:
    """Instances from one cloud's (N, 3) points and (N, classes) scores."""

    def __init__(
        self,
        ignored_labels: Iterable[int],
        class_mapping: Tensor,
        thresh: float = 0.03,
        closed_points: int = 300,
        min_points: int = 50,
        propose_points: int = 100,
        score_func: Callable[[Tensor], Tensor] = torch.max,
    ) -> None:
        self.ignored_labels, self.class_mapping = ignored_labels, class_mapping
        self.thresh, self.closed_points = thresh, closed_points
        self.min_points, self.propose_points = min_points, propose_points
        self.score_func = score_func

    def cluster_(self, vertices: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """As `bfs_cluster`, over the points whose class is not ignored."""
        classes = self.class_mapping[labels]
        kept = torch.isin(classes, classes.new_tensor(list(self.ignored_labels)), invert=True)
        rows = kept.nonzero()[:, 0]
        idx, start_len = ballquery_batch_p(
            vertices[rows].float(),
            torch.zeros_like(rows),
            rows.new_tensor([0, len(rows)]),
            self.thresh,
            self.closed_points,
        )
        members, ptr = bfs_cluster(
            labels[rows].int().cpu(), idx.cpu(), start_len.cpu(), self.min_points
        )
        members[:, 1] = rows.cpu()[members[:, 1]]
        return members, ptr

    def cluster(self, vertices: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The (P, N) int32 masks and (P,) labels of the clusters above `propose_points`."""
        labels = scores.argmax(1)
        members, ptr = self.cluster_(vertices, labels)
        masks = members.new_zeros(len(ptr) - 1, len(vertices))
        masks[members[:, 0], members[:, 1]] = 1
        large = ptr.diff() > self.propose_points
        return masks[large], labels[members[ptr[:-1][large], 1]]

    def get_instances(self, vertices: Tensor, scores: Tensor) -> dict[int, dict[str, Any]]:
        """Each cluster's `conf`, `label_id` and `pred_mask`."""
        return {
            number: {
                "conf": self.score_func(scores[mask.bool(), label]).cpu().numpy(),
                "label_id": self.class_mapping.cpu()[int(label)],
                "pred_mask": mask.numpy(),
            }
            for number, (mask, label) in enumerate(
                zip(*self.cluster(vertices, scores), strict=True)
            )
        }
