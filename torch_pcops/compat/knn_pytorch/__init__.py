"""The `knn_pytorch` package of GraspNet and DenseFusion."""

from torch_pcops.compat.knn_pytorch import knn_pytorch as knn_pytorch
from torch_pcops.compat.knn_pytorch.knn_pytorch import knn as knn
