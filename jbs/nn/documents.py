"""Rearranges a row of packed documents, so that the NSA layer can count blocks and spans from the start of each.

The tokens move to a slightly longer row of slots, in which each document is contiguous. The long documents come first,
and each starts a block. A short one selects all its blocks wherever it lies, so the short ones follow with no gaps.
That bounds the number of slots, however many documents there are.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jbs.base import sharding


class Packing(NamedTuple):
    """Where each token goes, and what each slot holds. A token that goes nowhere has a slot past the end.

    The summaries are made from a row of their own. A long document has the same slots there, and a short one keeps only
    its whole strides, so that every document starts a stride.
    """

    slots: jax.Array  # [..., tokens]
    summarised_slots: jax.Array  # [..., tokens]
    starts: jax.Array  # [..., slots]: the slot at which its document starts, or -1 if it is empty
    places: jax.Array  # [..., slots]: its place in that document, or -1
    first_summaries: jax.Array  # [..., slots]: that document's first summary

    def spread(self, x: jax.Array, *, summarised: bool = False) -> jax.Array:
        """Moves `[..., tokens, heads, size]` values to their slots. Empty slots hold 0."""

        def of_head(x: jax.Array, slots: jax.Array) -> jax.Array:
            return _scattered(x, slots, self.starts.shape[-1], 0)

        return _for_each_head(of_head, x, self.summarised_slots if summarised else self.slots)

    def collected(self, x: jax.Array) -> jax.Array:
        """Undoes `spread`. Padding gets 0."""
        return _for_each_head(lambda x, at: x.at[at].get(mode="fill", fill_value=0, unique_indices=True), x, self.slots)


@sharding.batched(1)
def packing_of(ids: jax.Array, block: int, stride: int, longest_short: int) -> Packing:
    """Arranges the documents of `[..., tokens]` ids. A negative id is padding."""
    tokens = ids.shape[-1]
    size = tokens + tokens // (longest_short + 1) * (block - 1)

    def of_row(ids: jax.Array) -> tuple[jax.Array, ...]:
        order, places, lengths = _by_document(ids)
        is_real, strides = ids[order] >= 0, lengths // stride * stride
        is_long, nowhere = is_real & (lengths > longest_short), size + order

        def laid_out(sizes: jax.Array, is_counted: jax.Array) -> tuple[jax.Array, jax.Array]:
            """Where each token's document starts if some are laid end to end, and where the last one ends."""
            sizes = jnp.where(is_counted & (places == lengths - 1), sizes, 0)
            return sizes.cumsum(dtype=jnp.int32) - sizes, sizes.sum(dtype=jnp.int32)

        long_starts, end = laid_out(-(-lengths // block) * block, is_long)
        starts, summarised_starts = (
            jnp.where(is_long, long_starts, end + laid_out(sizes, is_real & ~is_long)[0])
            for sizes in (lengths, strides)
        )
        slots = jnp.where(is_real, starts + places, nowhere)
        summarised_slots = jnp.where(is_real & (places < strides), summarised_starts + places, nowhere)
        return (
            *(_scattered(x, order, tokens, 0) for x in (slots, summarised_slots)),
            *(_scattered(x, slots, size, -1) for x in (starts, places)),
            _scattered(summarised_starts // stride, slots, size, 0),
        )

    return Packing(*jnp.vectorize(of_row, signature="(t)->(t),(t),(s),(s),(s)")(ids))


@sharding.batched(1)
@functools.partial(jnp.vectorize, signature="(t)->(t)")
def places_in_documents(ids: jax.Array) -> jax.Array:
    """For each of `[..., tokens]` ids, how many earlier tokens have that id."""
    order, places, _ = _by_document(ids)
    return _scattered(places, order, len(ids), 0)


def _by_document(ids: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The tokens in order of their ids and, in that order, each one's place in its document and that one's length."""
    tokens = jnp.arange(len(ids), dtype=jnp.int32)
    ids, order = jax.lax.sort_key_val(ids, tokens, is_stable=True)
    starts = jax.lax.cummax(jnp.where(ids == jnp.roll(ids, 1), 0, tokens))
    stops = jax.lax.cummin(jnp.where(ids == jnp.roll(ids, -1), len(ids), tokens + 1), reverse=True)
    return order, tokens - starts, stops - starts


def _scattered(x: jax.Array, slots: jax.Array, size: int, fill: int) -> jax.Array:
    return jnp.full((size, *x.shape[1:]), fill, x.dtype).at[slots].set(x, mode="drop", unique_indices=True)


def _for_each_head(move: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array, slots: jax.Array) -> jax.Array:
    """The heads become a batch axis, so that they may be sharded."""
    moved = sharding.batched(2, 1, gives=2)(jnp.vectorize(move, signature="(a,h),(t)->(b,h)"))
    with jax.numpy_rank_promotion("allow"):
        return moved(x.swapaxes(-3, -2), slots[..., None, :]).swapaxes(-3, -2)
