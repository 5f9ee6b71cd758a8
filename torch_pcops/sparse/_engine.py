"""What a drop-in may use of the sparse engine, beside the public names. It imports nothing else
from this package, and keeps only its original's layouts and cache policy.
"""

from torch_pcops.sparse._build_map import NewVoxels as NewVoxels
from torch_pcops.sparse._build_map import map_between as map_between
from torch_pcops.sparse._build_map import map_to_new_voxels as map_to_new_voxels
from torch_pcops.sparse._build_map import output_voxels as output_voxels
from torch_pcops.sparse._convolve import convolve as convolve
from torch_pcops.sparse._convolve import convolve_into as convolve_into
from torch_pcops.sparse._convolve import feats_gradient as feats_gradient
from torch_pcops.sparse._convolve import gradient_operands as gradient_operands
from torch_pcops.sparse._convolve import weight_gradient as weight_gradient
from torch_pcops.sparse._convolve_norm import can_normalize as can_normalize
from torch_pcops.sparse._convolve_norm import convolve_and_normalize as convolve_and_normalize
from torch_pcops.sparse._coords import POINT as POINT
from torch_pcops.sparse._coords import link_voxels as link_voxels
from torch_pcops.sparse._coords import lookup_rows as lookup_rows
from torch_pcops.sparse._from_pairs import SparseConvFunction as SparseConvFunction
from torch_pcops.sparse._from_pairs import map_from_pairs as map_from_pairs
from torch_pcops.sparse._geometry import Geometry as Geometry
from torch_pcops.sparse._geometry import make_geometry as make_geometry
from torch_pcops.sparse._map import KernelMap as KernelMap
from torch_pcops.sparse._pool import pool_windows as pool_windows
from torch_pcops.sparse._twins import inverse_map as inverse_map
from torch_pcops.sparse._twins import reordered_map as reordered_map
