"""torch_cluster's own tests, and PyG's layers on top of it."""

import os
from pathlib import Path

import pytest

from tests.support import run_python

pytestmark = pytest.mark.slow

# Its tests take their helpers from the package, and also script each function.
OWN_TESTS = """
import os, runpy, sys, types
import pytest, torch, torch_pcops
torch_pcops.compat.install()
import torch_cluster
folder = sys.argv[1]
helpers = runpy.run_path(f"{folder}/torch_cluster/testing.py")
sys.modules["torch_cluster.testing"] = types.SimpleNamespace(**helpers)
torch.jit.script = lambda function: function
files = [f"{folder}/test/test_{name}.py" for name in ("fps", "grid", "knn", "nearest", "radius")]
sys.exit(pytest.main(["-q", "-c", os.devnull, "-p", "no:cacheprovider", *files]))
"""

# Each layer against the same network on edges that plain PyTorch finds.
PYG_LAYERS = """
import torch, torch_pcops
torch_pcops.compat.install()
from torch_geometric import nn, typing
assert typing.WITH_TORCH_CLUSTER and typing.WITH_TORCH_CLUSTER_BATCH_SIZE
torch.manual_seed(0)
pos, batch = torch.rand(90, 3, dtype=torch.float64), torch.arange(90) // 50
dist = torch.cdist(pos, pos).masked_fill(batch[:, None] != batch, torch.inf)
mlp = torch.nn.Linear(6, 4).double()
edges = torch.stack([dist.topk(5, largest=False)[1].flatten(), torch.arange(450) // 5])
dynamic, fixed = nn.DynamicEdgeConv(mlp, 5), nn.EdgeConv(mlp)
torch.testing.assert_close(dynamic(pos, batch), fixed(pos, edges))
idx = nn.fps(pos, batch, 0.2, random_start=False)
assert idx[[0, 1, 10]].tolist() == [0, dist[0, :50].argmax(), 50] and len(idx) == 18
assert nn.radius(pos, pos[idx], 0.3, batch, batch[idx]).equal((dist[idx] < 0.3).nonzero().T)
near, rows = dist[:, idx].topk(3, largest=False)
weight = 1 / near.square().clamp(min=1e-16)
expected = (pos[idx][rows] * weight[..., None]).sum(1) / weight.sum(1, keepdim=True)
torch.testing.assert_close(nn.knn_interpolate(pos[idx], pos[idx], pos, batch[idx], batch), expected)
cells = (pos * 2).long() @ torch.tensor([1, 2, 4]) + 8 * batch
assert nn.voxel_grid(pos, 0.5, batch, start=0).equal(cells)
"""


def test_its_own_tests_pass_but_for_torchscript(checkout):
    done = run_python("-c", OWN_TESTS, str(checkout("torch_cluster")))
    print(done.stdout[-200:])
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]


def test_pyg_layers(checkout):
    """The checkout is any folder that holds torch_geometric before 2.8, which moved to pyg-lib."""
    folders = [
        str(Path(__file__).parents[2]),
        str(checkout("pyg")),
        os.environ.get("PYTHONPATH", ""),
    ]
    done = run_python("-c", PYG_LAYERS, PYTHONPATH=os.pathsep.join(folders))
    assert done.returncode == 0, done.stderr[-4000:]
