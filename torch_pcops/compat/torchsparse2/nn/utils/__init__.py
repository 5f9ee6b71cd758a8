"""Helpers for writing layers, which are those of 1.4."""

from torch_pcops.compat.torchsparse.nn.utils import fapply as fapply
from torch_pcops.compat.torchsparse.nn.utils import get_kernel_offsets as get_kernel_offsets
