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
from jbs.masks.rule import Rule
from jbs.sparse.layout import Layout, checked_capacity

# About how many entries, or how many full blocks, are looked at in one step.
_ENTRIES, _BLOCKS = 2**22, 2**16


def to_layout(rule: Rule, block: Pair, capacity: int | None) -> Layout:
    capacity, batch = checked_capacity("the mask or q_offset", rule, capacity), rule.batch_shape
    with checks.keeping_concrete(rule), jax.numpy_rank_promotion("allow"):
        if 0 in rule.shape + batch:
            rows = columns = np.zeros((*batch, 0), np.int32)
        elif capacity is not None and checks.is_traced(rule):
            rows, columns = _blocks(rule, block, capacity + 1)  # One more shows an overflow.
        else:
            bound = checks.count("the number of blocks that the mask reaches", int(_max_blocks(rule, block)))
            rows, columns = _blocks(rule, block, bound + 1)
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
def _blocks(rule: Rule, block: Pair, limit: int) -> tuple[jax.Array, jax.Array]:
    """The block rows and block columns of up to `limit` nonempty blocks, in any order, padded with -1."""
    plan, batch = plans.build(rule, block), rule.batch_shape

    @functools.partial(jnp.vectorize, signature="(r,t),(),(n),(n,t)->(r,t),()")
    def append(found: jax.Array, count: jax.Array, keep: jax.Array, new: jax.Array) -> tuple[jax.Array, jax.Array]:
        positions = jnp.where(keep, count - 1 + keep.cumsum(dtype=jnp.int32), limit)
        return found.at[positions].set(new, mode="drop"), count + keep.sum(dtype=jnp.int32)

    def gather(state: Any, spans: slice, is_masked: bool) -> Any:
        if not plan.ends[..., spans, :].size:
            return state
        visits = plan.visits(spans)
        size = min(max((_ENTRIES // math.prod(block) if is_masked else _BLOCKS) // math.prod(batch), 1), limit)

        def step(chunk: jax.Array, state: Any) -> Any:
            rows, columns = visits.chunk(chunk, size)
            keep = columns >= 0
            if is_masked:
                keep = rule.visible(rows * block[0], columns * block[1], block).any((-2, -1))
            return append(*state, keep, jnp.stack(jnp.broadcast_arrays(rows, columns), axis=-1))

        return jax.lax.fori_loop(0, visits.chunks(size), step, state)

    # Under `shard_map`, the state must vary over the devices as the rule does.
    like = sum((jnp.zeros_like(leaf, jnp.int32, shape=()) for leaf in jax.tree.leaves(rule)), jnp.int32(0))
    state = jnp.full_like(like, -1, shape=(*batch, limit, 2)), jnp.zeros_like(like, shape=batch)
    found, _ = gather(gather(state, slice(plan.masked), True), slice(plan.masked, None), False)
    return found[..., 0], found[..., 1]
