"""Point-cloud and 3D-vision operators for PyTorch, on CPU and CUDA."""

from torch_pcops import _onnx  # noqa: F401  (registers the operators' forms)
from torch_pcops import boxes as boxes
from torch_pcops import compat as compat
from torch_pcops import models as models
from torch_pcops import nn as nn
from torch_pcops import sparse as sparse
from torch_pcops._core import former_paths as _former_paths  # noqa: F401
from torch_pcops._core import kernels as _kernels  # noqa: F401  (reads the environment)
from torch_pcops._core.faults import check_errors as check_errors
from torch_pcops._core.library import VERSION as _VERSION
from torch_pcops._core.library import build_info as build_info
from torch_pcops._ops.chamfer import ChamferDistanceFunction as ChamferDistanceFunction
from torch_pcops._ops.chamfer import chamfer_distance as chamfer_distance
from torch_pcops._ops.extrude import ExtrudeFunction as ExtrudeFunction
from torch_pcops._ops.extrude import extrude as extrude
from torch_pcops._ops.gather import GatherPointsFunction as GatherPointsFunction
from torch_pcops._ops.gather import GroupPointsFunction as GroupPointsFunction
from torch_pcops._ops.gather import InterpolatePointsFunction as InterpolatePointsFunction
from torch_pcops._ops.gather import gather_points as gather_points
from torch_pcops._ops.gather import group_points as group_points
from torch_pcops._ops.gather import interpolate_points as interpolate_points
from torch_pcops._ops.neighbors import BallQueryFunction as BallQueryFunction
from torch_pcops._ops.neighbors import KnnFunction as KnnFunction
from torch_pcops._ops.neighbors import NearestNeighborFunction as NearestNeighborFunction
from torch_pcops._ops.neighbors import ball_query as ball_query
from torch_pcops._ops.neighbors import knn as knn
from torch_pcops._ops.neighbors import nearest_neighbor as nearest_neighbor
from torch_pcops._ops.rows.gather import GatherRowsFunction as GatherRowsFunction
from torch_pcops._ops.rows.gather import InterpolateRowsFunction as InterpolateRowsFunction
from torch_pcops._ops.rows.gather import gather_rows as gather_rows
from torch_pcops._ops.rows.gather import interpolate_rows as interpolate_rows
from torch_pcops._ops.rows.segments import SegmentReduceFunction as SegmentReduceFunction
from torch_pcops._ops.rows.segments import segment_reduce as segment_reduce
from torch_pcops._ops.rows.softmax import SegmentSoftmaxFunction as SegmentSoftmaxFunction
from torch_pcops._ops.rows.softmax import segment_softmax as segment_softmax
from torch_pcops._ops.sampling import FurthestPointSampleFunction as FurthestPointSampleFunction
from torch_pcops._ops.sampling import furthest_point_sample as furthest_point_sample
from torch_pcops._ops.stereo.crosscheck import CrosscheckFunction as CrosscheckFunction
from torch_pcops._ops.stereo.crosscheck import crosscheck as crosscheck
from torch_pcops._ops.stereo.photometric import PhotometricLossFunction as PhotometricLossFunction
from torch_pcops._ops.stereo.photometric import photometric_loss as photometric_loss
from torch_pcops._ops.stereo.proj_nn import ProjNNFunction as ProjNNFunction
from torch_pcops._ops.stereo.proj_nn import proj_nn as proj_nn
from torch_pcops._ops.stereo.xcorrvol import XCorrVolFunction as XCorrVolFunction
from torch_pcops._ops.stereo.xcorrvol import xcorrvol as xcorrvol
from torch_pcops.sparse._from_pairs import SparseConvFunction as SparseConvFunction
from torch_pcops.sparse._from_pairs import sparse_conv as sparse_conv

__version__ = _VERSION
