"""OpenPCDet's detectors, unedited and with nothing compiled: see docs/migration/openpcdet.md."""

import importlib
import sys
import types

import numpy as np
import pytest
import torch

from tests.clients.detection import assert_detections, assert_finds, street, take_steps
from torch_pcops import compat

pytestmark = [pytest.mark.cuda, pytest.mark.slow]

CONFIGS = {
    "PointPillars": "kitti_models/pointpillar",
    "SECOND": "kitti_models/second",
    "CenterPoint": "waymo_models/centerpoint",
    "VoxelNeXt": "nuscenes_models/cbgs_voxel0075_voxelnext",
    "PointRCNN": "kitti_models/pointrcnn_iou",
    "Part-A2": "kitti_models/PartA2",
    "PV-RCNN": "kitti_models/pv_rcnn",
    "Voxel-R-CNN": "kitti_models/voxel_rcnn_car",
}


@pytest.fixture(scope="module")
def pcdet(checkout):
    root = checkout("openpcdet")
    compat.install(override="rotate_iou", placeholders=["SharedArray", "av2", "kornia"])
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(root)
        patch.chdir(root / "tools")
        # The recipe's version.py and PYTORCH_JIT=0, without changing the checkout or other tests.
        patch.setitem(sys.modules, "pcdet.version", types.SimpleNamespace(__version__="0.6.0"))
        patch.setattr(torch.jit, "script", lambda function: function)
        for name in ("config", "datasets", "models"):
            importlib.import_module(f"pcdet.{name}")
        yield sys.modules["pcdet"]


def prepare(pcdet, name, scans, batch_size):
    """The detector, the scene's cars, and a function that gives a training or a test batch."""
    config = pcdet.config.EasyDict()
    pcdet.config.cfg_from_yaml_file(f"cfgs/{CONFIGS[name]}.yaml", config)
    data, head = config.DATA_CONFIG, config.MODEL.get("DENSE_HEAD", {})
    data.DATA_AUGMENTOR.AUG_CONFIG_LIST = []  # ground-truth sampling needs a prepared data set
    for thresholds in (config.MODEL.POST_PROCESSING, head.get("POST_PROCESSING", {})):
        thresholds["SCORE_THRESH"] = 0.0  # a few steps make no detector sure of anything
    points, cars = street(scans)
    columns = len(data.POINT_FEATURE_ENCODING.src_feature_list)
    points = np.pad(points.numpy(), [(0, 0), (0, columns - 4)])
    truths = np.pad(cars.numpy(), [(0, 0), (0, 2 if data.get("PRED_VELOCITY") else 0)])
    names = np.array(config.CLASS_NAMES[:1] * len(cars))

    def batch(training):
        dataset = pcdet.datasets.DatasetTemplate(data, config.CLASS_NAMES, training)
        scene = {"points": points, "gt_boxes": truths, "gt_names": names}
        copies = [{key: x.copy() for key, x in scene.items()} for _ in range(batch_size)]
        result = dataset.collate_batch([dataset.prepare_data(copy) for copy in copies])
        pcdet.models.load_data_to_gpu(result)
        return result

    dataset = pcdet.datasets.DatasetTemplate(data, config.CLASS_NAMES, False)
    model = pcdet.models.build_network(config.MODEL, len(config.CLASS_NAMES), dataset)
    return model.cuda(), cars, batch


def train_and_detect(pcdet, name, scans, batch_size, steps, rate):
    np.random.seed(0)
    model, cars, batch = prepare(pcdet, name, scans, batch_size)
    inputs = batch(True)

    def loss():
        copy = {key: x.clone() if torch.is_tensor(x) else x for key, x in inputs.items()}
        return model(copy)[0]["loss"].mean()

    losses = take_steps(model.train(), loss, steps, rate)
    with torch.no_grad():
        results, _ = model.eval()(batch(False))
    assert len(results) == batch_size
    print(name, "losses:", losses[0], losses[-1], "boxes:", len(results[0]["pred_boxes"]))
    return losses, cars, results[0]["pred_boxes"][:, :7], results[0]["pred_scores"]


@pytest.mark.parametrize("name", CONFIGS)
def test_trains_and_detects(pcdet, checkout, name):
    losses, _, found, scores = train_and_detect(pcdet, name, checkout("scans"), 2, 6, 1e-3)
    assert min(losses[1:]) < losses[0]
    assert_detections(found, scores)


def test_pointpillars_fitted_to_a_scene_finds_its_cars(pcdet, checkout):
    assert_finds(*train_and_detect(pcdet, "PointPillars", checkout("scans"), 1, 200, 3e-3)[1:])


def test_kitti_evaluation_uses_the_override(pcdet):
    scoring = importlib.import_module("pcdet.datasets.kitti.kitti_object_eval_python.eval")
    assert scoring.rotate_iou_gpu_eval.__module__ == "torch_pcops.compat.rotate_iou"
    a, b = np.array([[0, 0, 4.7, 1.5, 0.7]]), np.array([[0, 0, 5.2, 1.5, 0.7]])
    assert scoring.bev_box_overlap(a, b).item() == pytest.approx(4.7 / 5.2)
