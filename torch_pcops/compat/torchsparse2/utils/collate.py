"""Batching for a DataLoader."""

from collections.abc import Sequence
from typing import Any

from torch_pcops.compat.torchsparse.utils.collate import _batched, _collated
from torch_pcops.compat.torchsparse2.tensor import SparseTensor


def sparse_collate(inputs: Sequence[SparseTensor]) -> SparseTensor:
    """One tensor of all the clouds, with each one's position as a first coordinate."""
    return SparseTensor(*_batched(inputs))


def sparse_collate_fn(inputs: list[Any]) -> Any:
    """Collates a list of dicts key by key, stacking arrays. Any other list is returned as it is."""
    return _collated(inputs, sparse_collate) if isinstance(inputs[0], dict) else inputs
