"""The window of a sparse layer."""

import functools
from collections.abc import Callable, Sequence
from operator import index
from typing import Any, NamedTuple

from torch.compiler import is_compiling

from torch_pcops._core.arguments import integer

Triple = tuple[int, int, int]
IntOrTriple = int | tuple[int, ...] | list[int]

_MAX_VOLUME = 2**15
_MAX_STEP = 2**14
_MAX_PADDING = 2**29


class Geometry(NamedTuple):
    """On each axis, coarse voxel p meets the fine voxels stride * p - padding + dilation * j."""

    kernel_size: Triple
    stride: Triple
    padding: Triple
    dilation: Triple
    transposed: bool
    generative: bool
    volume: int
    window: tuple[int, ...]  # the four triples, as the operators take them
    key: str  # names the geometry in a cache
    down_key: str  # the key that it would have if it were not transposed

    @property
    def uses_every_input(self) -> bool:
        """Whether every input is sure to meet a voxel of the output's grid."""
        axes = zip(self.kernel_size, self.stride, self.dilation, strict=True)
        return self.transposed or all(s == 1 or (k >= s and d == 1) for k, s, d in axes)

    @property
    def tiles(self) -> bool:
        """Whether the windows cut the input's grid into boxes."""
        return (
            not self.transposed and self.kernel_size == self.stride and self.dilation == (1, 1, 1)
        )

    def output_shape(self, shape: Sequence[int]) -> Triple:
        """The grid that a dense layer makes from one of `shape`. An axis may have no room left."""
        sizes = []
        for axis, size in enumerate(shape):
            stride, padding = self.stride[axis], self.padding[axis]
            reach = self.dilation[axis] * (self.kernel_size[axis] - 1) - 2 * padding
            last = (size - 1) * stride + reach if self.transposed else (size - 1 - reach) // stride
            sizes.append(min(max(last + 1, 0), 2**31 - 1))
        return sizes[0], sizes[1], sizes[2]


def per_axis(name: str, value: Any) -> tuple[Any, Any, Any]:
    """`value` for each of three axes, unless it is a sequence of three already."""
    if not isinstance(value, (int, float, tuple, list)) and hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, (tuple, list)):
        return value, value, value
    if len(value) != 3:
        raise ValueError(f"{name} must be one number or three, got {len(value)}")
    return value[0], value[1], value[2]


def triple(name: str, value: Any, low: int, high: int) -> Triple:
    x, y, z = per_axis(name, value)
    return integer(name, x, low, high), integer(name, y, low, high), integer(name, z, low, high)


def constant_triple(name: str, value: Any, low: int = 1, high: int = _MAX_STEP) -> Triple:
    """Windows and grids name maps in a cache, so tracing must not leave them symbolic."""
    x, y, z = triple(name, value, low, high)
    return index(x), index(y), index(z)


def _checked_geometry(
    kernel_size: IntOrTriple,
    stride: IntOrTriple,
    padding: IntOrTriple | None,
    dilation: IntOrTriple,
    transposed: bool,
    generative: bool,
) -> Geometry:
    size = constant_triple("kernel_size", kernel_size, 1, _MAX_VOLUME)
    volume = size[0] * size[1] * size[2]
    if volume > _MAX_VOLUME:
        raise ValueError(f"kernel_size must have at most {_MAX_VOLUME} offsets, got {size}")
    stride, dilation = constant_triple("stride", stride), constant_triple("dilation", dilation)
    if padding is None:
        padding = [d * ((k - 1) // 2) for k, d in zip(size, dilation, strict=True)]
    padding = constant_triple("padding", padding, 0, _MAX_PADDING)
    window = (*size, *stride, *padding, *dilation)
    if transposed:
        key = f"{'generate' if generative else 'up'}{window}"
    else:
        key = f"{'expand' if generative and stride == (1, 1, 1) else 'down'}{window}"
    modes = transposed, generative
    return Geometry(size, stride, padding, dilation, *modes, volume, window, key, f"down{window}")


_cubic_geometry: Callable[..., Geometry] = functools.lru_cache(256)(_checked_geometry)


def make_geometry(
    kernel_size: IntOrTriple = 3,
    stride: IntOrTriple = 1,
    padding: IntOrTriple | None = None,
    dilation: IntOrTriple = 1,
    transposed: bool = False,
    generative: bool = False,
) -> Geometry:
    """Checking takes longer than launching a kernel, so plain integers are checked only once."""
    plain = type(kernel_size) is int and type(stride) is int and type(dilation) is int
    cached = plain and (padding is None or type(padding) is int) and not is_compiling()
    make = _cubic_geometry if cached else _checked_geometry
    return make(kernel_size, stride, padding, dilation, bool(transposed), bool(generative))
