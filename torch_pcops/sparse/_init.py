"""PyTorch's initialisers, for weights in this library's layout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_pcops._core.arguments import tensor


def init_weight_(
    weight: Tensor, init: Callable[..., Any] = torch.nn.init.kaiming_normal_, **options: Any
) -> Tensor:
    """Fills a (K, Cin, Cout) weight in place, as ``init(dense_weight, **options)`` would.

    Called on the weight itself, the functions of ``torch.nn.init`` take K for the output channels,
    and so get the scale wrong.

    Example:
        >>> weight = init_weight_(torch.empty(27, 64, 8), nonlinearity="relu")
        >>> round(weight.var().item() * 27 * 64)
        2
    """
    view = tensor("weight", weight, "K", "Cin", "Cout").permute(2, 1, 0)
    with torch.no_grad():
        dense = view.clone(memory_format=torch.contiguous_format)
        init(dense, **options)
        weight.copy_(dense.permute(2, 1, 0))
    return weight
