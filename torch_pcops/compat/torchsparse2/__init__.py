"""torchsparse 2.1.0. Coordinates are int32 (batch, x, y, z), in units of the tensor's stride."""

from torch_pcops.compat.torchsparse2 import backend as backend
from torch_pcops.compat.torchsparse2 import backends as backends
from torch_pcops.compat.torchsparse2 import nn as nn
from torch_pcops.compat.torchsparse2.operators import cat as cat
from torch_pcops.compat.torchsparse2.operators import generative_add as generative_add
from torch_pcops.compat.torchsparse2.tensor import PointTensor as PointTensor
from torch_pcops.compat.torchsparse2.tensor import SparseTensor as SparseTensor
from torch_pcops.compat.torchsparse2.utils.tune import tune as tune

__version__ = "2.1.0"
