"""Installs the old module names in each interpreter that `python -m torch_pcops run` leads to.

PyTorch is not imported here: a script may still want to set its environment variables.
"""

import importlib.machinery
import importlib.util
import json
import os
import sys
from pathlib import Path


def _execute(spec: importlib.machinery.ModuleSpec | None) -> None:
    if spec is not None and spec.loader is not None:
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start() -> None:
    here = Path(__file__).parent
    sys.path[:] = [folder for folder in sys.path if Path(folder) != here]
    if importlib.util.find_spec("torch_pcops") is None:  # run from a checkout
        sys.path.append(str(here.parents[3]))

    for file in ("upstreams", "finder"):
        name = f"torch_pcops.compat._hook.{file}"
        _execute(importlib.util.spec_from_file_location(name, here.with_name(f"{file}.py")))
    sys.modules[name].install(**json.loads(os.environ.get("PCOPS_COMPAT", "{}")))

    # This file hides the environment's own sitecustomize, which must still run.
    _execute(importlib.machinery.PathFinder.find_spec("sitecustomize"))


if __name__ == "sitecustomize":
    _start()
