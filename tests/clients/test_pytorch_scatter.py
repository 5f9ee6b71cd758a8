"""torch_scatter's own tests, on our drop-in. TorchScript is not offered, so it runs eagerly."""

import shutil

import pytest

from tests.support import run_python

DRIVER = """
import runpy, sys, types
import pytest, torch, torch_pcops

torch_pcops.compat.install(override=["torch_scatter"])
import torch_scatter
assert torch_scatter is torch_pcops.compat.torch_scatter

sys.modules["torch_scatter.testing"] = helpers = types.ModuleType("testing")
vars(helpers).update(runpy.run_path(sys.argv[1]), devices=[torch.device(sys.argv[3])])
torch.jit.script = lambda function: function
sys.exit(pytest.main([sys.argv[2], "-q", "-p", "no:cacheprovider"]))
"""


@pytest.mark.slow
def test_its_own_suite(checkout, device, tmp_path):
    root = checkout("pytorch_scatter")
    tests = shutil.copytree(root / "test", tmp_path / "test")
    finished = run_python("-c", DRIVER, root / "torch_scatter/testing.py", tests, str(device))
    assert finished.returncode == 0, finished.stdout[-5000:] + finished.stderr[-5000:]
    print(finished.stdout.splitlines()[-1])
