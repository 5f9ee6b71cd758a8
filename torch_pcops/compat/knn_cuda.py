"""KNN_CUDA's `knn_cuda`: float32 distances, not squared, and int64 indices, without gradients."""

from torch import Tensor, nn

from torch_pcops._core.arguments import constant, integer
from torch_pcops.compat._shared.pointnet2 import nearest

__version__ = "0.2"


def _nearest(ref: Tensor, query: Tensor, k: int, transposed: bool) -> tuple[Tensor, Tensor]:
    if integer("k", k, 1) > ref.shape[1]:
        raise ValueError(f"k must not exceed the {ref.shape[1]} points of ref, got {k}")
    if ref.is_complex() or query.is_complex():
        raise TypeError(f"ref and query must be real, got {ref.dtype} and {query.dtype}")
    return nearest(query.float(), ref.float(), k, True, transposed, True)


def knn(ref: Tensor, query: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """(D, N), (D, M) -> distances and indices, each (k, M)."""
    ref, query = constant("ref", ref, "D", "N"), constant("query", query, "D", "M")
    dist, idx = _nearest(ref.T[None], query.T[None], k, True)
    return dist[0], idx[0]


class KNN(nn.Module):
    """The `k` nearest points of `ref` to each point of `query`, in any dimension D."""

    def __init__(self, k: int, transpose_mode: bool = False) -> None:
        super().__init__()
        self.k = k
        self._t = transpose_mode

    def forward(self, ref: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        """(B, D, N), (B, D, M) -> (B, k, M) twice; in transpose mode, the last two axes swap."""
        dims = ("B", "N", "D") if self._t else ("B", "D", "N")
        ref, query = constant("ref", ref, *dims), constant("query", query, *dims)
        if self._t:
            return _nearest(ref, query, self.k, False)
        return _nearest(ref.mT, query.mT, self.k, True)
