"""Evaluates a bound function on tiles of a matrix, in plain JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base.checks import Shape
from jbs.expressions.program import Function, Node, evaluate

type Index = tuple[Any, ...]


def batch_grid(batch: Shape, trailing: int) -> list[Any]:
    """An index for each batch axis, with `trailing` more axes to broadcast along."""
    return [
        0 if axis.size == 1 else axis.reshape(axis.shape + (1,) * trailing) for axis in np.ogrid[*map(slice, batch)]
    ]


def entries_of(shape: Shape, *indices: Any) -> Index:
    """The index of `[..., tiles, height, width]` entries, given broadcastable indices into the last axes."""
    return *batch_grid(shape[: -len(indices)], 3), *indices


def index_of(node: Node, shape: Shape, rows: jax.Array, columns: jax.Array, keys: int, place: Any = None) -> Index:
    """Where a node reads an array of that shape. `keys` is the matrix's width, and `place` the argument of a `gather`."""
    zero = jnp.zeros((1, 1, 1), jnp.int32)
    if node.op == "load":
        return entries_of(
            shape, *(zero if size == 1 else x for size, x in zip(shape[-2:], (rows, columns), strict=True))
        )
    return entries_of(shape, zero, place if node.op == "gather" else rows - columns + (keys - 1))


def on_tiles(
    function: Function,
    rows: jax.Array,
    columns: jax.Array,
    keys: int,
    products: jax.Array | None = None,
    read_sparse: Callable[[Any], jax.Array] | None = None,
) -> list[jax.Array]:
    """The outputs at `[..., tiles, height, 1]` rows and `[..., tiles, 1, width]` columns. Outside the matrix they mean nothing."""

    def leaf(node: Node, *place: jax.Array) -> Any:
        if node.value is None:
            return (
                rows - columns
                if node.op == "distance"
                else {"product": products, "row": rows, "column": columns}[node.op]
            )
        array = function.arrays[node.value]
        if not isinstance(array, jax.Array):
            assert read_sparse is not None
            return read_sparse(array)
        index = index_of(node, array.shape, rows, columns, keys, *place)
        return array.at[index].get(mode="clip", wrap_negative_indices=False)

    with jax.numpy_rank_promotion("allow"):
        return evaluate(function.program, leaf)
