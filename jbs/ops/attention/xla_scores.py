"""The gathers, scores and dropout for one step of the xla backend's attention.

Each input is gathered through an index, and its gradient is scatter-added through the same index.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import Precision

from jbs.base.checks import Pair, Shape
from jbs.masks.rule import block_slots, look_up
from jbs.ops.attention.problem import DIFFERENTIABLE, Problem
from jbs.ops.common.random_bits import murmur_mix

type Index = tuple[Any, ...]

# Makes a scatter drop the updates whose index lies outside the array.
DROP_OUTSIDE: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}


class Step(NamedTuple):
    """A chunk of tiles. Those past the end of a plan have negative rows and columns."""

    rows: jax.Array  # [..., tiles, height, 1]
    columns: jax.Array  # [..., tiles, 1, width]
    visible: jax.Array  # [..., tiles, height, width]


def split_heads(x: jax.Array, heads: Pair) -> jax.Array:
    """Reshapes a `Problem`'s q, k or v to `[..., tokens, K, G or 1, head_dim]`."""
    return x.reshape((*x.shape[:-4], x.shape[-2], *heads, -1))


def as_indexed(problem: Problem, name: str, x: jax.Array) -> jax.Array:
    """Reshapes a field, or its gradient, to the shape that `index` addresses."""
    if name in ("q", "k", "v"):
        return split_heads(x, problem.heads if name == "q" else (problem.heads[0], 1))
    return x


def read_inputs(problem: Problem, step: Step) -> dict[str, jax.Array]:
    """Gathers a step's part of each array that the scores and the output depend on, by field name."""
    fields = {name: problem.data(name) for name in DIFFERENTIABLE if name != "sinks"}
    return {
        name: read(as_indexed(problem, name, x), index(problem, step, name, x.shape))
        for name, x in fields.items()
        if isinstance(x, jax.Array) and x.size
    }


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


def index(problem: Problem, step: Step, name: str, shape: Shape) -> Index:
    """Where a step lies in a field, or in its gradient, of the given shape."""
    if name == "q":
        return rows_of(shape, problem.heads, step.rows[..., 0])
    if name in ("k", "v"):
        return rows_of(shape, (problem.heads[0], 1), step.columns[..., 0, :])
    if name == "relative_scores":
        return entries_of(shape, step.rows, _relative_columns(problem, step))
    if name == "bias" and problem.bias is not None and problem.bias.is_sparse:
        (bm, bn), slots = problem.bias.block, block_slots(problem.bias.pattern, step.rows, step.columns)
        return entries_of(shape, slots, step.rows % bm, step.columns % bn)
    indices = zip(shape[-2:], (step.rows, step.columns), strict=True)
    return entries_of(shape, *(0 * step.rows[..., :1, :] if size == 1 else along_axis for size, along_axis in indices))


def _relative_columns(problem: Problem, step: Step) -> jax.Array:
    """The columns of the relative scores, `[embeddings, ..., tiles, height, width]`, or -1 where none is added."""
    columns = []
    for first, (queries, keys, low, high) in zip(problem.relative_starts, problem.distances, strict=True):
        # Each is [position, whether it is valid].
        of_query, of_key = (
            [look_up(side[..., [n], :], at) for n in (0, 1)] for side, at in zip((queries, keys), step[:2], strict=True)
        )
        distance, is_later = of_query[0] - of_key[0], of_query[0] > of_key[0]
        distance = jnp.where((distance > 0) == is_later, distance, jnp.where(is_later, high, low))  # It may wrap.
        column = first + jnp.clip(distance, low, high) - low
        columns.append(jnp.where((of_query[1] > 0) & (of_key[1] > 0), column, -1))
    return jnp.stack(jnp.broadcast_arrays(*columns))


def read(array: jax.Array, index: Index) -> jax.Array:
    """Gathers in float32, with 0 outside the array."""
    return array.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False).astype(jnp.float32)


def add(array: jax.Array, index: Index, values: jax.Array) -> jax.Array:
    """Scatter-adds to the entries that `read` gathers. `values` are summed along axes where the index broadcasts."""
    shape = read_shape(array, index)
    axes = [axis for axis, size in enumerate(shape) if size != values.shape[axis]]
    return array.at[index].add(values.sum(axes, keepdims=True), **DROP_OUTSIDE)


def read_shape(array: jax.Array, index: Index) -> Shape:
    return np.broadcast_shapes(*map(np.shape, index)) + array.shape[len(index) :]


def product(problem: Problem, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision=problem.precision)


def weighted_sums(problem: Problem, weights: jax.Array, tokens: jax.Array, visible: jax.Array) -> jax.Array:
    """`weights @ tokens`, in which a token with NaN or an infinity reaches only the rows that see it, as NaN."""
    is_finite = jnp.isfinite(tokens).all(-1, keepdims=True)
    return product(problem, jnp.where(visible & ~is_finite.mT, jnp.nan, weights), jnp.where(is_finite, tokens, 0))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _qk(precision: Precision, q: jax.Array, k: jax.Array) -> jax.Array:
    """`q @ k.mT`. Its derivative treats NaN as 0, because a masked pair's gradient of 0 times NaN would spread it."""
    return jnp.matmul(q, k.mT, precision=precision)


@_qk.defjvp
def _qk_jvp(precision: Precision, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (q, k), (dq, dk) = (jnp.where(jnp.isfinite(x), x, 0) for x in primals), tangents
    multiply = functools.partial(jnp.matmul, precision=precision)
    return _qk(precision, *primals), multiply(dq, k.mT) + multiply(q, dk.mT)


def masked_scores(problem: Problem, step: Step, inputs: dict[str, jax.Array]) -> jax.Array:
    tile = jnp.where(step.visible, _qk(problem.precision, inputs["q"], inputs["k"]), 0)
    tile = tile * inputs.get("scale", problem.scale)
    if problem.softcap is not None:
        cap = inputs.get("softcap", problem.softcap)
        tile = cap * jnp.tanh(tile / cap)
    if "bias" in inputs:
        tile = tile + inputs["bias"]
    if "slopes" in inputs:
        offset = 0 if problem.offset is None else problem.offset[..., None]
        tile = tile - inputs["slopes"] * jnp.abs(step.rows + offset - step.columns).astype(jnp.float32)
    if "relative_scores" in inputs:
        tile = tile + inputs["relative_scores"].sum(0)
    return jnp.where(step.visible, tile, -jnp.inf)


def apply_dropout(problem: Problem, step: Step, weights: jax.Array) -> jax.Array:
    """`weights` after dropout. The kernels draw the same bits."""
    if problem.seeds is None:
        return weights
    row_bits, column_bits = (
        murmur_mix(problem.seeds[..., side, None, None] ^ index.astype(jnp.uint32))
        for side, index in enumerate(step[:2])
    )
    is_kept = murmur_mix(row_bits + column_bits) >= np.uint32(problem.dropout_threshold)
    return jnp.where(is_kept, weights / (1 - problem.dropout_rate), 0)
