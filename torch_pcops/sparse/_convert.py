"""Convolution weights of other sparse libraries, in our layout."""

from typing import Any

from torch import Tensor

from torch_pcops.sparse._geometry import Geometry, IntOrTriple, make_geometry

_SOURCES = "torchsparse-1.4", "torchsparse-2.1", "spconv", "minkowski"


def _stacked(weight: Tensor, size: tuple[int, ...], x_fastest: bool) -> Tensor:
    """From (K, Cin, Cout), or (Cin, Cout) for a single offset."""
    volume = size[0] * size[1] * size[2]
    stack = weight[None] if weight.dim() == 2 else weight
    if stack.dim() != 3 or stack.shape[0] != volume:
        raise ValueError(f"weight must have shape ({volume}, Cin, Cout), got {tuple(weight.shape)}")
    return stack.unflatten(0, size[::-1]).transpose(0, 2).flatten(0, 2) if x_fastest else stack


def _from_spconv(weight: Tensor, g: Geometry) -> Tensor:
    if weight.dim() != 5 or weight.shape[1:4] != g.kernel_size:
        raise ValueError(
            f"weight must have shape (Cout, {str(g.kernel_size)[1:-1]}, Cin), as in spconv 2.2 and "
            f"later, got {tuple(weight.shape)}"
        )
    if g.volume == 1 and g.transposed:
        raise ValueError("spconv's SparseInverseConv3d of kernel_size 1 stays on the coarse voxels")
    if g.volume == 1 and g.stride == (1, 1, 1):
        # spconv multiplies by such a weight's memory, read as (Cin, Cout).
        return weight.reshape(1, weight.shape[4], weight.shape[0])
    return weight.flatten(1, 3).permute(1, 2, 0)


def _padding(source: str, g: Geometry) -> IntOrTriple:
    """Where the source starts its window. `g` has the padding that it was given."""
    keeps_grid = g.stride == (1, 1, 1)
    centred = [d * ((k - 1) // 2) for k, d in zip(g.kernel_size, g.dilation, strict=True)]
    if source == "minkowski":
        return [c if k % 2 else 0 for k, c in zip(g.kernel_size, centred, strict=True)]
    if source == "torchsparse-2.1" and keeps_grid:
        return centred if g.volume % 2 else 0
    if source == "torchsparse-2.1":
        axes = zip(g.kernel_size, g.stride, centred, g.padding, strict=True)
        return [c if k % 2 and s == 1 else given for k, s, c, given in axes]
    if source == "spconv" and keeps_grid and g.volume % 2 == 0:
        raise ValueError(f"spconv's SubMConv3d needs an odd kernel_size, got {g.kernel_size}")
    return g.padding if source == "spconv" and not keeps_grid else centred


def _has_our_voxels(source: str, g: Geometry) -> bool:
    """Whether the source, too, outputs every voxel that reads an input."""
    if g.stride == (1, 1, 1) or g.transposed or source in ("torchsparse-2.1", "spconv"):
        return True
    axes = list(zip(g.kernel_size, g.stride, g.padding, g.dilation, strict=True))
    if source == "minkowski" or all(s in (1, k) for k, s, _, _ in axes):
        # Its outputs are the inputs rounded down, which is ours only if the windows tile the grid.
        return all(k == s and p == 0 and (d == 1 or k == 1) for k, s, p, d in axes)
    # Its outputs lie at the inputs plus the offsets, and ours at the inputs minus them.
    return g.volume % 2 == 1


def convert_weight(
    weight: Tensor,
    source: str,
    kernel_size: IntOrTriple,
    stride: IntOrTriple = 1,
    padding: IntOrTriple = 0,
    dilation: IntOrTriple = 1,
    *,
    transposed: bool = False,
    own_voxels: bool = True,
) -> tuple[Tensor, dict[str, Any]]:
    """Another library's convolution as a weight and the arguments of a ``nn.SparseConv3d``.

    Feed that layer the same three coordinate columns in the same order, divided by the tensor's
    stride. A bias needs no conversion. The other libraries drop a strided layer's outputs beyond
    the edge of their grid; ours has no edge, so it keeps them.

    Args:
        weight: the layer's `kernel`, or spconv's `weight`.
        source: "torchsparse-1.4", "torchsparse-2.1", "spconv" (2.2 and later) or "minkowski".
        kernel_size: as that layer was given it, like `stride`, `padding` and `dilation`.
            torchsparse ignores dilation, and so the result has none. A spconv layer of stride 1 is
            taken for a ``SubMConv3d``.
        transposed: whether the layer returns to a finer level. For spconv's
            ``SparseInverseConv3d``, give the geometry of the layer that it undoes.
        own_voxels: False if you will pass `out_coords` to the layer, so that only its windows have
            to match the source's.

    Returns:
        A new (K, Cin, Cout) weight, and keyword arguments for ``nn.SparseConv3d``.

    Raises:
        ValueError: if the layer would give other voxels than the source's, as for a MinkowskiEngine
            kernel of 3 at stride 2.

    Example:
        >>> weight, options = convert_weight(torch.randn(8, 3, 3, 3, 4), "spconv", 3, 2, 1)
        >>> weight.shape, options["padding"]
        (torch.Size([27, 4, 8]), (1, 1, 1))
    """
    if source not in _SOURCES:
        raise ValueError(f"source must be one of {', '.join(map(repr, _SOURCES))}, got {source!r}")
    if not isinstance(weight, Tensor):
        raise TypeError(f"weight must be a tensor, got {type(weight).__name__}")
    given = make_geometry(kernel_size, stride, padding, dilation, transposed)
    if any(given.padding) and source in ("torchsparse-1.4", "minkowski"):
        raise ValueError(f"padding must be 0, since {source} has none, got {padding}")
    if source.startswith("torchsparse"):
        given = given._replace(dilation=(1, 1, 1))
    g = make_geometry(kernel_size, stride, _padding(source, given), given.dilation, transposed)
    if own_voxels and not _has_our_voxels(source, g):
        raise ValueError(
            f"with kernel_size {g.kernel_size} and stride {g.stride}, {source} outputs other "
            "voxels than every one that reads an input: set own_voxels=False, and give the layer "
            "those voxels as out_coords"
        )
    if source == "spconv":
        stack = _from_spconv(weight.detach(), g)
    else:
        stack = _stacked(weight.detach(), g.kernel_size, source == "minkowski" or g.volume % 2 == 1)
    options = {"in_channels": stack.shape[1], "out_channels": stack.shape[2]}
    names = "kernel_size", "stride", "padding", "dilation", "transposed"
    return stack.contiguous().clone(), options | {name: getattr(g, name) for name in names}
