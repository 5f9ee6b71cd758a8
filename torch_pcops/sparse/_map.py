"""The neighbour table of a sparse convolution, and what the kernels derive from it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from torch_pcops._core.arguments import contiguous, integer
from torch_pcops._core.operator import is_eager, operator, raw
from torch_pcops._core.torch_internals import register_container
from torch_pcops.sparse._kept import Kept, kept_value

Allocator = Callable[[Tensor, int], Tensor]

_fill_reverse = raw("sparse_reverse")
_fill_plan = raw("sparse_plan")
_fill_pairs = raw("sparse_pairs")


@operator("sparse_reverse(Tensor table, SymInt rows_in) -> Tensor")
def _reverse(table: Tensor, rows_in: int) -> Tensor:
    table = contiguous("table", table, "K", "rows_out")
    reverse = table.new_empty(table.shape[0], integer("rows_in", rows_in))
    _fill_reverse(table, rows_in, reverse)
    return reverse


def _new_plan(table: Tensor, rows_in: int, allocate: Allocator = Tensor.new_empty) -> Tensor:
    offsets, rows = table.shape
    tile_words = 128 * (offsets + 1) + 4 * ((offsets + 31) // 32)
    plan = allocate(table, (rows + 127) // 128 * tile_words)
    _fill_plan(table, rows_in, plan)
    return plan


def _new_pairs(
    table: Tensor, rows_in: int, symmetric: bool, allocate: Allocator = Tensor.new_empty
) -> Tensor:
    offsets, rows = table.shape
    pairs = allocate(table, ((offsets + 1) // 2 if symmetric else offsets) * 2 * (rows + 1))
    _fill_pairs(table, rows_in, symmetric, pairs)
    return pairs


# Most words of a plan or of pair lists are never used, but an operator must define them all.
@operator("sparse_plan(Tensor table, SymInt rows_in) -> Tensor")
def _plan(table: Tensor, rows_in: int) -> Tensor:
    return _new_plan(contiguous("table", table, "K", "rows_out"), rows_in, Tensor.new_zeros)


@operator("sparse_pairs(Tensor table, SymInt rows_in, bool symmetric) -> Tensor")
def _pairs(table: Tensor, rows_in: int, symmetric: bool) -> Tensor:
    return _new_pairs(
        contiguous("table", table, "K", "rows_out"), rows_in, symmetric, Tensor.new_zeros
    )


class _Derived:
    """What has been built for one direction of a map. A map and its transpose share two of these,
    and so need no reference cycle, which would keep GPU memory until the next garbage collection.
    """

    def __init__(self) -> None:
        self.table: Kept[Tensor] | None = None
        self.plan: Kept[Tensor] | None = None
        self.pairs: Kept[Tensor] | None = None


class KernelMap:
    """Which input row each output row of a sparse convolution reads, at each kernel offset.

    What the kernels derive from the table is built on first use and kept with the map, so give
    one map to every layer of the same geometry, and do not change its table in place. A map
    pickles as its table and sizes alone, and may be an input of a compiled or exported network.
    That first use builds on the current stream: let it finish before another stream takes the map,
    and let it come before the capture of a CUDA graph.

    Args:
        table: (K, rows_out) int32, an input row or -1. Within one offset no row appears twice.
        rows_in: the number of input rows.
        symmetric: a promise that ``table[k, o] == i`` exactly when ``table[K - 1 - k, i] == o``, as
            in a submanifold convolution with an odd kernel. It spares the backward pass a table.

    Example:
        >>> KernelMap(torch.tensor([[2, -1], [0, 1]], dtype=torch.int32), 3).transposed().table
        tensor([[-1, -1,  0],
                [ 0,  1, -1]], dtype=torch.int32)
    """

    def __init__(self, table: Tensor, rows_in: int, *, symmetric: bool = False) -> None:
        table = contiguous("table", table, "K", "rows_out")
        rows_in = integer("rows_in", rows_in)
        if table.dtype != torch.int32:
            raise TypeError(f"table must be int32, got {table.dtype}")
        if symmetric and rows_in != table.shape[1]:
            raise ValueError(
                f"a symmetric map must have rows_in = rows_out = {table.shape[1]}, got {rows_in}"
            )
        self._set(table, None if symmetric else table.new_empty(rows_in, 0))

    def _set(self, table: Tensor, inputs: Tensor | None = None) -> None:
        self.table = table
        # rows_in travels as the shape of an empty tensor, which export can keep symbolic.
        self._inputs = inputs
        self._own, self._other = _Derived(), _Derived()
        self._transposed: Kept[KernelMap] | None = None

    @property
    def symmetric(self) -> bool:
        return self._inputs is None

    @property
    def rows_in(self) -> int:
        return self.table.shape[1] if self._inputs is None else self._inputs.shape[0]

    @property
    def rows_out(self) -> int:
        return self.table.shape[1]

    @property
    def device(self) -> torch.device:
        return self.table.device

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "KernelMap":
        """This map on `device`: itself, if it is there already."""
        return self._with_table(self.table.to(device=device, non_blocking=non_blocking))

    def pin_memory(self) -> "KernelMap":
        """This map in page-locked memory. A DataLoader with ``pin_memory=True`` calls it."""
        return self._with_table(self.table.pin_memory())

    def transposed(self) -> "KernelMap":
        """The map of the transposed convolution: the same pairs, from outputs to inputs."""
        transposed = kept_value(self._transposed)
        if transposed is not None:
            return transposed
        table = kept_value(self._other.table)
        if table is None:
            table = _reverse(self.table, self.rows_in)
        transposed = KernelMap(table, self.rows_out, symmetric=self.symmetric)
        if self._may_keep(table):
            self._own.table, self._other.table = Kept(self.table), Kept(table)
            transposed._own, transposed._other = self._other, self._own
            self._transposed = Kept(transposed)
        return transposed

    def __getstate__(self) -> dict[str, Any]:
        return {"table": self.table, "rows_in": self.rows_in, "symmetric": self.symmetric}

    def __setstate__(self, state: dict[str, Any]) -> None:
        KernelMap.__init__(self, state["table"], state["rows_in"], symmetric=state["symmetric"])

    def __repr__(self) -> str:
        return (
            f"KernelMap(offsets={self.table.shape[0]}, rows_in={self.rows_in}, "
            f"rows_out={self.rows_out}, symmetric={self.symmetric}, device='{self.device}')"
        )

    def _with_table(self, table: Tensor) -> "KernelMap":
        if table is self.table:
            return self
        return KernelMap(table, self.rows_in, symmetric=self.symmetric)

    def _for_gradient(self, grad: Tensor) -> tuple["KernelMap", Tensor]:
        """The map that the backward pass runs on, and the output's gradient on its rows."""
        return self, grad

    def _may_keep(self, derived: Tensor) -> bool:
        """Tracing must not leave a fake tensor in a real map."""
        return type(derived) is type(self.table)

    def _plan(self) -> Tensor | None:
        """The order in which a GPU takes the rows, with their neighbours."""
        plan = kept_value(self._own.plan)
        if plan is None and self.table.is_cuda:
            build = _new_plan if is_eager(self.table) else _plan
            plan = build(self.table, self.rows_in)
            if self._may_keep(plan):
                self._own.plan = Kept(plan)
        return plan

    def _pairs(self) -> Tensor | None:
        """Each offset's list of pairs, for the weight gradient on a GPU."""
        pairs = kept_value(self._own.pairs)
        if pairs is None and self.table.is_cuda:
            build = _new_pairs if is_eager(self.table) else _pairs
            pairs = build(self.table, self.rows_in, self.symmetric)
            if self._may_keep(pairs):
                self._own.pairs = Kept(pairs)
        return pairs


