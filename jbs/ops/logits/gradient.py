"""The gradient of log-probabilities and entropy.

With probabilities `p`, gaps `z`, and cotangents `g` (spread over the vocabulary) and `h` (of the entropy):

    d logits      = (g - p * (sum(g) + h * (z - mean))) / temperature
    d temperature = (h * variance - sum(g * (z - mean))) / temperature

where the mean and variance are those of `z` under `p`.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jbs.base.checks import Shape
from jbs.core.backends import Backend
from jbs.core.operand import Operand, joint_batch
from jbs.core.operation import Operation, Wanted, after_summing, summed_axes
from jbs.ops.logits.dispatch import implementation
from jbs.ops.logits.gradient_terms import FLOOR, LOWEST, Picks, Terms, picked


class Summary(NamedTuple):
    """What the forward pass keeps of each row, as `[..., 1]` arrays."""

    peak: Any
    total: Any  # the sum of exp(gap), which is 0 for a row of -inf
    mean: Any
    variance: Any


@dataclasses.dataclass(frozen=True)
class LogitsGradient(Operation):
    """The gradients of the logits and the temperature, from the operands of `LogProbs`, `g`, `h` and the `Summary`."""

    summed: tuple[int, ...] | None  # the batch axes that the logits' gradient is summed over, if it is wanted
    of_temperature: bool

    def result(self, *operands: Operand) -> Any:
        joint, logits = joint_batch(*operands), operands[0].data
        shape = (*after_summing(joint, self.summed or ()), logits.shape[-1])
        return (
            None if self.summed is None else jax.ShapeDtypeStruct(shape, logits.dtype),
            jax.ShapeDtypeStruct((*joint, 1), jnp.float32) if self.of_temperature else None,
        )

    def forward(self, backend: Backend, *operands: Operand) -> Any:
        logits, temperature, index, g, h, *rest = (x.data for x in operands)
        summary, joint, vocabulary = Summary(*rest), joint_batch(*operands), logits.shape[-1]
        if 0 in (*joint, vocabulary):
            return jax.tree.map(jnp.zeros_like, self.result(*operands))
        g, h = _effective(g, h, index < vocabulary, summary.total != 0, joint)
        of_logits = of_temperature = None
        if self.summed is not None:
            batch = after_summing(joint, self.summed)
            values = jnp.where(g == 0, 0, g / temperature)
            picks = Picks.merged(_folded(index, joint, batch), _folded(values, joint, batch), vocabulary)
            of_logits = implementation(backend).logit_gradient(logits, _terms(g, h, temperature, summary, batch), picks)
        if self.of_temperature:
            gaps = (picked(logits, index) - summary.peak) / temperature - summary.mean
            # A class of probability zero has that at every temperature.
            shares = jnp.where((g == 0) | (gaps == -jnp.inf), 0, g * gaps / temperature)
            of_temperature = jnp.where(h == 0, 0, h * summary.variance / temperature) - shares.sum(-1, keepdims=True)
        return of_logits, of_temperature

    def residuals(self, result: Any, *operands: Operand) -> Any:
        return operands[:5]

    def backward(self, residuals: Any, cotangent: Any, wanted: Wanted) -> list[jax.Array | None]:
        """In plain JAX, which then gives every higher order."""
        logits, temperature, index, g, h = (x.data for x in residuals)

        def gradients(logits: jax.Array, temperature: jax.Array, g: jax.Array, h: jax.Array) -> Any:
            of_logits, of_temperature = _dense_gradients(logits, temperature, index, g, h)
            axes = [axis - 1 for axis in self.summed or ()]
            return (
                None if self.summed is None else of_logits.sum(axes, keepdims=True).astype(logits.dtype),
                of_temperature if self.of_temperature else None,
            )

        of_logits, of_temperature, of_g, of_h = jax.vjp(gradients, logits, temperature, g, h)[1](cotangent)
        return [of_logits, of_temperature, None, of_g, of_h, *[None] * len(Summary._fields)]


def _effective(
    g: jax.Array, h: jax.Array, is_inside: jax.Array, has_classes: jax.Array, joint: Shape
) -> tuple[jax.Array, jax.Array]:
    """The cotangents for the whole batch, with 0 at an ignored index and in a row of -inf."""
    has_classes = jnp.broadcast_to(has_classes, (*joint, 1))
    return jnp.where(is_inside & has_classes, g, 0), jnp.where(has_classes, h, 0)


def _folded(x: jax.Array, source: Shape, batch: Shape) -> jax.Array:
    """`x`, broadcast to the batch shape `source`, with the axes that `batch` lacks moved into its last one."""
    axes = [axis - 1 for axis in summed_axes(batch, source)]
    moved = jnp.moveaxis(jnp.broadcast_to(x, (*source, x.shape[-1])), axes, range(-len(axes), 0))
    return moved.reshape((*batch, moved.size // math.prod(batch)))


def _terms(g: jax.Array, h: jax.Array, temperature: jax.Array, summary: Summary, batch: Shape) -> Terms:
    """The dense part of the logits' gradient. Uses of a row that differ only in their indices share a term."""
    distinct = jnp.broadcast_shapes(batch, summary.peak.shape[:-1])
    axes = [axis - 1 for axis in summed_axes(distinct, g.shape[:-1])] + [-1]
    is_used = (g != 0).any(axes, keepdims=True) | (h != 0).any(axes, keepdims=True)
    g, h = (x.sum(axes, keepdims=True) / summary.total / temperature for x in (g, h))
    terms = Terms(
        peak=jnp.where(is_used, summary.peak, jnp.inf),
        temperature=temperature,
        constant=jnp.where(is_used, h * summary.mean - g, 0),
        slope=jnp.where(is_used, -h, 0),
    )
    return Terms(*(_folded(x, distinct, batch) for x in terms))


def _dense_gradients(
    logits: jax.Array, temperature: jax.Array, index: jax.Array, g: jax.Array, h: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The formulas above, written so that their own derivatives meet no -inf."""
    joint = jnp.broadcast_shapes(*(x.shape[:-1] for x in (logits, temperature, index, g, h)))
    logits, vocabulary = logits.astype(jnp.float32), logits.shape[-1]
    g, h = _effective(g, h, index < vocabulary, (logits != -jnp.inf).any(-1, keepdims=True), joint)
    is_used = (g != 0).any(-1, keepdims=True) | (h != 0).any(-1, keepdims=True)
    # NaN stays out of a row that nothing uses.
    logits = jnp.where(is_used | (logits < jnp.inf), logits, 0)
    temperature = jnp.where(is_used | (temperature > 0), temperature, 1)

    differences = logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True, initial=LOWEST))
    is_impossible = differences / temperature < LOWEST / 2**32
    gaps = jnp.where(is_impossible, 0, differences) / temperature
    weights = jnp.where(is_impossible | (gaps < FLOOR), 0, jnp.exp(gaps))
    total = weights.sum(-1, keepdims=True)
    p = weights / jnp.where(total == 0, 1, total)
    centred = jnp.where(is_impossible, 0, gaps - (p * gaps).sum(-1, keepdims=True))
    likely = jnp.where(p == 0, 0, centred)

    picks = Picks.merged(jnp.broadcast_to(index, g.shape), g, vocabulary)
    spread = picks.written(jnp.zeros_like(p), picks.values) if vocabulary else p
    of_logits = spread - p * (g.sum(-1, keepdims=True) + h * likely)
    of_temperature = (h * p * likely * likely - spread * centred).sum(-1, keepdims=True)
    return of_logits / temperature, of_temperature / temperature
