"""What one step of attention reads, and the scores that it makes of that.

Each input is read through an index, and its gradient is added through the same one.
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

# Makes a scatter leave out what lies outside the array.
INSIDE: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}


class Step(NamedTuple):
    """A chunk of tiles. Those past the end of a plan have negative rows and columns."""

    rows: jax.Array  # [..., tiles, height, 1]
    columns: jax.Array  # [..., tiles, 1, width]
    visible: jax.Array  # [..., tiles, height, width]


def heads_apart(x: jax.Array, heads: Pair) -> jax.Array:
    """`[..., tokens, K, G or 1, size]`."""
    return x.reshape((*x.shape[:-4], x.shape[-2], *heads, -1))


def as_indexed(problem: Problem, name: str, x: jax.Array) -> jax.Array:
    """A field, or its gradient, in the shape that its index is for."""
    if name in ("q", "k", "v"):
        return heads_apart(x, problem.heads if name == "q" else (problem.heads[0], 1))
    return x


def parts_of(problem: Problem, step: Step) -> dict[str, jax.Array]:
    """What a step reads of each array that the scores and the output are made of."""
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
    """The index of `[..., tiles, n]` tokens in `heads_apart(x, heads)`, where `x` has that shape."""
    *batch, key_head, member = _grid(shape[:-4] + heads, 2)
    return *batch, tokens, key_head, member


def rows_in(batch: Shape, step: Step) -> Index:
    """The index of a step's queries in a `[*batch, T, size]` array."""
    return *_grid(batch, 2), step.rows[..., 0]


def entries_of(shape: Shape, *places: Any) -> Index:
    """The index of `[..., tiles, height, width]` entries, whose places along the last axes broadcast."""
    return *_grid(shape[: -len(places)], 3), *places


def index(problem: Problem, step: Step, name: str, shape: Shape) -> Index:
    """Where a step lies in a field, or in its gradient, of the given shape."""
    if name == "q":
        return rows_of(shape, problem.heads, step.rows[..., 0])
    if name in ("k", "v"):
        return rows_of(shape, (problem.heads[0], 1), step.columns[..., 0, :])
    if name == "logits":
        return entries_of(shape, step.rows, _logit_columns(problem, step))
    if name == "bias" and problem.bias is not None and problem.bias.is_sparse:
        (bm, bn), slots = problem.bias.block, block_slots(problem.bias.pattern, step.rows, step.columns)
        return entries_of(shape, slots, step.rows % bm, step.columns % bn)
    places = zip(shape[-2:], (step.rows, step.columns), strict=True)
    return entries_of(shape, *(0 * step.rows[..., :1, :] if size == 1 else place for size, place in places))


def _logit_columns(problem: Problem, step: Step) -> jax.Array:
    """`[relatives, ..., tiles, height, width]`, with -1 where a term is not added."""
    columns = []
    for first, (queries, keys, low, high) in zip(problem.first_logits, problem.distances, strict=True):
        own, other = (
            [look_up(side[..., [n], :], at) for n in (0, 1)] for side, at in zip((queries, keys), step[:2], strict=True)
        )
        distance, is_later = own[0] - other[0], own[0] > other[0]
        distance = jnp.where((distance > 0) == is_later, distance, jnp.where(is_later, high, low))  # It may wrap.
        column = first + jnp.clip(distance, low, high) - low
        columns.append(jnp.where((own[1] > 0) & (other[1] > 0), column, -1))
    return jnp.stack(jnp.broadcast_arrays(*columns))


def read(array: jax.Array, index: Index) -> jax.Array:
    """In float32, with 0 outside the array."""
    return array.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False).astype(jnp.float32)


def add(array: jax.Array, index: Index, values: jax.Array) -> jax.Array:
    """Adds to what `read` reads. `values` are summed along the axes where the index broadcasts."""
    shape = read_shape(array, index)
    axes = [axis for axis, size in enumerate(shape) if size != values.shape[axis]]
    return array.at[index].add(values.sum(axes, keepdims=True), **INSIDE)


def read_shape(array: jax.Array, index: Index) -> Shape:
    return np.broadcast_shapes(*map(np.shape, index)) + array.shape[len(index) :]


def product(problem: Problem, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision=problem.precision)


def weighted_sums(problem: Problem, weights: jax.Array, tokens: jax.Array, visible: jax.Array) -> jax.Array:
    """`weights @ tokens`, in which a token with NaN or an infinity reaches only the rows that see it, as NaN."""
    is_finite = jnp.isfinite(tokens).all(-1, keepdims=True)
    return product(problem, jnp.where(visible & ~is_finite.mT, jnp.nan, weights), jnp.where(is_finite, tokens, 0))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _pairs(precision: Precision, q: jax.Array, k: jax.Array) -> jax.Array:
    """`q @ k.mT`. In its derivative NaN counts as 0, or a masked pair's gradient of 0 would carry it on."""
    return jnp.matmul(q, k.mT, precision=precision)


@_pairs.defjvp
def _pairs_jvp(precision: Precision, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (q, k), (dq, dk) = (jnp.where(jnp.isfinite(x), x, 0) for x in primals), tangents
    multiply = functools.partial(jnp.matmul, precision=precision)
    return _pairs(precision, *primals), multiply(dq, k.mT) + multiply(q, dk.mT)


def masked_scores(problem: Problem, step: Step, parts: dict[str, jax.Array]) -> jax.Array:
    tile = jnp.where(step.visible, _pairs(problem.precision, parts["q"], parts["k"]), 0)
    tile = tile * parts.get("scale", problem.scale)
    if problem.softcap is not None:
        cap = parts.get("softcap", problem.softcap)
        tile = cap * jnp.tanh(tile / cap)
    if "bias" in parts:
        tile = tile + parts["bias"]
    if "slopes" in parts:
        offset = 0 if problem.offset is None else problem.offset[..., None]
        tile = tile - parts["slopes"] * jnp.abs(step.rows + offset - step.columns).astype(jnp.float32)
    if "logits" in parts:
        tile = tile + parts["logits"].sum(0)
    return jnp.where(step.visible, tile, -jnp.inf)


def dropped(problem: Problem, step: Step, weights: jax.Array) -> jax.Array:
    """`weights` after dropout. The kernels draw the same bits."""
    if problem.seeds is None:
        return weights
    row_bits, column_bits = (
        murmur_mix(problem.seeds[..., side, None, None] ^ index.astype(jnp.uint32))
        for side, index in enumerate(step[:2])
    )
    is_kept = murmur_mix(row_bits + column_bits) >= np.uint32(problem.dropout_threshold)
    return jnp.where(is_kept, weights / (1 - problem.dropout_rate), 0)
