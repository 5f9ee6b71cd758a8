import torch

import torch_pcops
from tests.cases import Case


def reference(seg_map, height_field, max_height):
    filled = torch.arange(max_height) <= height_field[:, 0, :, :, None].double()
    return torch.where(filled, seg_map[:, 0, :, :, None], seg_map.new_zeros(()))


def inputs(n):
    return {
        "seg_map": torch.randn(2, 1, n, n + 1, dtype=torch.float64),
        "height_field": torch.randint(-2, n + 4, (2, 1, n, n + 1)),
        "max_height": n + 2,
    }


CASES = [
    Case("extrude", torch_pcops.extrude, inputs, reference, ("seg_map",), double_backward=True)
]
