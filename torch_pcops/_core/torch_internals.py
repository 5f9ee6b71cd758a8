"""Every private name of PyTorch that the package uses, each with a public route beside it.

The private names save microseconds in each call. A PyTorch that lacks one still works: the public
route gives the same results. ``PCOPS_PUBLIC_TORCH=1`` takes all those routes, to test them.
"""

import contextlib
import ctypes
import functools
import importlib
import operator
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad
from torch.nn import Module

_PUBLIC_ONLY = os.environ.get("PCOPS_PUBLIC_TORCH") == "1"
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


def _find(owner: Any, path: str, public: Any = None) -> Any:
    """The attribute at the dotted `path` of `owner`, or else `public`."""
    found = functools.reduce(lambda at, name: getattr(at, name, None), path.split("."), owner)
    return public if found is None or _PUBLIC_ONLY else found


def _tensors(args: Iterable[Any]) -> list[Tensor]:
    return [arg for arg in args if isinstance(arg, Tensor)]


any_requires_grad: Callable[..., bool] = _find(
    torch, "_C._any_requires_grad", lambda *args: any(x.requires_grad for x in _tensors(args))
)
is_deterministic: Callable[[], bool] = _find(
    torch, "_C._get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)
# Call it as fp32_precision("cuda", "matmul"). The public attribute takes as long as a whole op.
fp32_precision: Callable[[str, str], str] = _find(
    torch, "_C._get_fp32_precision_getter", lambda *_: torch.backends.cuda.matmul.fp32_precision
)

_transforms_active = _find(torch, "_C._are_functorch_transforms_active")
_sees_transforms = _transforms_active and _find(forward_ad, "_current_level") is not None
_dispatch_modes = _find(torch, "_C._len_torch_dispatch_stack")
_function_modes = _find(torch, "_C._is_torch_function_mode_enabled")
is_jit_tracing: Callable[[], bool] = _find(torch, "_C._is_tracing", torch.jit.is_tracing)
_is_profiling = _find(torch, "_C._autograd._profiler_enabled", lambda: True)
_below_autograd = _find(torch, "_C._AutoDispatchBelowAutograd")
_has_versions = _find(Tensor, "_version") is not None
_global_hooks = [_find(torch.nn.modules.module, f"_global{name}") for name in _HOOKS]
_TABLES = *_HOOKS, "_parameters", "_buffers"
_has_hooks = None not in [*_global_hooks, *(_find(Module(), name) for name in _TABLES)]


def is_observed() -> bool:
    """Whether a mode, as make_fx's, or the TorchScript tracer may be recording operators."""
    if _dispatch_modes is None or _function_modes is None:
        return True
    return _dispatch_modes() > 0 or _function_modes() or is_jit_tracing()


def has_tangent(args: Sequence[Any]) -> bool:
    """Whether forward-mode differentiation applies to a call on `args`."""
    if _sees_transforms:
        return forward_ad._current_level >= 0
    return any(forward_ad.unpack_dual(x).tangent is not None for x in _tensors(args))


def is_transformed(args: Sequence[Any]) -> bool:
    """Whether forward mode or a torch.func transform applies to a call on `args`."""
    if _sees_transforms:
        return forward_ad._current_level >= 0 or _transforms_active()
    return any(torch.func.debug_unwrap(x) is not x for x in _tensors(args)) or has_tangent(args)


def direct_apply(function: type[Function]) -> Callable[..., Any]:
    """`function.apply`, without the microseconds that it spends preparing for transforms."""
    return _find(super(Function, function), "apply", function.apply)


@functools.cache
def tensor_address() -> Any:
    """The descriptor of a tensor's TensorImpl, or None unless the binding can take that alone."""
    address = _find(Tensor, "_cdata")
    if address is None or needs_dispatcher():
        return None
    probe = torch.empty(0, device="cpu")
    return address if probe._cdata == torch.ops.torch_pcops_raw.first_word(probe) else None


def needs_dispatcher() -> bool:
    """Whether a raw operator's call must be seen, by a tracer, a transform or the profiler."""
    return is_observed() or not _sees_transforms or _transforms_active() or _is_profiling()


def call_below_autograd(overload: Any, keys: Any, args: Sequence[Any]) -> Any:
    """Continues a call from its autograd kernel, to which the dispatcher gave `keys`."""
    if _below_autograd is None:
        return overload.redispatch(keys.remove(keys.highestPriorityTypeId()), *args)
    with _below_autograd():
        return overload(*args)


def _hash_of_values(x: Tensor) -> int:
    # Under a torch.func transform every result is wrapped, and a wrapper has no storage.
    values = torch.func.debug_unwrap(torch.func.debug_unwrap(x).contiguous().cpu())
    return hash(ctypes.string_at(values.data_ptr(), values.nbytes))


def version(x: Any) -> int:
    """A number that changes when `x` is written to. It is always 0 for an inference tensor.

    Without version counters it is a hash of the values, which synchronises.
    """
    if not _has_versions:
        return _hash_of_values(x) if type(x) is Tensor and not x.is_meta else 0
    return x._version if isinstance(x, Tensor) and not x.is_inference() else 0


def is_watched(layer: Module) -> bool:
    """Whether hooks may rely on the layer being called, and on its doing only its own work."""
    return not _has_hooks or bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or any(_global_hooks)
        or "forward" in vars(layer)
    )


