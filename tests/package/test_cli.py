import shutil

import pytest

import torch_pcops
from tests.support import run_python

pytestmark = pytest.mark.slow


def test_every_stage_of_the_demo_earns_its_place(device, tmp_path):
    from torch_pcops._demo import run

    score = run(device, tmp_path / "demo.png")
    assert score["refined"] < 0.9 * score["matched"]
    assert score["gap"] < score["random gap"]
    assert score["kept right"] > score["all right"] + 0.1
    assert score["kept IoU"] > score["all IoU"]
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_info_shows_the_forced_instruction_set():
    lines = run_python("-m", "torch_pcops", "info", PCOPS_ISA="portable").stdout.splitlines()
    report = dict(line.split(maxsplit=1) for line in lines)
    assert report["torch_pcops"] == torch_pcops.__version__
    assert report["CPU"].startswith("portable ")
    assert "usable" in report["GPU"]


def test_unknown_instruction_set():
    assert (
        "PCOPS_ISA must be one of" in run_python("-c", "import torch_pcops", PCOPS_ISA="mmx").stderr
    )


def test_older_pytorch_is_told_to_upgrade():
    code = "import torch; torch.__version__ = type(torch.__version__)('2.9.1'); import torch_pcops"
    assert "needs PyTorch 2.10 or newer, found 2.9.1" in run_python("-c", code).stderr


def test_an_unbuilt_checkout_says_so(tmp_path):
    unbuilt = shutil.ignore_patterns("*.so")
    shutil.copytree(torch_pcops.__path__[0], tmp_path / "torch_pcops", ignore=unbuilt)
    code = (  # an editable install's finder would supply the missing libraries
        "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in str(f)]; "
        f"sys.path.insert(0, {str(tmp_path)!r}); import torch_pcops"
    )
    assert "is not built for this Python" in run_python("-c", code).stderr


def test_import_leaves_cuda_and_the_compiler_alone():
    code = (
        "import sys, torch, torch_pcops; "
        "print(torch.cuda.is_initialized(), 'torch._dynamo' in sys.modules)"
    )
    assert run_python("-c", code).stdout.split() == ["False", "False"]


@pytest.mark.cuda
def test_fault_left_at_exit_warns():
    code = (
        "import torch, torch_pcops; i = torch.tensor([5], device='cuda'); "
        "torch_pcops.crosscheck(i, i)"
    )
    finished = run_python("-c", code)
    assert finished.returncode == 0
    assert "never raised: crosscheck: an index is out of range" in finished.stderr
