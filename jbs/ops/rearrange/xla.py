"""Rearrangements in plain JAX, as one gather of the largest rectangles that line up in the source and the result."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.core.operand import Operand
from jbs.ops.common import entry_lookup
from jbs.ops.rearrange.problem import Rearrangement
from jbs.sparse import padding


def rearrange(source: Operand, out: Operand, *, problem: Rearrangement) -> jax.Array:
    slice_shape, rank = problem.contiguous_shape(source, out), out.data.ndim
    corners = padding.positions(out.pattern, rank)
    corners = corners[0][..., :: slice_shape[0], :], corners[1][..., :: slice_shape[1]]
    shape = (*out.data.shape[:-2], corners[0].shape[-2], corners[1].shape[-1])
    dimension_numbers = jax.lax.GatherDimensionNumbers((rank - 1, rank + 1), (0, 1), (0, 1, 2, 3))

    def summand(matrices: list[Any]) -> jax.Array:
        origins = []
        for axis, partition, position in zip((-2, -1), problem.partitions, corners, strict=True):
            if not problem.merges:
                position = (
                    position * partition.parts + matrices[axis]
                    if partition.interleaved
                    else matrices[axis] * partition.length + position
                )
            elif partition.interleaved:
                position = position // partition.parts
            else:
                matrices[axis], position = jnp.divmod(position, partition.length)
            origins.append(position)
        coords, is_stored = entry_lookup.locate(source, matrices, *origins)
        index = jnp.stack([jnp.broadcast_to(part, shape) for part in coords], -1)
        found = jax.lax.gather(
            entry_lookup.flat(source.data), index, dimension_numbers, (1, 1, *slice_shape), mode="clip"
        )
        return jnp.where(is_stored[..., None, :, None], found, np.zeros((), found.dtype)).reshape(out.data.shape)

    joint = (*problem.joint[:-2], 1, 1) if problem.merges else problem.joint
    blocks = padding.clean(entry_lookup.sum_over_batch(summand, joint, out.data_batch, 3), out.pattern)
    return padding.poison(blocks, padding.overflow(out.data_batch, source.layout))
