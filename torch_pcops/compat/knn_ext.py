"""mmdetection3d 0.x's `knn_ext`."""

from torch_pcops.compat._shared.buffers import knn_wrapper as knn_wrapper
