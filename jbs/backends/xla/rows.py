"""Softmax, its gradient, and sums and maxima along rows, in plain JAX."""

from typing import Any

import jax
import jax.numpy as jnp

from jbs import padding
from jbs.backends.operand import Operand, sum_dtype
from jbs.backends.xla import panels
from jbs.layout import Layout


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
