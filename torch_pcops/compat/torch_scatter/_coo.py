"""torch_scatter's functions for a sorted index, along its last dimension. Ours take any order."""

from torch import Tensor

from torch_pcops._ops.rows.gather import gather_rows
from torch_pcops.compat.torch_scatter._csr import native_name
from torch_pcops.compat.torch_scatter._layout import Layout, last_dimension
from torch_pcops.compat.torch_scatter._scatter import scatter, scatter_max, scatter_min


def segment_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    return scatter(
        src, index, last_dimension(src, "index", index), out, dim_size, native_name(reduce)
    )


def segment_sum_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return segment_coo(src, index, out, dim_size, "sum")


def segment_mean_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return segment_coo(src, index, out, dim_size, "mean")


segment_add_coo = segment_sum_coo


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return scatter_min(src, index, last_dimension(src, "index", index), out, dim_size)


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return scatter_max(src, index, last_dimension(src, "index", index), out, dim_size)


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """Each element's segment of `src`."""
    layout = Layout(src, "index", index, last_dimension(src, "index", index))
    if out is not None:
        layout.check_out(out, index.shape[-1])
    rows = gather_rows(layout.rows(src), layout.index(src.shape[layout.dim]))
    gathered = layout.restored(rows, index.shape[-1])
    return gathered if out is None else out.copy_(gathered)
