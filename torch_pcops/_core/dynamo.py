"""Lets code that ``torch.compile`` traces ask whether a cache is still good.

Dynamo guards on a tensor's shape but not on its version, and has no public way to add a guard. If
its private names are missing, no cache is trusted: compiled code is slower, and still right.
"""

import contextlib
from typing import Any

from torch import Tensor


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
        _answer(ctx, ctx.get_local("x").as_fake()._version)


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
