"""Evaluates a bound function on tiles of a matrix, in plain JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base.checks import Shape
from jbs.expressions.program import Function, Node, evaluate


def index_of(
    node: Node, shape: Shape, rows: jax.Array, columns: jax.Array, keys: int, place: Any = None
) -> list[jax.Array]:
    """Where a node reads the last two axes of an array of that shape.

    `keys` is the matrix's width, and `place` is the argument of a `gather`.
    """
    zero = jnp.zeros((1, 1, 1), jnp.int32)
    if node.op == "load":
        return [zero if size == 1 else x for size, x in zip(shape[-2:], (rows, columns), strict=True)]
    return [zero, place if node.op == "gather" else rows - columns + (keys - 1)]


@functools.partial(jnp.vectorize, signature="(a,b),(n,h,w),(n,h,w)->(n,h,w)")
def _entries(matrix: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """XLA can keep the batch axes sharded, which it could not if they were indexed too."""
    return matrix.at[rows, columns].get(mode="clip", wrap_negative_indices=False)


def on_tiles(
    function: Function,
    rows: jax.Array,
    columns: jax.Array,
    keys: int,
    products: jax.Array | None = None,
    read_sparse: Callable[[Any], jax.Array] | None = None,
) -> list[jax.Array]:
    """The outputs at `[..., tiles, height, 1]` rows and `[..., tiles, 1, width]` columns."""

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
        return _entries(array, *jnp.broadcast_arrays(*index))

    with jax.numpy_rank_promotion("allow"):
        return evaluate(function.program, leaf)
