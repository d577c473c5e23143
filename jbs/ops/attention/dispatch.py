"""What a backend implements for this family, and the choice of the module that does."""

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
        self, problem: Problem, g: jax.Array, kept: Statistics, batch: Shape, wanted: Shapes
    ) -> dict[str, jax.Array]:
        """The gradient of each wanted field of the problem, given the cotangent `g` of the output."""


def implementation(backend: Backend) -> Implementation:
    if backend == "xla":
        return xla
    toolchain.load()
    from jbs.ops.attention import hopper, portable

    return hopper if backend == "triton" else portable