def map_with_reverse(table: Tensor, reverse: Tensor) -> KernelMap:
    """A map whose transpose's table is known already."""
    kernel_map = KernelMap(table, reverse.shape[1])
    kernel_map._other.table = Kept(reverse)
    return kernel_map


def map_with_plan(table: Tensor, rows_in: int, symmetric: bool, plan: Tensor | None) -> KernelMap:
    """A map put together again from the arguments of a traced convolution."""
    kernel_map = KernelMap(table, rows_in, symmetric=symmetric)
    kernel_map._own.plan = None if plan is None else Kept(plan)
    return kernel_map


def _flatten(kernel_map: KernelMap) -> tuple[dict[str, Any], None]:
    names = ("table",) if kernel_map.symmetric else ("table", "_inputs")
    return {name: getattr(kernel_map, name) for name in names}, None


def _unflatten(leaves: Iterable[Any], context: None) -> KernelMap:
    # Leaves need not be tensors here, so nothing is checked.
    kernel_map = object.__new__(KernelMap)
    kernel_map._set(*leaves)
    return kernel_map


KernelMap.__module__ = "torch_pcops.sparse"
torch.serialization.add_safe_globals([KernelMap])
register_container(KernelMap, "torch_pcops.sparse.KernelMap", _flatten, _unflatten)
