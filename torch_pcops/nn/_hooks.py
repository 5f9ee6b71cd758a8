"""When one layer may do the work of another."""

from torch.nn import Module


def is_watched(layer: Module) -> bool:
    """Whether hooks rely on the layer being called, and on its doing no more than its own work."""
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
    )
