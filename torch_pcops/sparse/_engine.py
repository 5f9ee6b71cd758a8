"""What a drop-in may use of the sparse engine, beside the public names. It imports nothing else
from this package, and keeps only its original's layouts and cache policy.
"""

from torch_pcops.sparse._build_map import NewVoxels as NewVoxels
from torch_pcops.sparse._build_map import map_between as map_between
from torch_pcops.sparse._build_map import map_to_new_voxels as map_to_new_voxels
from torch_pcops.sparse._build_map import output_voxels as output_voxels
from torch_pcops.sparse._convolve import convolve as convolve
from torch_pcops.sparse._convolve import convolve_into as convolve_into
from torch_pcops.sparse._convolve import weight_gradient as weight_gradient
from torch_pcops.sparse._coords import POINT as POINT
from torch_pcops.sparse._from_pairs import SparseConvFunction as SparseConvFunction
from torch_pcops.sparse._from_pairs import map_from_pairs as map_from_pairs
from torch_pcops.sparse._geometry import make_geometry as make_geometry
from torch_pcops.sparse._map import KernelMap as KernelMap
