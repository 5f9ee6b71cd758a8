"""`pointnet2_batch_cuda` under its older name."""

from torch_pcops.compat.pointnet2_batch_cuda import *  # noqa: F403