def members(layer: Module) -> dict[str, Any]:
    """The attributes, parameters and buffers of a layer that `is_watched` has cleared.

    One such call is quicker than three of ``Module.__getattr__``.
    """
    return {**layer._parameters, **layer._buffers, **vars(layer)}


def copy_all(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """A copy of each floating tensor, in few launches."""
    multiply = _find(torch, "_foreach_mul", lambda each, one: [x * one for x in each])
    return multiply(tensors, 1) if tensors else ()


def register_container(
    cls: type,
    name: str,
    flatten: Callable[[Any], tuple[dict[str, Any], Any]],
    unflatten: Callable[[Iterable[Any], Any], Any],
) -> None:
    """Lets `cls` be an input or output of an exported program, which stores it under `name`.

    `flatten` gives an object's parts, under the attributes that read them, and a context. PyTorch
    has no public way to register these; without its pytree module, only that export is lost.
    """
    try:
        pytree = importlib.import_module("torch.utils._pytree")
    except ImportError:
        return

    def parts(value: Any) -> tuple[list[Any], Any]:
        named, context = flatten(value)
        return list(named.values()), context

    def keyed_parts(value: Any) -> tuple[list[tuple[Any, Any]], Any]:
        named, context = flatten(value)
        return [(pytree.GetAttrKey(key), part) for key, part in named.items()], context

    pytree.register_pytree_node(
        cls, parts, unflatten, serialized_type_name=name, flatten_with_keys_fn=keyed_parts
    )


# Dynamo guards on a tensor's shape but not on its version, and has no public way to add a guard. If
# the names that add one are missing, no cache is trusted: compiled code is slower, and still right.
def _answer(ctx: Any, value: Any) -> None:
    from torch._dynamo.variables import ConstantVariable

    frame = ctx._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    frame.symbolic_locals["answer"] = ConstantVariable.create(value)


def _guard_on_current(ctx: Any) -> None:
    with contextlib.suppress(ImportError, AttributeError):
        from torch._dynamo.guards import GuardBuilder, install_guard
        from torch._dynamo.source import AttrSource
        from torch._dynamo.variables.base import AttributeMutationNew

        entry = ctx.get_local("entry")._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
        if isinstance(entry.mutation_type, AttributeMutationNew):
            _answer(ctx, True)
        elif entry.source is not None:
            install_guard(AttrSource(entry.source, "current").make_guard(GuardBuilder.EQUALS_MATCH))
            _answer(ctx, entry.value.current)


def _count_writes(ctx: Any) -> None:
    with contextlib.suppress(ImportError, AttributeError):
        fake = ctx.get_local("x").as_fake()
        # PyTorch 2.10 records `x[i] = number` without running it, so the version misses it.
        assignments = ctx.graph().find_nodes(op="call_function", target=operator.setitem)
        targets = _tensors(node.args[0].meta.get("example_value") for node in assignments)
        storage = fake.untyped_storage()
        _answer(ctx, fake._version + sum(x.untyped_storage() is storage for x in targets))


def traced_is_current(entry: Any) -> bool:
    """True if this trace made `entry`. Otherwise its property `current`, checked at every call."""
    from torch._dynamo.comptime import comptime

    answer = False
    comptime(_guard_on_current)
    return answer


def traced_writes(x: Tensor) -> int:
    """How often this trace has written to `x` so far."""
    from torch._dynamo.comptime import comptime

    answer = 0
    comptime(_count_writes)
    return answer
