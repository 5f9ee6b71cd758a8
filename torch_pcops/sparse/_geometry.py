"""The window of a sparse layer."""

from typing import Any, NamedTuple

from torch_pcops._arguments import integer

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


def per_axis(name: str, value: Any) -> tuple[Any, Any, Any]:
    """`value` for each of three axes, unless it is a sequence of three already."""
    if not isinstance(value, (tuple, list)):
        return value, value, value
    if len(value) != 3:
        raise ValueError(f"{name} must be one number or three, got {len(value)}")
    return value[0], value[1], value[2]


def triple(name: str, value: Any, low: int = 1, high: int = _MAX_STEP) -> Triple:
    x, y, z = per_axis(name, value)
    return integer(name, x, low, high), integer(name, y, low, high), integer(name, z, low, high)


def make_geometry(
    kernel_size: IntOrTriple = 3,
    stride: IntOrTriple = 1,
    padding: IntOrTriple | None = None,
    dilation: IntOrTriple = 1,
    transposed: bool = False,
    generative: bool = False,
) -> Geometry:
    size = triple("kernel_size", kernel_size, 1, _MAX_VOLUME)
    volume = size[0] * size[1] * size[2]
    if volume > _MAX_VOLUME:
        raise ValueError(f"kernel_size must have at most {_MAX_VOLUME} offsets, got {size}")
    stride, dilation = triple("stride", stride), triple("dilation", dilation)
    if padding is None:
        padding = [d * ((k - 1) // 2) for k, d in zip(size, dilation, strict=True)]
    padding = triple("padding", padding, 0, _MAX_PADDING)
    if generative and not transposed:
        raise ValueError("generative=True needs transposed=True")
    window = (*size, *stride, *padding, *dilation)
    key = f"{'generate' if generative else 'up' if transposed else 'down'}{window}"
    modes = bool(transposed), bool(generative)
    return Geometry(size, stride, padding, dilation, *modes, volume, window, key, f"down{window}")
