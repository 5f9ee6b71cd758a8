"""One kind of call of a model, as CUDA graphs: its maps, its forward pass and its backward pass."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from torch_pcops._core.faults import raise_faults
from torch_pcops._core.torch_internals import copy_all
from torch_pcops.nn._graphed.nested import Leaf, dense_part, unflatten
from torch_pcops.nn._graphed.padding import PaddedInputs, fill_padded
from torch_pcops.nn._graphed.rehearsal import Rehearsal, live_part, naming_layers, refuse, run
from torch_pcops.nn._graphed.snapshot import Snapshot
from torch_pcops.sparse._tensor import SparseTensor, on_level


def _sources_of(results: Sequence[Tensor]) -> set[int]:
    """The ids of the leaves to which `results` pass a gradient."""
    nodes: list[Any] = [x.grad_fn for x in results]
    seen = set(nodes)
    while nodes:
        if (node := nodes.pop()) is not None:
            nodes += (earlier := {edge for edge, _ in node.next_functions} - seen)
            seen |= earlier
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


class Capture:
    """The graphs, and the memory that they read and write.

    Attributes:
        snapshot: the model as it was captured.
        replays: how often the forward pass has run.
    """

    def __init__(self, rehearsal: Rehearsal, capacities: Sequence[int]) -> None:
        model, self.device = rehearsal.model, rehearsal.device
        self.inputs = PaddedInputs(rehearsal.leaves, rehearsal.survey, capacities)
        # Leaves of their own keep the capture away from the parameters' hooks and streams.
        wanted = {name: x for name, x in model.named_parameters() if x.requires_grad}
        self._aliases = {name: x.detach().requires_grad_() for name, x in wanted.items()}
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.device)
        self._warm_up(rehearsal)
        self._axes = rehearsal.probe()
        with naming_layers(model):
            leaves = self._capture_maps()
            with self._capturing() as self._forward:
                self._form, results = run(model, rehearsal.form, leaves, self._aliases)
            self.cotangents = self._zero_cotangents(results)
            if self.cotangents:
                with self._capturing() as self._backward:
                    self._grads = self._differentiate(results, self.cotangents)
                grads = self._grads[len(leaves) :]
                self.parameters = [
                    x for x, g in zip(wanted.values(), grads, strict=True) if g is not None
                ]
        self._results = [x.detach() for x in results]
        self.snapshot, self.replays = Snapshot(model.modules()), 0
        self.waiting: Callable[[], Any] = lambda: None

    @property
    def in_use(self) -> bool:
        """Whether a backward pass that needs the latest activations may still come."""
        return self.waiting() is not None

    def start(self, leaves: Sequence[Leaf]) -> bool:
        """Copies the inputs in and launches their maps, if the inputs fit."""
        if not self.inputs.load(leaves):
            return False
        self.replays += 1
        if self.inputs.slots:
            self._maps.replay()
        return True

    def sizes(self) -> list[int]:
        """`inputs.sizes`, for which the host waits while the GPU still has maps to build."""
        if self.inputs.slots:
            self._counted.synchronize()
        raise_faults(self.device)
        return self._sizes.tolist()

    def finish(self, leaves: Sequence[Any], sizes: list[int]) -> Any:
        """The model's result."""
        self._forward.replay()
        if self.cotangents:
            dense = _Replay.apply(self, sizes, *map(dense_part, leaves), *self.parameters)
        else:
            dense = self.copy_results(sizes)
        made = {first._level: leaves[root]._level for root, first in self.inputs.firsts.items()}
        results = [
            on_level(self.inputs.unpadded(static._level, sizes, made), x)
            if isinstance(static, SparseTensor)
            else x
            for static, x in zip(self._results, dense, strict=True)
        ]
        return unflatten(self._form, results)

    def copy_results(self, sizes: Sequence[int]) -> tuple[Tensor, ...]:
        pairs = zip(self._results, self._axes, strict=True)
        return tuple(live_part(dense_part(x), axes, sizes).clone() for x, axes in pairs)

    def _zero_cotangents(self, results: Sequence[Leaf]) -> dict[int, Tensor]:
        dense = enumerate(map(dense_part, results))
        return {place: torch.zeros_like(x) for place, x in dense if x.requires_grad}

    def _differentiate(self, results: Sequence[Leaf], cotangents: dict[int, Tensor]) -> list[Any]:
        """A gradient or None for each input, and then for each parameter."""
        sources = [*self.inputs.dense, *self._aliases.values()]
        outputs = [dense_part(results[place]) for place in cotangents]
        with torch.autocast("cuda", enabled=False):
            # The activations are kept, so that the pass can be replayed more than once.
            grads = iter(
                torch.autograd.grad(
                    outputs,
                    [x for x in sources if x.requires_grad],
                    list(cotangents.values()),
                    retain_graph=True,
                    allow_unused=True,
                )
            )
        return [next(grads) if x.requires_grad else None for x in sources]

    def _warm_up(self, rehearsal: Rehearsal) -> None:
        model, grads = rehearsal.model, []
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), rehearsal.strictly():
            _, results = run(model, rehearsal.form, self.inputs.build(), self._aliases)
            known = {id(x) for x in (*self.inputs.dense, *self._aliases.values())}
            if not _sources_of([*map(dense_part, results)]) <= known:
                raise RuntimeError("a tensor that needs a gradient is neither input nor parameter")
            if cotangents := self._zero_cotangents(results):
                grads = self._differentiate(results, cotangents)[len(self.inputs.dense) :]
        self._stream.synchronize()
        # From zero cotangents, only 0 times infinity makes anything else.
        for name, grad in reversed(list(zip(self._aliases, grads, strict=False))):
            if grad is not None and self.inputs.slots and grad.isnan().any():
                layer = model.get_submodule(name.rpartition(".")[0])
                refuse(model, layer, "what follows it has no finite gradient at a padding row")

    def _capture_maps(self) -> list[Leaf]:
        """A map's kernels mostly wait for memory, so each level's run beside the others'."""
        self._sizes = torch.empty_like(self.inputs.sizes, device="cpu", pin_memory=True)
        if not self.inputs.slots:
            return self.inputs.build()
        self._counted, branches = torch.cuda.Event(external=True), []

        def aside() -> Any:
            branches.append(branch := torch.cuda.Stream(self.device))
            branch.wait_stream(self._stream)
            return torch.cuda.stream(branch)

        with self._capturing() as self._maps:
            leaves = self.inputs.build(aside)
            self._sizes.copy_(self.inputs.sizes, non_blocking=True)
            self._counted.record()
            for branch in branches:
                self._stream.wait_stream(branch)
        return leaves

    @contextlib.contextmanager
    def _capturing(self) -> Iterator[torch.cuda.CUDAGraph]:
        """Other threads, as a loader's or NCCL's, may go on using the GPU."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
            yield graph

    def gradients(self, sizes: Sequence[int], cotangents: Sequence[Tensor]) -> list[Tensor | None]:
        self.waiting = lambda: None
        for place, static in self.cotangents.items():
            fill_padded(static, cotangents[place], 0)
        self._backward.replay()
        roots, found = self.inputs.survey.roots, []
        for root, grad in zip(roots, self._grads, strict=False):
            axes = [] if root is None else [(0, self.inputs.slots[root])]
            found.append(None if grad is None else live_part(grad, axes, sizes).clone())
        return [*found, *copy_all([x for x in self._grads[len(roots) :] if x is not None])]


class _Replay(Function):
    """Results and gradients are copies, since the next replay overwrites the graphs' own."""

    @staticmethod
    def forward(ctx: Any, capture: Capture, sizes: list[int], *sources: Tensor) -> Any:
        results = capture.copy_results(sizes)
        ctx.mark_non_differentiable(
            *(x for i, x in enumerate(results) if i not in capture.cotangents)
        )
        ctx.save_for_backward(*capture.parameters)
        ctx.capture, ctx.sizes, ctx.replay = capture, sizes, capture.replays
        capture.waiting = weakref.ref(ctx)
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        ctx.saved_tensors  # noqa: B018  (raises if a parameter has been written to)
        if ctx.replay != ctx.capture.replays:
            raise RuntimeError(
                "graphed: a second backward pass through a call must come before the next call"
            )
        return None, None, *ctx.capture.gradients(ctx.sizes, cotangents)
