"""The layers of torchsparse 1.4, with its state-dict keys."""

from torch_pcops.compat.torchsparse.nn import functional as functional
from torch_pcops.compat.torchsparse.nn import utils as utils
from torch_pcops.compat.torchsparse.nn.modules import *  # noqa: F403
