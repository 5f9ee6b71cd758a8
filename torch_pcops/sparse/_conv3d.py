"""Convolution of sparse tensors."""

from torch import Tensor

from torch_pcops._core.arguments import integer, tensor
from torch_pcops.sparse._convolve import convolve
from torch_pcops.sparse._geometry import Geometry, IntOrTriple, make_geometry
from torch_pcops.sparse._grouped import convolve_groups
from torch_pcops.sparse._levels import Level
from torch_pcops.sparse._map import KernelMap
from torch_pcops.sparse._map_cache import find_map, given_level, known_level
from torch_pcops.sparse._tensor import SparseTensor, require_same_voxels, require_sparse


def kernel_map(
    x: SparseTensor,
    kernel_size: IntOrTriple = 3,
    stride: IntOrTriple = 1,
    padding: IntOrTriple | None = None,
    dilation: IntOrTriple = 1,
    *,
    transposed: bool = False,
    generative: bool = False,
    out_coords: Tensor | SparseTensor | None = None,
) -> tuple[KernelMap, SparseTensor]:
    """Builds the map that :func:`conv3d` would, with the same arguments, and caches it on `x`.

    Calling it again on the result walks a whole network's levels without computing a feature, for
    instance in a loader worker. The maps then travel with `x`, and a network that finds them
    there neither synchronises nor builds any.

    Returns:
        The map, and the output voxels as a tensor without channels.

    Example:
        >>> x = SparseTensor(torch.ones(2, 1), torch.tensor([[0, 0, 0, 0], [0, 0, 0, 3]]))
        >>> down, coarse = kernel_map(x, (1, 1, 2), stride=2)
        >>> coarse.coords[:, 3], down.table
        (tensor([0, 1], dtype=torch.int32), tensor([[ 0, -1],
                [-1,  1]], dtype=torch.int32))
    """
    geometry = make_geometry(kernel_size, stride, padding, dilation, transposed, generative)
    found, level = find_map(x, geometry, out_coords)
    return found, x._on(level, x.feats.new_empty(level.coords.shape[0], 0))


def _cube_root(volume: int) -> int:
    size = 1
    while size**3 < volume:
        size += 1
    if size**3 != volume:
        raise ValueError(f"kernel_size must be given: weight's {volume} offsets are not a cube")
    return size


def _level_of_given_map(
    x: SparseTensor, geometry: Geometry, given: KernelMap, out_coords: Tensor | SparseTensor | None
) -> Level:
    require_sparse("x", x)
    if not isinstance(given, KernelMap):
        raise TypeError(f"kernel_map must be a KernelMap, got {type(given).__name__}")
    level = known_level(x._level, geometry, given_level(x._level, geometry, out_coords))
    if level is None:
        raise ValueError(
            "out_coords must come with the kernel_map of a layer that makes new voxels"
        )
    if (level.coords.shape[0], level.coords.device) != (given.rows_out, given.device):
        raise ValueError(
            f"kernel_map must have {level.coords.shape[0]} output rows on {level.coords.device}, "
            f"got {given}"
        )
    return level


def convolve_to_level(
    x: SparseTensor,
    level: Level,
    kernel_map: KernelMap,
    weight: Tensor,
    bias: Tensor | None,
    residual: SparseTensor | None,
    relu: bool,
    groups: int,
) -> SparseTensor:
    """:func:`conv3d`, once its output voxels and its map are known."""
    out, added = x._on(level, x.feats), None
    if residual is not None:
        require_same_voxels("residual", out, residual)
        added = residual.feats
    if groups == 1:
        out.feats = convolve(x.feats, weight, kernel_map, bias=bias, residual=added, relu=relu)
    else:
        out.feats = convolve_groups(x.feats, weight, kernel_map, groups, bias, added, relu)
    return out


def conv3d(
    x: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    kernel_size: IntOrTriple | None = None,
    stride: IntOrTriple = 1,
    padding: IntOrTriple | None = None,
    dilation: IntOrTriple = 1,
    *,
    transposed: bool = False,
    generative: bool = False,
    out_coords: Tensor | SparseTensor | None = None,
    kernel_map: KernelMap | None = None,
    residual: SparseTensor | None = None,
    relu: bool = False,
    groups: int = 1,
) -> SparseTensor:
    """A dense ``conv3d`` or ``conv_transpose3d``, evaluated at some voxels.

    On each axis, output p reads input ``stride * p - padding + dilation * j`` for j below the
    kernel's size. In a transposed layer, input p writes to that output instead.

    The output voxels are `out_coords` if given. Otherwise stride 1 keeps the voxels and their
    order, a strided layer gives every p that reads some input, a transposed one returns to the
    voxels that `x` came down from, and a generative one gives every voxel that an input reaches.
    New voxels are sorted by (batch, x, y, z), and counting them synchronises once. If `x` has a
    `shape`, those outside the dense layer's output are dropped.

    Args:
        x: the input, with Cin channels.
        weight: (K, Cin / groups, Cout), the offsets in a dense kernel's order, z fastest.
        bias: (Cout,).
        kernel_size: one size or three; by default the cube root of K.
        stride: one or three, as are `padding` and `dilation`.
        padding: by default ``dilation * ((kernel_size - 1) // 2)``.
        transposed: whether to go from coarse to fine.
        generative: whether a transposed layer, or one of stride 1, makes new voxels.
        out_coords: (M, 4) distinct voxels in units of the output's stride, or a tensor on them.
        kernel_map: a map from :func:`kernel_map`, to use instead of the cache of `x`. A layer that
            makes new voxels needs them as `out_coords` too.
        residual: a tensor on the output voxels, added in the same pass.
        relu: whether to rectify the result, in the same pass.
        groups: output channels read only their own group of the input's; Cin is depthwise.

    Example:
        >>> coords = torch.tensor([[0, 0, 0, 0], [0, 2, 0, 0]])
        >>> x = SparseTensor(torch.tensor([[1.0], [10.0]]), coords)
        >>> conv3d(x, torch.ones(27, 1, 1), dilation=2).feats
        tensor([[11.],
                [11.]])
    """
    volume = tensor("weight", weight, "K", "Cin", "Cout").shape[0]
    groups = integer("groups", groups, 1)
    size = _cube_root(volume) if kernel_size is None else kernel_size
    geometry = make_geometry(size, stride, padding, dilation, transposed, generative)
    if volume != geometry.volume:
        raise ValueError(
            f"weight must have {geometry.volume} offsets for kernel_size {size}, got {volume}"
        )
    if kernel_map is None:
        kernel_map, level = find_map(x, geometry, out_coords)
    else:
        level = _level_of_given_map(x, geometry, kernel_map, out_coords)
    return convolve_to_level(x, level, kernel_map, weight, bias, residual, relu, groups)
