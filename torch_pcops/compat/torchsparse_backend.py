"""`torchsparse_cuda` under the name that torchsparse 1.2 gave it."""

from torch_pcops.compat.torchsparse_cuda import *  # noqa: F403
