"""Controls when XLA may pass a kernel a slice of a larger array, in place of a buffer of its own.

XLA's dynamic-slice fusion lets a kernel read a contiguous slice, or write into one, without a copy. `scan` makes such
slices of all its inputs, outputs and residuals. The fusion has two faults:

- It forgets that a result aliases an operand. What a kernel writes through a Ref is then silently lost.
- It checks the size of a slice, but not where it starts. A launch fails unless the start is 16-byte aligned.

The fusion does not look through an optimisation barrier around a single array. Such a barrier therefore forces a copy
of a slice, and costs nothing for any other array. `tests/programs/test_fusion.py` checks XLA's optimised programs for
both faults, and for needless copies.
"""

import math

import jax
import jax.numpy as jnp

from jbs.core.operand import Operand
from jbs.launch.describe import is_aligned

# Below this size, a copy takes little longer than its launch.
_LARGE_BYTES = 2**22


def unsliced(x: jax.Array) -> jax.Array:
    """`x`, in a buffer of its own."""
    return jax.lax.optimization_barrier(x)


def aligned(x: jax.Array) -> jax.Array:
    """`x`, at a 16-byte aligned address. A large slice that is certain to start at one is not copied.

    A layer of a KV cache is such a slice.

    Only XLA knows which array `x` was sliced from, so its simplifier makes the decision. `x` is flattened, cut in two
    and concatenated again, which normally simplifies to nothing. But if the first piece consists of whole rows of the
    array that `x` was reshaped from, XLA takes it from that array instead, and the concatenation remains as a copy. The
    cut is placed so that this happens exactly when those rows are not a multiple of 16 bytes long, or when that array
    is a vector, as from `ravel_pytree`.
    """
    if x.nbytes < _LARGE_BYTES or math.prod(x.shape[:-1]) == 1 or not is_aligned(Operand(x)):
        return unsliced(x)
    odd_factor = x.size // (x.size & -x.size)
    # Every possible row length that is not a multiple of 16 bytes divides `cut`.
    cut = x.size - odd_factor * (8 // x.dtype.itemsize)
    column = x.reshape(x.size, 1)
    first = column[:cut]
    if jax.sharding.get_abstract_mesh().manual_axes:  # Keeps the concatenation until XLA sees past the `shard_map`.
        first = jax.lax.with_sharding_constraint(first, jax.P())
    return jnp.concatenate([first, column[cut:]]).reshape(x.shape)
