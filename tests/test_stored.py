"""What users stored with a release still opens, and gives the outputs that it gave then.

Each release adds its folder to tests/stored, under the oldest supported PyTorch, and never
changes an earlier one: python -m tests.test_stored.
"""

from pathlib import Path

import pytest
import torch
from torch.nn import Sequential

import torch_pcops
from torch_pcops import nn, sparse

STORED = Path(__file__).with_name("stored")
each_release = pytest.mark.parametrize("release", sorted(STORED.glob("*")), ids=lambda p: p.name)


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.SetAbstraction(2, [4], num_samples=8, radius=0.5, k=4)
        self.up = nn.FeaturePropagation(2, 4, [3])
        self.voxels = Sequential(
            nn.SparseConv3d(2, 4, kernel_size=2, stride=2, bias=True),
            nn.SparseResidual(Sequential(nn.SparseConv3d(4, 4), nn.SparseBatchNorm(4))),
            nn.SparseConv3d(4, 3, kernel_size=2, stride=2, transposed=True),
        )

    def forward(self, points, features, x):
        coarse = self.down(points, features)[:2]
        return self.up(points, features, *coarse), self.voxels(x).feats


def store(release):
    torch.manual_seed(0)
    network, points, features = Network(), torch.rand(1, 40, 3), torch.randn(1, 2, 40)
    inputs = points, features, sparse.voxelize(points[0], features[0].T, 0.2)[0]
    network(*inputs)  # moves the running statistics, and leaves its maps on the sparse tensor
    with torch.no_grad():
        outputs = network.eval()(*inputs)
    program = torch.export.export(network, inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # paths of the machine that exported it
    release.mkdir(parents=True)
    torch.save((network.state_dict(), inputs, outputs), release / "network.pt")
    torch.export.save(program, release / "network.pt2")


@each_release
def test_state_dict_and_sparse_tensor(device, release):
    state, inputs, outputs = torch.load(release / "network.pt")
    network = Network().eval()
    network.load_state_dict(state)
    with torch.backends.cudnn.flags(allow_tf32=False):
        results = network.to(device)(*(x.to(device) for x in inputs))
    torch.testing.assert_close(results, outputs, check_device=False)


@each_release
@pytest.mark.slow
def test_exported_program(release):
    _, inputs, outputs = torch.load(release / "network.pt")
    program = torch.export.load(release / "network.pt2")
    torch.testing.assert_close(program.module()(*inputs), outputs)


if __name__ == "__main__":
    store(STORED / torch_pcops.__version__)
