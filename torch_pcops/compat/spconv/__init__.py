"""spconv 2.3. Its layers are in `spconv.pytorch`, and its voxel generators in `spconv.utils`."""

import enum

from torch_pcops.compat.spconv import constants as constants

__version__ = "2.3.8"
SPCONV_VERSION_NUMBERS = [2, 3, 8]


class ConvAlgo(enum.Enum):
    """The original's choice of kernel. All give one result, and the engine makes its own choice."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2


class AlgoHint(enum.Enum):
    NoHint = 0
    Fowrard = 1  # the original's spelling
    BackwardInput = 2
    BackwardWeight = 4
