"""The table of ops. A module in this folder lists its rows in CASES; tests/suite runs them all."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Case:
    name: str
    # The public call. It takes `inputs` by keyword, under the names that errors must use, and
    # returns a tensor or a tuple of tensors.
    function: Callable
    # inputs(n) gives a dict of CPU tensors and parameters, drawn from torch's global generator.
    # Sizes grow with n, from 3 (small enough for gradcheck) to about 40. Floating tensors are
    # float64, and hold values for which the op is smooth.
    inputs: Callable[[int], dict]
    # The same call in plain float64 PyTorch on the CPU, differentiable by autograd.
    reference: Callable
    # The inputs that have a gradient.
    differentiable: tuple[str, ...] = ()
    # The floating inputs that stay float32 beside half-precision features.
    coordinates: tuple[str, ...] = ()
    # The tensors that stay on the CPU whatever the device.
    on_host: tuple[str, ...] = ()
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
    # A bound on the terms behind one output or gradient element, which sets the tolerance.
    terms: int = 64
    double_backward: bool = False
    # False if an output's size depends on the data, so that the op synchronises.
    static_shape: bool = True


def all_cases():
    modules = [f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)]
    return [case for module in modules for case in importlib.import_module(module).CASES]
