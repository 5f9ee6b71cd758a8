"""Convolution weights of other sparse libraries, in our layout."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torch_pcops.sparse._geometry import Geometry, IntOrTriple, make_geometry

# The sources that keep a kernel's three axes, and the order of their weight's axes.
_AXES = {
    "spconv": "Cout, {}, Cin",
    "spconv-2": "Cout, {}, Cin",
    "spconv-2.1-native": "{}, Cout, Cin",
    "spconv-1": "{}, Cin, Cout",
    "mmcv": "{}, Cin, Cout",
}
_HASHMAP = "torchsparse-2.1-hashmap"
_SOURCES = "torchsparse-1.4", "torchsparse-2.1", _HASHMAP, *_AXES, "minkowski"
_ONES = 1, 1, 1


def _stacked(weight: Tensor, size: tuple[int, ...], x_fastest: bool) -> Tensor:
    """From (K, Cin, Cout), or (Cin, Cout) for a single offset."""
    volume = size[0] * size[1] * size[2]
    stack = weight[None] if weight.dim() == 2 else weight
    if stack.dim() != 3 or stack.shape[0] != volume:
        raise ValueError(f"weight must have shape ({volume}, Cin, Cout), got {tuple(weight.shape)}")
    return stack.unflatten(0, size[::-1]).transpose(0, 2).flatten(0, 2) if x_fastest else stack


def _from_spconv(weight: Tensor, source: str, g: Geometry) -> Tensor:
    axes, shape = _AXES[source], tuple(weight.shape)
    kernel_first = weight.movedim(0, -1) if axes.startswith("Cout") and shape else weight
    if len(shape) != 5 or kernel_first.shape[:3] != g.kernel_size:
        raise ValueError(
            f"weight must have shape ({axes.format(str(g.kernel_size)[1:-1])}) for source "
            f"{source!r}, got {shape}; each version of spconv has its own source"
        )
    if source == "spconv" and shape[:3] == g.kernel_size:
        warnings.warn(
            f"a weight of {shape} is read as spconv 2.2's, from {shape[4]} channels to {shape[0]}, "
            "but fits older layouts too: name the source as 'spconv-2', 'spconv-1' or 'mmcv'",
            stacklevel=3,
        )
    if g.volume == 1 and g.transposed and not g.generative:
        raise ValueError("spconv's SparseInverseConv3d of kernel_size 1 stays on the coarse voxels")
    stack = kernel_first.flatten(0, 2)
    stack = stack.mT if axes.endswith("Cout, Cin") else stack
    # Every version multiplies by the memory of a pointwise weight, read as (Cin, Cout).
    return weight.reshape(stack.shape) if g.volume == 1 and g.stride == _ONES else stack


def _padding(source: str, g: Geometry) -> IntOrTriple:
    """Where the source starts its window. `g` has the padding that it was given."""
    centred = [d * ((k - 1) // 2) for k, d in zip(g.kernel_size, g.dilation, strict=True)]
    if source == "minkowski":
        return [c if k % 2 else 0 for k, c in zip(g.kernel_size, centred, strict=True)]
    if source == "torchsparse-2.1" and g.stride == _ONES:
        return centred if g.volume % 2 else 0
    if source == "torchsparse-2.1":
        return _layer_padding(g)
    if source not in _AXES:
        return centred
    if g.stride != _ONES or g.transposed or g.generative:
        return g.padding
    if source in ("spconv-1", "mmcv"):  # whatever the dilation
        return [k // 2 for k in g.kernel_size]
    if g.volume % 2 == 0:
        raise ValueError(f"spconv's SubMConv3d needs an odd kernel_size, got {g.kernel_size}")
    return centred


def _layer_padding(g: Geometry) -> tuple[int, ...]:
    """torchsparse 2.1's Conv3d centres each odd axis of stride 1."""
    axes = zip(g.kernel_size, g.stride, g.padding, strict=True)
    return tuple(k // 2 if k % 2 and s == 1 else given for k, s, given in axes)


def _has_our_voxels(source: str, given: Geometry, g: Geometry) -> bool:
    """Whether the source, too, outputs every voxel that reads an input."""
    if g.stride == _ONES or g.transposed or source == "torchsparse-2.1" or source in _AXES:
        return True
    axes = list(zip(g.kernel_size, g.stride, g.padding, g.dilation, strict=True))
    if source == "minkowski" or all(s in (1, k) for k, s, _, _ in axes):
        # Its outputs are the inputs rounded down, which is ours only if the windows tile the grid.
        return all(k == s and p == 0 and (d == 1 or k == 1) for k, s, p, d in axes)
    if source == _HASHMAP:  # its outputs follow the padding, though its window does not
        return _layer_padding(given) == g.padding
    # Its outputs lie at the inputs plus the offsets, and ours at the inputs minus them.
    return g.volume % 2 == 1


def _parameters(layer: Any, source: str) -> tuple[Tensor, Tensor | None]:
    """The weight and the bias, of a weight or a state dict."""
    name = "weight" if source in _AXES else "kernel"
    state = layer if isinstance(layer, Mapping) else {name: layer}
    if not {name} <= state.keys() <= {name, "bias"}:
        raise ValueError(
            f"a state dict of {source} must hold one layer's {name!r} and any 'bias', got "
            f"{list(state)}"
        )
    for value in state.values():
        if not isinstance(value, Tensor):
            raise TypeError(f"weight must be a tensor, got {type(value).__name__}")
    return state[name].detach(), state.get("bias")


def convert_weight(
    weight: Tensor | Mapping[str, Tensor],
    source: str,
    kernel_size: IntOrTriple,
    stride: IntOrTriple = 1,
    padding: IntOrTriple = 0,
    dilation: IntOrTriple = 1,
    *,
    transposed: bool = False,
    own_voxels: bool = True,
    generative: bool = False,
    bounded: bool | None = None,
) -> tuple[Any, dict[str, Any]]:
    """Another library's convolution as a weight and the arguments of a ``nn.SparseConv3d``.

    Feed that layer the same three coordinate columns in the same order, divided by the tensor's
    stride. spconv and mmcv drop outputs beyond the edge of their grid: for their answers, give the
    ``SparseTensor`` their `spatial_shape` as its `shape`.

    Args:
        weight: the layer's `kernel` or `weight`, or its state dict, which may hold a bias.
        source: "torchsparse-1.4"; "torchsparse-2.1", or "torchsparse-2.1-hashmap" for that
            `kmap_mode`; "spconv-2" or "spconv" for (Cout, *kernel_size, Cin), "spconv-2.1-native"
            for (*kernel_size, Cout, Cin), "spconv-1" or "mmcv" for (*kernel_size, Cin, Cout);
            or "minkowski".
        kernel_size: as that layer was given it, like `stride`, `padding` and `dilation`.
            torchsparse ignores dilation, and so the result has none.
        transposed: whether the layer goes to a finer level. For a ``SparseInverseConv3d``, give
            the geometry of the layer that it undoes.
        own_voxels: False if you will pass `out_coords` to the layer, so that only its windows have
            to match the source's.
        generative: whether a transposed layer, or one of stride 1, makes new voxels, as spconv's
            ``SparseConvTranspose3d`` and ``SparseConv3d`` do. Otherwise stride 1 is ``SubMConv3d``.
        bounded: whether you give the tensor that `shape`. Until you say, a layer whose answers
            depend on it warns.

    Returns:
        A new (K, Cin, Cout) weight, or a state dict if given one, and keyword arguments for
        ``nn.SparseConv3d``.

    Raises:
        ValueError: if the layer would give other voxels than the source's, as for a MinkowskiEngine
            kernel of 3 at stride 2.

    Example:
        >>> state = {"kernel": torch.randn(8, 4, 16), "bias": torch.randn(1, 16)}
        >>> state, options = convert_weight(state, "minkowski", kernel_size=2, stride=2)
        >>> state["weight"].shape, state["bias"].shape, options["bias"]
        (torch.Size([8, 4, 16]), torch.Size([16]), True)
    """
    if source not in _SOURCES:
        raise ValueError(f"source must be one of {', '.join(map(repr, _SOURCES))}, got {source!r}")
    kernel, bias = _parameters(weight, source)
    given = make_geometry(kernel_size, stride, padding, dilation, transposed, generative)
    if any(given.padding) and source in ("torchsparse-1.4", "minkowski"):
        raise ValueError(f"padding must be 0, since {source} has none, got {padding}")
    if generative and not (source in _AXES or (source == "minkowski" and transposed)):
        raise ValueError(f"generative must be False: {source} makes no such voxels as ours")
    if source.startswith("torchsparse"):
        given = given._replace(dilation=_ONES)
    window = kernel_size, stride, _padding(source, given), given.dilation
    g = make_geometry(*window, transposed, generative)
    if own_voxels and not _has_our_voxels(source, given, g):
        raise ValueError(
            f"with kernel_size {g.kernel_size} and stride {g.stride}, {source} outputs other "
            "voxels than every one that reads an input: set own_voxels=False, and give the layer "
            "those voxels as out_coords"
        )
    if source in _AXES:
        stack = _from_spconv(kernel, source, g)
    else:
        stack = _stacked(kernel, g.kernel_size, source == "minkowski" or g.volume % 2 == 1)
    makes_voxels = own_voxels and (generative or (g.stride != _ONES and not transposed))
    if source in _AXES and makes_voxels and bounded is None:
        warnings.warn(
            f"{source} drops this layer's outputs beyond its grid, which changes later layers: "
            "give the SparseTensor that spatial_shape as its shape, and pass bounded=True",
            stacklevel=2,
        )
    options: dict[str, Any] = {"in_channels": stack.shape[1], "out_channels": stack.shape[2]}
    names = "kernel_size", "stride", "padding", "dilation", "transposed"
    options |= {name: getattr(g, name) for name in (*names, *["generative"] * g.generative)}
    state = {"weight": stack.contiguous().clone()}
    if bias is not None:
        if bias.shape not in ((stack.shape[2],), (1, stack.shape[2])):
            raise ValueError(f"bias must have {stack.shape[2]} channels, got {tuple(bias.shape)}")
        state["bias"], options["bias"] = bias.detach().flatten().clone(), True
    return state if isinstance(weight, Mapping) else state["weight"], options
