"""Errors that a GPU finds after the call that caused them has returned."""

import atexit
import warnings

import torch

from torch_pcops._core.operator import raw

_raise_faults = raw("raise_faults")


def raise_faults(device: torch.device) -> None:
    """Raises what `device` has found so far. Call it after reading a result back."""
    if device.type == "cuda":
        _raise_faults(device.index, False)


def check_errors() -> None:
    """Waits for every GPU that has run an op, and raises the oldest fault of this thread's calls.

    Ops do not synchronise, so on CUDA an index or length out of range, a bad pair or a duplicate
    voxel is raised by a later op, and at the latest here, under the name of the op at fault.
    Each bad call is raised once, and the device stays usable. Faults of a backward pass, or of a
    thread that has ended, go to whichever thread comes next. CPU ops raise at once.

    Example:
        >>> check_errors()
    """
    _check_devices(False)


def _check_devices(of_any_thread: bool) -> None:
    if not torch.cuda.is_initialized():
        return
    for index in range(torch.cuda.device_count()):
        if torch.ops.torch_pcops_raw.device_used(index):
            torch.cuda.synchronize(index)
            _raise_faults(index, of_any_thread)


@atexit.register
def _warn_of_unraised_fault() -> None:
    try:
        _check_devices(True)
    except (IndexError, ValueError) as error:
        warnings.warn(f"torch_pcops: this error was never raised: {error}", stacklevel=1)
