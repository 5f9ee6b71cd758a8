"""Batching for a DataLoader."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torch_pcops.compat.torchsparse.tensor import SparseTensor


def _as_tensor(value: Any) -> torch.Tensor:
    return torch.tensor(value) if isinstance(value, np.ndarray) else value


def sparse_collate(inputs: Sequence[SparseTensor]) -> SparseTensor:
    """One tensor of all the clouds, with each one's position as a last coordinate."""
    strides = {x.stride for x in inputs}
    if len(strides) != 1:
        raise ValueError(f"inputs must be one or more tensors of one stride, got {strides}")
    clouds = [_as_tensor(x.coords) for x in inputs]
    coords = [
        torch.cat([cloud, cloud.new_full((len(cloud), 1), batch, dtype=torch.int32)], 1)
        for batch, cloud in enumerate(clouds)
    ]
    feats = [_as_tensor(x.feats) for x in inputs]
    return SparseTensor(torch.cat(feats), torch.cat(coords), inputs[0].stride)


def _collate_field(values: list[Any]) -> Any:
    if isinstance(values[0], SparseTensor):
        return sparse_collate(values)
    if isinstance(values[0], np.ndarray | torch.Tensor):
        return torch.stack([_as_tensor(value) for value in values])
    return sparse_collate_fn(values)


def sparse_collate_fn(inputs: list[Any]) -> Any:
    """Collates a list of dicts key by key, stacking arrays. Any other list is returned as it is."""
    if not isinstance(inputs[0], dict):
        return inputs
    return {key: _collate_field([sample[key] for sample in inputs]) for key in inputs[0]}
