"""The output voxels and the maps of torchsparse 2.1's layers.

A kernel's offsets run with x fastest if their number is odd, and otherwise with z fastest.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_pcops.compat._shared.sparse_rows import stamp, unchanged
from torch_pcops.compat.torchsparse._maps import ONES, Sizes, _tiles, checked_coords
from torch_pcops.compat.torchsparse2.tensor import SparseTensor, get_allow_negative_coordinates
from torch_pcops.sparse._engine import (
    POINT,
    KernelMap,
    inverse_map,
    make_geometry,
    map_between,
    map_to_new_voxels,
    output_voxels,
    reordered_map,
)

Range = tuple[int, ...] | None


class Window(NamedTuple):
    size: Sizes
    stride: Sizes
    padding: Sizes
    hashmap: bool = False  # as against the mode hashmap_on_the_fly
    minkowski: bool = False

    @property
    def centre(self) -> Sizes:
        return tuple((size - 1) // 2 for size in self.size)

    @property
    def before(self) -> Sizes:
        """How far before stride * p the window of output p starts."""
        if self.hashmap or (self.stride == ONES and math.prod(self.size) % 2):
            return self.centre
        return (0, 0, 0) if self.stride == ONES else self.padding

    def range_after(self, before: Range) -> Range:
        if before is None:
            return None
        if len(before) != 4:
            raise ValueError(f"spatial_range must be the batch size and three sizes, got {before}")
        axes = zip(before[1:], self.size, self.stride, self.padding, strict=True)
        return before[0], *((n + 2 * p - k) // s + 1 for n, k, s, p in axes)


@dataclass(eq=False)
class Route:
    """An entry of `kmaps`."""

    fine: Tensor
    coarse: Tensor
    window: Window
    fine_range: Range
    kernel_map: KernelMap
    twins: bool = True  # whether `fine` may repeat
    stamps: Any = None
    way_back: KernelMap | None = None

    def is_current(self) -> bool:
        return unchanged(self.stamps, self.fine, self.coarse)

    def __reduce__(self) -> tuple[Any, ...]:
        """A tensor's version does not survive a copy, so nothing that relies on it may."""
        return Route, (self.fine, self.coarse, self.window, self.fine_range, self.kernel_map)


def _between(
    inputs: Tensor, outputs: Tensor | None, size: Sizes, stride: Sizes, before: Sizes, twins: bool
) -> KernelMap:
    if math.prod(size) % 2:  # the engine's last column runs fastest
        inputs, size, stride, before = _reversed(inputs), size[::-1], stride[::-1], before[::-1]
        outputs = None if outputs is None else _reversed(outputs)
    window = make_geometry(size, stride, before).window
    return map_between(inputs, outputs, window, False, duplicates=twins)


def _reversed(coords: Tensor) -> Tensor:
    """(batch, z, y, x)."""
    return coords.flip(1).roll(1, 1)


def _x_fastest(size: Sizes) -> Tensor:
    return torch.arange(math.prod(size), device="cpu").view(size).transpose(0, 2).flatten()


