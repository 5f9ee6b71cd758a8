"""torch_scatter's reductions by an unsorted index. What `out` holds takes part in them."""

import torch
from torch import Tensor

from torch_pcops._ops.rows.gather import gather_rows
from torch_pcops._ops.rows.segments import reduce_segments, segment_extremes
from torch_pcops.compat.torch_scatter._layout import Layout, scattering


def _reduced(layout: Layout, index: Tensor, size: int, reduce: str) -> Tensor:
    rows = reduce_segments(layout.rows(layout.src), index, None, layout.batches * size, reduce)
    return layout.restored(rows, size)


def counts(index: Tensor, segments: int) -> Tensor:
    """(segments, 1) int64: how many rows each has."""
    ones = index.new_ones(index.shape[0], 1, dtype=torch.int64)
    return reduce_segments(ones, index, None, segments, "sum")


def _extremes(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, reduce: str
) -> tuple[Tensor, Tensor]:
    layout, index, size = scattering(src, index, dim, out, dim_size)
    rows, winners = segment_extremes(layout.rows(src), index, None, layout.batches * size, reduce)
    values, places = layout.restored(rows, size), layout.positions(winners, size)
    if out is None:
        return values, places
    length = src.shape[layout.dim]
    kept = (places == length) | (out >= values if reduce == "max" else out <= values) | out.isnan()
    return out.copy_(torch.where(kept, out, values)), places.masked_fill_(kept, length)


def scatter_sum(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    sums = _reduced(*scattering(src, index, dim, out, dim_size), "sum")
    return sums if out is None else out.add_(sums)


scatter_add = scatter_sum


def scatter_mean(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """With `out`, its sum with the segment is divided by the segment's number of elements."""
    layout, index, size = scattering(src, index, dim, out, dim_size)
    if out is None:
        return _reduced(layout, index, size, "mean")
    sums = layout.rows(out + _reduced(layout, index, size, "sum"))
    divisors = counts(index, sums.shape[0]).clamp_(min=1)
    means = sums.div(divisors, rounding_mode=None if out.is_floating_point() else "floor")
    return out.copy_(layout.restored(means, size))


def scatter_mul(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """An empty segment is 1."""
    layout, index, size = scattering(src, index, dim, out, dim_size)
    rows, segments = layout.rows(src), layout.batches * size
    # PyTorch multiplies. The gather checks the index first, and sends -1 to a spare row 0.
    targets = gather_rows(torch.arange(1, segments + 1, device=src.device)[:, None], index)
    ones = rows.new_ones(segments + 1, rows.shape[1])
    products = layout.restored(
        ones.scatter_reduce(0, targets.expand_as(rows), rows, "prod")[1:], size
    )
    return products.clone() if out is None else out.mul_(products)


def scatter_min(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The minima and their positions. An empty segment gives 0 and the length of `src`."""
    return _extremes(src, index, dim, out, dim_size, "min")


def scatter_max(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The maxima and their positions. An empty segment gives 0 and the length of `src`."""
    return _extremes(src, index, dim, out, dim_size, "max")


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduces the elements of `src` along `dim` that have the same `index`, which broadcasts."""
    if reduce in ("min", "max"):
        if out is None:
            return _reduced(*scattering(src, index, dim, None, dim_size), reduce)
        return _extremes(src, index, dim, out, dim_size, reduce)[0]
    if reduce not in _BY_NAME:
        raise ValueError(
            f"reduce must be 'sum', 'add', 'mul', 'mean', 'min' or 'max', got {reduce!r}"
        )
    return _BY_NAME[reduce](src, index, dim, out, dim_size)


_BY_NAME = {"sum": scatter_sum, "add": scatter_sum, "mul": scatter_mul, "mean": scatter_mean}
