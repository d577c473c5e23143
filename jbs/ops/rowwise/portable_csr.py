"""Softmax and row reductions for small blocks, and for dtypes that the kernels for large blocks lack.

A kernel reduces the rows. What is then done at each entry is left to XLA, which fuses it with its neighbours.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jbs.core.derivative import summed_to
from jbs.core.operand import Operand, sum_dtype
from jbs.ops.common import csr
from jbs.ops.rowwise import xla
from jbs.sparse import padding

broadcast_add = xla.broadcast_add


def softmax(x: Operand, out: Operand, causal: bool) -> jax.Array:
    visible, dtype = xla.visible_entries(out, causal), sum_dtype(x.data.dtype)
    scores = Operand(jnp.where(visible, x.data, -jnp.inf) if causal else x.data, x.layout)
    row_max = csr.reduce_rows(scores, dtype, maximum=True)
    shifts = jnp.where(row_max == -jnp.inf, 0, row_max)
    row_sum = csr.reduce_rows(scores, dtype, shifts=shifts)
    weights = jnp.exp(x.data.astype(dtype) - _at_entries(shifts, out))
    return xla.finish(weights / _at_entries(jnp.where(row_sum == 0, 1, row_sum), out), visible, out)


def softmax_gradient(y: Operand, g: Operand, out: Operand, causal: bool) -> jax.Array:
    visible, dtype = xla.visible_entries(out, causal), sum_dtype(y.data.dtype)
    weights, cotangent = jnp.broadcast_arrays(*(jnp.where(visible, x.data, 0) if causal else x.data for x in (y, g)))
    delta = csr.reduce_rows(Operand(weights, y.layout), dtype, factor=cotangent)
    return xla.finish(weights.astype(dtype) * (cotangent.astype(dtype) - _at_entries(delta, out)), visible, out)


def _at_entries(rows: jax.Array, out: Operand) -> jax.Array:
    return xla.at_blocks(Operand(rows), out.pattern)


def reduce_rows(x: Operand, out: Operand, maximum: bool) -> jax.Array:
    def reduced(blocks: jax.Array) -> jax.Array:
        rows = csr.reduce_rows(dataclasses.replace(x, data=blocks), sum_dtype(blocks.dtype), maximum=maximum)
        return summed_to(rows, out.data_batch)

    rows = csr.in_native_dtypes(reduced, x.data).astype(out.data.dtype)
    is_floating = jnp.issubdtype(rows.dtype, jnp.floating)  # A sum or a cast keeps NaN, but not an integer's sentinel.
    return rows if is_floating else padding.poison(rows, padding.overflow(out.data_batch, x.layout))
