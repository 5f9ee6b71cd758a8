"""The compiled module of `knn_pytorch`."""

from torch import Tensor

from torch_pcops.compat._shared.forks import knn_from_one


def knn(ref: Tensor, query: Tensor, idx: Tensor) -> int:
    """(B, D, N), (B, D, M): fills the int64 `idx` (B, k, M) with the nearest, counted from 1."""
    knn_from_one(ref, query, idx)
    return 1
