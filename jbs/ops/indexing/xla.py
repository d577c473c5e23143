"""Gathers and scatters in plain JAX. `axis` counts from the end of the dense shape."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.core.operand import Operand, joint_batch, sum_dtype, without_axis
from jbs.ops.common import entry_lookup
from jbs.sparse import padding
from jbs.sparse.targets import wrapped


def _aim(far: Operand, index: jax.Array, near: Operand, matrices: list[Any], axis: int) -> tuple[Any, ...]:
    """Where the blocks of indices point in `far`, whether they are in range, and whether that is stored."""
    entry = [*matrices, *padding.positions(near.pattern, index.ndim)]
    entry[axis] = wrapped(index, (*far.data_batch, *far.shape)[axis])
    place, is_stored = entry_lookup.locate(far, entry[:-2], *entry[-2:])
    return place, entry[axis] >= 0, is_stored & (entry[axis] >= 0)


def _read(blocks: jax.Array, place: list[jax.Array]) -> jax.Array:
    return blocks.at[tuple(place)].get(mode="clip", wrap_negative_indices=False)


def gather(x: Operand, fill: Operand, out: Operand, *, index: Operand, axis: int, flags: jax.Array | None) -> jax.Array:
    def term(matrices: list[Any]) -> jax.Array:
        numbers = jnp.broadcast_to(entry_lookup.number(index.data_batch, matrices), (*out.data_batch, 1, 1, 1))
        place, in_range, is_stored = _aim(x, entry_lookup.flat(index.data)[numbers[..., 0, 0, 0]], out, matrices, axis)
        found = jnp.where(is_stored, _read(entry_lookup.flat(x.data), place), np.zeros((), x.data.dtype))
        return jnp.where(in_range, found, fill.data.reshape(()))

    joint = np.broadcast_shapes(without_axis(joint_batch(x), axis), joint_batch(index, out))
    return padding.poison(padding.clean(entry_lookup.summed(term, joint, out.data_batch, 3), out.pattern), flags)


def scatter(x: Operand, out: Operand, *, index: Operand, axis: int, adds: bool, flags: jax.Array | None) -> jax.Array:
    joint = np.broadcast_shapes(joint_batch(x, index), without_axis(out.data_batch, axis))
    shape, matrices = joint + x.data.shape[-3:], entry_lookup.every(joint, 3)
    place, _, is_sent = _aim(out, index.data, x, matrices, axis)
    is_sent &= padding.is_stored(x.pattern, len(shape))

    def sent(blocks: jax.Array, mask: jax.Array) -> Any:
        """Those entries of the result that the masked ones go to."""
        return entry_lookup.flat(blocks).at[
            place[0], jnp.broadcast_to(jnp.where(mask, place[1], -1), shape), *place[2:]
        ]

    options: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}
    values = jnp.broadcast_to(x.data, shape)
    if adds:
        wide = sum_dtype(values.dtype)
        blocks = sent(jnp.zeros(out.data.shape, wide), is_sent).add(values.astype(wide), **options)
    else:  # XLA leaves open which of several values stays, so only the last is sent.
        turn = jnp.broadcast_to([*matrices, *padding.positions(x.pattern, len(shape))][axis], shape)
        last = sent(jnp.zeros(out.data.shape, jnp.int32), is_sent).max(turn, **options)
        blocks = sent(jnp.zeros(out.data.shape, values.dtype), is_sent & (_read(last, place) == turn)).set(
            values, **options
        )
    return padding.poison(blocks.reshape(out.data.shape).astype(values.dtype), flags)
