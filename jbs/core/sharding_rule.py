"""Sharding rules: the axes along which an operation's work can be divided among devices.

Each such axis has a name, as in an einsum, which all the arrays that share the axis use. A batch axis is named by its
negative index. Every device runs the same operation on its own shard of each array, and a result that lacks a sharded
axis is all-reduced over that axis's devices.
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
# The names of one axis of an array, from major to minor. An axis of heads has several, and one that cannot be sharded
# has none.
type Axis = tuple[Name, ...]
# The mesh axes that each name is sharded over.
type Placement = dict[Name, MeshAxes]


@dataclasses.dataclass(frozen=True)
class Axes:
    """An operation's exceptions to the default rule, under which the batch axes can be sharded and no others can.

    Attributes:
        whole: The batch axes that cannot be sharded.
        operands: Maps an operand's position to the names of the last axes of its data.
        results: The same for the leaves of the result.
        sizes: The sizes of the names that cover only part of an axis.
    """

    whole: tuple[int, ...] = ()
    operands: Mapping[int, tuple[Axis, ...]] = dataclasses.field(default_factory=dict)
    results: Mapping[int, tuple[Axis, ...]] = dataclasses.field(default_factory=dict)
    sizes: Mapping[Name, int] = dataclasses.field(default_factory=dict)


def product_axes(*matrices: tuple[Operand, str]) -> list[tuple[Axis, ...]]:
    """Names the axes of a matmul's matrices, each given with einsum letters for its rows and columns.

    An axis can be sharded unless a sparse matrix has its letter.
    """
    whole = {letter for x, letters in matrices if x.is_sparse for letter in letters}
    return [tuple(() if letter in whole else (letter,) for letter in x.oriented(letters)) for x, letters in matrices]


@dataclasses.dataclass(frozen=True)
class ShardingRule:
    """The names of every axis of every array: first the leaves of the operands, and then those of the result."""

    arrays: list[tuple[Axis, ...]]
    inputs: int  # how many of the arrays belong to the operands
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
            for position, x in enumerate(operands)
            for part, last in ((x.data, axes.operands.get(position, ())), (x.layout, ()))
            for leaf in jax.tree.leaves(part)
        ]
        results = [
            names(x, axes.results.get(position, ()), False) for position, x in enumerate(jax.tree.leaves(result))
        ]
        sizes = {name: size for name, size in sizes.items() if size > 1}
        known = [tuple(tuple(name for name in axis if name in sizes) for axis in x) for x in arrays + results]
        return cls(known, len(arrays), sizes)

    def place(self, specs: Mapping[int, Sequence[MeshAxes]], mesh: Any) -> Placement:
        """Derives the mesh axes of each name from the shardings of some arrays. If they disagree, the first wins."""
        placement: Placement = {}
        for array, spec in specs.items():
            for axis, mesh_axes in zip(self.arrays[array], spec, strict=True):
                for name, assigned in self._assign_mesh_axes(axis, mesh_axes, mesh):
                    if assigned and name not in placement and not set(assigned) & set().union(*placement.values()):
                        placement[name] = assigned
        # A shard must be contiguous, so the minor name of an axis is sharded only if the major one is fully sharded.
        for axis in (axis for array in self.arrays for axis in array if len(axis) > 1):
            if count(mesh, placement.get(axis[0], ())) < self.sizes[axis[0]]:
                placement.pop(axis[1], None)
        return placement

    def _assign_mesh_axes(self, axis: Axis, mesh_axes: MeshAxes, mesh: Any) -> Iterator[tuple[Name, MeshAxes]]:
        """Assigns `mesh_axes` to the names of `axis` in order. Each name takes as many as divide its size."""
        for name in axis:
            taken = max(n for n in range(len(mesh_axes) + 1) if self.sizes[name] % count(mesh, mesh_axes[:n]) == 0)
            yield name, mesh_axes[:taken]
            mesh_axes = mesh_axes[taken:]

    def specs(self, placement: Placement) -> list[tuple[MeshAxes, ...]]:
        """For each axis of each array, the mesh axes that it is sharded over under `placement`."""
        return [tuple(sum((placement.get(name, ()) for name in axis), ()) for axis in array) for array in self.arrays]

    def summed(self, results: Sequence[jax.Array], placement: Placement) -> list[jax.Array]:
        """All-reduces each of a device's results over the mesh axes that shard the work but not that result."""
        sums = []
        for x, spec in zip(results, self.specs(placement)[self.inputs :], strict=True):
            lacking = tuple(axis for mesh_axes in placement.values() for axis in mesh_axes if axis not in sum(spec, ()))
            sums.append(jax.lax.psum(x, lacking) if lacking else x)
        return sums


def divided(batch: Shape, parts: Mapping[Name, int]) -> Shape:
    """The batch shape of one device's shard."""
    return tuple(size // parts.get(axis, 1) or size for axis, size in enumerate(batch, -len(batch)))


def own_layout(x: Operand, placement: Placement) -> Operand:
    """Slices out this device's shard of a static layout that differs along a sharded axis, as a dynamic layout."""
    batch = x.layout_batch
    axes = [axis for axis in range(-len(batch), 0) if batch[axis] > 1 and axis in placement]
    if not axes or not x.pattern.is_static:
        return x

    def local_shard(table: jax.Array) -> jax.Array:
        for axis in axes:
            size = batch[axis] // jax.lax.axis_size(placement[axis])
            start = jax.lax.axis_index(placement[axis]) * size
            table = jax.lax.dynamic_slice_in_dim(table, start, size, len(batch) + axis)
        return table

    tables = jax.tree.map(lambda table: local_shard(jnp.asarray(table)), x.pattern.tables)
    return dataclasses.replace(x, layout=Layout(x.pattern.shape, x.pattern.block, False, tables))
