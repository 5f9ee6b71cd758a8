"""Runs a model before its capture, to refuse by name any layer that a graph would get wrong."""

import contextlib
import itertools
import math
import threading
import traceback
import warnings
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module, SyncBatchNorm

from torch_pcops._core.faults import check_errors
from torch_pcops.nn._graphed.nested import Leaf, dense_part, flatten, require_tensors, unflatten
from torch_pcops.nn._graphed.padding import PaddedInputs, Survey, fresh_copies
from torch_pcops.nn._graphed.snapshot import Snapshot
from torch_pcops.nn._sparse_norm import SparseBatchNorm
from torch_pcops.sparse._tensor import SparseTensor

# The axes of a tensor that have a row for each voxel, and the slots of those voxels' levels.
RowAxes = list[tuple[int, int]]

_SEES_PADDING = (
    "its result depends on the rows that pad a sparse tensor, or on their number. "
    "Only the layers of torch_pcops.nn may reduce over voxels"
)


def refuse(model: Module, layer: Module, why: object) -> NoReturn:
    name = next(name for name, each in model.named_modules() if each is layer)
    what = f"the layer {name!r}" if name else "the model"
    raise RuntimeError(f"graphed: {what} ({type(layer).__name__}) cannot be captured: {why}")


@contextlib.contextmanager
def naming_layers(model: Module) -> Iterator[None]:
    """Lays an error at the door of the innermost layer that was running."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, IndexError) as error:
        layers, first = {id(layer): layer for layer in model.modules()}, error
        while isinstance(first.__context__, RuntimeError) and not first.__suppress_context__:
            first = first.__context__  # a failed capture fails again as it ends
        owners = [
            id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(first.__traceback__)
        ]
        refuse(model, [model, *(layers[i] for i in owners if i in layers)][-1], first)


@contextlib.contextmanager
def refusing_waits(device: torch.device) -> Iterator[None]:
    """A wait during a capture would leave PyTorch's allocator and generator in disorder."""
    thread = threading.get_ident()

    def refuse_wait(*_: Any, **__: Any) -> None:
        if threading.get_ident() == thread:
            raise RuntimeError(
                "it waits for the GPU, as when it reads a value, makes a size that depends on one, "
                "or copies from the host"
            )

    with warnings.catch_warnings(), contextlib.ExitStack() as undo:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "called a synchronizing")
        warnings.showwarning = refuse_wait
        if device.type == "cuda":
            undo.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("warn")
        yield


@contextlib.contextmanager
def leaving_no_trace(model: Module, device: torch.device) -> Iterator[None]:
    """Puts the running statistics and the random state back."""
    # Writing to `.data` leaves the version alone, which a pending backward pass may check.
    buffers = [(buffer.data, buffer.clone()) for buffer in model.buffers()]
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        for buffer, before in buffers:
            buffer.copy_(before)


def run(
    model: Module, form: Hashable, leaves: Sequence[Leaf], parameters: dict[str, Tensor]
) -> tuple[Hashable, list[Leaf]]:
    """The form and the tensors of the model's result, with `parameters` in place of its own."""
    result = torch.func.functional_call(model, parameters, *unflatten(form, leaves))
    result_form, results = flatten(result)
    require_tensors("the model's results", results)
    return result_form, results


def live_part(x: Tensor, axes: RowAxes, sizes: Sequence[int]) -> Tensor:
    for axis, slot in axes:
        x = x.narrow(axis, 0, sizes[slot])
    return x


def _magnitude(x: Tensor) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    return torch.linalg.vector_norm(x.to(wide).nan_to_num(math.nan, 0, 0))


def _tensors_in(value: Any) -> list[Tensor]:
    return [dense_part(leaf) for leaf in flatten(value)[1] if isinstance(leaf, Leaf)]


