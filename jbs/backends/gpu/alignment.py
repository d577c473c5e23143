"""Keeps XLA from handing a kernel an address that is no multiple of 16 bytes, at which its launch fails.

XLA lets a kernel read or write a contiguous slice in place if its size is a multiple of 256 bytes, wherever it starts.
A barrier around one array makes it copy such a slice instead, and costs nothing for any other array.
"""

import math

import jax

from jbs.backends.gpu.describe import is_aligned
from jbs.backends.operand import Operand

# Below this, a copy takes little longer than its launch.
_LARGE_BYTES = 2**22


def aligned(x: jax.Array) -> jax.Array:
    """`x`, in a buffer of its own unless it is large and its rows are aligned, as one layer of a stack is."""
    has_aligned_rows = math.prod(x.shape[:-1]) > 1 and is_aligned(Operand(x))
    return x if has_aligned_rows and x.nbytes >= _LARGE_BYTES else jax.lax.optimization_barrier(x)