def _grid(coords: Tensor, window: Window, out_range: Range) -> tuple[list[int], list[int]]:
    """The first output voxel and the shape. Without a range, no window may pass the padding beyond
    the largest input.
    """
    negative = get_allow_negative_coordinates()
    least = most = [0, 0, 0]
    if (negative or out_range is None) and len(coords):
        least, most = torch.stack(coords[:, 1:].aminmax(dim=0)).tolist()
    axes = list(zip(least, most, window.size, window.stride, window.padding, strict=True))
    first = [int((x - 2 * p + k - 1) / s) if negative else 0 for x, _, k, s, p in axes]
    ends = out_range[1:] if out_range else [(x + 2 * p - k + 1) // s + 1 for _, x, k, s, p in axes]
    return first, [max(end - start, 0) for start, end in zip(first, ends, strict=True)]


def _shifted(coords: Tensor, by: Sequence[int]) -> Tensor:
    return coords + coords.new_tensor([0, *by]) if any(by) else coords


def _clipped(
    coords: Tensor, window: Window, out_range: Range, twins: bool
) -> tuple[Tensor, KernelMap]:
    """Every voxel of the grid that reads an input through the padded window, and that map."""
    first, shape = _grid(coords, window, out_range)
    moved = _shifted(coords, [-x * s for x, s in zip(first, window.stride, strict=True)])
    geometry = make_geometry(window.size, window.stride, window.padding, 1, False, True)
    found = map_to_new_voxels(moved, geometry, shape=shape, duplicates=twins)
    return _shifted(found.coords, first), found.kernel_map


def downsample(coords: Tensor, window: Window, out_range: Range) -> Tensor:
    """The output voxels of a strided layer in the hashmap mode."""
    if window.minkowski or _tiles(window.size, window.stride):
        return output_voxels(coords, make_geometry(window.stride, window.stride, 0).window, False)
    return _clipped(coords, window, out_range, True)[0]


def upsample(coords: Tensor, window: Window, out_range: Range) -> Tensor:
    """The output voxels of a generative layer. Those beyond the range move to its edge."""
    if out_range is None or min(out_range[1:]) < 1:
        raise ValueError(
            f"a generative layer needs a spatial_range that leaves it a grid, got {out_range}"
        )
    reach = make_geometry(window.size, window.stride, window.centre).window
    voxels = output_voxels(coords, reach, True)
    voxels[:, 1:] = voxels[:, 1:].clamp(min=0).minimum(voxels.new_tensor(out_range[1:]) - 1)
    return output_voxels(voxels, POINT, False)


def generate(x: SparseTensor, window: Window, out_range: Range) -> tuple[Tensor, KernelMap]:
    """The outputs read the inputs times the stride through a plain window, not a transposed one."""
    voxels = upsample(checked_coords(x.coords), window, out_range)
    spread = x.coords * x.coords.new_tensor([1, *window.stride])
    return voxels, _between(spread, voxels, window.size, ONES, window.centre, True)


def _may_repeat(x: SparseTensor) -> bool:
    """Voxels are known to be distinct only if a strided layer made them."""
    made = (r for r in x._caches.kmaps.values() if r.coarse is x.coords)
    return not any(route.window.stride != ONES and route.is_current() for route in made)


def _keep(x: SparseTensor, key: Any, route: Route) -> Route:
    route.stamps = stamp(route.fine), stamp(route.coarse)
    x._caches.kmaps[key] = route
    return route


def route_down(x: SparseTensor, window: Window, dilation: Sizes) -> Route:
    key, fine = (x.stride, window.size, window.stride, dilation), x.coords
    route = x._caches.kmaps.get(key)
    if (
        route is not None
        and route.fine is fine
        and route.window == window
        and (window.stride == ONES or route.fine_range == x.spatial_range)
        and route.is_current()
    ):
        return route
    twins, out_range = _may_repeat(x), window.range_after(x.spatial_range)
    if window.stride == ONES or window.hashmap:
        made = None if window.stride == ONES else downsample(fine, window, out_range)
        kernel_map = _between(fine, made, window.size, window.stride, window.before, twins)
        coarse = fine if made is None else made
    else:
        coarse, kernel_map = _clipped(fine, window, out_range, twins)
        if math.prod(window.size) % 2:
            kernel_map = reordered_map(kernel_map, _x_fastest(window.size))
    return _keep(x, key, Route(fine, coarse, window, x.spatial_range, kernel_map, twins))


def route_up(x: SparseTensor, window: Window, dilation: Sizes) -> tuple[Route, KernelMap]:
    """The route that `x` came down by, whatever padding this layer has, and the map back."""
    stride = tuple(total // step for total, step in zip(x.stride, window.stride, strict=True))
    route = x._caches.kmaps.get((stride, window.size, window.stride, dilation))
    if window.stride == ONES:
        route = route_down(x, window if route is None else route.window, dilation)
    elif route is None:
        raise ValueError(
            f"a transposed convolution undoes one of the same kernel_size {window.size} and stride "
            f"{window.stride}, but this input, of stride {x.stride}, came through none"
        )
    elif route.coarse is not x.coords or not route.is_current():
        fine, down = route.fine.to(x.coords.device), route.window
        kernel_map = _between(fine, x.coords, down.size, down.stride, down.before, True)
        route = Route(fine, x.coords, down, route.fine_range, kernel_map)
    if route.way_back is None:
        route.way_back = inverse_map(route.kernel_map, route.fine if route.twins else None)
    return route, route.way_back
