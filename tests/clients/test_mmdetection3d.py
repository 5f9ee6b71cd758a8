"""mmdetection3d 1.4's detectors, unedited, on mmcv-lite: see docs/migration/mmdetection3d.md."""

import importlib
import sys

import pytest
import torch

from tests.clients.detection import assert_detections, assert_finds, room, street, take_steps
from torch_pcops import boxes, compat

pytestmark = [pytest.mark.cuda, pytest.mark.slow]

CONFIGS = {
    "PointPillars": "pointpillars/pointpillars_hv_secfpn_8xb6-160e_kitti-3d-3class",
    "SECOND": "second/second_hv_secfpn_8xb6-80e_kitti-3d-3class",
    "CenterPoint": "centerpoint/centerpoint_voxel01_second_secfpn_8xb4-cyclic-20e_nus-3d",
    "Part-A2": "parta2/parta2_hv_secfpn_8xb2-cyclic-80e_kitti-3d-3class",
    "PV-RCNN": "pv_rcnn/pv_rcnn_8xb2-80e_kitti-3d-3class",
    "3DSSD": "3dssd/3dssd_4xb4_kitti-3d-car",
    "VoteNet": "votenet/votenet_8xb8_scannet-3d",
}


@pytest.fixture(scope="module")
def mmdet3d(checkout):
    root = checkout("mmdetection3d")
    unused = ["lyft_dataset_sdk", "nuscenes", "trimesh"]
    compat.install(override="rotate_iou", torchsparse="1.4", placeholders=unused)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(root)
        patch.chdir(root)
        importlib.import_module("mmdet3d.utils").register_all_modules()
        yield sys.modules["mmdet3d"]


def without_score_thresholds(config):
    """A few steps make no detector sure of anything."""
    for key, value in config.items():
        if key in ("score_thr", "score_threshold"):
            config[key] = 0.0
        elif isinstance(value, dict):
            without_score_thresholds(value)
    return config


def scene(mmdet3d, name, config, scans):
    """The points as the configuration's pipeline gives them, their annotation, and its boxes."""
    from mmengine.structures import InstanceData

    kinds, sample = mmdet3d.structures, mmdet3d.structures.Det3DDataSample()
    if name == "VoteNet":
        points, objects = room(scans)
        points = torch.cat([points, points[:, 2:] - points[:, 2].min()], 1)[:40_000]
        truths = kinds.DepthInstance3DBoxes(objects, 6, False, (0.5, 0.5, 0.5))
        holder = boxes.points_in_boxes(points[:, :3], torch.nn.functional.pad(objects, (0, 1)))
        masks = {
            "pts_instance_mask": holder + 1,
            "pts_semantic_mask": torch.where(holder < 0, 18, 0),
        }
        sample.gt_pts_seg, label = kinds.PointData(**masks), 0
    else:
        points, objects = street(scans)
        low, high = torch.tensor(config.point_cloud_range).view(2, 3)
        points = points[((points[:, :3] > low) & (points[:, :3] < high)).all(1)]
        points = points[:16_384] if name == "3DSSD" else points
        moving = name == "CenterPoint"  # with a time for each point and a velocity for each box
        points = torch.nn.functional.pad(points, (0, int(moving)))
        padded = torch.nn.functional.pad(objects, (0, 2 * moving))
        truths = kinds.LiDARInstance3DBoxes(padded, padded.shape[1], True, (0.5, 0.5, 0.5))
        sample.gt_pts_seg = kinds.PointData()
        label = [x.lower() for x in config.class_names].index("car")
    labels = torch.full((len(objects),), label)
    sample.gt_instances_3d = InstanceData(bboxes_3d=truths, labels_3d=labels)
    sample.set_metainfo({"box_type_3d": type(truths)})
    return points, sample, objects


def train_and_detect(mmdet3d, name, scans, batch_size, steps, rate):
    from mmengine import Config

    config = Config.fromfile(f"configs/{CONFIGS[name]}.py")
    model = mmdet3d.registry.MODELS.build(without_score_thresholds(config.model))
    model.init_weights()
    model.cuda()
    points, sample, objects = scene(mmdet3d, name, config, scans)

    def batch():
        samples = [sample.cuda() for _ in range(batch_size)]
        return {"inputs": {"points": [points] * batch_size}, "data_samples": samples}

    def loss():
        return model.parse_losses(model(**model.data_preprocessor(batch(), True), mode="loss"))[0]

    losses = take_steps(model.train(), loss, steps, rate)
    with torch.no_grad():
        results = model.eval().test_step(batch())
    assert len(results) == batch_size
    found = results[0].pred_instances_3d
    centred = torch.cat([found.bboxes_3d.gravity_center, found.bboxes_3d.tensor[:, 3:7]], 1)
    print(name, "losses:", losses[0], losses[-1], "boxes:", len(centred))
    return losses, objects, centred, found.scores_3d


@pytest.mark.parametrize("name", CONFIGS)
def test_trains_and_detects(mmdet3d, checkout, name):
    losses, _, found, scores = train_and_detect(mmdet3d, name, checkout("scans"), 2, 6, 1e-3)
    assert min(losses[1:]) < losses[0]
    assert_detections(found, scores)


def test_pointpillars_fitted_to_a_scene_finds_its_cars(mmdet3d, checkout):
    assert_finds(*train_and_detect(mmdet3d, "PointPillars", checkout("scans"), 1, 200, 3e-3)[1:])
