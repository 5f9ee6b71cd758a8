"""Pointcept's pointops. Points are packed (N, 3), and `offset` holds each cloud's end."""

from torch_pcops.compat.pointops._combined import (
    ball_query_and_group,
    batch2offset,
    knn_query_and_group,
    offset2batch,
    query_and_group,
)
from torch_pcops.compat.pointops._features import (
    aggregation,
    attention_fusion_step,
    attention_relation_step,
    grouping,
    grouping2,
    interpolation,
    interpolation2,
    subtraction,
)
from torch_pcops.compat.pointops._search import (
    ball_query,
    farthest_point_sampling,
    knn_query,
    random_ball_query,
)

__all__ = [
    "aggregation",
    "attention_fusion_step",
    "attention_relation_step",
    "ball_query",
    "ball_query_and_group",
    "batch2offset",
    "farthest_point_sampling",
    "grouping",
    "grouping2",
    "interpolation",
    "interpolation2",
    "knn_query",
    "knn_query_and_group",
    "offset2batch",
    "query_and_group",
    "random_ball_query",
    "subtraction",
]
