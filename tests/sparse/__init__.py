"""Sparse tensors, maps, convolution and networks."""
