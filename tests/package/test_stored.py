"""What users stored with a release still opens, and gives the outputs that it gave then.

Each release adds its folder to tests/stored, under the oldest supported PyTorch, and never
changes an earlier one: python -m tests.package.test_stored.
"""

import inspect

import pytest
import torch
from torch.nn import Sequential

import torch_pcops
from tests.package import stored_models
from tests.package.surface import as_text, public_objects, surface
from tests.support import RELEASES, STORED, assert_equal, run_python
from torch_pcops import nn, sparse

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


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


def store_network(release):
    torch.manual_seed(0)
    network, points, features = Network(), torch.rand(1, 40, 3), torch.randn(1, 2, 40)
    inputs = points, features, sparse.voxelize(points[0], features[0].T, 0.2)[0]
    network(*inputs)  # moves the running statistics, and leaves its maps on the sparse tensor
    with torch.no_grad():
        outputs = network.eval()(*inputs)
    program = torch.export.export(network, inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # paths of the machine that exported it
    torch.save((network.state_dict(), inputs, outputs), release / "network.pt")
    torch.export.save(program, release / "network.pt2")


def store_objects(release):
    """A pickle names a class or function by the file that defines it, private or not."""
    (release / "public_api.txt").write_text(as_text(surface()), "utf-8")
    objects = public_objects().items()
    references = {k: v for k, v in objects if inspect.isclass(v) or inspect.isfunction(v)}
    references = {k: v for k, v in references.items() if not v.__module__.endswith(".unserved")}
    torch.save(references, release / "references.pt")
    torch.save(stored_models.record(), release / "models.pt")


def unpickle(path, device="cpu"):
    return torch.load(path, map_location=device, weights_only=False)


@each_release
def test_pickled_classes_and_functions(release):
    references, today = unpickle(release / "references.pt"), public_objects()
    assert len(references) > 100
    assert [name for name, value in references.items() if value is not today[name]] == []


@each_release
def test_pickled_models(device, release):
    for name, (model, inputs, outputs) in unpickle(release / "models.pt", device).items():
        with torch.backends.cudnn.flags(allow_tf32=False):
            results = stored_models.run(model, inputs)
        torch.testing.assert_close(results, outputs, rtol=1e-4, atol=1e-5, msg=name)
        assert repr(model)
        if name != "fused":
            sum(x.sum() for x in stored_models.run(model.train(), inputs)).backward()
            assert all(p.grad.isfinite().all() for p in model.parameters())


@each_release
def test_pickled_drop_in_tensor_keeps_its_maps(device, release):
    model, (x,), _ = unpickle(release / "models.pt", device)["torchsparse"]
    stored = dict(x.kmaps)
    pairs = [entry[0] for entry in stored.values()]
    model(x)
    assert len(stored) == 3 and all(x.kmaps[key] is entry for key, entry in stored.items())
    x.kmaps.clear()
    model(x)
    assert_equal([x.kmaps[key][0] for key in stored], pairs)


@each_release
@pytest.mark.slow
@pytest.mark.parametrize("file", ["references.pt", "models.pt"])
def test_pickles_open_with_nothing_imported(release, file):
    code = "import sys, torch; torch.load(sys.argv[1], weights_only=False)"
    finished = run_python("-c", code, release / file)
    assert finished.returncode == 0, finished.stderr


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
    folder = STORED / torch_pcops.__version__
    folder.mkdir()
    store_network(folder)
    store_objects(folder)
