"""How a convolution or a pool finds its output voxels and its map."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_pcops._core.operator import is_eager
from torch_pcops.compat._shared.sparse_rows import first_rows
from torch_pcops.compat.spconv import ConvAlgo
from torch_pcops.compat.spconv.pytorch._voxels import Voxels
from torch_pcops.compat.spconv.pytorch.core import SparseConvTensor, expand_nd
from torch_pcops.compat.spconv.pytorch.modules import SparseModule
from torch_pcops.compat.spconv.pytorch.ops import get_conv_output_size, get_deconv_output_size
from torch_pcops.sparse._engine import (
    Geometry,
    KernelMap,
    inverse_map,
    make_geometry,
    map_between,
    map_to_new_voxels,
)

_MOST_VOXELS = "max_num_voxels_during_training"

# The keys that some inverse layer has. Detectors name their strided layers too, but never go back
# up, so the maps under other keys are not kept. One that is wanted after all is built again.
undone_keys: set[Any] = set()


@dataclass(eq=False)
class IndiceData:
    """An entry of `indice_dict`: one layer's input, output and window."""

    inputs: Voxels
    outputs: Voxels
    spatial_shape: list[int]
    out_spatial_shape: list[int]
    geometry: Geometry
    is_subm: bool
    kernel_map: KernelMap | None
    way_back: KernelMap | None = None
    # A submanifold layer's kernel size, dilation and shape, end to end, for a quick comparison.
    sizes: list[int] | None = None

    @property
    def indices(self) -> Tensor:
        return self.inputs.indices

    @property
    def out_indices(self) -> Tensor:
        return self.outputs.indices

    def __getstate__(self) -> dict[str, Any]:
        """A copy builds its maps again."""
        return vars(self) | {"kernel_map": None, "way_back": None}


@functools.lru_cache(256)
def _three_axes(subm: bool, transposed: bool, *values: int) -> Geometry:
    """From the sizes, strides, paddings and dilations of one to three axes, end to end."""
    ndim = len(values) // 4
    size, stride, padding, dilation = (
        (*values[i * ndim : (i + 1) * ndim], *(unused,) * (3 - ndim))
        for i, unused in enumerate((1, 1, 0, 1))
    )
    if not subm:
        return make_geometry(size, stride, padding, dilation, transposed, True)
    if not all(n % 2 for n in size):
        raise ValueError(f"a submanifold layer needs an odd kernel_size, got {size[:ndim]}")
    return make_geometry(size, 1, None, dilation)


def _is_capturing(coords: Tensor) -> bool:
    return coords.is_cuda and torch.cuda.is_current_stream_capturing()


def _voxels_of(x: SparseConvTensor) -> Voxels:
    known = x._voxels
    if known is None or known.stamp is None or not known.hold(x.indices):
        known = x._voxels = Voxels(x.indices)
        # Gradients must know. Asking now, before much is queued, is cheaper than once for each map.
        if torch.is_grad_enabled() and is_eager(known.coords) and not _is_capturing(known.coords):
            known.distinct = bool(first_rows(known.coords).all())
    return known


def _new_voxels(inputs: Voxels, geometry: Geometry, shapes: list[list[int]]) -> tuple[Voxels, Any]:
    """What a layer makes on the way from one shape to the other, and its map."""
    ndim, (maker, counts) = len(shapes[0]), inputs.later
    # A write to indices that were made in inference mode could not be seen.
    inferring = torch.is_inference_mode_enabled()
    with torch.inference_mode(False) if inferring else contextlib.nullcontext():
        coords, kernel_map, counts = map_to_new_voxels(
            inputs.coords,
            geometry,
            counts if maker == (geometry.key, shapes[0]) else (),
            shape=(*shapes[1], 1, 1)[:3],
            duplicates=not inputs.distinct,
        )
        outputs = Voxels(coords if ndim == 3 else coords[:, : 1 + ndim].contiguous(), coords)
    outputs.later = (geometry.key, shapes[1]), counts
    return outputs, kernel_map


