import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import torch_pcops

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_pointnet2.py"
TORCHRUN = (
    "-m torch.distributed.run --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    " --local-addr 127.0.0.1"
)


def held_out_ious(launcher, options):
    """Runs the example, and returns what it reports for PointNet++ and for the baseline."""
    env = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    paths = [str(Path(torch_pcops.__file__).parents[1]), env.get("PYTHONPATH")]
    env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    command = [sys.executable, *launcher.split(), EXAMPLE, *options.split()]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return [float(iou) for iou in re.findall(r"held-out mean IoU (\S+)", done.stdout)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher", ["", f"{TORCHRUN} --nproc-per-node 2"], ids=["alone", "torchrun"]
)
def test_runs_on_the_cpu(launcher):
    ious = held_out_ious(launcher, "--device cpu --steps 3 --batch-size 2 --held-out 3")
    assert len(ious) == 2 and all(0 <= iou <= 1 for iou in ious)


@pytest.mark.slow
@pytest.mark.cuda
def test_learns_what_a_per_point_mlp_cannot():
    pointnet2, mlp = held_out_ious("", "--device cuda")
    assert pointnet2 >= 0.8 and mlp < 0.2


@pytest.mark.slow
@pytest.mark.cuda
def test_runs_under_torchrun_on_the_gpu():
    ious = held_out_ious(TORCHRUN, "--device cuda --steps 3 --batch-size 2 --held-out 3")
    assert len(ious) == 2 and all(0 <= iou <= 1 for iou in ious)
