"""Runs a function that drives a client, in a process of its own with the drop-ins on."""

import importlib
import os
import runpy
import sys
import types
from pathlib import Path

import torch

from tests.support import run_python

ROOT = Path(__file__).parents[2]
RETURNED = "the driver returned"  # a client that exits early also gives status 0


def drive(function, device, *args, path=(), options=(), **environment):
    """Calls `function(device, *args)`, seeded and with strings for arguments; returns its output.

    The folders of `path` are importable, and `options` go to `python -m torch_pcops run`.
    """
    call = function.__module__, function.__name__, device, *args
    folders = os.pathsep.join(map(str, [ROOT, *path, os.environ.get("PYTHONPATH", "")]))
    command = "-m", "torch_pcops", "run", *options, "-m", __name__, *map(str, call)
    done = run_python(*command, PYTHONPATH=folders, **environment)
    print(output := done.stdout + done.stderr)
    assert done.returncode == 0 and RETURNED in done.stdout, output[-4000:]
    return output


def script(device, *argv):
    """For `drive`: a client's own program."""
    sys.argv = list(argv)
    runpy.run_path(argv[0], run_name="__main__")


def placeholders(*names):
    return [word for name in names for word in ("--placeholder", name)]


def bare_packages(root, *names):
    """Leaves out their __init__.py, which import every other model and what those depend on."""
    for name in names:
        sys.modules[name] = package = types.ModuleType(name)
        package.__path__ = [str(Path(root, *name.split(".")))]


def move_cuda_calls_to_the_cpu():
    """Most clients name their device. This is the edit that would run them without a GPU."""
    torch.Tensor.cuda = torch.UntypedStorage.cuda = lambda self, *args, **kwargs: self
    for name in "FloatTensor", "IntTensor", "LongTensor":
        setattr(torch.cuda, name, getattr(torch, name))
    histc = torch.histc  # only CUDA's takes integers
    torch.histc = lambda x, **bins: histc(x.double(), **bins).to(x.dtype)
    torch.cuda.current_device = lambda: torch.empty(0).get_device()


def assert_learns(model, loss_of_step, steps=5, rate=1e-3):
    optimizer, losses = torch.optim.Adam(model.parameters(), rate), []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := loss_of_step()).backward()
        optimizer.step()
        losses.append(loss.item())
    print(type(model).__name__, "losses:", *(f"{loss:.3g}" for loss in losses))
    assert losses[-1] < 0.9 * losses[0]


if __name__ == "__main__":
    module, name, device, *args = sys.argv[1:]
    if device == "cpu":
        move_cuda_calls_to_the_cpu()
    torch.manual_seed(0)
    getattr(importlib.import_module(module), name)(device, *args)
    print(RETURNED)
