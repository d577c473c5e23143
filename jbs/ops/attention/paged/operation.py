"""Paged attention as an `Operation`, which gives it `vmap` and sharding."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jbs.core.backends import Backend
from jbs.core.operand import Operand
from jbs.core.operation import Operation, Wanted
from jbs.core.sharding_rule import Axes
from jbs.launch import toolchain
from jbs.ops.attention.operations import ProblemOperation, head_axes
from jbs.ops.attention.paged import xla
from jbs.ops.attention.paged.problem import PagedProblem

_NO_GRADIENT = (
    "jbs.paged_attention is for inference, and has no gradient. Train with jbs.attention, or wrap the arguments in "
    "jax.lax.stop_gradient"
)


@dataclasses.dataclass(frozen=True)
class PagedAttention(ProblemOperation):
    """Computes a `PagedProblem`'s output and its log-sum-exp. That of a bad sequence or of padding is arbitrary."""

    def result(self, *operands: Operand) -> Any:
        problem = self.structure.join(operands)
        return problem.output, problem.per_query

    def axes(self, *operands: Operand) -> Axes:
        indices = self.structure.operand_indices(operands)
        roles = {indices.q: "q", indices.k: "k"} | ({} if indices.v is None else {indices.v: "v"})
        return head_axes(self.structure.join(operands), roles, ["out"])

    def forward(self, backend: Backend, *operands: Operand) -> Any:
        """The backends take one pool and one table, so the batch axes that `vmap` adds become a loop."""
        batch = self.structure.join(operands).batch[:-2]
        if not batch:
            return _forward(backend, self.structure.join(operands))

        def entry(number: jax.Array) -> Any:
            index = jnp.unravel_index(number, batch)
            own = (x.data[*(i if n > 1 else 0 for i, n in zip(index, x.data.shape, strict=False))] for x in operands)
            return _forward(backend, self.structure.join(map(Operand, own)))

        return [x.reshape(batch + x.shape[1:]) for x in jax.lax.map(entry, jnp.arange(math.prod(batch)))]

    def before_backward(self, wanted: Wanted) -> Operation:
        if any(batch is not None for batch in wanted):
            raise NotImplementedError(_NO_GRADIENT)
        return self

    def residuals(self, result: Any, *operands: Operand) -> None:
        return None

    def backward(self, residuals: Any, cotangent: Any, wanted: Wanted) -> list[jax.Array | None]:
        raise NotImplementedError(_NO_GRADIENT)


@jax.numpy_rank_promotion("allow")
def _forward(backend: Backend, problem: PagedProblem) -> tuple[jax.Array, jax.Array]:
    if backend == "xla":
        return xla.forward(problem)
    toolchain.load()
    from jbs.ops.attention.paged import hopper, portable

    return (hopper if backend == "triton" else portable).forward(problem)
