"""`Bitmap`: an arbitrary mask, bit-packed in 16 x 16 cells. Only partial cells need words of their own."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base import checks
from jbs.base.checks import Shape
from jbs.base.sharding import batched
from jbs.expressions.binding import Coordinates
from jbs.sparse.layout import grid_of

CELL = 16
EMPTY, FULL = 0, 1  # the first two slots
_ALL_BITS = np.uint16(0xFFFF)
# About how many entries of a mask function are evaluated at once.
_CHUNK_ENTRIES = 2**23


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bitmap:
    """Each cell has a slot, which indexes `words`. Past the matrix's edges, a cell repeats its last row and column."""

    slots: jax.Array  # int32 [..., cell rows, cell columns]
    words: jax.Array  # uint16 [..., slots, 16]: bit c of word r is the entry at (r, c)


@jax.jit
@batched(2, gives=2)
def from_array(mask: jax.Array) -> Bitmap:
    """The bitmap of a boolean `[..., T, S]` array, which must not be empty."""
    edges = [(0, 0)] * (mask.ndim - 2) + [(0, -size % CELL) for size in mask.shape[-2:]]
    return _uncompacted(_packed(jnp.pad(mask, edges, mode="edge")))


def sources_of(fn: Callable[..., Any], arrays: tuple[Any, ...]) -> Any:
    """The arrays, and those that `fn` closes over."""
    index = jax.ShapeDtypeStruct((1, 1), jnp.int32)
    return arrays, jax.make_jaxpr(lambda i, j: fn(i, j, *arrays))(index, index).consts


def from_function(
    fn: Callable[..., Any], arrays: tuple[Any, ...], at: Coordinates, capacity: int | None
) -> tuple[Bitmap, jax.Array | None]:
    """The bitmap of `fn(i, j, *arrays)`, and `[...]` flags for where it may have had too many partial cells."""
    checks.count("the number of 16 x 16 tiles in a from_fn mask", math.prod(grid_of(at.shape, (CELL, CELL))))
    if checks.is_traced(at, sources_of(fn, arrays)):
        bitmap, count = _build(fn, at, capacity, arrays)
        return bitmap, None if capacity is None else count > capacity
    with checks.keeping_concrete():
        needed = int(_build(fn, at, 0, arrays)[1].max(initial=0))
        if capacity is not None and needed > capacity:
            raise ValueError(
                f"the mask has {needed} partial 16 x 16 tiles, more than capacity={capacity}; "
                f"pass a capacity of at least {needed}"
            )
        # The capacity is rounded up to a power of two, so that few kernels are compiled.
        return _build(fn, at, 1 << max(needed - 1, 0).bit_length(), arrays)[0], None


