"""Row-wise softmax, reductions and broadcast addition in plain JAX, built on segment sums over the block rows."""

from typing import Any

import jax
import jax.numpy as jnp

from jbs.core.operand import Operand, joint_batch, sparse_result, sum_dtype
from jbs.ops.common import panels
from jbs.ops.convert.xla import to_sparse
from jbs.sparse import padding
from jbs.sparse.layout import Layout


def _segment_reduce(partial: jax.Array, layout: Layout, combine: Any, identity: float) -> jax.Array:
    """A segment reduction of `[..., capacity, bm, 1]` values over each block row, broadcast back to its blocks."""
    index = panels.corners(partial.ndim - 3, layout.tables.rows)
    rows = jnp.full((*partial.shape[:-3], layout.grid[0], *partial.shape[-2:]), identity, partial.dtype)
    return panels.gather(panels.scatter(rows, index, partial, combine), index, (1, *partial.shape[-2:]))


def _row_sums(blocks: jax.Array, layout: Layout) -> jax.Array:
    return _segment_reduce(blocks.sum(-1, keepdims=True), layout, jax.lax.scatter_add, 0)


def visible_entries(out: Operand, causal: bool) -> jax.Array:
    """False in the padding and, with `causal`, above the diagonal."""
    rows, columns = padding.positions(out.pattern, out.data.ndim)
    stored = padding.is_stored(out.pattern, out.data.ndim) if padding.has_padding(out.pattern) else jnp.ones((), bool)
    return stored & (columns <= rows) if causal else stored


def finish(values: jax.Array, visible: jax.Array, out: Operand) -> jax.Array:
    """The result's blocks: `values` where they are visible."""
    blocks = jnp.where(visible, values, 0).astype(out.data.dtype)
    return padding.poison(blocks, padding.overflow(out.data_batch, out.layout))


def softmax(x: Operand, out: Operand, causal: bool) -> jax.Array:
    visible = visible_entries(out, causal)
    scores = jnp.where(visible, x.data.astype(sum_dtype(x.data.dtype)), -jnp.inf)
    row_max = _segment_reduce(scores.max(-1, keepdims=True), out.pattern, jax.lax.scatter_max, -jnp.inf)
    weights = jnp.exp(scores - jnp.where(row_max == -jnp.inf, 0, row_max))
    row_sum = _row_sums(weights, out.pattern)
    return finish(weights / jnp.where(row_sum == 0, 1, row_sum), visible, out)


def softmax_gradient(y: Operand, g: Operand, out: Operand, causal: bool) -> jax.Array:
    visible = visible_entries(out, causal)
    weights, cotangent = (jnp.where(visible, x.data.astype(sum_dtype(x.data.dtype)), 0) for x in (y, g))
    return finish(weights * (cotangent - _row_sums(weights * cotangent, out.pattern)), visible, out)


def reduce_rows(x: Operand, out: Operand, maximum: bool) -> jax.Array:
    identity, rank, acc_dtype = -jnp.inf if maximum else 0, x.data.ndim, sum_dtype(x.data.dtype)
    values = x.data.astype(acc_dtype)
    if padding.has_padding(x.pattern):
        values = jnp.where(padding.is_stored(x.pattern, rank), values, identity)
    partial = (jnp.max if maximum else jnp.sum)(values, -2 if x.transposed else -1).astype(acc_dtype)[..., None]
    rows = jnp.full((*out.data_batch, x.oriented(x.pattern.grid)[0], x.block[0], 1), identity, acc_dtype)
    index = panels.corners(rank - 3, x.coordinates[0])
    rows = panels.scatter(rows, index, partial, jax.lax.scatter_max if maximum else jax.lax.scatter_add)
    rows = jax.lax.collapse(rows, -3, -1)[..., : x.shape[0], :].astype(out.data.dtype)
    return padding.poison(rows, padding.overflow(out.data_batch, x.layout))


def at_blocks(addend: Operand, layout: Layout) -> jax.Array:
    """The values of `addend` at the blocks of `layout`, in a shape that broadcasts to them. Padding is arbitrary."""
    if addend.is_sparse:
        return addend.data
    if 0 in layout.shape:
        return jnp.zeros((1,) * (addend.data.ndim + 1), addend.data.dtype)
    if addend.shape == (1, 1):
        return addend.data[..., None]
    if 1 not in addend.shape:
        return to_sparse(addend, sparse_result(joint_batch(addend, Operand(None, layout)), layout, addend.data.dtype))
    axis = -1 if addend.shape[0] == 1 else -2
    vector, size = addend.data.squeeze(-3 - axis), layout.block[axis]
    vector = jnp.pad(vector, [(0, 0)] * (vector.ndim - 1) + [(0, -vector.shape[-1] % size)])
    vector = vector.reshape((*vector.shape[:-1], layout.grid[axis], size))
    block_index = padding.with_rank(jnp.asarray(layout.coordinates[axis])[..., None], vector.ndim)
    return jnp.expand_dims(jnp.take_along_axis(vector, block_index, axis=-2, mode="clip"), -3 - axis)


def broadcast_add(a: Operand, b: Operand, out: Operand, subtracts: bool) -> jax.Array:
    left, right = at_blocks(a, out.pattern), at_blocks(b, out.pattern)
    return padding.clean(jnp.broadcast_to(left - right if subtracts else left + right, out.data.shape), out.pattern)
