"""Pointcept's networks on spconv. PCOPS_SCANS may name the folder of the real scans."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

from benchmarks import workloads
from tests.clients.driver import ROOT, drive, placeholders, script
from tests.support import run_python

pytestmark = pytest.mark.slow


@pytest.fixture
def rooms(device, tmp_path, monkeypatch):
    """A data set of copies of one room. Its classes are heights, and its colours show them."""
    scans = os.environ.get("PCOPS_SCANS")
    monkeypatch.setattr(workloads, "scan_folder", scans and Path(scans))
    coord = workloads.scan("scannet").numpy()
    coord = (coord - coord.min(0)) * 0.3  # as dense as a whole ScanNet scene
    if device.type == "cpu":
        coord = coord[np.abs(coord - np.median(coord, 0))[:, :2].max(1).argsort()[:2500]]
    segment = 2 + np.digitize(coord[:, 2], np.quantile(coord[:, 2], [1 / 3, 2 / 3]))
    instance = np.unique(np.c_[segment, coord[:, :2] // 1], axis=0, return_inverse=True)[1]
    colour = np.eye(3)[segment - 2] * 255
    arrays = {"coord": coord, "color": colour, "normal": colour / 255}
    for scene in ("train/a", "train/b", "train/c", "train/d", "val/e"):
        (tmp_path / scene).mkdir(parents=True)
        for name, array in (arrays | {"segment20": segment, "instance": instance}).items():
            np.save(tmp_path / scene / name, array)
    return tmp_path


def train(pointcept, device, config, rooms, *options):
    """Eight steps and an evaluation. Returns the log."""
    options = (
        *(f"data.{split}.data_root={rooms}" for split in ("train", "val", "test")),
        f"save_path={rooms / 'run'}",
        *("epoch=4", "eval_epoch=1", "batch_size=2", "num_worker=2", "seed=1"),
        "enable_wandb=False",
        *options,
    )
    config_file = pointcept / f"configs/scannet/{config}.py"
    argv = pointcept / "tools/train.py", "--config-file", config_file, "--options", *options
    log = drive(script, device, *argv, path=[pointcept], options=placeholders("open3d", "wandb"))
    losses = [float(loss) for loss in re.findall(r"Train: \[.*? loss: (\S+)", log)]
    print(config, losses, re.findall(r"Val result.*", log))
    assert len(losses) == 8 and losses[-1] < losses[0], log[-4000:]
    return log


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ("semseg-spunet-v1m1-0-base", []),
        ("semseg-pt-v3m1-0-base", ["model.backbone.enable_flash=False"]),
    ],
    ids=["spunet", "ptv3"],
)
def test_training_on_mixed_scenes(checkout, device, rooms, config, options):
    log = train(checkout("pointcept"), device, config, rooms, "mix_prob=1", *options)
    assert (
        len(re.findall(r"Val result: mIoU/mAcc/allAcc \d", log)) == 2
    )  # after the epoch, and last


def test_point_group_with_its_evaluation(checkout, device, rooms):
    log = train(checkout("pointcept"), device, "insseg-pointgroup-v1m1-0-spunet-base", rooms)
    assert re.search(r"Val result: mAP/AP50/AP25 \d", log), log[-4000:]


def test_networks_agree_with_the_real_spconv(checkout):
    """With its CUDA build, gradients too."""
    if not (real := os.environ.get("PCOPS_REAL_SPCONV")):
        pytest.skip("set PCOPS_REAL_SPCONV to a folder that spconv 2.3.8 is installed in")
    folders = checkout("pointcept"), checkout("openpcdet"), os.environ.get("PCOPS_SCANS")
    done = run_python(
        *("-m", "tests.clients.spconv_networks", *map(str, filter(None, folders))),
        PYTHONPATH=os.pathsep.join([str(ROOT), real, os.environ.get("PYTHONPATH", "")]),
    )
    print(done.stdout)
    assert done.returncode == 0 and done.stdout.count("differs by") == 3, done.stderr[-4000:]
