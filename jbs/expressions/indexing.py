"""Indexing while a function is traced: `dynamic_slice` and `gather`, with JAX's rules for indices out of range."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jbs.base.checks import Shape
from jbs.expressions.builder import Builder

# The most entries of an array that a function may compute with at once, as in `jnp.sum((xyz[i] - xyz[j]) ** 2)`.
MAX_ENTRIES = 128


@dataclasses.dataclass(frozen=True)
class Nodes:
    """A small array of a builder's nodes."""

    indices: np.ndarray


@dataclasses.dataclass(frozen=True)
class View:
    """A slice of an array that has not been read yet, such as `table[h]` in `table[h][i - j]`."""

    array: Any
    starts: tuple[int, ...]  # a node for each axis of the array
    axes: tuple[int | None, ...]  # the array's axis along which each axis of the slice runs, if it is longer than 1
    shape: Shape

    @classmethod
    def whole(cls, builder: Builder, array: Any) -> View:
        return cls(array, (builder.constant(0, "int32"),) * array.ndim, tuple(range(array.ndim)), array.shape)

    def reshaped(self, shape: Shape) -> View | None:
        """The slice with axes of size 1 added or removed, or None for any other change of shape."""
        if [size for size in shape if size != 1] != [size for size in self.shape if size != 1]:
            return None
        long_axes = iter(axis for axis, size in zip(self.axes, self.shape, strict=True) if size != 1)
        return View(self.array, self.starts, tuple(None if size == 1 else next(long_axes) for size in shape), shape)

    def sliced(self, builder: Builder, starts: Sequence[int], shape: Shape) -> View:
        moved = list(self.starts)
        for axis, start in zip(self.axes, starts, strict=True):
            if axis is not None:
                moved[axis] = builder.apply("add", moved[axis], start)
        return View(self.array, tuple(moved), self.axes, shape)


def nodes_of(builder: Builder, value: Any) -> np.ndarray:
    """The nodes of any value that tracing meets. A NumPy value is a literal, and a JAX array is the user's data."""
    if isinstance(value, Nodes):
        return value.indices
    check_size(value.shape)
    nodes = np.empty(value.shape, int)
    for place in np.ndindex(value.shape):
        if isinstance(value, np.ndarray):
            nodes[place] = builder.constant(value[place], value.dtype)
        else:
            view = value if isinstance(value, View) else View.whole(builder, value)
            entry = view.sliced(builder, [builder.constant(index, "int32") for index in place], ())
            nodes[place] = builder.index(view.array, entry.starts)
    return nodes


def check_size(shape: Shape) -> None:
    if math.prod(shape) > MAX_ENTRIES:
        raise ValueError(
            f"the function computes with an array of shape {shape}, which has over {MAX_ENTRIES} entries: "
            "its arguments are scalars, so index each large array down to one entry first"
        )


def dynamic_slice(builder: Builder, operand: Any, starts: Sequence[int], sizes: Shape) -> View | Nodes:
    """A start that is out of range is moved to the nearest one in range."""
    shape = operand.indices.shape if isinstance(operand, Nodes) else operand.shape
    starts = [_clamped(builder, start, n - size) for start, n, size in zip(starts, shape, sizes, strict=True)]
    if not isinstance(operand, Nodes):
        return (operand if isinstance(operand, View) else View.whole(builder, operand)).sliced(builder, starts, sizes)
    nodes = operand.indices
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        choices = [nodes.take(range(first, first + size), axis) for first in range(shape[axis] - size + 1)]
        nodes = chosen(builder, np.array(start), choices)
    return Nodes(nodes)


def chosen(builder: Builder, which: np.ndarray, choices: Sequence[np.ndarray]) -> np.ndarray:
    """`choices[which]`, entry by entry."""

    def choose(index: int, found: int, *others: int) -> int:
        for number, other in enumerate(others, 1):
            is_bool = builder.nodes[index].dtype == "bool"
            is_chosen = index if is_bool else builder.apply("ge", index, builder.like(number, index))
            found = builder.apply("select_n", is_chosen, found, other)
        return found

    return each(choose, which, *choices)


def each(fn: Any, *arrays: np.ndarray) -> np.ndarray:
    """Calls `fn` on each entry of arrays of nodes that broadcast together."""
    entries = np.broadcast(*arrays)
    check_size(entries.shape)
    return np.array([fn(*map(int, entry)) for entry in entries], int).reshape(entries.shape)


def gather(builder: Builder, eqn: Any, operand: Any, indices: np.ndarray) -> View | Nodes:
    """One `dynamic_slice` for each vector of indices. In the mode "fill", a slice out of range gives the fill value."""
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    shape, result = eqn.invars[0].aval.shape, eqn.outvars[0].aval
    if numbers.operand_batching_dims:
        raise NotImplementedError("the function uses `gather` with batch axes, which jbs cannot compile")
    kept = tuple(size for axis, size in enumerate(sizes) if axis not in numbers.collapsed_slice_dims)
    fills = eqn.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
    slices = np.empty(indices.shape[:-1] + kept, int) if fills or indices.ndim > 1 else None
    for place in np.ndindex(indices.shape[:-1]):
        starts, is_inside = [builder.constant(0, "int32")] * len(sizes), builder.constant(True, "bool")
        for axis, start in zip(numbers.start_index_map, map(int, indices[place]), strict=True):
            starts[axis] = start
            is_inside = builder.apply("and", is_inside, _is_within(builder, start, shape[axis] - sizes[axis]))
        part = dynamic_slice(builder, operand, starts, sizes)
        if slices is None:
            view = part.reshaped(kept) if isinstance(part, View) else None
            return view or Nodes(nodes_of(builder, part).reshape(kept))
        slices[place] = nodes = nodes_of(builder, part).reshape(kept)
        if fills:
            fill = np.array(builder.constant(eqn.params["fill_value"], result.dtype))
            slices[place] = chosen(builder, np.array(is_inside), [fill, nodes])
    assert slices is not None
    return Nodes(np.moveaxis(slices, range(indices.ndim - 1, slices.ndim), numbers.offset_dims))


def _last(builder: Builder, index: int, last: int) -> int:
    return builder.like(min(last, np.iinfo(builder.nodes[index].dtype).max), index)


def _clamped(builder: Builder, index: int, last: int) -> int:
    if last == 0:
        return builder.constant(0, "int32")
    clamped = builder.apply("min", builder.apply("max", index, builder.like(0, index)), _last(builder, index, last))
    return builder.convert(clamped, "int32")


def _is_within(builder: Builder, index: int, last: int) -> int:
    is_above = builder.apply("ge", index, builder.like(0, index))
    return builder.apply("and", is_above, builder.apply("le", index, _last(builder, index, last)))
