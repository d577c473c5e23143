"""The interface that each backend implements for the grouped GEMM, and the choice of a backend's module."""

from typing import Protocol

import jax
from jax.lax import Precision

from jbs.core.backends import Backend
from jbs.core.operand import Operand
from jbs.launch import toolchain
from jbs.ops.ragged_dot import xla


class Implementation(Protocol):
    """The functions of `xla.py`, `portable.py` and `hopper.py`."""

    def ragged_dot(self, x: Operand, w: Operand, bounds: Operand, out: Operand, precision: Precision) -> jax.Array:
        """Each group of rows of `x` times its matrix of `w`. Group `g` is rows `bounds[g]` to `bounds[g + 1]`."""

    def weight_gradient(self, x: Operand, y: Operand, bounds: Operand, out: Operand, precision: Precision) -> jax.Array:
        """`x.T @ y` over the rows of each group."""


def implementation(backend: Backend) -> Implementation:
    if backend == "xla":
        return xla
    toolchain.load()
    from jbs.ops.ragged_dot import hopper, portable

    return hopper if backend == "triton" else portable
