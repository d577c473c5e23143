"""BlockSparse's elementwise operators. They are plain JAX on the blocks, which XLA fuses with their neighbours."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jbs.base import checks
from jbs.base.sharding import batched
from jbs.core import backends
from jbs.ops.rowwise.operations import broadcast_to_blocks
from jbs.sparse import block_csr, padding
from jbs.sparse.array import BlockSparse, checked
from jbs.sparse.layout import Layout

type Binary = Callable[[Any, Any], jax.Array]


def map_stored(x: BlockSparse, fn: Callable[[jax.Array], jax.Array]) -> BlockSparse:
    """Implements `x.map(fn)`. Padding is replaced by a stored value first, so that `fn` sees only real inputs."""
    blocks, layout = checked("x", x)
    if padding.has_padding(layout) and blocks.size:
        blocks = padding.clean(blocks, layout, padding.as_filler(_stored_entry(blocks, layout)))
    result = jnp.asarray(fn(blocks))
    if result.shape != blocks.shape:
        raise ValueError(f"fn must be elementwise, but it turned blocks of shape {blocks.shape} into {result.shape}")
    return BlockSparse(padding.clean(result, layout), layout)


@jax.jit
@batched(3, 1, gives=3)
def _stored_entry(blocks: jax.Array, layout: Layout) -> jax.Array:
    """One stored entry of each matrix. An empty matrix borrows another's, or takes 1 if all are empty."""
    first = blocks[..., :1, :1, :1]
    is_real = jnp.broadcast_to(padding.is_stored(layout, blocks.ndim)[..., :1, :1, :1], first.shape)
    return jnp.where(is_real, first, padding.first_real(first, is_real, jnp.ones((), blocks.dtype)))


def on_union(fn: Binary, symbol: str, a: Any, b: Any) -> BlockSparse:
    """Computes `a + b` or `a - b`, on the blocks that either stores."""
    for side in (a, b):
        if not isinstance(side, BlockSparse):
            raise TypeError(
                f"both sides of {symbol} must be BlockSparse, got {type(side).__name__}: use x.map to change "
                "the stored entries, or jbs.to_dense(x) to change them all"
            )
    _check_alike(symbol, a, b)
    return _combine(fn, a, b, a.layout | b.layout)


def multiply(a: BlockSparse, b: BlockSparse) -> BlockSparse:
    """`a * b`, on the blocks that both store."""
    _check_alike("*", a, b)
    return _combine(jnp.multiply, a, b, a.layout & b.layout)


def _check_alike(symbol: str, a: BlockSparse, b: BlockSparse) -> None:
    a, b = checked(f"the left side of {symbol}", a), checked(f"the right side of {symbol}", b)
    if (a.layout.shape, a.layout.block) != (b.layout.shape, b.layout.block):
        raise ValueError(f"both sides of {symbol} must have one matrix shape and block size, got {a} and {b}")
    checks.broadcast_batches(left=a.shape[:-2], right=b.shape[:-2])


@functools.partial(jax.jit, static_argnums=0)
@batched(None, 3, 3, 1, gives=3)
def _combine(fn: Binary, a: BlockSparse, b: BlockSparse, layout: Layout) -> BlockSparse:
    rank = max(a.blocks.ndim, b.blocks.ndim)
    return BlockSparse(
        padding.clean(fn(_blocks_on_layout(a, layout, rank), _blocks_on_layout(b, layout, rank)), layout), layout
    )


def _blocks_on_layout(x: BlockSparse, layout: Layout, rank: int) -> jax.Array:
    """The blocks of `x` in the slots of `layout`, with zeros where `x` has none."""
    # If the other operand's layout has overflowed, the whole gradient of this one must be NaN too.
    flags = padding.overflow((1,) * (rank - 3 - len(layout.batch_shape)) + layout.batch_shape, layout)
    blocks = padding.clean(padding.poison(padding.with_rank(x.blocks, rank), flags), x.layout)
    if x.layout == layout:
        return blocks
    slots = padding.with_rank(block_csr.find(x.layout.tables, *layout.coordinates), rank - 2)[..., None, None]
    if x.layout.capacity == 0:  # A gather needs something to read.
        blocks = jnp.zeros((*blocks.shape[:-3], 1, *layout.block), x.dtype)
    return jnp.where(slots >= 0, jnp.take_along_axis(blocks, slots, axis=-3, mode="clip"), jnp.zeros((), x.dtype))


def scale(fn: Binary, symbol: str, x: BlockSparse, factor: ArrayLike) -> BlockSparse:
    """`x * factor` or `x / factor`, for a scalar or a dense array that broadcasts against `x`."""
    x, dense = checked(f"the left side of {symbol}", x), checks.dense_array(f"the factor of {symbol}", factor)
    if jax.typeof(dense).weak_type:
        dense = dense.astype(jnp.result_type(x.dtype, dense))
    dense = padding.with_rank(dense, max(dense.ndim, x.ndim))
    if not checks.broadcasts_to(dense.shape[-2:], x.layout.shape):
        raise ValueError(f"the factor of {symbol} must broadcast against shape {x.shape}, got {jnp.shape(factor)}")
    batch = checks.broadcast_batches(x=x.shape[:-2], factor=dense.shape[:-2])
    return _scaled(fn, x, dense, batch)


@batched(None, 3, 2, gives=3)
def _scaled(fn: Binary, x: BlockSparse, dense: jax.Array, batch: checks.Shape) -> BlockSparse:
    layout, rank = x.layout, len(batch) + 3
    if dense.shape[-2:] == (1, 1):
        factors = jnp.broadcast_to(dense[..., None], (*batch, 1, 1, 1))
    else:
        factors = broadcast_to_blocks(backends.choice(), dense, layout)
    blocks = padding.clean(padding.with_rank(x.blocks, rank), layout)
    factors = padding.clean(factors, layout, jnp.ones((), factors.dtype))  # A divisor of 0 would spoil gradients.
    return BlockSparse(padding.clean(fn(blocks, factors), layout), layout)
