"""torchsparse 1.4.0. Coordinates are int32 (x, y, z, batch), in units of the finest grid."""

from torch_pcops.compat.torchsparse import backend as backend
from torch_pcops.compat.torchsparse.operators import cat as cat
from torch_pcops.compat.torchsparse.tensor import PointTensor as PointTensor
from torch_pcops.compat.torchsparse.tensor import SparseTensor as SparseTensor

__version__ = "1.4.0"