def eagerly(forward: Callable[..., SparseConvTensor], *args: Any) -> SparseConvTensor:
    """Leaves a layer out of a compiled graph, which sees neither identities nor versions."""
    return torch.compiler.disable(forward)(*args)


def _require_same(key: Any, **pairs: tuple[Any, Any]) -> None:
    for name, (expected, got) in pairs.items():
        if expected != got:
            raise ValueError(f"indice_key {key!r} is for {name} {expected}, got {got}")


class WindowLayer(SparseModule):
    """The part that convolutions and pools share."""

    transposed = inverse = False
    output_padding: list[int]

    def __init__(
        self,
        ndim: int,
        window: tuple[Any, Any, Any, Any],
        subm: bool,
        indice_key: Any,
        algo: ConvAlgo | None,
        record_voxel_count: bool,
        name: str | None,
    ) -> None:
        super().__init__(name)
        if ndim not in (1, 2, 3):
            raise NotImplementedError(
                f"spconv.pytorch.{type(self).__name__}: torch_pcops has sparse layers in one to "
                f"three dimensions, not {ndim}"
            )
        names = "kernel_size", "stride", "padding", "dilation"
        self.kernel_size, self.stride, self.padding, self.dilation = (
            expand_nd(ndim, value, what) for value, what in zip(window, names, strict=True)
        )
        self.ndim, self.subm, self.indice_key = ndim, subm, indice_key
        self.algo = ConvAlgo.MaskImplicitGemm if algo is None else algo
        self.record_voxel_count = record_voxel_count
        if record_voxel_count and not subm:
            self.register_buffer(_MOST_VOXELS, torch.zeros(1, dtype=torch.int32))
            self.register_load_state_dict_pre_hook(_add_voxel_count)
        self._geometry()

    def get_max_num_voxels(self) -> Tensor | None:
        return getattr(self, _MOST_VOXELS, None)

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation", "indice_key"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def _geometry(self) -> Geometry:
        """Found on each call, since clients may assign to the window."""
        return _three_axes(
            self.subm,
            self.transposed,
            *self.kernel_size,
            *self.stride,
            *self.padding,
            *self.dilation,
        )

    def _features(self, x: SparseConvTensor) -> Tensor:
        """Those of `x`, if it suits this layer."""
        if not isinstance(x, SparseConvTensor):
            raise TypeError(f"input must be a SparseConvTensor, got {type(x).__name__}")
        feats, indices = x._features, x.indices
        if not isinstance(feats, Tensor) or not isinstance(indices, Tensor):
            kinds = f"{type(feats).__name__} and {type(indices).__name__}"
            raise TypeError(f"features and indices must be tensors, got {kinds}")
        if feats.dim() != 2 or indices.shape != (feats.shape[0], 1 + self.ndim):
            raise ValueError(
                f"features must have shape (N, C) and indices (N, {1 + self.ndim}), got "
                f"{tuple(feats.shape)} and {tuple(indices.shape)}"
            )
        return feats

    def _route(self, x: SparseConvTensor) -> tuple[SparseConvTensor, KernelMap]:
        """The output, still with the input's features, and the map to it."""
        key, out = self.indice_key, x.replace_feature(x._features)
        entry = x.indice_dict.get(key)
        if self.inverse:
            kernel_map = self._way_back(x, entry)
            assert entry is not None
            out._voxels, out.indices = entry.inputs, entry.inputs.indices
            out.spatial_shape = [*entry.spatial_shape]
            return out, kernel_map
        if entry is not None and self._may_reuse(x, entry) and entry.kernel_map is not None:
            out._voxels = entry.inputs
            return out, entry.kernel_map
        entry, kernel_map = self._build(x)
        out._voxels, out.indices = entry.outputs, entry.outputs.indices
        out.spatial_shape = [*entry.out_spatial_shape]
        if key is not None:
            out.indice_dict = {**x.indice_dict, key: entry}
        return out, kernel_map

    def _may_reuse(self, x: SparseConvTensor, entry: IndiceData) -> bool:
        if not (self.subm and entry.is_subm):
            raise ValueError(
                f"indice_key {self.indice_key!r} is taken, and only submanifold layers share one"
            )
        same = entry.sizes == [*self.kernel_size, *self.dilation, *x.spatial_shape]
        if same and entry.inputs.hold(x.indices):
            return True
        geometry = self._geometry()
        _require_same(
            self.indice_key,
            kernel_size=(entry.geometry.kernel_size, geometry.kernel_size),
            dilation=(entry.geometry.dilation, geometry.dilation),
            spatial_shape=(entry.spatial_shape, list(x.spatial_shape)),
            rows=(entry.indices.shape[0], x.indices.shape[0]),
        )
        return entry.inputs.hold(x.indices)

    def _build(self, x: SparseConvTensor) -> tuple[IndiceData, KernelMap]:
        inputs, geometry, shape = _voxels_of(x), self._geometry(), [*x.spatial_shape]
        if len(shape) != self.ndim:
            raise ValueError(f"spatial_shape must have {self.ndim} sizes, got {shape}")
        if self.subm:
            kernel_map = inputs.maps.get(geometry.key)
            if kernel_map is None:
                kernel_map = inputs.maps[geometry.key] = map_between(
                    inputs.coords, None, geometry.window, duplicates=not inputs.distinct
                )
            entry = IndiceData(inputs, inputs, shape, shape, geometry, True, kernel_map)
            entry.sizes = [*self.kernel_size, *self.dilation, *shape]
            return entry, kernel_map
        window = shape, self.kernel_size, self.stride, self.padding, self.dilation
        if self.transposed:
            out_shape = get_deconv_output_size(*window, self.output_padding)
        else:
            out_shape = get_conv_output_size(*window)
        if min(out_shape) < 1:
            raise ValueError(f"spatial_shape {shape} is too small for {self}: it gives {out_shape}")
        outputs, kernel_map = _new_voxels(inputs, geometry, [shape, out_shape])
        if self.record_voxel_count:
            self.get_buffer(_MOST_VOXELS).clamp_(min=kernel_map.rows_out)
        kept = kernel_map if self.indice_key in undone_keys else None
        return IndiceData(inputs, outputs, shape, out_shape, geometry, False, kept), kernel_map

    def _way_back(self, x: SparseConvTensor, entry: IndiceData | None) -> KernelMap:
        key = self.indice_key
        if entry is None or entry.is_subm:
            strided = [name for name, other in x.indice_dict.items() if not other.is_subm]
            raise ValueError(
                f"indice_key must name a convolution or pool that the input came through, one of "
                f"{strided}, got {key!r}"
            )
        _require_same(
            key,
            kernel_size=(entry.geometry.kernel_size[: self.ndim], tuple(self.kernel_size)),
            spatial_shape=(entry.out_spatial_shape, list(x.spatial_shape)),
            rows=(entry.out_indices.shape[0], x.indices.shape[0]),
        )
        if entry.way_back is None:
            undone_keys.add(key)
            down = entry.kernel_map
            if down is None:
                shapes = [entry.spatial_shape, entry.out_spatial_shape]
                made, down = _new_voxels(Voxels(entry.indices), entry.geometry, shapes)
                if not torch.equal(made.indices, entry.out_indices):
                    raise ValueError(f"the indices of indice_key {key!r} have been written to")
            entry.way_back = inverse_map(down)
        return entry.way_back


def _add_voxel_count(layer: WindowLayer, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A checkpoint may come from a network that did not count."""
    state.setdefault(prefix + _MOST_VOXELS, torch.zeros(1, dtype=torch.int32))
