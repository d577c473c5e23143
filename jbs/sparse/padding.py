"""Masks padding and propagates overflow as NaN, for code that works on blocks with plain JAX."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base.checks import Shape
from jbs.base.sharding import batched
from jbs.sparse.layout import Layout


def with_rank(array: Any, rank: int) -> jax.Array:
    """`array` with leading axes of size 1 added up to `rank`."""
    return jnp.expand_dims(array, range(rank - array.ndim))


def has_padding(layout: Layout) -> bool:
    """Whether some entry of the blocks may lie outside the matrix."""
    has_partial_blocks = any(size % block for size, block in zip(layout.shape, layout.block, strict=True))
    return has_partial_blocks or layout.facts is None or not layout.facts.fills_slots


def positions(layout: Layout, rank: int) -> tuple[jax.Array, jax.Array]:
    """The row and column of each entry, to broadcast against blocks of `rank` axes. Negative in unused slots."""
    rows, columns = (
        with_rank(index, rank - 2)[..., None] * size + with_rank(np.arange(size, dtype=np.int32), rank - 1)
        for index, size in zip(layout.coordinates, layout.block, strict=True)
    )
    return rows[..., :, None], columns[..., None, :]


def is_stored(layout: Layout, rank: int) -> jax.Array:
    """False in the padding, to broadcast against blocks of `rank` axes."""
    stored = with_rank(layout.tables.rows, rank - 2)[..., None, None] >= 0
    for position, size, block in zip(positions(layout, rank), layout.shape, layout.block, strict=True):
        if size % block:
            stored &= position < size
    return stored


@jax.custom_jvp
def as_filler(values: jax.Array) -> jax.Array:
    """Acts as `stop_gradient` on values that only stand in for padding. Unlike it, this can be transposed."""
    return values


as_filler.defjvp(functools.partial(jax.jvp, jax.lax.stop_gradient))


def first_real(values: jax.Array, is_real: jax.Array, default: jax.Array) -> jax.Array:
    """The first of `values` where `is_real` is true, or `default` if there is none.

    The axes of `is_real` are the leading axes of `values`. This uses two reductions, because `argmax` and indexing
    would all-gather sharded arrays.
    """
    flat_index = jnp.arange(is_real.size, dtype=jnp.int32).reshape(is_real.shape)
    first = jnp.where(is_real, flat_index, is_real.size).min()
    is_first = jnp.expand_dims(flat_index == first, range(is_real.ndim, values.ndim))
    found = jnp.where(is_first, values, jnp.zeros((), values.dtype)).sum(range(is_real.ndim), values.dtype)
    return jnp.where(first < is_real.size, found, default)


def overflow(batch: Shape, *layouts: Layout | None) -> jax.Array | None:
    """For each matrix of a result, nonzero if a layout that it depends on has overflowed. None if all are static."""
    return any_flag(batch, overflow_flags(*layouts))


def overflow_flags(*layouts: Layout | None) -> list[jax.Array]:
    """The int32 flags, over their own batch axes, of the layouts that can overflow."""
    return [x.lost for x in layouts if x is not None and x.facts is None]


def any_flag(batch: Shape, flags: list[jax.Array]) -> jax.Array | None:
    """For each matrix of a result, the OR of the int32 flags of the matrices it depends on. None if no flags."""
    if not flags:
        return None
    joint = functools.reduce(operator.or_, (with_rank(flag, len(batch)) for flag in flags))
    summed = [axis for axis, size in enumerate(batch) if size == 1 != joint.shape[axis]]
    return joint.max(summed, keepdims=True, initial=0) if summed else joint


def sentinel(dtype: np.dtype) -> Any:
    """JAX's marker for a missing value: NaN, the minimum signed integer, the maximum unsigned integer, or True."""
    if jnp.issubdtype(dtype, jnp.integer):
        return dtype.type(jnp.iinfo(dtype).min or jnp.iinfo(dtype).max)
    return True if dtype == jnp.bool_ else np.nan


def poison(values: jax.Array, flags: jax.Array | None) -> jax.Array:
    """Fills the flagged matrices of `values`, and their gradient, with NaN. A dtype without NaN gets its `sentinel`."""
    if flags is None:
        return values
    flagged = jnp.expand_dims(flags != 0, range(flags.ndim, values.ndim))
    if not jnp.issubdtype(values.dtype, jnp.inexact):
        return jnp.where(flagged, jnp.full((), sentinel(values.dtype), values.dtype), values)
    # A product carries NaN into the gradient; the outer `where` leaves other matrices bit for bit alone.
    return jnp.where(flagged, values * jnp.where(flagged, jnp.nan, 1.0).astype(values.dtype), values)


@jax.jit
@batched(3, 1, 3, gives=3)
def _clean(blocks: jax.Array, layout: Layout, filler: Any) -> jax.Array:
    flags = overflow(blocks.shape[:-3], layout)
    filler = jnp.zeros((), blocks.dtype) if filler is None else filler
    # Poisoned on both sides of the `where`, so that padding is NaN in the gradient as in the result.
    return poison(jnp.where(is_stored(layout, blocks.ndim), poison(blocks, flags), filler), flags)


def clean(blocks: jax.Array, layout: Layout, filler: Any = None) -> jax.Array:
    """`blocks` with zeros, or `filler`, in the padding, and poisoned where the layout has overflowed."""
    return _clean(blocks, layout, filler) if has_padding(layout) else blocks
