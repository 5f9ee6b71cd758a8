"""Folding norms and activations into the convolutions before them."""

import copy
from typing import TypeVar

import torch
from torch.nn import BatchNorm1d, Identity, Module, Parameter, Sequential, SyncBatchNorm

from torch_pcops._core.torch_internals import is_watched
from torch_pcops.nn._sparse_activation import SparseReLU
from torch_pcops.nn._sparse_conv import FusedConv3d, SparseConv2d, SparseConv3d
from torch_pcops.nn._sparse_norm import SparseBatchNorm

_Model = TypeVar("_Model", bound=Module)


def _fusable_copy(conv: Module) -> FusedConv3d:
    """A copy, since the same layer may stand elsewhere before another norm."""
    fused = object.__new__(FusedConv3d)
    vars(fused).update(vars(copy.deepcopy(conv)))
    return fused


def _fold_norm(conv: FusedConv3d, norm: BatchNorm1d | SyncBatchNorm) -> None:
    assert norm.running_mean is not None and norm.running_var is not None
    if norm.num_features != conv.out_channels:
        raise ValueError(f"a norm of {norm.num_features} channels cannot follow {conv}")
    scale = (norm.running_var.double() + norm.eps).rsqrt()
    if norm.weight is not None:
        scale = scale * norm.weight
    shift = ((0 if conv.bias is None else conv.bias.double()) - norm.running_mean.double()) * scale
    if norm.bias is not None:
        shift = shift + norm.bias
    dtype = conv.weight.dtype
    conv.weight, conv.bias = Parameter((conv.weight * scale).to(dtype)), Parameter(shift.to(dtype))


def _absorbs(conv: FusedConv3d, layer: Module) -> bool:
    """Makes `conv` do the work of the layer after it, if it can."""
    if conv.relu or is_watched(conv) or is_watched(layer):
        return False
    if type(layer) is Identity:
        return True
    if type(layer) is SparseReLU:
        conv.relu = True
        return True
    if type(layer) is not SparseBatchNorm or type(layer.norm) not in (BatchNorm1d, SyncBatchNorm):
        return False
    if layer.norm.running_mean is None or is_watched(layer.norm):
        return False
    _fold_norm(conv, layer.norm)
    conv.relu = layer.relu
    return True


def _fuse_sequence(sequence: Sequential) -> None:
    conv = None
    for place, layer in enumerate(list(sequence)):
        if conv is not None and _absorbs(conv, layer):
            sequence[place] = Identity()
        elif type(layer) in (SparseConv3d, SparseConv2d):
            conv = sequence[place] = _fusable_copy(layer)
        else:
            conv = None


def fuse_for_inference(model: _Model) -> _Model:
    """A frozen copy of a trained model, in evaluation mode, that needs far fewer kernels.

    Within each ``Sequential``, a :class:`SparseConv3d` takes in the :class:`SparseBatchNorm` and
    the :class:`SparseReLU` that follow it, and the last one of a :class:`SparseResidual` also adds
    and rectifies. An ``Identity`` keeps the place of each layer taken in. Every other layer stays,
    as do layers with hooks and norms without running statistics. Fuse before narrowing the model to
    a half type, so that weights are rounded once.

    Example:
        >>> block = Sequential(SparseConv3d(4, 8), SparseBatchNorm(8), SparseReLU())
        >>> [type(layer).__name__ for layer in fuse_for_inference(block)]
        ['FusedConv3d', 'Identity', 'Identity']
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    fused = copy.deepcopy(model)
    with torch.no_grad():
        for module in list(fused.modules()):
            if isinstance(module, Sequential) and type(module).forward is Sequential.forward:
                _fuse_sequence(module)
    return fused.eval().requires_grad_(False)
