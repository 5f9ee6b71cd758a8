"""The point and row operators, written in PyTorch operators that standard ONNX has.

The exporter traces a model twice: into an exported program, and then that program into simpler
operators. In the second trace each of our operators calls its form here, which has its arguments.
Sizes are symbolic, so a form never branches on one, and pads tensors that might be empty.
"""

from torch_pcops._onnx import neighbors, pointnet2, rows, sampling  # noqa: F401
