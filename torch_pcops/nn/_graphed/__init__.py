"""A model that replays CUDA graphs on new clouds: which call gets which capture, and when."""

import contextlib
import math
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from torch_pcops._core.arguments import number
from torch_pcops._core.operator import is_eager
from torch_pcops._core.torch_internals import fp32_precision, is_deterministic
from torch_pcops.nn._graphed.capture import Capture
from torch_pcops.nn._graphed.nested import Leaf, dense_part, flatten, require_tensors
from torch_pcops.nn._graphed.padding import Name, roots_of
from torch_pcops.nn._graphed.rehearsal import Rehearsal
from torch_pcops.sparse._tensor import SparseTensor

_MOST_CAPTURES = 4
_MOST_COUNTED = 256  # kinds of call that have no capture
_REPLAYS_THAT_PAY = 32  # for a capture's cost


def _signature(leaf: Leaf) -> Hashable:
    x = dense_part(leaf)
    sizes = (x.shape[1:], leaf.stride, leaf.shape) if isinstance(leaf, SparseTensor) else x.shape
    return sizes, x.dtype, x.device, x.requires_grad


def _modes() -> Hashable:
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        is_deterministic(),
        fp32_precision("cuda", "matmul"),
        torch.backends.cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
    )


@contextlib.contextmanager
def _for_capture(device: torch.device) -> Iterator[None]:
    """A capture outlives inference mode, and autocast's cache of narrowed weights."""
    grad, narrows = torch.is_grad_enabled(), torch.is_autocast_enabled("cuda")
    with (
        torch.cuda.device(device),
        torch.inference_mode(False),
        torch.set_grad_enabled(grad),
        torch.autocast("cuda", enabled=narrows, cache_enabled=False),
    ):
        yield


class Graphed(Module):
    """What :func:`graphed` returns. `module` is the model."""

    def __init__(self, module: Module, headroom: float) -> None:
        super().__init__()
        self.module, self.headroom, self.training = module, headroom, module.training
        self._capacities: dict[Name, int] = {}
        self._captures: dict[Hashable, Capture] = {}  # the most recently used one last
        self._sightings: Counter[Hashable] = Counter()
        self._patience = 1  # the sightings that earn a capture

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        form, leaves = flatten((args, kwargs))
        if not self._may_replay(leaves):
            return self.module(*args, **kwargs)
        key = form, *map(_signature, leaves), *roots_of(leaves), self.module.training, _modes()
        if key in self._captures and self._captures[key].in_use:
            return self.module(*args, **kwargs)
        with torch.cuda.device(leaves[0].device):
            sizes = self._start(key, leaves)
            if sizes is None and self._capture(key, form, leaves):
                sizes = self._start(key, leaves)
            if sizes is not None:
                return self._captures[key].finish(leaves, sizes)
        return self.module(*args, **kwargs)

    def extra_repr(self) -> str:
        return f"headroom={self.headroom}"

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_captures": {}, "_sightings": Counter()}

    def _may_replay(self, leaves: list[Any]) -> bool:
        tensors = [dense_part(leaf) for leaf in leaves if isinstance(leaf, Leaf)]
        on_gpu = any(x.is_cuda for x in tensors or self.module.parameters())
        if not (on_gpu and leaves):
            return False
        require_tensors("the model's arguments", leaves)
        if len(devices := {x.device for x in tensors}) > 1:
            raise ValueError(
                f"graphed: all inputs must be on one GPU, got {sorted(map(str, devices))}"
            )
        empty = any(x.numel() == 0 for x in tensors)
        return not empty and is_eager(*tensors) and not torch.cuda.is_current_stream_capturing()

    def _start(self, key: Hashable, leaves: list[Leaf]) -> list[int] | None:
        """Launches the maps, and gives the levels' sizes if the rest of the capture may follow."""
        if (capture := self._captures.pop(key, None)) is None:
            return None
        self._captures[key] = capture
        if not (capture.start(leaves) and capture.snapshot.holds()):
            return None
        sizes = capture.sizes()
        return sizes if capture.inputs.fits(leaves, sizes) else None

    def _capture(self, key: Hashable, form: Hashable, leaves: list[Leaf]) -> bool:
        """Captures this kind of call, unless captures have not been paying for themselves."""
        if len(self._sightings) > _MOST_COUNTED:
            self._sightings.clear()
        self._sightings[key] += 1
        if self._sightings[key] < self._patience:
            return False
        with _for_capture(leaves[0].device):
            rehearsal = Rehearsal(self.module, form, leaves)
            if not rehearsal.conclusive:
                return False
            grew = self._make_room(rehearsal)
            if key in self._captures or len(self._captures) == _MOST_CAPTURES:
                dropped = key if key in self._captures else next(iter(self._captures))
                paid = self._captures.pop(dropped).replays >= _REPLAYS_THAT_PAY
                self._patience = 1 if paid else self._patience * (1 if grew else 2)
            del self._sightings[key]
            capacities = [self._capacities[name] for name in rehearsal.survey.names]
            self._captures[key] = Capture(rehearsal, capacities)
        return True

    def _make_room(self, rehearsal: Rehearsal) -> bool:
        """If a level has no room for this cloud, gives all of them headroom, and says so."""
        known, needed = (
            self._capacities,
            dict(zip(rehearsal.survey.names, rehearsal.survey.rows, strict=True)),
        )
        if all(rows <= known.get(name, -1) for name, rows in needed.items()):
            return False
        for name, rows in needed.items():
            known[name] = max(known.get(name, 1), math.ceil(rows * self.headroom))
        return True

    def _try_example(self, example: tuple[Any, ...]) -> None:
        form, leaves = flatten((example, {}))
        if self._may_replay(leaves):
            with _for_capture(leaves[0].device):
                rehearsal = Rehearsal(self.module, form, leaves)
                rehearsal.warm_up()
                rehearsal.probe()
            self._make_room(rehearsal)


def graphed(model: Module, example: Any, *, headroom: float = 1.25) -> Module:
    """A module that is called like `model`, and replays it from CUDA graphs on any cloud.

    Sparse tensors are padded to a capacity at each level, and their maps are built in the graph. A
    cloud that exceeds one is captured again, with more room. Dense tensors get a capture for each
    shape. Results, gradients and running statistics are the eager ones, up to the order of sums.

    The first call in each mode captures: training or not, with gradients or not, under autocast or
    not. The model's Python code and hooks do not run in a replay. On the CPU the model is simply
    called.

    Args:
        model: it becomes the result's `module`, and shares its parameters and buffers.
        example: an input, or a tuple of positional arguments. The model is tried on it, which
            leaves no trace, and its levels set the first capacities.
        headroom: capacities are this many times the sizes of the cloud that sets them.

    Raises:
        RuntimeError: naming a layer that waits for the GPU, assigns to its own attributes, or
            reduces over voxels without being one of ours.

    Example:
        >>> x = SparseTensor(torch.ones(2, 4), torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]]))
        >>> graphed(torch_pcops.nn.SparseConv3d(4, 8), x)(x)
        SparseTensor(voxels=2, channels=8, stride=(1, 1, 1), dtype=torch.float32, device='cpu')
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if isinstance(model, DistributedDataParallel):
        raise TypeError("model must not be a DistributedDataParallel: wrap the graphed model in it")
    if not 1 <= number("headroom", headroom) < math.inf:
        raise ValueError(f"headroom must be finite and at least 1, got {headroom}")
    wrapper = Graphed(model, float(headroom))
    wrapper._try_example(example if type(example) is tuple else (example,))  # noqa: SLF001
    return wrapper
