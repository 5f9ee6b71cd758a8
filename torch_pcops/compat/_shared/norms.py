"""The batch norms of the sparse convolution drop-ins."""

from typing import Any

from torch import Tensor
from torch.nn import BatchNorm1d, Module, SyncBatchNorm
from torch.nn.modules.module import register_module_module_registration_hook

from torch_pcops._core.arguments import tensor
from torch_pcops._ops.rows import batch_norm


def normalize(norm: BatchNorm1d, feats: Tensor, relu: bool = False) -> Tensor:
    """What `norm` and then a ReLU make of (N, C) features, on the fused kernels."""
    if tensor("feats", feats, "N", "C").shape[1] != norm.num_features:
        raise ValueError(f"feats must have {norm.num_features} channels, got {feats.shape[1]}")
    return batch_norm.normalize(norm, feats, relu)


def synchronize_as(sparse: type[BatchNorm1d], synchronized: type[SyncBatchNorm]) -> None:
    """Makes ``convert_sync_batchnorm`` turn a `sparse` norm into a `synchronized` one.

    It puts a plain SyncBatchNorm, which cannot take a sparse tensor, in the place of every
    subclass of BatchNorm1d. That assignment is the only step at which it can be seen.
    """

    def on_assignment(parent: Module, name: str, child: Any) -> None:
        if type(child) is SyncBatchNorm and isinstance(
            getattr(parent, name, None), (sparse, synchronized)
        ):
            child.__class__ = synchronized

    register_module_module_registration_hook(on_assignment)
