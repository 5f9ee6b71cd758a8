"""The layers of torchsparse 2.1, with its state-dict keys."""

from torch_pcops.compat.torchsparse2.nn import functional as functional
from torch_pcops.compat.torchsparse2.nn import utils as utils
from torch_pcops.compat.torchsparse2.nn.modules import *  # noqa: F403
