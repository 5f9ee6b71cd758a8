"""PyTorch Geometric switches to torch_scatter once that imports. Its layers keep their results."""

import importlib.util

import pytest
import torch

from tests.support import run_python

DRIVER = """
import sys
import torch

path, device, served = sys.argv[1:]
if served:
    import torch_pcops.compat.torch_scatter as ours
sys.modules["torch_scatter"] = ours if served else None
import torch_geometric
from torch_geometric import nn, utils
assert torch_geometric.typing.WITH_TORCH_SCATTER == bool(served)

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
x, pos = torch.randn(60, 8).to(device).requires_grad_(), torch.randn(60, 3).to(device)
pairs = torch.randperm(55 * 55)[:300].sort().values.to(device)
edges = torch.stack([pairs % 55, pairs // 55])
ptr = torch.tensor([0, 20, 20, 45, 60], device=device)
batch = torch.arange(4, device=device).repeat_interleave(ptr.diff())
linear, results = torch.nn.Linear, {}

def record(name, layer, *args, **options):
    out = (layer.to(device) if isinstance(layer, torch.nn.Module) else layer)(*args, **options)
    results[name] = out.detach(), torch.autograd.grad(out.sin().sum(), x)[0]

convolutions = [nn.GCNConv(8, 4), nn.GATConv(8, 4, heads=2), nn.TransformerConv(8, 4)]
convolutions += [nn.EdgeConv(linear(16, 4)), nn.GENConv(8, 4)]
for layer in convolutions:
    record(type(layer).__name__, layer, x, edges)
record("PointNetConv", nn.PointNetConv(linear(11, 4)), x, pos, edges)
record("PointTransformerConv", nn.PointTransformerConv(8, 4), x, pos, edges)
record("GraphNorm", nn.GraphNorm(8), x, batch)
record("global_max_pool", nn.global_max_pool, x, batch)
for reduce in ("sum", "mean", "min", "max", "mul", "std", "softmax"):
    record(f"SAGEConv {reduce}", nn.SAGEConv(8, 4, aggr=reduce), x, edges)
for reduce in ("sum", "mean", "min", "max"):
    record(f"segment {reduce}", utils.segment, x, ptr, reduce)
    aggregation = nn.resolver.aggregation_resolver(reduce)
    record(f"batched {reduce}", aggregation, torch.stack([x, 2 * x]), batch, ptr, dim=1)
record("softmax", utils.softmax, x, ptr=ptr)
# No group is empty: PyG's own two routes mark such a group differently.
results["argmax"] = utils._scatter.scatter_argmax(x[:, 0].detach(), (batch - (batch > 1).long()))
torch.save(results, path)
"""


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("torch_geometric"), reason="needs torch_geometric")
def test_layers_keep_their_results(device, tmp_path):
    results = []
    for served in ("", "yes"):
        finished = run_python("-c", DRIVER, tmp_path / "results.pt", str(device), served)
        assert finished.returncode == 0, finished.stderr[-5000:]
        results.append(torch.load(tmp_path / "results.pt"))
    torch.testing.assert_close(*results, rtol=1e-10, atol=1e-10)
