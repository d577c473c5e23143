"""Dense values at the stored entries, and sums of them there, in plain JAX."""

import jax
import jax.numpy as jnp

from jbs import padding
from jbs.backends.operand import Operand, joint_batch, sparse_result
from jbs.backends.xla.convert import to_sparse
from jbs.layout import Layout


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


def combine(a: Operand, b: Operand, out: Operand, subtracts: bool) -> jax.Array:
    left, right = at_blocks(a, out.pattern), at_blocks(b, out.pattern)
    return padding.clean(jnp.broadcast_to(left - right if subtracts else left + right, out.data.shape), out.pattern)
