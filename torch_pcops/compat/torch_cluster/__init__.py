"""The point-cloud functions of torch_cluster 1.6. A `batch` holds each point's cloud, sorted."""

from torch_pcops.compat._shared.unserved import unserved
from torch_pcops.compat.torch_cluster._edges import knn, knn_graph, radius, radius_graph
from torch_pcops.compat.torch_cluster._points import fps, grid_cluster, nearest

__version__ = "1.6.3"
__all__ = [
    "fps",
    "graclus_cluster",
    "grid_cluster",
    "knn",
    "knn_graph",
    "nearest",
    "neighbor_sampler",
    "radius",
    "radius_graph",
    "random_walk",
]

graclus_cluster = unserved("torch_cluster.graclus_cluster")
neighbor_sampler = unserved("torch_cluster.neighbor_sampler")
random_walk = unserved("torch_cluster.random_walk")
