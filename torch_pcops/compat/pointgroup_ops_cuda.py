"""The compiled module of Pointcept's `pointgroup_ops`, which fills its caller's buffers."""

from torch import Tensor

from torch_pcops._core.arguments import tensor
from torch_pcops.compat import pointgroup_ops
from torch_pcops.compat._shared import packed


def ballquery_batch_p(
    xyz: Tensor,
    batch_idxs: Tensor,
    batch_offsets: Tensor,
    idx: Tensor,
    start_len: Tensor,
    n: int,
    meanActive: int,
    radius: float,
) -> int:
    """Returns the length of the whole list, of which `idx` takes as much as fits."""
    found, spans = pointgroup_ops.ballquery_batch_p(
        xyz, batch_idxs, batch_offsets, radius, meanActive
    )
    packed.check_sizes(n=(n, len(spans)))
    fitting = min(len(found), n * meanActive)
    packed.fill(
        "idx[: n * meanActive]", tensor("idx", idx, "n * meanActive")[:fitting], found[:fitting]
    )
    packed.fill("start_len", start_len, spans)
    return len(found)


def bfs_cluster(
    semantic_label: Tensor,
    ball_query_idxs: Tensor,
    start_len: Tensor,
    cluster_idxs: Tensor,
    cluster_offsets: Tensor,
    N: int,
    threshold: int,
) -> None:
    """Resizes `cluster_idxs` and `cluster_offsets`."""
    members, ptr = pointgroup_ops.bfs_cluster(semantic_label, ball_query_idxs, start_len, threshold)
    packed.check_sizes(N=(N, len(semantic_label)))
    for name, out, result in [
        ("cluster_idxs", cluster_idxs, members),
        ("cluster_offsets", cluster_offsets, ptr),
    ]:
        packed.fill(name, out.resize_(result.shape) if isinstance(out, Tensor) else out, result)
