"""Conversions and transposition in plain JAX, as gathers and scatters of whole blocks."""

import jax
import jax.numpy as jnp

from jbs.core.operand import Operand, joint_batch, sum_dtype
from jbs.ops.common import panels
from jbs.sparse import padding


def _corners(x: Operand) -> jax.Array:
    """The gather or scatter indices of the first entry of each block, in the dense matrix."""
    starts = (index * size for index, size in zip(x.coordinates, x.block, strict=True))
    return panels.corners(len(x.data_batch), *starts)


def to_sparse(source: Operand, out: Operand) -> jax.Array:
    blocks = panels.gather(panels.padded(source.data, out.block), _corners(out), out.block)
    return padding.clean(blocks, out.pattern)


def to_dense(x: Operand, fill: Operand, out: Operand, segment_sum: panels.SegmentSum | None = None) -> jax.Array:
    batch, dtype = joint_batch(x, fill), out.data.dtype
    blocks, shape = jnp.broadcast_to(x.data, batch + x.data.shape[-3:]), panels.padded_shape(out.data.shape, x.block)
    if batch == out.data_batch:
        dense = panels.scatter(jnp.broadcast_to(fill.data, shape), _corners(x), blocks, jax.lax.scatter)
    else:  # Only a gradient sums over batch axes, and its fill value is 0.
        zeros = jnp.zeros(shape, sum_dtype(dtype))
        dense = panels.add(zeros, _corners(x), blocks.astype(zeros.dtype), segment_sum).astype(dtype)
    return padding.poison(dense[..., : x.shape[0], : x.shape[1]], padding.overflow(out.data_batch, x.layout))


def transpose(x: Operand, out: Operand) -> jax.Array:
    index = panels.corners(len(out.data_batch), x.pattern.tables.column_slots)
    blocks = panels.gather(x.data, index, (1, *x.block)).mT
    return padding.clean(jnp.broadcast_to(blocks, out.data.shape), out.pattern)
