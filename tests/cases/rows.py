from functools import partial

import torch

from tests.cases import Case
from tests.cases.reduce_rows import gathered, reduced
from torch_pcops import gather_rows, interpolate_rows, segment_reduce, segment_softmax
from torch_pcops._core.arguments import tensor
from torch_pcops._ops.rows.gather import group_rows


def padded_rows(feats, idx):
    return torch.cat([feats, feats.new_zeros(1, feats.shape[1])])[idx.long()]


def gather_matrix(feats, idx):
    """gather_rows takes an index of any rank, and the suite expects a wrong rank to be refused."""
    return gather_rows(feats, tensor("idx", idx, "M", "K"))


def grouped(feats, idx, centres):
    centres = torch.nn.functional.pad(centres, (0, feats.shape[1] - centres.shape[1]))
    return (padded_rows(feats, idx) - centres[:, None]).where(idx[..., None] >= 0, 0)


def interpolated(feats, idx, weight):
    return gathered(feats, idx.T, weight.T)


def index_and_size(feats, index, ptr, size):
    if ptr is not None:
        return torch.arange(len(ptr) - 1).repeat_interleave(ptr.diff()), len(ptr) - 1
    return index, int(index.max()) + 1 if size is None else size


def segments_reduced(feats, index=None, ptr=None, size=None, reduce="sum"):
    index, size = index_and_size(feats, index, ptr, size)
    if not feats.is_floating_point():
        exact = segments_reduced(feats.double(), index, None, size, reduce)
        return exact.floor().long().to(feats.dtype)
    if reduce == "min":
        return -reduced(-feats, index, size, "max")
    return reduced(feats, index, size, reduce)


def softmaxed(feats, index=None, ptr=None, size=None):
    index, _ = index_and_size(feats, index, ptr, size)
    out = feats.where(torch.tensor(False), 0)
    for segment in index[index >= 0].unique():
        out = out.index_put((index == segment,), feats[index == segment].softmax(0))
    return out


def table_inputs(n, **extra):
    """`extra` names further floating inputs, and their widths."""
    idx = torch.randint(-n // 2, 2 * n, (3 * n + 1, 3)).clamp(min=-1)
    others = {
        name: torch.randn(3 * n + 1, width, dtype=torch.float64) for name, width in extra.items()
    }
    return {"feats": torch.randn(2 * n, n, dtype=torch.float64), "idx": idx} | others


def segment_inputs(n, form):
    feats = torch.randn(5 * n, n, dtype=torch.float64)
    if form == "index":
        return {"feats": feats, "index": torch.randint(-1, 2 * n, (5 * n,)), "size": 2 * n}
    cuts = torch.randint(5 * n, (2 * n,)).sort().values
    return {"feats": feats, "ptr": torch.cat([torch.tensor([0]), cuts, torch.tensor([5 * n])])}


CASES = [
    Case("gather_rows", gather_matrix, table_inputs, padded_rows, ("feats",), double_backward=True),
    Case(
        "group_rows",
        group_rows,
        partial(table_inputs, centres=2),
        grouped,
        ("feats", "centres"),
        dtypes=(torch.float32, torch.float64),
        double_backward=True,
    ),
    Case(
        "interpolate_rows",
        interpolate_rows,
        partial(table_inputs, weight=3),
        interpolated,
        ("feats", "weight"),
        coordinates=("weight",),
        double_backward=True,
    ),
    *(
        Case(
            f"segment_{reduce}_{form}",
            partial(segment_reduce, reduce=reduce),
            partial(segment_inputs, form=form),
            partial(segments_reduced, reduce=reduce),
            ("feats",),
            double_backward=True,
        )
        for reduce, form in [("sum", "ptr"), ("mean", "index"), ("min", "index"), ("max", "ptr")]
    ),
    *(
        Case(
            f"segment_softmax_{form}",
            segment_softmax,
            partial(segment_inputs, form=form),
            softmaxed,
            ("feats",),
            double_backward=True,
        )
        for form in ("index", "ptr")
    ),
]
