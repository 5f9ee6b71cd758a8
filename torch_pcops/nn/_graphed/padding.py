"""Inputs of a fixed size: each level of voxels has a capacity, and its size stays on the device."""

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_pcops.nn._graphed.nested import Leaf, dense_part
from torch_pcops.sparse._geometry import Geometry
from torch_pcops.sparse._levels import Level
from torch_pcops.sparse._map_cache import add_padded_level, find_map
from torch_pcops.sparse._tensor import SparseTensor, on_level

# A level's name in every call: the place of the first input on its root, and its path from there.
Name = tuple[int, str]


def roots_of(leaves: Sequence[Leaf]) -> list[int | None]:
    """For each sparse tensor, the place of the first one on the same voxels."""
    firsts: dict[int, int] = {}
    return [
        firsts.setdefault(id(leaf.coords), place) if isinstance(leaf, SparseTensor) else None
        for place, leaf in enumerate(leaves)
    ]


def _fresh_level(x: SparseTensor, coords: Tensor) -> Level:
    return Level(coords, x.stride, shape=x.shape, batch_size=x._level.batch_size)


def _on_roots(
    roots: Sequence[int | None], firsts: dict[int, SparseTensor], dense: Any
) -> list[Leaf]:
    pairs = zip(roots, dense, strict=True)
    return [x if root is None else firsts[root].with_feats(x) for root, x in pairs]


def fresh_copies(leaves: Sequence[Leaf]) -> list[Leaf]:
    """Outside autograd, and without cached maps or ancestors."""
    roots, dense = roots_of(leaves), [dense_part(leaf).detach().clone() for leaf in leaves]
    firsts = {
        place: on_level(_fresh_level(x, x.coords.clone()), dense[place])
        for place, x in enumerate(leaves)
        if isinstance(x, SparseTensor)
    }
    return _on_roots(roots, firsts, dense)


class _Step(NamedTuple):
    """A map that the model asks for, between the levels at two slots."""

    source: int
    target: int
    geometry: Geometry
    convolves: bool


