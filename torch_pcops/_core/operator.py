"""Turns a function that allocates and fills into an operator that all of PyTorch understands.

    _fill_thing = raw("thing")

    @operator("thing(Tensor x, SymInt n) -> Tensor")
    def _thing(x, n):          # checks ranks, allocates, calls the raw op; also the fake kernel
        ...

    @_thing.gradient
    class ThingFunction(Function):   # forward calls _thing; backward calls other operators
        ...

An eager call skips the dispatcher, and the Function too when no gradient is needed. A traced call
records ``torch.ops.torch_pcops.thing``, whose autograd kernel is the same Function. Exported
programs store that name and schema, so both are frozen on release.
"""

import re
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import Function
from torch.compiler import is_compiling

from torch_pcops import _settings
from torch_pcops._core import library  # noqa: F401  (loads the raw operators)
from torch_pcops._core.torch_internals import (
    any_requires_grad,
    call_below_autograd,
    direct_apply,
    has_tangent,
    is_jit_tracing,
    is_observed,
    is_transformed,
    needs_dispatcher,
    tensor_address,
)

_FUNCTIONAL = torch.library.Library("torch_pcops", "DEF")
_RAW = torch.library.Library("torch_pcops_raw", "FRAGMENT")
_PLAIN = (Tensor, torch.nn.Parameter)
_TAGGED = re.compile(r"\[(\w+Error)\] (.*)")
_ERRORS = {
    error.__name__: error
    for error in (ValueError, TypeError, IndexError, RuntimeError, torch.OutOfMemoryError)
}

_FunctionType = TypeVar("_FunctionType", bound=type[Function])

# What stands in for an operator, by its name, during export to ONNX. torch_pcops._onnx fills it.
ONNX_FORMS: dict[str, Callable[..., Any]] = {}

_deferred_faults = 0


def fault_count() -> int:
    """How many faults GPUs have raised after their calls. A result that was cached before the
    latest may be the faulty one.
    """
    return _deferred_faults


def _fill_nothing(*args: Any) -> None:
    devices = {str(arg.device) for arg in args if isinstance(arg, Tensor)}
    if len(devices) > 1:
        raise ValueError(f"all tensors must be on one device, got {' and '.join(sorted(devices))}")


def raw(name: str) -> Callable[..., None]:
    """The native operator `name`, raising typed errors and doing nothing on fake tensors."""
    op = getattr(torch.ops.torch_pcops_raw, name).default
    _RAW.impl(name, _fill_nothing, "Meta")
    _RAW.impl(name, torch.library.fallthrough_kernel, "Autograd")
    address = tensor_address()
    direct = address and _settings.direct_call(name, _PLAIN, address)

    def fill(*args: Any) -> None:
        try:
            if is_compiling() or not direct or needs_dispatcher() or not direct(args):
                if is_jit_tracing() and torch.onnx.is_in_onnx_export():
                    # That exporter drops a call that only writes to its arguments.
                    raise NotImplementedError(
                        f"{name} fills a buffer, and cannot be exported to ONNX"
                    )
                op(*args)
        except RuntimeError as error:
            global _deferred_faults
            _settings.raise_interrupt()
            if tagged := _TAGGED.match(str(error)):
                _deferred_faults += "found on the GPU" in tagged[2]
                raise _ERRORS[tagged[1]](tagged[2]) from None
            raise

    return fill


def is_eager(*args: Any) -> bool:
    """Whether nothing traces or transforms a call on `args`, so that it may skip its operator."""
    return (
        not is_compiling()
        and type(args[0]) in _PLAIN
        and not is_transformed(args)
        and not is_observed()
    )


class Operator:
    """A functional operator. Its arguments are positional, and the first is a tensor."""

    def __init__(self, schema: str, compute: Callable[..., Any]) -> None:
        self.name = schema[: schema.index("(")]
        self.compute = compute
        _FUNCTIONAL.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        _FUNCTIONAL.impl(self.name, compute, "CompositeExplicitAutograd")
        _FUNCTIONAL.impl(self.name, self._autograd_kernel, "Autograd", with_keyset=True)
        self.op = getattr(torch.ops.torch_pcops, self.name).default
        self.gradient(self._without_derivative())
        self.fake(compute)

    def gradient(self, function: _FunctionType) -> _FunctionType:
        """Decorates the Function that differentiates this operator, with the same arguments."""
        self._function = function
        self._apply = direct_apply(function)
        return function

    def fake(self, shapes: Callable[..., Any]) -> Callable[..., Any]:
        """Decorates a fake kernel, for an operator whose `compute` reads tensor values."""
        torch.library.register_fake(self.op, shapes, lib=_FUNCTIONAL, allow_override=True)
        return shapes

    def __call__(self, *args: Any) -> Any:
        if is_compiling():
            return self.op(*args)
        if is_transformed(args):
            self._refuse_transform()
        if (type(args[0]) not in _PLAIN or is_observed()) and isinstance(args[0], Tensor):
            return self.op(*args)
        if is_grad_enabled() and any_requires_grad(*args):
            return self._apply(*args)
        return self.compute(*args)

    def _autograd_kernel(self, keys: Any, *args: Any) -> Any:
        if has_tangent(args):
            self._refuse_transform()
        if (
            type(args[0]) not in _PLAIN
            and self.name in ONNX_FORMS
            and torch.onnx.is_in_onnx_export()
        ):
            return ONNX_FORMS[self.name](*args)
        if is_grad_enabled() and any_requires_grad(*args):
            return self._function.apply(*args)
        return call_below_autograd(self.op, keys, args)

    def _refuse_transform(self) -> NoReturn:
        raise NotImplementedError(
            f"{self.name} does not support forward-mode derivatives or torch.func transforms "
            "such as vmap: use its batch dimension and torch.autograd"
        )

    def _without_derivative(self) -> type[Function]:
        """What an operator has until `gradient` is given: an error, never a silent zero."""

        class NotDifferentiable(Function):
            @staticmethod
            def forward(ctx: Any, *args: Any) -> Any:
                return self(*args)

            @staticmethod
            def backward(ctx: Any, *grads: Tensor) -> NoReturn:
                raise NotImplementedError(f"the derivative of {self.name} is not implemented")

        return NotDifferentiable


def operator(schema: str) -> Callable[[Callable[..., Any]], Operator]:
    """Decorates the function that computes the operator `schema`."""
    return lambda compute: Operator(schema, compute)
