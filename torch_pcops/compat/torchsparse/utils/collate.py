"""Batching for a DataLoader."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torch_pcops.compat.torchsparse.tensor import SparseTensor, _OnVoxels


def _as_tensor(value: Any) -> torch.Tensor:
    return torch.tensor(value) if isinstance(value, np.ndarray) else value


def _batched(inputs: Sequence[_OnVoxels]) -> tuple[Any, Any, tuple[int, ...]]:
    """The features, coordinates and stride of all the clouds together."""
    strides = {x.stride for x in inputs}
    if len(strides) != 1:
        raise ValueError(f"inputs must be one or more tensors of one stride, got {strides}")
    coords = []
    for batch, x in enumerate(inputs):
        cloud = _as_tensor(x.coords)
        column = cloud.new_full((len(cloud), 1), batch, dtype=torch.int32)
        coords.append(torch.cat([cloud, column] if x.batch_column else [column, cloud], 1))
    return torch.cat([_as_tensor(x.feats) for x in inputs]), torch.cat(coords), inputs[0].stride


def _collated(values: list[Any], sparse: Callable[[list[Any]], Any]) -> Any:
    if isinstance(values[0], _OnVoxels):
        return sparse(values)
    if isinstance(values[0], np.ndarray | torch.Tensor):
        return torch.stack([_as_tensor(value) for value in values])
    if isinstance(values[0], dict):
        return {key: _collated([sample[key] for sample in values], sparse) for key in values[0]}
    return values


def sparse_collate(inputs: Sequence[SparseTensor]) -> SparseTensor:
    """One tensor of all the clouds, with each one's position as a last coordinate."""
    return SparseTensor(*_batched(inputs))


def sparse_collate_fn(inputs: list[Any]) -> Any:
    """Collates a list of dicts key by key, stacking arrays. Any other list is returned as it is."""
    return _collated(inputs, sparse_collate) if isinstance(inputs[0], dict) else inputs
