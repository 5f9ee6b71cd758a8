"""Maps over voxels that several rows, called twins, may share. Only drop-ins take these.

A row reads itself at the centre of a submanifold window. Everywhere else a voxel is its first row,
and so twins read the same rows. Such a table has no reverse, until the twins' gradients are added
up and stand in a row of their own.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_pcops._ops.rows.reduce import reduce_scattered
from torch_pcops.sparse._coords import lookup_rows
from torch_pcops.sparse._map import KernelMap


class _Twins(NamedTuple):
    rows: Tensor  # every row that has a twin
    groups: Tensor  # (1, rows): their voxels, numbered from 0
    voxels: int  # how many those are


class TwinMap(KernelMap):
    """A map whose `outputs` may repeat. The first backward pass finds out, which synchronises.

    `mirrored` says that it is symmetric if they do not.
    """

    def __init__(
        self,
        table: Tensor,
        rows_in: int,
        outputs: Tensor,
        centre: int | None = None,
        mirrored: bool = False,
    ) -> None:
        super().__init__(table, rows_in)
        self.outputs, self.centre, self.mirrored = outputs, centre, mirrored

    def __getstate__(self) -> dict[str, Any]:
        names = "table", "rows_in", "outputs", "centre", "mirrored"
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        TwinMap.__init__(self, **state)

    @functools.cached_property
    def _resolved(self) -> tuple[KernelMap, _Twins | None]:
        """An ordinary map with the same gradient, from this one's outputs and the twins' sums."""
        firsts = lookup_rows(self.outputs, self.outputs)
        later = firsts != torch.arange(self.rows_out, dtype=firsts.dtype, device=self.device)
        leaders = firsts[later]
        if leaders.shape[0] == 0:
            return KernelMap(self.table, self.rows_in, symmetric=self.mirrored), None
        leaders, groups = leaders.unique(return_inverse=True)
        rows = torch.cat([leaders, later.nonzero()[:, 0]])
        groups = torch.cat([torch.arange(len(leaders), device=self.device), groups])
        table = torch.cat([self.table.index_fill(1, rows, -1), self.table[:, leaders]], 1)
        if self.centre is not None:
            table[self.centre, : self.rows_out] = self.table[self.centre]
            table[self.centre, self.rows_out :] = -1
        return KernelMap(table, self.rows_in), _Twins(rows, groups[None], len(leaders))

    def _for_gradient(self, grad: Tensor) -> tuple[KernelMap, Tensor]:
        ordinary, twins = self._resolved
        if twins is None:
            if ordinary.symmetric:
                ordinary._own.plan = self._own.plan
            return ordinary, grad
        sums = reduce_scattered(grad.index_select(0, twins.rows), twins.groups, twins.voxels)
        return ordinary, torch.cat([grad, sums])


class FirstRowMap(KernelMap):
    """A map to new voxels from `inputs` that may repeat. `reached` has an entry for every twin."""

    def __init__(self, table: Tensor, reached: Tensor, inputs: Tensor) -> None:
        super().__init__(table, inputs.shape[0])
        self.inverse = TwinMap(reached, table.shape[1], inputs)

    def __getstate__(self) -> dict[str, Any]:
        return {"table": self.table, "reached": self.inverse.table, "inputs": self.inverse.outputs}

    def __setstate__(self, state: dict[str, Any]) -> None:
        FirstRowMap.__init__(self, **state)


def inverse_map(kernel_map: KernelMap, inputs: Tensor | None = None) -> KernelMap:
    """The map of the layer that undoes this one. Unlike the transpose, it serves every twin.

    Unless the map made its own output voxels, that needs its `inputs`, if they may repeat.
    """
    if isinstance(kernel_map, FirstRowMap):
        return kernel_map.inverse
    if inputs is None:
        return kernel_map.transposed()
    table, centre = kernel_map.table, None
    if isinstance(kernel_map, TwinMap):
        rows = torch.arange(kernel_map.rows_out, device=table.device)
        table = table.where(lookup_rows(kernel_map.outputs, kernel_map.outputs) == rows, -1)
        centre = kernel_map.centre
    back = KernelMap(table, kernel_map.rows_in).transposed().table[:, lookup_rows(inputs, inputs)]
    if centre is not None:
        back[centre] = kernel_map.table[centre]
    return TwinMap(back, kernel_map.rows_out, inputs, centre)


def reordered_map(kernel_map: KernelMap, order: Tensor) -> KernelMap:
    """The map whose offset k is offset ``order[k]``. Opposite offsets must stay opposite.

    Keep `order` on the CPU, or finding the centre of a map with twins synchronises.
    """
    on_device = order.to(kernel_map.device, non_blocking=True)
    table, rows_in = kernel_map.table[on_device], kernel_map.rows_in
    if isinstance(kernel_map, FirstRowMap):
        inverse = kernel_map.inverse
        return FirstRowMap(table, inverse.table[on_device], inverse.outputs)
    if isinstance(kernel_map, TwinMap):
        centre = None if kernel_map.centre is None else order.tolist().index(kernel_map.centre)
        return TwinMap(table, rows_in, kernel_map.outputs, centre, kernel_map.mirrored)
    return KernelMap(table, rows_in, symmetric=kernel_map.symmetric)
