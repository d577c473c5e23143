"""The interface that each backend implements for attention, and the choice of the module that implements it."""

from typing import Protocol

import jax

from jbs.base.checks import Shape
from jbs.core.backends import Backend
from jbs.launch import toolchain
from jbs.ops.attention import xla
from jbs.ops.attention.problem import Problem, Shapes, Statistics


class Implementation(Protocol):
    """The functions of `xla.py`, `portable.py` and `hopper.py`."""

    def forward(self, problem: Problem) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The output and, for each query, its `row_max` and the `row_sum` of the weights relative to that."""

    def backward(
        self, problem: Problem, dout: jax.Array, stats: Statistics, batch: Shape, wanted: Shapes
    ) -> dict[str, jax.Array]:
        """The gradient of each wanted field of the problem, given the output's cotangent `dout`."""


def implementation(backend: Backend) -> Implementation:
    if backend == "xla":
        return xla
    toolchain.load()
    from jbs.ops.attention import hopper, portable

    return hopper if backend == "triton" else portable
