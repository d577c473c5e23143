"""The gathers, scores and dropout for one step of the xla backend's attention.

Each input is gathered through an index, and its gradient is scatter-added through the same index.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base.checks import Pair, Shape
from jbs.core.derivative import summed_to
from jbs.core.operand import Operand
from jbs.expressions.program import Function, Program
from jbs.expressions.tiles import index_of, on_tiles
from jbs.masks.rule import block_slots
from jbs.ops.attention.problem import Problem

type Index = tuple[Any, ...]

# Makes a scatter drop the updates whose index lies outside the array.
DROP_OUTSIDE: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}


class Step(NamedTuple):
    """A chunk of tiles. Those past the end of a plan have negative rows and columns."""

    rows: jax.Array  # [..., tiles, height, 1]
    columns: jax.Array  # [..., tiles, 1, width]
    visible: jax.Array  # [..., tiles, height, width]
    slots: jax.Array  # the rows of k and v that hold the columns, which differ from them only in a paged cache


def split_heads(x: jax.Array, heads: Pair) -> jax.Array:
    """Reshapes a `Problem`'s q, k or v to `[..., tokens, K, G or 1, head_dim]`."""
    return x.reshape((*x.shape[:-4], x.shape[-2], *heads, -1))


def as_indexed(problem: Problem, name: str, x: jax.Array) -> jax.Array:
    """Reshapes a field, or its gradient, to the shape that its index addresses."""
    if name in ("q", "k", "v"):
        return split_heads(x, problem.heads if name == "q" else (problem.heads[0], 1))
    return x


def read_tokens(problem: Problem, step: Step, name: str, x: jax.Array) -> jax.Array:
    """Gathers a step's part of q, k, v or, under the name "q", the output's cotangent."""
    return read(as_indexed(problem, name, x), token_index(problem, step, name, x.shape))


def _grid(batch: Shape, trailing: int) -> list[Any]:
    """An index for each batch axis, with `trailing` more axes to broadcast along."""
    return [
        0 if axis.size == 1 else axis.reshape(axis.shape + (1,) * trailing) for axis in np.ogrid[*map(slice, batch)]
    ]


def rows_of(shape: Shape, heads: Pair, tokens: jax.Array) -> Index:
    """The index of `[..., tiles, n]` tokens in `split_heads(x, heads)`, where `x` has that shape."""
    *batch, key_head, group_head = _grid(shape[:-4] + heads, 2)
    return *batch, tokens, key_head, group_head


def rows_in(batch: Shape, step: Step) -> Index:
    """The index of a step's queries in a `[*batch, T, size]` array."""
    return *_grid(batch, 2), step.rows[..., 0]


def entries_of(shape: Shape, *indices: Any) -> Index:
    """The index of `[..., tiles, height, width]` entries, given broadcastable indices into the last axes."""
    return *_grid(shape[: -len(indices)], 3), *indices


def token_index(problem: Problem, step: Step, name: str, shape: Shape) -> Index:
    """Where a step lies in q, k or v, or in their gradient, of the given shape."""
    if name == "q":
        return rows_of(shape, problem.heads, step.rows[..., 0])
    return rows_of(shape, (problem.heads[0], 1), step.slots[..., 0, :])


def array_index(problem: Problem, step: Step, number: int, shape: Shape, place: jax.Array) -> Index:
    """The same for an array of the score function. `place` is the index into a table."""
    assert problem.score is not None
    node, array = problem.score.program.reads[number], problem.score.arrays[number]
    if isinstance(array, Operand):
        return _block_index(array, step, shape)
    return entries_of(shape, *index_of(node, shape, step.rows, step.columns, problem.shape[1], place))


def _block_index(x: Operand, step: Step, shape: Shape) -> Index:
    return entries_of(
        shape, block_slots(x.pattern, step.rows, step.columns), step.rows % x.block[0], step.columns % x.block[1]
    )


def read(array: jax.Array, index: Index) -> jax.Array:
    """Gathers in float32, with 0 outside the array."""
    return array.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False).astype(jnp.float32)


def add(array: jax.Array, index: Index, values: jax.Array) -> jax.Array:
    """Scatter-adds to the entries that `read` gathers. `values` are summed along axes where the index broadcasts."""
    shape = np.broadcast_shapes(*map(np.shape, index)) + array.shape[len(index) :]
    padded = (1,) * (values.ndim - len(shape)) + shape
    return array.at[index].add(summed_to(values, padded).reshape(shape), **DROP_OUTSIDE)


def product(problem: Problem, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision=problem.precision)


def weighted_sums(problem: Problem, weights: jax.Array, tokens: jax.Array, visible: jax.Array) -> jax.Array:
    """`weights @ tokens`, in which a token with NaN or an infinity reaches only the rows that see it, as NaN."""
    is_finite = jnp.isfinite(tokens).all(-1, keepdims=True)
    return product(problem, jnp.where(visible & ~is_finite.mT, jnp.nan, weights), jnp.where(is_finite, tokens, 0))


def score_outputs(problem: Problem, step: Step, products: jax.Array, program: Program | None = None) -> list[jax.Array]:
    """The masked scores. If `program` replaces that of the score function, its other outputs follow."""

    def read_sparse(x: Operand) -> jax.Array:
        return read(x.data, _block_index(x, step, x.data.shape)) if x.data.size else jnp.zeros((), jnp.float32)

    outputs = [products]
    if problem.score is not None:
        function = Function(program or problem.score.program, problem.score.arrays)
        outputs = on_tiles(function, step.rows, step.columns, problem.shape[1], products, read_sparse)
    return [
        jnp.where(step.visible, jnp.broadcast_arrays(outputs[0], products)[0] * problem.scale, -jnp.inf),
        *outputs[1:],
    ]


def apply_dropout(problem: Problem, step: Step, weights: jax.Array) -> jax.Array:
    """`weights` after dropout."""
    if problem.dropout is None:
        return weights
    (is_kept,) = on_tiles(problem.dropout, step.rows, step.columns, problem.shape[1])
    return jnp.where(is_kept, weights / (1 - problem.dropout_rate), 0)