@jax.jit
@batched(2, gives=3)
def _packed(mask: jax.Array) -> jax.Array:
    """Packs a boolean matrix into `[..., cell rows, cell columns, 16]` words."""
    *batch, height, width = mask.shape
    bits = mask.reshape((*batch, height // CELL, CELL, width // CELL, CELL)).astype(jnp.uint16)
    return (bits << jax.lax.broadcasted_iota(jnp.uint16, bits.shape, bits.ndim - 1)).sum(-1, dtype=jnp.uint16).mT


def _classified(words: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Which cells are partial, and the slot of those that are not."""
    is_full = (words == _ALL_BITS).all(-1)
    return (words != 0).any(-1) & ~is_full, jnp.where(is_full, FULL, EMPTY).astype(jnp.int32)


@batched(2, gives=2)
def _with_fixed_slots(words: jax.Array) -> jax.Array:
    checks.count("the number of 16-bit words in a mask", (words.shape[-2] + 2) * CELL)
    fixed = jnp.broadcast_to(np.array([[0], [_ALL_BITS]], np.uint16), (*words.shape[:-2], 2, CELL))
    return jnp.concatenate([fixed, words], axis=-2)


@jax.jit
@batched(3, gives=2)
def _uncompacted(words: jax.Array) -> Bitmap:
    """A bitmap with a slot for every cell."""
    is_partial, fixed = _classified(words)
    cell_slots = 2 + jnp.arange(math.prod(fixed.shape[-2:]), dtype=jnp.int32).reshape(fixed.shape[-2:])
    slots = jnp.where(is_partial, jnp.broadcast_to(cell_slots, fixed.shape), fixed)
    return Bitmap(slots, _with_fixed_slots(jax.lax.collapse(words, -3, -1)))


@jax.jit
@batched(2, 0, 3, 1, gives=2)
@functools.partial(jnp.vectorize, signature="(k,w),(),(r,c,w),(r)->(k,w),(),(r,c)")
def _append(kept: jax.Array, count: jax.Array, words: jax.Array, is_row: jax.Array) -> tuple[jax.Array, ...]:
    """Appends a chunk's partial cells to the `count` that were found before. Also returns the chunk's slots."""
    (is_partial, fixed), capacity = _classified(words), len(kept)
    is_partial &= is_row[:, None]
    positions = count - 1 + is_partial.cumsum(dtype=jnp.int32).reshape(fixed.shape)
    if capacity:
        kept = kept.at[jnp.where(is_partial, positions, capacity)].set(words, mode="drop")
    slots = jnp.where(is_partial & (positions < capacity), positions + 2, fixed)
    return kept, count + is_partial.sum(dtype=jnp.int32), slots


def _build(
    fn: Callable[..., Any], at: Coordinates, capacity: int | None, arrays: tuple[Any, ...]
) -> tuple[Bitmap, Any]:
    """Builds the bitmap a chunk of rows at a time. Also counts the partial cells, unless `capacity` is None.

    It is not jitted, since a cache keyed on `fn` would keep the old values of what `fn` closes over.
    """
    shape = at.shape
    height, width = grid_of(shape, (CELL, CELL))
    columns = jnp.minimum(jnp.arange(width * CELL, dtype=jnp.int32), shape[1] - 1)
    i, j = at.i(), jnp.arange(shape[1], dtype=jnp.int32)[None] if at.kv_positions is None else at.kv_positions
    i, j = (x[..., 0, :, :] if x.ndim > 2 else x for x in (i, j[..., columns]))  # without their head axis

    def chunk(first: Any, cells: int) -> jax.Array:
        rows = jnp.minimum(first * CELL + jnp.arange(cells * CELL, dtype=jnp.int32), shape[0] - 1)
        return _packed(_evaluated(fn, i[..., rows, :], j, arrays))

    sample = chunk(0, 1)  # Only its type is used.
    batch = sample.shape[:-3]
    num_chunks = -(-height // max(_CHUNK_ENTRIES // max(sample.size * CELL, 1), 1))
    cells = -(-height // num_chunks)

    def over_chunks(step: Callable[..., Any], state: Any) -> tuple[Any, jax.Array]:
        if num_chunks == 1:  # Outside `jit`, a loop would be compiled for each call.
            return step(state, 0)
        state, stacked = jax.lax.scan(step, state, cells * jnp.arange(num_chunks, dtype=jnp.int32))
        rows = jax.lax.collapse(jnp.moveaxis(stacked, 0, len(batch)), len(batch), len(batch) + 2)
        return state, jax.lax.slice_in_dim(rows, 0, height, axis=len(batch))

    if capacity is None:
        return _uncompacted(over_chunks(lambda _, first: (None, chunk(first, cells)), None)[1]), None

    def step(state: tuple[jax.Array, jax.Array], first: Any) -> tuple[Any, jax.Array]:
        is_row = jnp.broadcast_to(first + jnp.arange(cells, dtype=jnp.int32) < height, (*batch, cells))
        kept, count, slots = _append(*state, chunk(first, cells), is_row)
        return (kept, count), slots

    initial = jnp.zeros_like(sample, shape=(*batch, capacity, CELL)), jnp.zeros_like(sample, jnp.int32, shape=batch)
    (kept, count), slots = over_chunks(step, initial)
    return Bitmap(slots, _with_fixed_slots(kept)), count


def _evaluated(fn: Callable[..., Any], i: jax.Array, j: jax.Array, arrays: tuple[Any, ...]) -> jax.Array:
    """Evaluates `fn` on a chunk of rows. It gets one matrix's positions at a time, so they have two axes."""
    tile = (i.shape[-2], j.shape[-1])

    def at(i: jax.Array, j: jax.Array) -> jax.Array:
        result = jnp.asarray(fn(i, j, *arrays))
        if result.dtype != bool:
            raise TypeError(f"the function of from_fn must return booleans, got {result.dtype}")
        if not checks.broadcasts_to(result.shape[-2:], tile):
            raise ValueError(
                f"the function of from_fn must return an array that ends in the shape of i and j "
                f"broadcast together, {tile}, got shape {result.shape}"
            )
        return jnp.broadcast_to(result, result.shape[:-2] + tile)

    if i.ndim == j.ndim == 2:
        return at(i, j)
    fn_batch: Shape = jax.eval_shape(at, *(jax.ShapeDtypeStruct(x.shape[-2:], jnp.int32) for x in (i, j))).shape[:-2]
    sources = {"q_offset or q_positions": i.shape[:-2], "kv_positions": j.shape[:-2], "the result of from_fn": fn_batch}
    batch = checks.broadcast_batches(**sources)
    matrices = np.broadcast_to(np.arange(math.prod(fn_batch)).reshape(fn_batch), batch).ravel()
    picked = jax.vmap(lambda i, j, matrix: at(i, j).reshape((-1, *tile))[matrix])
    i, j = (jnp.broadcast_to(x, batch + x.shape[-2:]).reshape((-1, *x.shape[-2:])) for x in (i, j))
    return picked(i, j, matrices).reshape(batch + tile)
