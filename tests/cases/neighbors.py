import itertools
import math

import torch

import torch_pcops
from tests.cases import Case


def usable(cloud, lengths):
    finite = cloud.isfinite().all(2)
    return finite if lengths is None else finite & (torch.arange(cloud.shape[1]) < lengths[:, None])


def distances(query, points, query_lengths, lengths):
    """Every squared distance, and whether its two points count."""
    masks = usable(query, query_lengths), usable(points, lengths)
    query, points = query.where(masks[0][..., None], 0), points.where(masks[1][..., None], 0)
    dist2 = (query[:, :, None] - points[:, None]).square().sum(3)
    return dist2, masks[0][:, :, None] & masks[1][:, None]


def lowest(keys, allowed, k):
    """Each row's first k allowed entries by key and then index, padded with inf and -1."""
    keys = torch.nn.functional.pad(keys.where(allowed, math.nan), (0, k), value=math.nan)
    keys, idx = (x[..., :k] for x in keys.sort(stable=True))
    return keys.where(~keys.isnan(), math.inf), idx.where(~keys.isnan(), -1)


def each_pair(query, points, query_ptr, ptr):
    """Each pair of packed clouds as two batches of one, and the first row of its points."""
    if query_ptr is None:
        yield query[None], points[None], 0
        return
    for (a, b), (c, d) in zip(
        *(itertools.pairwise(x.tolist()) for x in (query_ptr, ptr)), strict=True
    ):
        yield query[None, a:b], points[None, c:d], c


def packed(search, query, points, query_ptr, ptr):
    """A search's distances and indices, cloud by cloud."""
    found = [(*search(*pair), first) for *pair, first in each_pair(query, points, query_ptr, ptr)]
    rows = [idx[0].where(idx[0] < 0, idx[0] + first) for _, idx, first in found]
    return torch.cat([dist2[0] for dist2, _, _ in found]), torch.cat(rows)


def knn(query, points, k, query_lengths=None, lengths=None, query_ptr=None, ptr=None, **_):
    if query.dim() == 2:
        return packed(lambda *pair: knn(*pair, k), query, points, query_ptr, ptr)
    return lowest(*distances(query, points, query_lengths, lengths), k)


def nearest_neighbor(query, points, *lengths, **sizes):
    return tuple(x[..., 0] for x in knn(query, points, 1, *lengths, **sizes))


def ball_query(query, points, radius, k, min_radius=0, query_ptr=None, ptr=None, **sizes):
    def search(*pair):
        dist2, allowed = distances(*pair, sizes.get("query_lengths"), sizes.get("lengths"))
        inside = allowed & (min_radius**2 <= dist2) & (dist2 < radius**2)
        return lowest(torch.zeros_like(dist2), inside, k)

    if query.dim() == 2:
        return packed(search, query, points, query_ptr, ptr)[1]
    return search(query, points)[1]


def diverged(cloud, lengths):
    within = usable(torch.zeros_like(cloud), lengths)
    return (within & cloud.isinf().any(2)).any(1) | (within.any(1) & ~usable(cloud, lengths).any(1))


def chamfer_distance(
    a, b, a_lengths=None, b_lengths=None, reduction="mean", a_ptr=None, b_ptr=None, **_
):
    if a.dim() == 2:
        pairs = each_pair(a, b, a_ptr, b_ptr)
        total = torch.cat([chamfer_distance(x, y, reduction="none") for x, y, _ in pairs])
    else:
        total = 0
        for dist2, idx in (
            nearest_neighbor(a, b, a_lengths, b_lengths),
            nearest_neighbor(b, a, b_lengths, a_lengths),
        ):
            total = total + dist2.where(idx >= 0, 0).sum(1) / (idx >= 0).sum(1).clamp(min=1)
        for i in (diverged(a, a_lengths) | diverged(b, b_lengths)).nonzero()[:, 0]:
            total = total.index_add(0, i, math.nan * (a[i].sum() + b[i].sum())[None])
    return total if reduction == "none" else getattr(total, reduction)()


def clouds(n, dim=3):
    return {
        "query": torch.randn(2, n + 1, dim, dtype=torch.float64),
        "points": torch.randn(2, 3 * n, dim, dtype=torch.float64),
    }


def ragged(n):
    return {"query_lengths": torch.tensor([n + 1, n]), "lengths": torch.tensor([2 * n, 3 * n])}


def chamfer_inputs(n):
    names = "a", "b", "a_lengths", "b_lengths"
    return dict(zip(names, (clouds(n) | ragged(n)).values(), strict=True), reduction="none")


def packed_clouds(n, dim=3, names=("query", "points", "query_ptr", "ptr")):
    """Three pairs, of which the second has no queries."""
    query, points = (x.flatten(0, 1) for x in clouds(n, dim).values())
    ptrs = torch.tensor([0, n, n, 2 * n + 2]), torch.tensor([0, 2 * n, 2 * n + 1, 6 * n])
    return dict(zip(names, (query, points, *ptrs), strict=True))


def search(name, function, inputs, reference, differentiable=("query", "points")):
    return Case(name, function, inputs, reference, differentiable, double_backward=True)


CASES = [
    Case(
        "ball_query",
        torch_pcops.ball_query,
        lambda n: clouds(n) | ragged(n) | {"radius": 1.25, "k": 5, "min_radius": 0.25},
        ball_query,
    ),
    search(
        "knn", torch_pcops.knn, lambda n: clouds(n) | {"k": 3, "lengths": ragged(n)["lengths"]}, knn
    ),
    search("knn_features", torch_pcops.knn, lambda n: clouds(n, 5) | {"k": 4}, knn),
    search("nearest_neighbor", torch_pcops.nearest_neighbor, clouds, nearest_neighbor),
    search(
        "chamfer_distance",
        torch_pcops.chamfer_distance,
        chamfer_inputs,
        chamfer_distance,
        ("a", "b"),
    ),
    Case(
        "ball_query_packed",
        torch_pcops.ball_query,
        lambda n: packed_clouds(n, 2) | {"radius": 0.75, "k": 5},
        ball_query,
    ),
    Case(
        "ball_query_features",
        torch_pcops.ball_query,
        lambda n: packed_clouds(n, 5) | {"radius": 2.5, "k": 5, "min_radius": 1.5},
        ball_query,
    ),
    search(
        "knn_packed",
        torch_pcops.knn,
        lambda n: packed_clouds(n) | {"k": 3, "max_points": 4 * n},
        knn,
    ),
    search(
        "nearest_neighbor_packed",
        torch_pcops.nearest_neighbor,
        lambda n: packed_clouds(n, 4),
        nearest_neighbor,
    ),
    search(
        "chamfer_distance_packed",
        torch_pcops.chamfer_distance,
        lambda n: packed_clouds(n, 3, ("a", "b", "a_ptr", "b_ptr")) | {"reduction": "none"},
        chamfer_distance,
        ("a", "b"),
    ),
]
