"""The Operation for log-probabilities and entropy. `gradient` has the one for their backward pass."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base import checks
from jbs.core.backends import Backend
from jbs.core.operand import Operand, Vectors, joint_batch
from jbs.core.operation import Operation, Wanted, apply, summed_axes
from jbs.ops.logits.dispatch import implementation
from jbs.ops.logits.gradient import LogitsGradient, Summary
from jbs.ops.logits.gradient_terms import picked


def undo_broadcast(x: jax.Array, batch: checks.Shape) -> jax.Array:
    """Keeps one of the equal rows along each axis where `batch` has size 1."""
    return x[tuple(map(slice, batch))]


@dataclasses.dataclass(frozen=True)
class LogProbs(Operation):
    """From logits, temperatures and `[..., K]` indices: the log-probabilities, the entropy, and a `Summary`.

    An index equal to the size of the vocabulary is ignored.
    """

    has_entropy: bool  # if not, that result means nothing
    serves_temperature: bool = False  # whether the summary has what the temperature's gradient needs

    def result(self, *operands: Operand) -> Any:
        batch = joint_batch(*operands)
        per_row = jax.ShapeDtypeStruct((*batch, 1), jnp.float32)
        return jax.ShapeDtypeStruct((*batch, operands[2].data.shape[-1]), jnp.float32), per_row, Summary(*[per_row] * 4)

    def forward(self, backend: Backend, *operands: Operand) -> Any:
        (logits, temperature, index), shapes = (x.data for x in operands), self.result(*operands)
        if logits.size == 0:
            return jax.tree.map(jnp.zeros_like, shapes)
        order = self.has_entropy + self.serves_temperature
        peak, total, *sums = implementation(backend).logit_moments(logits, temperature, order)
        divisor = jnp.where(total == 0, 1, total)
        mean, square = [x / divisor for x in sums] + [0 * total] * (2 - order)
        # No sign can come out wrong: the total is at least the peak's own weight of 1, and no gap is positive.
        log_probs = (picked(logits, index) - peak) / temperature - jnp.log(divisor)
        summary = Summary(peak, total, mean, square - mean * mean)
        results = jnp.where(index < logits.shape[-1], log_probs, 0), jnp.log(divisor) - mean, summary
        return jax.tree.map(lambda x, like: jnp.broadcast_to(x, like.shape), results, shapes)

    def before_backward(self, wanted: Wanted) -> "LogProbs":
        return dataclasses.replace(self, serves_temperature=wanted[1] is not None)

    def residuals(self, result: Any, *operands: Operand) -> Any:
        batch = joint_batch(*operands[:2])
        return operands, [Vectors(jax.lax.stop_gradient(undo_broadcast(x, batch))) for x in result[2]]

    def backward(self, residuals: Any, cotangent: Any, wanted: Wanted) -> list[jax.Array | None]:
        operands, summary = residuals
        summed = None if wanted[0] is None else summed_axes(wanted[0], joint_batch(*operands))
        gradient = LogitsGradient(self.backend, summed, wanted[1] is not None)
        return [*apply(gradient, *operands, Vectors(cotangent[0]), Vectors(cotangent[1]), *summary), None]
