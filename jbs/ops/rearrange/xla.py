"""The move between whole matrices and their parts in plain JAX: a gather of the largest rectangles that line up."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.core.operand import Operand
from jbs.ops.common import entry_lookup
from jbs.ops.rearrange.problem import Rearrangement
from jbs.sparse import padding


def rearrange(source: Operand, out: Operand, *, route: Rearrangement) -> jax.Array:
    runs, rank = route.runs(source, out), out.data.ndim
    corners = padding.positions(out.pattern, rank)
    corners = corners[0][..., :: runs[0], :], corners[1][..., :: runs[1]]
    shape = (*out.data.shape[:-2], corners[0].shape[-2], corners[1].shape[-1])
    numbers = jax.lax.GatherDimensionNumbers((rank - 1, rank + 1), (0, 1), (0, 1, 2, 3))

    def term(matrices: list[Any]) -> jax.Array:
        origins = []
        for axis, cut, at in zip((-2, -1), route.cuts, corners, strict=True):
            if not route.merges:
                at = at * cut.parts + matrices[axis] if cut.interleaved else matrices[axis] * cut.length + at
            elif cut.interleaved:
                at = at // cut.parts
            else:
                matrices[axis], at = jnp.divmod(at, cut.length)
            origins.append(at)
        place, is_stored = entry_lookup.locate(source, matrices, *origins)
        index = jnp.stack([jnp.broadcast_to(part, shape) for part in place], -1)
        found = jax.lax.gather(entry_lookup.flat(source.data), index, numbers, (1, 1, *runs), mode="clip")
        return jnp.where(is_stored[..., None, :, None], found, np.zeros((), found.dtype)).reshape(out.data.shape)

    joint = (*route.joint[:-2], 1, 1) if route.merges else route.joint
    blocks = padding.clean(entry_lookup.summed(term, joint, out.data_batch, 3), out.pattern)
    return padding.poison(blocks, padding.overflow(out.data_batch, source.layout))
