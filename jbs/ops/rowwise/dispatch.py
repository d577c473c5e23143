"""The functions that a backend implements for row-wise operations, and the choice of its module."""

from typing import Protocol

import jax

from jbs.core.backends import Backend
from jbs.core.operand import Operand, goes_by_entries
from jbs.launch import toolchain
from jbs.ops.rowwise import xla


class Implementation(Protocol):
    """The functions of `xla.py`, `portable.py` and `portable_csr.py`."""

    def softmax(self, x: Operand, out: Operand, causal: bool) -> jax.Array:
        """Softmax over the stored entries of each row."""

    def softmax_gradient(self, y: Operand, g: Operand, out: Operand, causal: bool) -> jax.Array:
        """The gradient of `y = softmax(x)` for the cotangent `g`."""

    def reduce_rows(self, x: Operand, out: Operand, maximum: bool) -> jax.Array:
        """The sum, or the maximum, of the stored entries of each row."""

    def broadcast_add(self, a: Operand, b: Operand, out: Operand, subtracts: bool) -> jax.Array:
        """`a + b` or `a - b` at the stored entries of `out`. A dense operand broadcasts."""


def implementation(backend: Backend, *operands: Operand) -> Implementation:
    if backend == "xla":
        return xla
    toolchain.load()
    from jbs.ops.rowwise import portable, portable_csr

    return portable_csr if operands and goes_by_entries(*operands) else portable
