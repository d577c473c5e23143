"""Softmax, its gradient, and sums and maxima along rows, in plain JAX."""

from typing import Any

import jax
import jax.numpy as jnp

from jbs.core.operand import Operand, joint_batch, sparse_result, sum_dtype
from jbs.ops.common import panels
from jbs.ops.convert.xla import to_sparse
from jbs.sparse import padding
from jbs.sparse.layout import Layout


def _over_rows(partial: jax.Array, layout: Layout, combine: Any, identity: float) -> jax.Array:
    """Combines `[..., capacity, bm, 1]` values along each block row, and hands each block the result."""
    index = panels.corners(partial.ndim - 3, layout.tables.rows)
    rows = jnp.full((*partial.shape[:-3], layout.grid[0], *partial.shape[-2:]), identity, partial.dtype)
    return panels.gather(panels.scatter(rows, index, partial, combine), index, (1, *partial.shape[-2:]))


def _row_sums(blocks: jax.Array, layout: Layout) -> jax.Array:
    return _over_rows(blocks.sum(-1, keepdims=True), layout, jax.lax.scatter_add, 0)


def _visible(out: Operand, causal: bool) -> jax.Array:
    rows, columns = padding.positions(out.pattern, out.data.ndim)
    stored = padding.is_stored(out.pattern, out.data.ndim)
    return stored & (columns <= rows) if causal else stored


def _finish(values: jax.Array, visible: jax.Array, out: Operand) -> jax.Array:
    blocks = jnp.where(visible, values, 0).astype(out.data.dtype)
    return padding.poison(blocks, padding.overflow(out.data_batch, out.layout))


def softmax(x: Operand, out: Operand, causal: bool) -> jax.Array:
    visible = _visible(out, causal)
    scores = jnp.where(visible, x.data.astype(jnp.float32), -jnp.inf)
    peak = _over_rows(scores.max(-1, keepdims=True), out.pattern, jax.lax.scatter_max, -jnp.inf)
    weights = jnp.exp(scores - jnp.where(peak == -jnp.inf, 0, peak))
    total = _row_sums(weights, out.pattern)
    return _finish(weights / jnp.where(total == 0, 1, total), visible, out)


def softmax_gradient(y: Operand, g: Operand, out: Operand, causal: bool) -> jax.Array:
    visible = _visible(out, causal)
    weights, cotangent = (jnp.where(visible, x.data.astype(jnp.float32), 0) for x in (y, g))
    return _finish(weights * (cotangent - _row_sums(weights * cotangent, out.pattern)), visible, out)


def reduce_rows(x: Operand, out: Operand, maximum: bool) -> jax.Array:
    nothing, rank, wide = -jnp.inf if maximum else 0, x.data.ndim, sum_dtype(x.data.dtype)
    values = jnp.where(padding.is_stored(x.pattern, rank), x.data.astype(wide), nothing)
    partial = (jnp.max if maximum else jnp.sum)(values, -2 if x.transposed else -1).astype(wide)[..., None]
    rows = jnp.full((*out.data_batch, x.oriented(x.pattern.grid)[0], x.block[0], 1), nothing, wide)
    index = panels.corners(rank - 3, x.coordinates[0])
    rows = panels.scatter(rows, index, partial, jax.lax.scatter_max if maximum else jax.lax.scatter_add)
    rows = jax.lax.collapse(rows, -3, -1)[..., : x.shape[0], :].astype(out.data.dtype)
    return padding.poison(rows, padding.overflow(out.data_batch, x.layout))


def at_blocks(term: Operand, layout: Layout) -> jax.Array:
    """What broadcasts to the blocks of a term on `layout`. Its padding holds anything."""
    if term.is_sparse:
        return term.data
    if 0 in layout.shape:
        return jnp.zeros((1,) * (term.data.ndim + 1), term.data.dtype)
    if term.shape == (1, 1):
        return term.data[..., None]
    if 1 not in term.shape:
        return to_sparse(term, sparse_result(joint_batch(term, Operand(None, layout)), layout, term.data.dtype))
    axis = -1 if term.shape[0] == 1 else -2
    lines, size = term.data.squeeze(-3 - axis), layout.block[axis]
    lines = jnp.pad(lines, [(0, 0)] * (lines.ndim - 1) + [(0, -lines.shape[-1] % size)])
    lines = lines.reshape((*lines.shape[:-1], layout.grid[axis], size))
    places = padding.with_rank(jnp.asarray(layout.coordinates[axis])[..., None], lines.ndim)
    return jnp.expand_dims(jnp.take_along_axis(lines, places, axis=-2, mode="clip"), -3 - axis)


def broadcast_add(a: Operand, b: Operand, out: Operand, subtracts: bool) -> jax.Array:
    left, right = at_blocks(a, out.pattern), at_blocks(b, out.pattern)
    return padding.clean(jnp.broadcast_to(left - right if subtracts else left + right, out.data.shape), out.pattern)
