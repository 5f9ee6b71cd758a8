"""mmcv 2.1's own tests of the functions that `mmcv._ext` serves, under mmcv-lite."""

import pytest

from tests.support import run_python

pytestmark = [pytest.mark.cuda, pytest.mark.slow]

FILES = """ball_query box_iou_rotated diff_iou_rotated focal_loss furthest_point_sample
gather_points group_points info iou3d knn nms nms_rotated roiaware_pool3d roipoint_pool3d
scatter_points spconv three_interpolate three_nn voxelization"""
# Tests of functions that only 2D models call, and that raise NotImplementedError.
UNSERVED = ["softmax", "softnms", "nms_match", "test_batched_nms"]
# It expects 176 of 555 boxes, a count that comes from the original's margin of 1 cm around boxes
# of a metre or less. tests/compat has the same boxes, of which exact overlaps keep 179.
INEXACT = ["(test_nms3d and not test_nms3d_normal)"]
# Some tests draw unseeded inputs, and check a maximum's gradient by steps that can cross a tie.
RUN = """
import sys, pytest, torch, torch_pcops
torch_pcops.compat.install()
torch.manual_seed(1)
sys.exit(pytest.main(sys.argv[1:]))
"""


def test_its_own_tests_pass(checkout, monkeypatch):
    monkeypatch.chdir(checkout("mmcv"))
    files = [f"tests/test_ops/test_{name}.py" for name in FILES.split()]
    served = " and ".join(f"not {name}" for name in UNSERVED + INEXACT)
    result = run_python(
        "-c", RUN, "-q", "--tb=short", "-p", "no:cacheprovider", "-k", served, *files
    )
    print(result.stdout.splitlines()[-1:])
    assert result.returncode == 0, result.stdout + result.stderr
