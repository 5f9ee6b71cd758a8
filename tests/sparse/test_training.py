"""The sparse U-Net across processes, and its example."""

import copy
import datetime
import os
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.sparse.test_unet import cloud, network
from tests.support import run_python
from torch_pcops import nn
from torch_pcops.sparse import collate

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "train_sparse_unet.py")
SMALL = ["--width", "0.125", "--voxel-size", "0.15"]


@pytest.fixture(autouse=True)
def _loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")


def gradients(model, clouds, share):
    model.zero_grad()
    for x in clouds:
        (model(x).feats.square().sum() * share).backward()
    return torch.cat([p.grad.flatten() for p in model.parameters()])


def compare_with_one_process(rank, device, synced=False, graphed=False):
    torch.manual_seed(0)
    alone = network(device, torch.float64)
    model = copy.deepcopy(alone)
    if synced:
        model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)
    if graphed:
        model = nn.graphed(model, cloud(300, device, torch.float64))
    shared = DistributedDataParallel(model)
    for sizes in ((300, 200), (300, 0), (100, 900)):
        clouds = [cloud(points, device, torch.float64) for points in sizes]
        # Synchronised norms see both clouds as one batch.
        expected = gradients(alone, [collate(clouds)] if synced else clouds, 0.5)
        torch.testing.assert_close(gradients(shared, [clouds[rank]], 1), expected)


def run_rank(rank, store, device):
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    torch.set_num_threads(1)
    compare_with_one_process(rank, device)
    compare_with_one_process(rank, device, graphed=True)
    if device.type == "cuda":  # SyncBatchNorm refuses the CPU
        compare_with_one_process(rank, device, synced=True)
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_processes_match_one_also_when_one_has_no_voxels(device, tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store", device), 2)


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(*args):
        monkeypatch.setattr(sys, "argv", [EXAMPLE, *SMALL, *map(str, args)])
        runpy.run_path(EXAMPLE, run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def files(tmp_path):
    """A scan of two slabs, whose labels carry instance numbers and leave 100 points out."""
    points = np.random.default_rng(0).random((2000, 4), np.float32) * np.float32([6, 6, 0.1, 1])
    points[1000:, 2] += 3
    points.tofile(tmp_path / "scan.bin")
    np.repeat(np.uint32([0, 40, 7 << 16 | 70]), [100, 900, 1000]).tofile(tmp_path / "scan.label")
    return tmp_path / "scan.bin", tmp_path / "scan.label"


@pytest.mark.slow
def test_example_fits_a_scan(run_example, files):
    out = run_example("--scan", files[0], "--labels", files[1], "--steps", 80)
    assert "2 classes" in out
    assert float(re.search(r"accuracy ([\d.]+)% of 1900 labelled", out)[1]) > 95


@pytest.mark.parametrize(
    ("which", "size", "message"),
    [
        (0, 31_990, "scan.bin is empty, truncated"),
        (1, 0, "scan.label is empty, truncated"),
        (1, 4000, "has 2000 points, but .* has 1000 labels"),
        (0, None, "No such file"),
    ],
)
def test_example_explains_bad_files(run_example, capsys, files, which, size, message):
    if size is None:
        files[which].unlink()
    else:
        os.truncate(files[which], size)
    with pytest.raises(SystemExit):
        run_example("--scan", files[0], "--labels", files[1])
    assert re.search(message, capsys.readouterr().err)


def test_example_refuses_a_mask_as_a_scan(run_example, capsys, files):
    (np.arange(4000, dtype=np.int64) % 2).tofile(files[0])
    with pytest.raises(SystemExit):
        run_example("--scan", files[0], "--labels", files[1])
    assert "scan.bin is not a scan" in capsys.readouterr().err


@pytest.fixture
def complete_shapes(monkeypatch, capsys):
    def run(options):
        example = str(Path(EXAMPLE).with_name("complete_shapes.py"))
        monkeypatch.setattr(sys, "argv", [example, *options.split()])
        runpy.run_path(example, run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.slow
def test_the_decoder_starts_to_learn(complete_shapes):
    out = complete_shapes("--size 16 --steps 20 --batch-size 2 --cpu")
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", out)]
    assert losses[-1] < 0.8 * losses[0] and "completed" in out


@pytest.mark.slow
def test_example_runs_under_torchrun(device):
    processes, flags = (
        (2, ["--cpu"]) if device.type == "cpu" else (min(2, torch.cuda.device_count()), [])
    )
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = run_python(*launcher, EXAMPLE, *SMALL, *flags, "--steps", "2")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("accuracy") == 1
