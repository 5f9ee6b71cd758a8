"""The sparse tensor and the layers of spconv 2.3, with its state-dict keys."""

from torch_pcops.compat.spconv import ConvAlgo as ConvAlgo
from torch_pcops.compat.spconv.pytorch import functional as functional
from torch_pcops.compat.spconv.pytorch import ops as ops
from torch_pcops.compat.spconv.pytorch.conv import *  # noqa: F403
from torch_pcops.compat.spconv.pytorch.core import SparseConvTensor as SparseConvTensor
from torch_pcops.compat.spconv.pytorch.modules import *  # noqa: F403
from torch_pcops.compat.spconv.pytorch.pool import *  # noqa: F403
from torch_pcops.compat.spconv.pytorch.tables import *  # noqa: F403
