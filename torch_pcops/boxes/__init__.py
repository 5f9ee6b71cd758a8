"""Rotated boxes: (x, y, z, dx, dy, dz, yaw) about the centre, or (x, y, dx, dy, yaw)."""

from torch_pcops._ops.boxes.iou import IoUFunction as IoUFunction
from torch_pcops._ops.boxes.iou import iou as iou
from torch_pcops._ops.boxes.nms import NMSFunction as NMSFunction
from torch_pcops._ops.boxes.nms import nms as nms
from torch_pcops._ops.boxes.points import BoxQueryFunction as BoxQueryFunction
from torch_pcops._ops.boxes.points import PointsInBoxesFunction as PointsInBoxesFunction
from torch_pcops._ops.boxes.points import box_query as box_query
from torch_pcops._ops.boxes.points import points_in_boxes as points_in_boxes
from torch_pcops._ops.boxes.pool import RoIPoolFunction as RoIPoolFunction
from torch_pcops._ops.boxes.pool import roi_pool as roi_pool
