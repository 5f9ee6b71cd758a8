"""PointNet++ and a sparse U-Net."""

from torch_pcops.models._pointnet2 import PointNet2Classifier as PointNet2Classifier
from torch_pcops.models._pointnet2 import PointNet2Segmenter as PointNet2Segmenter
from torch_pcops.models._sparse_unet import SparseResUNet42 as SparseResUNet42
