"""What every operator stands on: the native libraries, argument checks and registration."""

# First, since it explains a missing build or an old PyTorch.
from torch_pcops._core import library as library
