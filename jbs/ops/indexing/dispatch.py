"""The functions that a backend implements for gather and scatter, and the choice of its module."""

from typing import Protocol

import jax

from jbs.core.backends import Backend
from jbs.core.operand import Operand, has_small_blocks
from jbs.launch import toolchain
from jbs.ops.indexing import xla


class Implementation(Protocol):
    """The functions of `xla.py`, `portable.py` and `portable_csr.py`."""

    def gather(
        self, x: Operand, fill: Operand, out: Operand, *, index: Operand, axis: int, flags: jax.Array | None
    ) -> jax.Array:
        """The entries of `x` that `index` points at, and `fill` out of range. Overflow `flags` make a matrix NaN."""

    def scatter(
        self, x: Operand, out: Operand, *, index: Operand, axis: int, adds: bool, flags: jax.Array | None
    ) -> jax.Array:
        """The entries of `x`, added or written where `index` points. Overflow `flags` make a matrix NaN."""


def implementation(backend: Backend, *operands: Operand) -> Implementation:
    if backend == "xla":
        return xla
    toolchain.load()
    from jbs.ops.indexing import portable, portable_csr

    return portable_csr if has_small_blocks(*operands) else portable
