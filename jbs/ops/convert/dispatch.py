"""The functions that a backend implements for conversions, and the choice of its module."""

from typing import Protocol

import jax

from jbs.core.backends import Backend
from jbs.core.operand import Operand, has_small_blocks
from jbs.launch import toolchain
from jbs.ops.convert import xla


class Implementation(Protocol):
    """The functions of `xla.py`, `portable.py` and `portable_csr.py`."""

    def to_sparse(self, source: Operand, out: Operand) -> jax.Array:
        """The blocks of a dense matrix that the layout of `out` stores."""

    def to_dense(self, x: Operand, fill: Operand, out: Operand) -> jax.Array:
        """The dense matrix, with `fill` in the absent blocks."""

    def transpose(self, x: Operand, out: Operand) -> jax.Array:
        """The blocks of `x.T`, in the order of the layout of `out`."""


def implementation(backend: Backend, *operands: Operand) -> Implementation:
    if backend == "xla":
        return xla
    toolchain.load()
    from jbs.ops.convert import portable, portable_csr

    return portable_csr if has_small_blocks(*operands) else portable