class Rehearsal:
    """An eager run on copies of the inputs, which leaves the model as it was.

    Attributes:
        survey: the levels and maps that the model makes.
        conclusive: whether the results were free of NaN, which would hide what `probe` looks for.
    """

    def __init__(self, model: Module, form: Hashable, leaves: Sequence[Leaf]) -> None:
        self.model, self.form, self.leaves = model, form, leaves
        self.device = dense_part(leaves[0]).device
        for layer in model.modules():
            if isinstance(layer, SyncBatchNorm) and layer.training:
                refuse(model, layer, "it waits for other processes, which may not be capturing")
        copies = fresh_copies(leaves)
        self._seen: list[Any] = []
        self._sparse = any(isinstance(leaf, SparseTensor) for leaf in leaves)
        with self._watching(self._record):
            before = self._random_state()
            self._result_form, results = run(model, form, copies, {})
            self._random = before != self._random_state()
        check_errors()
        self._shapes = [dense_part(x).shape for x in results]
        self.conclusive = not any(dense_part(x).isnan().any() for x in results)
        self.survey = Survey(copies)

    def warm_up(self) -> None:
        """Makes the checks of a capture's first run, in so far as they need no gradient."""
        inputs = self._generously_padded()
        with torch.no_grad(), self.strictly():
            run(self.model, self.form, inputs.build(), {})

    @contextlib.contextmanager
    def strictly(self) -> Iterator[None]:
        """For a run that leaves no trace, and may neither wait nor assign to a layer."""
        snapshots = {layer: Snapshot([layer]) for layer in self.model.modules()}
        with leaving_no_trace(self.model, self.device), naming_layers(self.model):
            with refusing_waits(self.device):
                yield
            check_errors()
        for layer, snapshot in snapshots.items():
            if not snapshot.holds():
                refuse(self.model, layer, "it assigns to its attributes, which a graph would not")

    def probe(self) -> list[RowAxes]:
        """Finds the row axes of each result.

        The levels are padded to over twice their size, and every layer's padding is filled with
        NaN. A reduction over rows then shows as a NaN, and a use of their number as a magnitude.
        """
        if not self._sparse:
            return [[] for _ in self._shapes]
        inputs, expected = self._generously_padded(), iter(self._seen)
        slots = {room: slot for slot, room in enumerate(inputs.capacities)}

        def row_axes(x: Tensor, shape: torch.Size) -> RowAxes | None:
            pairs = enumerate(zip(x.shape, shape, strict=False))
            axes = [(axis, slots.get(size, -1)) for axis, (size, eager) in pairs if size != eager]
            return (
                axes
                if live_part(x, [a for a in axes if a[1] >= 0], self.survey.rows).shape == shape
                else None
            )

        def compare(layer: Module, _: Any, result: Any) -> Any:
            for x in _tensors_in(result):
                known, shape, eager = next(expected, (None, x.shape, 0))
                axes = row_axes(x, shape)
                padded = eager if axes is None else _magnitude(live_part(x, axes, self.survey.rows))
                # Random numbers fall on other rows of a padded tensor.
                differs = not self._random and abs(padded - eager) > 0.1 * eager + 1e-6
                if known is not layer or differs or math.isnan(padded) > math.isnan(eager):
                    refuse(self.model, layer, _SEES_PADDING)
            return _poisoned(result)

        with self._watching(compare):
            result_form, results = run(self.model, self.form, [*map(_poisoned, inputs.build())], {})
        found = [
            row_axes(dense_part(x), shape) for x, shape in zip(results, self._shapes, strict=False)
        ]
        if result_form != self._result_form or None in found:
            refuse(self.model, self.model, "its result's form depends on the number of voxels")
        return [axes or [] for axes in found]

    def _generously_padded(self) -> PaddedInputs:
        """No two capacities are equal, so that a tensor's size tells its level."""
        capacities: list[int] = []
        for rows in self.survey.rows:
            capacities.append(next(n for n in itertools.count(2 * rows + 1) if n not in capacities))
        return PaddedInputs(self.leaves, self.survey, capacities)

    def _random_state(self) -> list[int]:
        cuda = self.device.type == "cuda"
        return (torch.cuda.get_rng_state(self.device) if cuda else torch.get_rng_state()).tolist()

    def _record(self, layer: Module, _: Any, result: Any) -> None:
        self._seen += [(layer, x.shape, _magnitude(x)) for x in _tensors_in(result)]

    @contextlib.contextmanager
    def _watching(self, hook: Any) -> Iterator[None]:
        layers = list(self.model.modules()) if self._sparse else []
        # A hook would make this norm take PyTorch's kernels, which know no padding.
        inner = {layer.norm for layer in layers if isinstance(layer, SparseBatchNorm)}
        with (
            torch.no_grad(),
            leaving_no_trace(self.model, self.device),
            contextlib.ExitStack() as hooks,
        ):
            for layer in layers:
                if layer not in inner:
                    hooks.enter_context(layer.register_forward_hook(hook))
            yield


def _poisoned(x: Any) -> Any:
    if isinstance(x, SparseTensor) and x._level.live is not None and x.feats.is_floating_point():
        return x.with_feats(x.feats.masked_fill(x._level.padding(), math.nan))
    return x
