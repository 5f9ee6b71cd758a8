"""The Point Transformers of Pointcept and openpoints. Version 2 needs PyG before 2.8."""

import os
import re
from pathlib import Path

import pytest

from tests.support import run_python

pytestmark = [pytest.mark.slow, pytest.mark.cuda]
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("network", ["PointTransformer-Seg50", "PT-v2m1", "PT-v2m2", "openpoints"])
def test_the_loss_falls(checkout, network):
    # openpoints' checkout is its package, and so must be a folder of that name.
    folder = checkout("openpoints").parent if network == "openpoints" else checkout("pointcept")
    done = run_python(
        *("-m", "torch_pcops", "run", "--placeholder", "wandb"),
        *("-m", "tests.clients.point_transformers", network, "cuda"),
        PYTHONPATH=os.pathsep.join([str(ROOT), str(folder), os.environ.get("PYTHONPATH", "")]),
    )
    assert done.returncode == 0, done.stderr[-4000:]
    losses = [float(loss) for loss in re.findall(r"^loss (.*)", done.stdout, re.MULTILINE)]
    print(network, losses)
    assert max(losses[-3:]) < 0.75 * losses[0]
