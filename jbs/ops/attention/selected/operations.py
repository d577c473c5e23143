"""`selected_attention` and `top_keys` as `Operation`s, which gives them `vmap`, `grad` and sharding."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base.checks import Shape
from jbs.core.backends import Backend
from jbs.core.derivative import summed_to
from jbs.core.operand import Operand
from jbs.core.operation import DiscreteOperation
from jbs.core.sharding_rule import Axes
from jbs.launch import toolchain
from jbs.ops.attention.operations import Attention, ProblemOperation, head_axes
from jbs.ops.attention.problem import Problem, Shapes, Statistics
from jbs.ops.attention.selected import xla
from jbs.ops.attention.selected.problem import SelectedProblem
from jbs.sparse import padding


def _module(backend: Backend) -> Any:
    if backend == "xla":
        return xla
    toolchain.load()
    from jbs.ops.attention.selected import hopper, portable

    return hopper if backend == "triton" else portable


def _poisoned(problem: Problem, x: jax.Array) -> jax.Array:
    """NaN in each batch entry of q, k, v or the output whose mask has overflowed."""
    return padding.poison(x, problem.overflow(x.shape[:-2]))


@dataclasses.dataclass(frozen=True)
class _Implementation:
    """A backend's two passes, with the masks' overflow marked."""

    backend: Backend

    def forward(self, problem: Problem) -> tuple[jax.Array, jax.Array, jax.Array]:
        out, row_max, row_sum = _module(self.backend).forward(problem)
        return _poisoned(problem, out), row_max, row_sum

    def backward(
        self, problem: Problem, dout: jax.Array, stats: Statistics, batch: Shape, wanted: Shapes
    ) -> dict[str, jax.Array]:
        """The backends give the gradient of `traced_scale * q`, from which those of both factors follow."""
        assert isinstance(problem, SelectedProblem)
        asked = {name: x for name, x in wanted.items() if name != "scale"}
        if is_scaled := problem.traced_scale is not None and bool(wanted.keys() & {"q", "scale"}):
            asked["q"] = jax.ShapeDtypeStruct((*batch[:-2], *problem.q.shape[-4:]), problem.q.dtype)
        gradients = _module(self.backend).backward(problem, dout, stats, batch, asked)
        if is_scaled:
            dq = gradients["q"].astype(jnp.float32)
            terms = jnp.where(dq == 0, 0, dq * problem.q.astype(jnp.float32))  # A query that sees no key may be NaN.
            gradients |= {"q": dq * problem.traced_scale, "scale": terms}
        return {
            name: _poisoned(problem, summed_to(gradients[name], x.shape).astype(x.dtype)) for name, x in wanted.items()
        }


@dataclasses.dataclass(frozen=True)
class SelectedAttention(Attention):
    """Attention for a `SelectedProblem`."""

    function = "selected_attention"

    @staticmethod
    def implementation(backend: Backend) -> _Implementation:
        return _Implementation(backend)


@dataclasses.dataclass(frozen=True)
class TopKeys(DiscreteOperation, ProblemOperation):
    """Computes a `ScoringProblem`'s indices, which have no gradient."""

    def result(self, *operands: Operand) -> Any:
        return self.structure.join(operands).indices

    def axes(self, *operands: Operand) -> Axes:
        """The scores are summed over a group's heads before they are ranked, so a group stays on one device."""
        indices = self.structure.operand_indices(operands)
        axes = head_axes(self.structure.join(operands), {indices.q: "k", indices.k: "k"}, [])
        return dataclasses.replace(axes, whole=(-1,))

    def forward(self, backend: Backend, *operands: Operand) -> jax.Array:
        problem = self.structure.join(operands)
        if not problem.shape[1]:
            return jnp.full(problem.indices.shape, -1, jnp.int32)
        indices = _module(backend).top_keys(problem)
        return padding.poison(indices, problem.overflow(indices.shape[:-2]))
