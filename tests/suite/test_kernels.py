"""Every kernel among which a family chooses, forced onto inputs where it would not be chosen."""

import pytest
import torch

from tests.kernels import all_checks
from tests.support import gpu_kind, run_python
from torch_pcops import (
    furthest_point_sample,
)
from torch_pcops._core import kernels

ABSENT = {"hopper": [], "ampere": ["cuda.sparse_conv.split", "cuda.scatter_rows.atomics"]}
ABSENT["turing"] = [
    *ABSENT["ampere"],
    *("cuda.sparse_conv.tiles", "cuda.weight_grad.panels", "cuda.invert_index.one_wave"),
]


@pytest.mark.sanitizer
@pytest.mark.parametrize("family", sorted({name.split(".")[1] for name in kernels.NAMES}))
def test_each_kernel_runs_and_is_right(backend, set_threads, family):
    names = [name for name in kernels.NAMES if name.startswith(f"{backend.type}.{family}.")]
    if not names:
        pytest.skip(f"{backend.type} has no choice to make")
    set_threads(2)
    for name in names:
        with kernels.forced(name), kernels.recorded() as ran:
            all_checks()[family](backend)
        assert (name in ran) != (backend.type == "cuda" and name in ABSENT[gpu_kind()])


def test_a_kernel_that_cannot_serve_a_call_leaves_it_to_the_usual_one():
    with kernels.forced("cpu.sampling.tree"), kernels.recorded() as ran:
        furthest_point_sample(torch.rand(1, 9, 5), 2)
        furthest_point_sample(torch.rand(1, 9, 3), 2)
    with kernels.recorded() as afterwards:
        furthest_point_sample(torch.rand(1, 9, 3), 2)
    assert ran + afterwards == [f"cpu.sampling.{x}" for x in ("streamed", "tree", "streamed")]


def test_an_unknown_kernel_is_refused():
    with pytest.raises(ValueError, match=r"cpu\.sampling\.tree.*nope"), kernels.forced("nope"):
        pass


@pytest.mark.slow
def test_the_environment_forces_and_prints():
    code = "import torch, torch_pcops; torch_pcops.furthest_point_sample(torch.rand(1, 9, 3), 2)"
    finished = run_python("-c", code, PCOPS_KERNELS="cpu.sampling.tree", PCOPS_PRINT_KERNELS="1")
    assert finished.returncode == 0 and "torch_pcops: cpu.sampling.tree\n" in finished.stderr
