"""The forward Operation for log-probabilities and entropy, from softmax statistics. Its backward is `gradient.py`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base import checks
from jbs.core.backends import Backend
from jbs.core.operand import Operand, Vectors, joint_batch
from jbs.core.operation import Operation, Wanted, apply, summed_axes
from jbs.core.sharding_rule import Axes, Placement
from jbs.ops.logits.dispatch import implementation
from jbs.ops.logits.gradient import LogitsGradient, SoftmaxStats
from jbs.ops.logits.gradient_terms import gather_logits, merged_moments
from jbs.ops.logits.vocabulary import CLASSES, UNDIVIDED, Vocabulary


def undo_broadcast(x: jax.Array, batch: checks.Shape) -> jax.Array:
    """Undoes a broadcast from `batch`, by keeping the first of the equal rows along each axis where it has size 1."""
    return x[tuple(map(slice, batch))]


@dataclasses.dataclass(frozen=True)
class LogProbs(Operation):
    """Computes log-probabilities, entropy and `SoftmaxStats` from logits, temperatures and `[..., K]` indices.

    An index equal to the size of the vocabulary is ignored.
    """

    has_entropy: bool  # if false, the entropy result is meaningless
    vocabulary: Vocabulary = UNDIVIDED
    for_temperature_gradient: bool = False  # whether to compute the extra moment that this gradient needs

    def result(self, *operands: Operand) -> Any:
        batch = joint_batch(*operands)
        per_row = jax.ShapeDtypeStruct((*batch, 1), jnp.float32)
        return (
            jax.ShapeDtypeStruct((*batch, operands[2].data.shape[-1]), jnp.float32),
            per_row,
            SoftmaxStats(*[per_row] * 4),
        )

    def axes(self, *operands: Operand) -> Axes:
        return Axes(operands={0: CLASSES})

    def across(self, placement: Placement) -> "LogProbs":
        return dataclasses.replace(self, vocabulary=self.vocabulary.across(placement))

    def forward(self, backend: Backend, *operands: Operand) -> Any:
        (logits, temperature, index), shapes = (x.data for x in operands), self.result(*operands)
        if logits.size == 0:
            return jax.tree.map(jnp.zeros_like, shapes)
        order = self.has_entropy + self.for_temperature_gradient
        vocabulary, own = self.vocabulary, logits.shape[-1]
        row_max, *moments = implementation(backend).logit_moments(logits, temperature, order)
        row_max, row_sum, *moments = merged_moments(row_max, moments, temperature, vocabulary)
        divisor = jnp.where(row_sum == 0, 1, row_sum)
        mean, mean_square = [x / divisor for x in moments] + [0 * row_sum] * (2 - order)
        # Rounding cannot make a log-probability positive or an entropy negative: row_sum is at least 1, which is the
        # maximum's own weight, and no shifted logit is positive.
        index = vocabulary.own_index(index, own)
        log_probs = (gather_logits(logits, index) - row_max) / temperature - jnp.log(divisor)
        stats = SoftmaxStats(row_max, row_sum, mean, mean_square - mean * mean)
        results = jnp.where(index < own, log_probs, 0), *vocabulary.share((jnp.log(divisor) - mean, stats))
        return jax.tree.map(lambda x, like: jnp.broadcast_to(x, like.shape), results, shapes)

    def before_backward(self, wanted: Wanted) -> "LogProbs":
        return dataclasses.replace(self, for_temperature_gradient=wanted[1] is not None)

    def residuals(self, result: Any, *operands: Operand) -> Any:
        batch = joint_batch(*operands[:2])
        stats = self.vocabulary.sum([jax.lax.stop_gradient(undo_broadcast(x, batch)) for x in result[2]])
        return operands, [*map(Vectors, stats)]

    def backward(self, residuals: Any, cotangent: Any, wanted: Wanted) -> list[jax.Array | None]:
        operands, stats = residuals
        summed = None if wanted[0] is None else summed_axes(wanted[0], joint_batch(*operands))
        gradient = LogitsGradient(self.backend, summed, wanted[1] is not None, self.vocabulary)
        return [*apply(gradient, *operands, Vectors(cotangent[0]), Vectors(cotangent[1]), *stats), None]
