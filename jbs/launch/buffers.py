"""Controls when XLA may hand a kernel part of a larger array, in place of a buffer of its own.

XLA's dynamic-slice fusion lets a kernel read a contiguous slice, or write into one, without a copy. `scan` makes such
slices of all its inputs, outputs and residuals. The fusion has two faults:

- It forgets that a result shares its buffer with an operand. What a kernel writes through a Ref is then lost, silently.
- It checks the size of a slice, but not where it starts. A launch fails unless that is a multiple of 16 bytes.

The fusion does not look past a barrier around one array, which so copies a slice and costs nothing for any other array.
`tests/programs/test_fusion.py` reads XLA's optimised programs for both faults, and for needless copies.
"""

import math

import jax
import jax.numpy as jnp

from jbs.core.operand import Operand
from jbs.launch.describe import is_aligned

# Below this, a copy takes little longer than its launch.
_LARGE_BYTES = 2**22


def unsliced(x: jax.Array) -> jax.Array:
    """`x`, in a buffer of its own."""
    return jax.lax.optimization_barrier(x)


def aligned(x: jax.Array) -> jax.Array:
    """`x`, at a multiple of 16 bytes. A large slice that is sure to start at one, as a layer of a cache is, stays put.

    Only XLA knows what `x` was cut from, so its simplifier decides. `x` is flattened, cut in two and joined again,
    which normally simplifies to nothing. But if the first piece is whole rows of the array that `x` was reshaped from,
    it is taken from that array instead, and the join remains as a copy. The cut is placed so that this happens just
    when those rows are no multiple of 16 bytes, or the array is a vector, as from `ravel_pytree`.
    """
    if x.nbytes < _LARGE_BYTES or math.prod(x.shape[:-1]) == 1 or not is_aligned(Operand(x)):
        return unsliced(x)
    odd_factor = x.size // (x.size & -x.size)
    cut = x.size - odd_factor * (8 // x.dtype.itemsize)  # Any row that is no multiple of 16 bytes divides it.
    column = x.reshape(x.size, 1)
    first = column[:cut]
    if jax.sharding.get_abstract_mesh().manual_axes:  # This keeps the join until XLA sees across the `shard_map`.
        first = jax.lax.with_sharding_constraint(first, jax.P())
    return jnp.concatenate([first, column[cut:]]).reshape(x.shape)
