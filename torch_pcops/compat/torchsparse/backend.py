"""The compiled module of torchsparse 1.4. Every name works on both devices."""

from torch_pcops.compat._shared import pair_conv, voxels

convolution_forward_cuda = convolution_forward_cpu = pair_conv.convolve_onto
convolution_backward_cuda = convolution_backward_cpu = pair_conv.convolve_backward
hash_cuda = hash_cpu = voxels.hash_voxels
kernel_hash_cuda = kernel_hash_cpu = voxels.hash_neighbors
hash_query_cuda = hash_query_cpu = voxels.query
count_cuda = count_cpu = voxels.count
voxelize_forward_cuda = voxelize_forward_cpu = voxels.voxelize
voxelize_backward_cuda = voxelize_backward_cpu = voxels.voxelize_backward
devoxelize_forward_cuda = devoxelize_forward_cpu = voxels.devoxelize
devoxelize_backward_cuda = devoxelize_backward_cpu = voxels.devoxelize_backward
