"""The interface that each backend implements for the grouped GEMM, and the choice of a backend's module."""

from typing import Protocol

import jax

from jbs.core.backends import Backend
from jbs.launch import toolchain
from jbs.ops.ragged_dot import xla
from jbs.ops.ragged_dot.problem import Arrays, Product, WeightGradient


class Implementation(Protocol):
    """The functions of `xla.py`, `portable.py` and `hopper.py`."""

    def product(self, problem: Product) -> tuple[Arrays, jax.Array | None]: ...

    def weight_gradient(self, problem: WeightGradient) -> jax.Array: ...


def implementation(backend: Backend) -> Implementation:
    if backend == "xla":
        return xla
    toolchain.load()
    from jbs.ops.ragged_dot import hopper, portable

    return hopper if backend == "triton" else portable
