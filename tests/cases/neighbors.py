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


def knn(query, points, k, query_lengths=None, lengths=None):
    return lowest(*distances(query, points, query_lengths, lengths), k)


def nearest_neighbor(query, points, query_lengths=None, lengths=None):
    return tuple(x[..., 0] for x in knn(query, points, 1, query_lengths, lengths))


def ball_query(query, points, radius, k, min_radius=0, query_lengths=None, lengths=None):
    dist2, allowed = distances(query, points, query_lengths, lengths)
    inside = allowed & (min_radius**2 <= dist2) & (dist2 < radius**2)
    return lowest(torch.zeros_like(dist2), inside, k)[1]


def chamfer_distance(a, b, a_lengths=None, b_lengths=None, reduction="mean"):
    total = 0
    for dist2, idx in (
        nearest_neighbor(a, b, a_lengths, b_lengths),
        nearest_neighbor(b, a, b_lengths, a_lengths),
    ):
        total = total + dist2.where(idx >= 0, 0).sum(1) / (idx >= 0).sum(1).clamp(min=1)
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
]
