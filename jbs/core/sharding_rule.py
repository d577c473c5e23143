"""How an operation's work is divided among devices.

Each axis along which the work can be divided has a name, which the arrays that share it agree on. A batch axis is
named by its place, counted from the end. Every device then runs the same operation on its own part of each array, and
a result that lacks a divided axis is summed over the devices.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base.checks import Shape
from jbs.base.sharding import MeshAxes, count
from jbs.core.operand import Operand
from jbs.sparse.layout import Layout

type Name = int | str
# The names of an array's axis, the slowest first. It has several if it holds heads, and none if it must stay whole.
type Axis = tuple[Name, ...]
type Placement = dict[Name, MeshAxes]


@dataclasses.dataclass(frozen=True)
class Axes:
    """Where an operation departs from the rule that its batch axes can be divided, and no others.

    Attributes:
        whole: Batch axes that cannot.
        operands: By an operand's place, the names of the last axes of its data.
        results: The same for the leaves of the result.
        sizes: Of names that are only a part of an axis.
    """

    whole: tuple[int, ...] = ()
    operands: Mapping[int, tuple[Axis, ...]] = dataclasses.field(default_factory=dict)
    results: Mapping[int, tuple[Axis, ...]] = dataclasses.field(default_factory=dict)
    sizes: Mapping[Name, int] = dataclasses.field(default_factory=dict)


def product_axes(*matrices: tuple[Operand, str]) -> list[tuple[Axis, ...]]:
    """For matrices with a letter for their rows and columns. A letter names an axis unless a sparse matrix has it."""
    whole = {letter for x, letters in matrices if x.is_sparse for letter in letters}
    return [tuple(() if letter in whole else (letter,) for letter in x.oriented(letters)) for x, letters in matrices]


@dataclasses.dataclass(frozen=True)
class ShardingRule:
    """The names of every axis of the leaves of the operands, and then of the result."""

    arrays: list[tuple[Axis, ...]]
    inputs: int  # how many of them are the operands'
    sizes: dict[Name, int]

    @classmethod
    def of(cls, axes: Axes, operands: Sequence[Operand], result: Any) -> ShardingRule:
        rank, sizes = max(len(x.data_batch) for x in operands), dict(axes.sizes)

        def names(leaf: Any, last: tuple[Axis, ...], is_input: bool) -> tuple[Axis, ...]:
            batch = [() if axis in axes.whole else (axis,) for axis in range(-rank, 0)]
            named = [*batch, *[()] * (leaf.ndim - rank - len(last)), *last]
            for axis, size in zip(named, leaf.shape, strict=True):
                if is_input and len(axis) == 1 and size > 1:
                    sizes.setdefault(axis[0], size)
            return tuple(axis if size > 1 else () for axis, size in zip(named, leaf.shape, strict=True))

        arrays = [
            names(leaf, last, True)
            for place, x in enumerate(operands)
            for part, last in ((x.data, axes.operands.get(place, ())), (x.layout, ()))
            for leaf in jax.tree.leaves(part)
        ]
        results = [names(x, axes.results.get(place, ()), False) for place, x in enumerate(jax.tree.leaves(result))]
        sizes = {name: size for name, size in sizes.items() if size > 1}
        known = [tuple(tuple(name for name in axis if name in sizes) for axis in x) for x in arrays + results]
        return cls(known, len(arrays), sizes)

    def place(self, specs: Mapping[int, Sequence[MeshAxes]], mesh: Any) -> Placement:
        """The mesh axes that divide each name, as some arrays are sharded. If they disagree, the first counts."""
        placement: Placement = {}
        for array, spec in specs.items():
            for axis, mesh_axes in zip(self.arrays[array], spec, strict=True):
                for name, own in self._shared_out(axis, mesh_axes, mesh):
                    if own and name not in placement and not set(own) & set().union(*placement.values()):
                        placement[name] = own
        # A device's part of an axis must be one run, so a faster name is divided only once the slower is used up.
        for axis in (axis for array in self.arrays for axis in array if len(axis) > 1):
            if count(mesh, placement.get(axis[0], ())) < self.sizes[axis[0]]:
                placement.pop(axis[1], None)
        return placement

    def _shared_out(self, axis: Axis, mesh_axes: MeshAxes, mesh: Any) -> Iterator[tuple[Name, MeshAxes]]:
        for name in axis:
            taken = max(n for n in range(len(mesh_axes) + 1) if self.sizes[name] % count(mesh, mesh_axes[:n]) == 0)
            yield name, mesh_axes[:taken]
            mesh_axes = mesh_axes[taken:]

    def specs(self, placement: Placement) -> list[tuple[MeshAxes, ...]]:
        """For each axis of each array, the mesh axes that it is then sharded over."""
        return [tuple(sum((placement.get(name, ()) for name in axis), ()) for axis in array) for array in self.arrays]

    def summed(self, results: Sequence[jax.Array], placement: Placement) -> list[jax.Array]:
        """On a device: its share of each result, added to the others' along the axes which that result lacks."""
        sums = []
        for x, spec in zip(results, self.specs(placement)[self.inputs :], strict=True):
            lacking = tuple(axis for own in placement.values() for axis in own if axis not in sum(spec, ()))
            sums.append(jax.lax.psum(x, lacking) if lacking else x)
        return sums


def divided(batch: Shape, parts: Mapping[Name, int]) -> Shape:
    """One device's part of a batch shape."""
    return tuple(size // parts.get(axis, 1) or size for axis, size in enumerate(batch, -len(batch)))


def own_layout(x: Operand, placement: Placement) -> Operand:
    """On a device: `x` with its own patterns of a static layout that differs along a divided axis, as a dynamic one."""
    batch = x.layout_batch
    axes = [axis for axis in range(-len(batch), 0) if batch[axis] > 1 and axis in placement]
    if not axes or not x.pattern.is_static:
        return x

    def own(table: jax.Array) -> jax.Array:
        for axis in axes:
            size = batch[axis] // jax.lax.axis_size(placement[axis])
            start = jax.lax.axis_index(placement[axis]) * size
            table = jax.lax.dynamic_slice_in_dim(table, start, size, len(batch) + axis)
        return table

    tables = jax.tree.map(lambda table: own(jnp.asarray(table)), x.pattern.tables)
    return dataclasses.replace(x, layout=Layout(x.pattern.shape, x.pattern.block, False, tables))
