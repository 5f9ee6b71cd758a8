"""Point-cloud and 3D-vision operators for PyTorch, on CPU and CUDA."""

from torch_pcops import compat as compat
from torch_pcops import models as models
from torch_pcops import nn as nn
from torch_pcops import sparse as sparse
from torch_pcops._chamfer import ChamferDistanceFunction as ChamferDistanceFunction
from torch_pcops._chamfer import chamfer_distance as chamfer_distance
from torch_pcops._crosscheck import CrosscheckFunction as CrosscheckFunction
from torch_pcops._crosscheck import crosscheck as crosscheck
from torch_pcops._extrude import ExtrudeFunction as ExtrudeFunction
from torch_pcops._extrude import extrude as extrude
from torch_pcops._faults import check_errors as check_errors
from torch_pcops._gather import GatherPointsFunction as GatherPointsFunction
from torch_pcops._gather import GroupPointsFunction as GroupPointsFunction
from torch_pcops._gather import InterpolatePointsFunction as InterpolatePointsFunction
from torch_pcops._gather import gather_points as gather_points
from torch_pcops._gather import group_points as group_points
from torch_pcops._gather import interpolate_points as interpolate_points
from torch_pcops._library import VERSION as _VERSION
from torch_pcops._library import build_info as build_info
from torch_pcops._neighbors import BallQueryFunction as BallQueryFunction
from torch_pcops._neighbors import KnnFunction as KnnFunction
from torch_pcops._neighbors import NearestNeighborFunction as NearestNeighborFunction
from torch_pcops._neighbors import ball_query as ball_query
from torch_pcops._neighbors import knn as knn
from torch_pcops._neighbors import nearest_neighbor as nearest_neighbor
from torch_pcops._photometric import PhotometricLossFunction as PhotometricLossFunction
from torch_pcops._photometric import photometric_loss as photometric_loss
from torch_pcops._proj_nn import ProjNNFunction as ProjNNFunction
from torch_pcops._proj_nn import proj_nn as proj_nn
from torch_pcops._sampling import FurthestPointSampleFunction as FurthestPointSampleFunction
from torch_pcops._sampling import furthest_point_sample as furthest_point_sample
from torch_pcops._sparse_conv import SparseConvFunction as SparseConvFunction
from torch_pcops._sparse_conv import sparse_conv as sparse_conv
from torch_pcops._xcorrvol import XCorrVolFunction as XCorrVolFunction
from torch_pcops._xcorrvol import xcorrvol as xcorrvol

__version__ = _VERSION
