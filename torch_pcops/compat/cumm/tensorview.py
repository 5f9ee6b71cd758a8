"""The arrays that spconv's voxel generators take and return, and its fused activations."""

import enum
from types import SimpleNamespace

import numpy as np
import torch


class Activation(enum.Enum):
    None_ = 0
    ReLU = 1
    Sigmoid = 2
    LeakyReLU = 3


gemm = SimpleNamespace(Activation=Activation)


class Tensor:
    """An array on the CPU or a GPU. `data` is the PyTorch tensor that holds it."""

    def __init__(self, data: torch.Tensor) -> None:
        if not isinstance(data, torch.Tensor):
            raise NotImplementedError("cumm.tensorview.Tensor can only be made by from_numpy")
        self.data = data

    @property
    def shape(self) -> list[int]:
        return list(self.data.shape)

    @property
    def ndim(self) -> int:
        return self.data.dim()

    def dim(self, axis: int) -> int:
        return self.data.shape[axis]

    def empty(self) -> bool:
        return self.data.numel() == 0

    def cpu(self) -> "Tensor":
        return Tensor(self.data.cpu())

    def cuda(self) -> "Tensor":
        return Tensor(self.data.cuda())

    def clone(self) -> "Tensor":
        return Tensor(self.data.clone())

    def numpy(self) -> np.ndarray:
        """A copy."""
        return self.data.numpy().copy()

    def numpy_view(self) -> np.ndarray:
        return self.data.numpy()


def from_numpy(array: np.ndarray) -> Tensor:
    """A view of `array`, or a copy if it is read-only or not contiguous."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"array must be a NumPy array, got {type(array).__name__}")
    return Tensor(torch.from_numpy(np.require(array, requirements=["C", "W"])))