class Survey:
    """The levels and maps that a model has made from `fresh_copies`. Each level gets a slot."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self.roots = roots_of(leaves)
        self.names: list[Name] = []
        self.rows: list[int] = []
        self.steps: list[_Step] = []
        self.clouds: dict[int, int] = {}
        for root, x in enumerate(leaves):
            if isinstance(x, SparseTensor) and self.roots[root] == root:
                self.clouds[root] = x.count_clouds()
                self._add_levels(root, x)

    def _add_levels(self, root: int, x: SparseTensor) -> None:
        slots: dict[Level, int] = {}

        def slot_of(level: Level) -> int:
            if level not in slots:
                slots[level] = len(self.names)
                self.names.append((root, level.path))
                self.rows.append(level.coords.shape[0])
            return slots[level]

        slot_of(x._level)
        for entry in x._maps.values():
            if entry.geometry is not None and entry.source in slots:
                ends = slots[entry.source], slot_of(entry.target)
                convolves = entry.kernel_map._own.plan is not None
                self.steps.append(_Step(*ends, entry.geometry, convolves))


class PaddedInputs:
    """Memory for any inputs like `leaves`, whose levels have `capacities` rows.

    Attributes:
        dense: each input, or its features.
        sizes: the voxels at each slot, and then each root's highest batch index.
        firsts: what `build` has made of the first input on each root.
    """

    def __init__(self, leaves: Sequence[Leaf], survey: Survey, capacities: Sequence[int]) -> None:
        self.survey, self.capacities = survey, capacities
        self.slots = {root: slot for slot, (root, path) in enumerate(survey.names) if not path}
        self.sizes = dense_part(leaves[0]).new_zeros(
            len(capacities) + len(self.slots), dtype=torch.int64
        )
        self.dense: list[Tensor] = []
        self.firsts: dict[int, SparseTensor] = {}
        for place, (leaf, root) in enumerate(zip(leaves, survey.roots, strict=True)):
            x = dense_part(leaf)
            if isinstance(leaf, SparseTensor) and root is not None:
                rows = capacities[self.slots[root]]
                static = x.new_empty(rows, x.shape[1])
                if root == place:
                    self.firsts[root] = on_level(
                        _fresh_level(leaf, leaf.coords.new_empty(rows, 4)), static
                    )
            else:
                static = torch.empty_like(x)
            self.dense.append(static.requires_grad_(x.requires_grad and torch.is_grad_enabled()))
        self.load(leaves)

    def load(self, leaves: Sequence[Any]) -> bool:
        """Copies the inputs in, unless one has too many voxels."""
        if any(len(leaves[root]) > self.capacities[slot] for root, slot in self.slots.items()):
            return False
        for root, slot in self.slots.items():
            self.sizes[slot].fill_(len(leaves[root]))
            fill_padded(self.firsts[root].coords, leaves[root].coords, -1)
        for static, leaf in zip(self.dense, leaves, strict=True):
            x = leaf._checked(leaf.feats) if isinstance(leaf, SparseTensor) else leaf
            fill_padded(static.detach(), x.detach(), 0)
        return True

    def build(
        self, aside: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext
    ) -> list[Leaf]:
        """The model's inputs, with their maps. `sizes` needs none of the work done `aside`."""
        levels: list[SparseTensor] = []
        counted = [first._level.clouds_counted for first in self.firsts.values()]  # in the last run
        for slot, (root, path) in enumerate(self.survey.names):
            steps = [step for step in self.survey.steps if max(step[:2]) == slot]
            if path:
                source, room = levels[steps[0].source], self.capacities[slot]
                level = add_padded_level(source, steps[0].geometry, room, self.sizes[slot])
                levels.append(source._on(level, source.feats))
            else:
                first = self.firsts[root]
                level = _fresh_level(first, first.coords)
                level.live, level.batch_size = self.sizes[slot], self.survey.clouds[root]
                self.firsts[root] = on_level(level, first.feats)
                levels.append(self.firsts[root])
            with aside():
                for step in steps:
                    kernel_map, _ = find_map(levels[step.source], step.geometry)
                    if step.convolves:
                        kernel_map._plan()
                    if step.convolves and torch.is_grad_enabled():
                        kernel_map._pairs()
        for place, first in enumerate(self.firsts.values()):
            if counted[place]:
                self.sizes[len(levels) + place] = first.coords[:, 0].amax()
        return _on_roots(self.survey.roots, self.firsts, self.dense)

    def fits(self, leaves: Sequence[Any], sizes: Sequence[int]) -> bool:
        """Whether every level had room, and there are as many clouds as a layer has relied on."""
        highest = sizes[len(self.capacities) :]
        return all(
            size <= room for size, room in zip(sizes, self.capacities, strict=False)
        ) and all(
            max(top + 1, leaves[root]._level.batch_size or 0) == first._level.batch_size
            for top, (root, first) in zip(highest, self.firsts.items(), strict=True)
            if first._level.clouds_counted
        )

    def unpadded(self, level: Level, sizes: Sequence[int], made: dict[Level, Level]) -> Level:
        """A copy of `level` and of its ancestors, up to those that are `made` already."""
        if level not in made:
            parent = level.parent and self.unpadded(level.parent, sizes, made)
            root = made.get(level.lineage()[-1], level.lineage()[-1])
            rows = None if level.live is None else sizes[int(level.live.storage_offset())]
            path = root.path + level.path if parent else level.path
            coords = level.coords[:rows].clone()
            made[level] = Level(coords, level.stride, path, parent, level.shape, root.batch_size)
        return made[level]


def fill_padded(static: Tensor, x: Tensor, padding: int) -> None:
    """Copies `x` to the start of `static`, which may be longer on any axis."""
    for axis, size in enumerate(x.shape):
        if size < static.shape[axis]:
            static, rest = static.split_with_sizes((size, static.shape[axis] - size), axis)
            rest.fill_(padding)
    static.copy_(x)
