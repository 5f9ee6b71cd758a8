"""What clients call of the compiled module of torchsparse 2.1. Every name works on both devices."""

import torch
from torch import Tensor

from torch_pcops._core.arguments import integer, tensor
from torch_pcops.compat._shared import voxels
from torch_pcops.compat.torchsparse._maps import checked_coords
from torch_pcops.compat.torchsparse.nn.utils import get_kernel_offsets

hash_query_cuda = hash_query_cpu = voxels.query
count_cuda = count_cpu = voxels.count
voxelize_forward_cuda = voxelize_forward_cpu = voxels.voxelize
voxelize_backward_cuda = voxelize_backward_cpu = voxels.voxelize_backward
devoxelize_forward_cuda = devoxelize_forward_cpu = voxels.devoxelize
devoxelize_backward_cuda = devoxelize_backward_cpu = voxels.devoxelize_backward

_ROWS_PER_TILE = 128


def hash_cuda(idx: Tensor) -> Tensor:
    """(N, 4) int32, batch first -> (N,) int64."""
    return voxels.hash_voxels(checked_coords(idx).roll(-1, 1))


def kernel_hash_cuda(idx: Tensor, kernel_offset: Tensor) -> Tensor:
    """(K, N): the hash of each voxel moved by each of the (K, 3) offsets."""
    return voxels.hash_neighbors(checked_coords(idx).roll(-1, 1), kernel_offset)


hash_cpu, kernel_hash_cpu = hash_cuda, kernel_hash_cuda


class GPUHashTable:
    """Finds the position, counted from 1, at which a key or a voxel was inserted, or 0.

    It takes a capacity, or zeroed int64 keys and int32 values. Those hold its whole state, so
    another table around the same two finds what this one inserted. Voxels are (x, y, z, batch).
    Results are padded with zeros to a multiple of 128 rows.
    """

    def __init__(self, keys: Tensor | int, values: Tensor | None = None) -> None:
        self._owns_state = values is None
        if values is None:
            keys = torch.zeros(integer("capacity", keys), dtype=torch.int64)
            values = torch.zeros_like(keys, dtype=torch.int32)
        self._keys, self._values = tensor("keys", keys, "N"), tensor("values", values, "N")
        if (self._keys.dtype, values.dtype) != (torch.int64, torch.int32):
            raise TypeError(
                f"keys and values must be int64 and int32, got {self._keys.dtype}, {values.dtype}"
            )

    def insert_vals(self, keys: Tensor) -> None:
        if self._owns_state:
            self._keys, self._values = self._keys.to(keys.device), self._values.to(keys.device)
        # The entries lie end to end, the latest call's first, and a look-up takes the first match.
        old, new = int(self._values.count_nonzero()), len(tensor("keys", keys, "N"))
        if old + new > len(self._keys):
            raise ValueError(f"a table of capacity {len(self._keys)} cannot hold {old + new} keys")
        positions = torch.arange(1, new + 1, dtype=torch.int32, device=keys.device)
        self._keys[: old + new] = torch.cat([keys, self._keys[:old]])
        self._values[: old + new] = torch.cat([positions, self._values[:old]])

    def lookup_vals(self, keys: Tensor) -> Tensor:
        """(N,) keys -> (padded N,) int32."""
        return self._find(tensor("keys", keys, "N")[None])[:, 0]

    def insert_coords(self, coords: Tensor) -> None:
        self.insert_vals(voxels.hash_voxels(coords))

    def lookup_coords(
        self, coords: Tensor, kernel_sizes: Tensor, tensor_strides: Tensor, kernel_volume: int
    ) -> Tensor:
        """(padded N, K) int32: what lies at each offset from `coords` times the stride."""
        offsets = get_kernel_offsets(kernel_sizes, device=checked_coords(coords).device)
        if len(offsets) != kernel_volume:
            raise ValueError(f"kernel_volume must be {len(offsets)}, got {kernel_volume}")
        centres = torch.cat([coords[:, :3] * tensor_strides, coords[:, 3:]], 1)
        return self._find(voxels.hash_neighbors(centres, offsets))

    def _find(self, keys: Tensor) -> Tensor:
        """(K, N) -> (padded N, K)."""
        state = self._keys.to(keys.device), self._values.to(keys.device, torch.int64) - 1
        found = voxels.query(keys.flatten(), *state).view(keys.shape).T.int()
        return torch.nn.functional.pad(found, (0, 0, 0, -len(found) % _ROWS_PER_TILE)).contiguous()
