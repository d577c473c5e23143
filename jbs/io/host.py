"""Checks on values that pass through the host's memory."""

import math
import os
import sys
from typing import Any

import jax.numpy as jnp
import numpy as np

from jbs.base import checks
from jbs.base.checks import Pair, Shape

# Roughly the peak memory of `block_csr.from_entries` in NumPy, for each block row, block column and slot.
_TABLE_BYTES = 24
_MAX_BATCH_AXES = 31  # NumPy sorts arrays of up to 32 axes.


def require_concrete(function: str, name: str, value: Any) -> None:
    """Requires a pytree with no tracer in it."""
    if checks.is_traced(value):
        raise TypeError(
            f"{function} needs the values of {name}, but it is traced: call {function} outside jit, grad and vmap"
        )


def require_numbers(name: str, dtype: Any) -> None:
    """Requires booleans or numbers of a dtype that JAX has."""
    is_numeric = jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_
    if not is_numeric or dtype.kind == "m" or dtype.itemsize > (16 if dtype.kind == "c" else 8):
        raise TypeError(f"{name} must hold booleans, or numbers of at most 64 bits, got {dtype}")


def memory() -> int:
    """The bytes of memory that the machine has, or the most that can be addressed if it does not say."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else sys.maxsize


def require_room(what: str, size: int, advice: str = "") -> None:
    """Refuses an allocation of `size` bytes that exceeds the machine's memory.

    The system might grant it, and then kill the process once the memory is used.
    """
    if size > memory():
        raise ValueError(
            f"{what} would take {size / 2**30:,.1f} GiB, but this machine has {memory() / 2**30:,.1f} GiB{advice}"
        )


def require_room_for_tables(batch: Shape, grid: Pair, capacity: int) -> None:
    """Refuses a layout whose block CSR and CSC indices are too large to build."""
    checks.count("the number of batch axes", len(batch), _MAX_BATCH_AXES)
    matrices = math.prod(max(size, 1) for size in batch)  # NumPy indexes each axis, even beside an empty one.
    size = matrices * (sum(grid) + capacity + 2) * _TABLE_BYTES
    require_room(f"the tables of a layout with batch shape {batch}, grid {grid} and capacity {capacity}", size)
