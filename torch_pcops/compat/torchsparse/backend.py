"""The compiled module of torchsparse 1.4. Every name works on both devices."""

from torch_pcops.compat import _voxels

convolution_forward_cuda = convolution_forward_cpu = _voxels.convolve_onto
convolution_backward_cuda = convolution_backward_cpu = _voxels.convolve_backward
hash_cuda = hash_cpu = _voxels.hash_voxels
kernel_hash_cuda = kernel_hash_cpu = _voxels.hash_neighbors
hash_query_cuda = hash_query_cpu = _voxels.query
count_cuda = count_cpu = _voxels.count
voxelize_forward_cuda = voxelize_forward_cpu = _voxels.voxelize
voxelize_backward_cuda = voxelize_backward_cpu = _voxels.voxelize_backward
devoxelize_forward_cuda = devoxelize_forward_cpu = _voxels.devoxelize
devoxelize_backward_cuda = devoxelize_backward_cpu = _voxels.devoxelize_backward
