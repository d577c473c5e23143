"""Graph attention as `Operation`s. What their fused kernels do not compute is left to `xla.attend`, on any backend."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jbs.core import backends
from jbs.core.backends import Backend
from jbs.core.operand import Operand
from jbs.core.operation import Operation, Wanted, apply
from jbs.launch import toolchain
from jbs.ops.attention.dispatch import Implementation
from jbs.ops.attention.graph import xla
from jbs.ops.attention.graph.edges import StaticGraph
from jbs.ops.attention.operations import Attention, AttentionGradients, Summed, backward_batch
from jbs.ops.attention.problem import Problem, Structure


def graph_attention(problem: Problem, needs_lse: bool) -> tuple[jax.Array, Any]:
    """The output and, if it is needed, the log-sum-exp, for a problem that is `on_edges`."""
    edges, *sparse_bias = problem.layouts
    if sparse_bias or problem.sinks is not None or not edges.capacity:
        return _separately(backends.choice(), problem, needs_lse)
    if edges.is_static and not edges.batch_shape:
        problem = StaticGraph(**vars(problem), column_positions=edges.column_positions)
    structure, operands = Structure.of(problem)
    return apply(GraphAttention(backends.choice(), structure), *operands)[:2]


def _separately(backend: backends.Choice, problem: Problem, needs_lse: bool = True) -> tuple[jax.Array, Any]:
    out, lse = xla.attend(backend, problem, needs_lse)
    return checkpoint_name(out, Attention.checkpoint_name), lse


@dataclasses.dataclass(frozen=True)
class GraphAttention(Attention):
    """Its kernels give the gradients of q, k and v."""

    @staticmethod
    def implementation(backend: Backend) -> Implementation:
        if backend == "xla":
            return xla
        toolchain.load()
        from jbs.ops.attention.graph import portable

        return portable

    def decomposition(self, wanted: Wanted, *operands: Operand) -> Callable[..., Any] | None:
        indices = self.structure.operand_indices(operands)
        is_learned = (wanted[indices.differentiable[name]] is not None for name in indices.score_arrays)
        return self._in_steps if any(is_learned) else None

    def _in_steps(self, *operands: Operand) -> tuple[jax.Array, jax.Array, jax.Array]:
        out, lse = _separately(self.backend, self.structure.join(operands))
        return out, lse, jnp.zeros_like(lse)

    def backward_pass(self, structure: Structure, summed: Summed) -> Operation:
        return GraphAttentionGradients(self.backend, type(self), structure, summed)

    def tangent(self, residuals: Any, tangents: Sequence[jax.Array | None]) -> Any:
        active = {n: x for n, x in enumerate(tangents) if x is not None}
        operands, primals = residuals[0], {n: residuals[0][n].data for n in active}
        return jax.jvp(lambda data: self._in_steps(*_with_data(operands, data)), (primals,), (active,))[1]


@dataclasses.dataclass(frozen=True)
class GraphAttentionGradients(AttentionGradients):
    """Its derivatives are those of `xla.gradients`, which reads no statistic but the cotangent of the log-sum-exp."""

    def decomposition(self, wanted: Wanted, *operands: Operand) -> Callable[..., Any]:
        return self._in_steps

    def _in_steps(self, *operands: Operand) -> dict[str, jax.Array]:
        problem, dout, stats = self.structure.join(operands)
        batch = backward_batch(problem, operands)
        return xla.gradients(self.backend, problem, dout, stats, batch, self.result(*operands))

    def is_linear(self, operands: set[int]) -> bool:
        _, dout, stats = self.structure.join(map(Operand, itertools.count()))
        return operands <= {dout, stats.delta, stats.dlse}

    def residuals(self, result: Any, *operands: Operand) -> Any:
        return operands

    def backward(self, residuals: Any, cotangent: Any, wanted: Wanted) -> list[jax.Array | None]:
        """Only a transpose in the cotangents comes here, as for a solver that is given attention's pullback."""
        primals = {n: residuals[n].data for n, batch in enumerate(wanted) if batch is not None}
        (gradients,) = jax.vjp(lambda data: self._in_steps(*_with_data(residuals, data)), primals)[1](cotangent)
        return [gradients.get(n) for n in range(len(wanted))]


def _with_data(operands: Sequence[Operand], data: dict[int, jax.Array]) -> list[Operand]:
    return [dataclasses.replace(x, data=data.get(n, x.data)) for n, x in enumerate(operands)]
