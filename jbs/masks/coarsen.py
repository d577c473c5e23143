"""Converts a mask to a block-sparse layout. It follows the mask's plan, so the time grows with the blocks found."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base import checks
from jbs.base.checks import Pair
from jbs.base.sharding import batched
from jbs.masks import plan as plans
from jbs.masks.rule import Rule, positions
from jbs.sparse.layout import Layout, checked_capacity, grid_of, tile_of

# About how many entries, or how many full blocks, are looked at in one step.
_ENTRIES, _BLOCKS = 2**22, 2**16


def to_layout(rule: Rule, block: Pair, capacity: int | None) -> Layout:
    capacity, batch = checked_capacity("the mask or q_offset", rule, capacity), rule.batch_shape
    with checks.keeping_concrete(rule), jax.numpy_rank_promotion("allow"):
        if 0 in rule.shape + batch:
            rows = columns = np.zeros((*batch, 0), np.int32)
        elif capacity is not None and checks.is_traced(rule):
            rows, columns, _ = _blocks(rule, block, capacity + 1)  # One more shows an overflow.
        else:
            # A tile may hold few of its small blocks, so those are counted first.
            bound = _max_blocks(rule, block) if tile_of(block) == block else _blocks(rule, block, 1)[2].max()
            bound = checks.count("the number of blocks that the mask reaches", int(bound))
            rows, columns, _ = _blocks(rule, block, bound + 1)
        layout = Layout.from_entries(rows, columns, rule.shape, block, capacity)
        flags = functools.reduce(jnp.maximum, rule.overflow, layout.tables.overflowed)
        if capacity is not None:
            return dataclasses.replace(layout, tables=layout.tables._replace(overflowed=flags))
        if flags.any():
            raise ValueError("a layout in the mask has overflowed: build it again with a larger capacity")
        return layout


@functools.partial(jax.jit, static_argnums=1)
def _max_blocks(rule: Rule, block: Pair) -> jax.Array:
    """An upper bound on one matrix's blocks. It is summed in float32, which cannot wrap, with a margin for rounding."""
    return jnp.asarray(plans.build(rule, block).ends[..., -1, :], jnp.float32).sum(-1).max() * 1.001


@functools.partial(jax.jit, static_argnums=(1, 2))
@batched(2)
def _blocks(rule: Rule, block: Pair, limit: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The block rows and columns of up to `limit` nonempty blocks, in any order and padded with -1, and their count."""
    tile, batch = tile_of(block), rule.batch_shape
    plan, (tall, wide), grid = plans.build(rule, tile), grid_of(tile, block), grid_of(rule.shape, block)

    @functools.partial(jnp.vectorize, signature="(r,t),(),(n),(n,t)->(r,t),()")
    def append(found: jax.Array, count: jax.Array, keep: jax.Array, new: jax.Array) -> tuple[jax.Array, jax.Array]:
        slots = jnp.where(keep & (count < limit), count - 1 + keep.cumsum(dtype=jnp.int32), limit)
        added = jnp.minimum(keep.sum(dtype=jnp.int32), 2**31 - 1 - count)
        return found.at[slots].set(new, mode="drop"), count + added

    def gather(state: Any, spans: slice, is_masked: bool) -> Any:
        if not plan.ends[..., spans, :].size:
            return state
        visits = plan.visits(spans)
        tiles = _ENTRIES // math.prod(tile) if is_masked else _BLOCKS // (tall * wide)
        most = limit if tile == block else math.prod(grid_of(rule.shape, tile))  # Small blocks are counted past it.
        size = min(max(tiles // math.prod(batch), 1), most)

        def step(chunk: jax.Array, state: Any) -> Any:
            tile_rows, tile_columns = visits.chunk(chunk, size)
            rows, columns = jnp.broadcast_arrays(*positions(tile_rows * tall, tile_columns * wide, (tall, wide)))
            keep = (columns >= 0) & (rows < grid[0]) & (columns < grid[1])
            if is_masked:
                entries = rule.visible(tile_rows * tile[0], tile_columns * tile[1], tile)
                keep = entries.reshape((*entries.shape[:-2], tall, block[0], wide, block[1])).any((-3, -1))
            rows, columns, keep = (jax.lax.collapse(x, -3) for x in (rows, columns, keep))
            return append(*state, keep, jnp.stack([rows, columns], axis=-1))

        return jax.lax.fori_loop(0, visits.chunks(size), step, state)

    # Under `shard_map`, the state must vary over the devices as the rule does.
    like = sum((jnp.zeros_like(leaf, jnp.int32, shape=()) for leaf in jax.tree.leaves(rule)), jnp.int32(0))
    state = jnp.full_like(like, -1, shape=(*batch, limit, 2)), jnp.zeros_like(like, shape=batch)
    found, count = gather(gather(state, slice(plan.masked), True), slice(plan.masked, None), False)
    return found[..., 0], found[..., 1], count
