import torch

import torch_pcops
from tests.cases import Case


def reference(features, kernel, neighbor_map, neighbor_offset, sizes, transposed):
    out = features.new_zeros(sizes[0 if transposed else 1], kernel.shape[2])
    for weight, pairs in zip(
        kernel, neighbor_map.long().split(neighbor_offset.tolist()), strict=True
    ):
        source, target = (pairs.flip(1) if transposed else pairs).unbind(1)
        out = out.index_add(0, target, features[source] @ weight)
    return out


def inputs(n, transposed=False):
    sizes, counts = (2 * n + 1, n + 1), [n, 0, n + 1, 2]
    pairs = [torch.stack([torch.randperm(size)[:count] for size in sizes], 1) for count in counts]
    return {
        "features": torch.randn(sizes[transposed], n, dtype=torch.float64),
        "kernel": torch.randn(len(counts), n, n + 2, dtype=torch.float64),
        "neighbor_map": torch.cat(pairs).int(),
        "neighbor_offset": torch.tensor(counts, dtype=torch.int32),
        "sizes": sizes,
        "transposed": transposed,
    }


CASES = [
    Case(
        name,
        torch_pcops.sparse_conv,
        lambda n, transposed=transposed: inputs(n, transposed),
        reference,
        ("features", "kernel"),
        on_host=("neighbor_offset",),
        terms=170,
        double_backward=True,
    )
    for name, transposed in (("sparse_conv", False), ("sparse_conv_transposed", True))
]
