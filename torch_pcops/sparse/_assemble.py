"""Sparse tensors made from other tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data._utils.collate import default_collate_fn_map

from torch_pcops.sparse._dense import from_volume
from torch_pcops.sparse._geometry import IntOrTriple
from torch_pcops.sparse._levels import Level
from torch_pcops.sparse._tensor import SparseTensor, on_level, require_same_voxels, require_sparse


def first_of(name: str, tensors: Any) -> SparseTensor:
    if not isinstance(tensors, (list, tuple)):
        raise TypeError(f"{name} must be a list of SparseTensors, got {type(tensors).__name__}")
    if not tensors:
        raise ValueError(f"{name} must not be empty")
    for i, x in enumerate(tensors):
        require_sparse(f"{name}[{i}]", x)
        if x.device != tensors[0].device:
            raise ValueError(f"{name}[{i}] must be on {tensors[0].device}, got {x.device}")
    return tensors[0]


def require_alike(name: str, first: SparseTensor, x: SparseTensor) -> None:
    if (x.stride, x.feats.shape[1], x.shape) != (first.stride, first.feats.shape[1], first.shape):
        raise ValueError(
            f"{name} must have the stride and channels of {first}, and its shape, got {x}"
        )


def cat(tensors: Sequence[SparseTensor]) -> SparseTensor:
    """Joins the channels of tensors that have the same voxels, in the same order.

    Example:
        >>> x = SparseTensor(torch.ones(1, 2), torch.tensor([[0, 4, 5, 6]]))
        >>> cat([x, x + x]).feats
        tensor([[1., 1., 2., 2.]])
    """
    first = first_of("tensors", tensors)
    for i, x in enumerate(tensors):
        require_same_voxels(f"tensors[{i}]", first, x)
    return first._on(first._level, torch.cat([x.feats for x in tensors], 1))


def collate(samples: Sequence[SparseTensor]) -> SparseTensor:
    """Joins single clouds into a batch, in which sample i has batch index i.

    A ``DataLoader`` calls it by default on the sparse tensors in its samples. The samples' cached
    maps are not carried over.

    Example:
        >>> x = SparseTensor(torch.ones(1, 2), torch.tensor([[0, 4, 5, 6]]))
        >>> collate([x, x]).coords
        tensor([[0, 4, 5, 6],
                [1, 4, 5, 6]], dtype=torch.int32)
    """
    first = first_of("samples", samples)
    for i, x in enumerate(samples):
        require_alike(f"samples[{i}]", first, x)
    coords = torch.cat([x.coords for x in samples])
    mixed = []
    for i, batch in enumerate(coords[:, 0].split([len(x.coords) for x in samples])):
        mixed.append((batch != batch[:1]).any())
        batch.fill_(i)
    if True in (flags := torch.stack(mixed).tolist()):
        raise ValueError(
            f"samples[{flags.index(True)}] must be one cloud, got several batch indices"
        )
    batch_size = len(samples) if len(samples[-1]) == 0 else None
    level = Level(coords, first.stride, shape=first.shape, batch_size=batch_size)
    return on_level(level, torch.cat([x._checked(x.feats) for x in samples]))


default_collate_fn_map[SparseTensor] = lambda samples, collate_fn_map=None: collate(samples)


def from_dense(
    volume: Tensor, *, mask: Tensor | None = None, origin: IntOrTriple = 0, stride: IntOrTriple = 1
) -> SparseTensor:
    """The inverse of :meth:`SparseTensor.dense`, with voxels sorted by (batch, x, y, z).

    Args:
        volume: (B, C, X, Y, Z). It gets its gradient.
        mask: (B, X, Y, Z) bool, the cells to keep; by default those with a channel that is not 0.
        origin: the coordinates of the volume's first cell.
        stride: the stride of the result.

    Example:
        >>> from_dense(torch.tensor([0.0, 7.0]).view(1, 1, 1, 1, 2)).coords
        tensor([[0, 0, 0, 1]], dtype=torch.int32)
    """
    return SparseTensor(*from_volume(volume, mask, origin), stride)
