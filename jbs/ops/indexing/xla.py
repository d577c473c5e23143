"""Gathers and scatters in plain JAX. `axis` counts from the end of the dense shape."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.core.operand import Operand, joint_batch, sum_dtype, without_axis
from jbs.ops.common import entry_lookup
from jbs.ops.common.panels import SegmentSum
from jbs.sparse import padding
from jbs.sparse.targets import wrapped


def _resolve_index(
    target: Operand, index: jax.Array, index_side: Operand, matrices: list[Any], axis: int
) -> tuple[Any, ...]:
    """Resolves `index`, which holds blocks on the layout of `index_side`, to entries of `target`.

    Returns their coordinates in the flattened blocks, whether each index is in range, and whether its entry is stored.
    """
    entry = [*matrices, *padding.positions(index_side.pattern, index.ndim)]
    entry[axis] = wrapped(index, (*target.data_batch, *target.shape)[axis])
    coords, is_stored = entry_lookup.locate(target, entry[:-2], *entry[-2:])
    return coords, entry[axis] >= 0, is_stored & (entry[axis] >= 0)


def _read(blocks: jax.Array, coords: list[jax.Array]) -> jax.Array:
    return blocks.at[tuple(coords)].get(mode="clip", wrap_negative_indices=False)


def gather(x: Operand, fill: Operand, out: Operand, *, index: Operand, axis: int, flags: jax.Array | None) -> jax.Array:
    def summand(matrices: list[Any]) -> jax.Array:
        batch_indices = jnp.broadcast_to(
            entry_lookup.flat_batch_index(index.data_batch, matrices), (*out.data_batch, 1, 1, 1)
        )
        coords, in_range, is_stored = _resolve_index(
            x, entry_lookup.flat(index.data)[batch_indices[..., 0, 0, 0]], out, matrices, axis
        )
        found = jnp.where(is_stored, _read(entry_lookup.flat(x.data), coords), np.zeros((), x.data.dtype))
        return jnp.where(in_range, found, fill.data.reshape(()))

    joint = np.broadcast_shapes(without_axis(joint_batch(x), axis), joint_batch(index, out))
    return padding.poison(
        padding.clean(entry_lookup.sum_over_batch(summand, joint, out.data_batch, 3), out.pattern), flags
    )


def scatter(
    x: Operand,
    out: Operand,
    *,
    index: Operand,
    axis: int,
    adds: bool,
    flags: jax.Array | None,
    segment_sum: SegmentSum | None = None,
) -> jax.Array:
    """Given a `segment_sum`, it adds with that and not with XLA's scatter, whose order on a GPU is not fixed."""
    joint = np.broadcast_shapes(joint_batch(x, index), without_axis(out.data_batch, axis))
    shape, matrices = joint + x.data.shape[-3:], entry_lookup.all_matrices(joint, 3)
    coords, _, is_written = _resolve_index(out, index.data, x, matrices, axis)
    is_written &= padding.is_stored(x.pattern, len(shape))

    def destinations(blocks: jax.Array, mask: jax.Array) -> Any:
        """The `.at[...]` view of the destinations in `blocks`. Entries outside `mask` are dropped."""
        return entry_lookup.flat(blocks).at[
            coords[0], jnp.broadcast_to(jnp.where(mask, coords[1], -1), shape), *coords[2:]
        ]

    options: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}
    values = jnp.broadcast_to(x.data, shape)
    if adds and segment_sum is not None:
        capacity, bm, bn = out.data.shape[-3:]
        entries = ((coords[0] * capacity + coords[1]) * bm + coords[2]) * bn + coords[3]
        segments = jnp.broadcast_to(jnp.where(is_written, entries, -1), shape).ravel()
        blocks = segment_sum(values.astype(sum_dtype(values.dtype)).reshape(-1, 1), segments, math.prod(out.data.shape))
    elif adds:
        acc_dtype = sum_dtype(values.dtype)
        blocks = destinations(jnp.zeros(out.data.shape, acc_dtype), is_written).add(values.astype(acc_dtype), **options)
    else:  # XLA does not define which of several colliding values wins, so only the last one is written.
        write_order = jnp.broadcast_to([*matrices, *padding.positions(x.pattern, len(shape))][axis], shape)
        last = destinations(jnp.zeros(out.data.shape, jnp.int32), is_written).max(write_order, **options)
        blocks = destinations(
            jnp.zeros(out.data.shape, values.dtype), is_written & (_read(last, coords) == write_order)
        ).set(values, **options)
    return padding.poison(blocks.reshape(out.data.shape).astype(values.dtype), flags)
