"""The softmax backward pass for log-probabilities and entropy.

Let `p` be the probabilities and `z` the shifted logits, `(logits - row_max) / temperature`. Let `g` be the cotangent of
the log-probabilities, scattered over the vocabulary, and `h` the cotangent of the entropy. Then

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
from jbs.core.sharding_rule import Axes, Placement
from jbs.ops.logits.dispatch import implementation
from jbs.ops.logits.gradient_terms import LOWEST, MIN_SHIFTED, DenseTerms, SparseTerms, gather_logits
from jbs.ops.logits.vocabulary import CLASSES, Vocabulary


class SoftmaxStats(NamedTuple):
    """The statistics of each row that the forward pass saves, as `[..., 1]` arrays."""

    row_max: Any
    row_sum: Any  # the sum of exp(z), which is 0 for a row that is all -inf
    mean: Any  # of z under p, as is the variance
    variance: Any


@dataclasses.dataclass(frozen=True)
class LogitsGradient(Operation):
    """The gradients of the logits and of the temperature.

    The operands are the three of `LogProbs`, then `g` and `h`, then the four fields of `SoftmaxStats`.
    """

    summed: tuple[int, ...] | None  # the batch axes to sum the logits' gradient over, or None if it is not wanted
    wants_temperature: bool
    vocabulary: Vocabulary

    def result(self, *operands: Operand) -> Any:
        joint, logits = joint_batch(*operands), operands[0].data
        shape = (*after_summing(joint, self.summed or ()), logits.shape[-1])
        return (
            None if self.summed is None else jax.ShapeDtypeStruct(shape, logits.dtype),
            jax.ShapeDtypeStruct((*joint, 1), jnp.float32) if self.wants_temperature else None,
        )

    def axes(self, *operands: Operand) -> Axes:
        return Axes(operands={0: CLASSES}, results={} if self.summed is None else {0: CLASSES})

    def across(self, placement: Placement) -> "LogitsGradient":
        return dataclasses.replace(self, vocabulary=self.vocabulary.across(placement))

    def forward(self, backend: Backend, *operands: Operand) -> Any:
        logits, temperature, index, g, h, *rest = (x.data for x in operands)
        stats, joint, own = SoftmaxStats(*rest), joint_batch(*operands), logits.shape[-1]
        if 0 in (*joint, own):
            return jax.tree.map(jnp.zeros_like, self.result(*operands))
        g, h = _mask_cotangents(g, h, index < self.vocabulary.size(own), stats.row_sum != 0, joint)
        index = self.vocabulary.own_index(index, own)
        d_logits = d_temperature = None
        if self.summed is not None:
            batch = after_summing(joint, self.summed)
            values = jnp.where(g == 0, 0, g / temperature)
            sparse = SparseTerms.coalesced(
                _fold_batch_axes(index, joint, batch), _fold_batch_axes(values, joint, batch), own
            )
            d_logits = implementation(backend).logit_gradient(
                logits, _dense_terms(g, h, temperature, stats, batch), sparse
            )
        if self.wants_temperature:
            centred = (gather_logits(logits, index) - stats.row_max) / temperature - stats.mean
            # A class of probability zero keeps that probability at every temperature, so it adds nothing.
            from_g = jnp.where((g == 0) | (index == own) | (centred == -jnp.inf), 0, g * centred / temperature)
            from_h = self.vocabulary.share(jnp.where(h == 0, 0, h * stats.variance / temperature))
            d_temperature = from_h - from_g.sum(-1, keepdims=True)
        return d_logits, d_temperature

    def is_linear(self, operands: set[int]) -> bool:
        return operands <= {3, 4}

    def residuals(self, result: Any, *operands: Operand) -> Any:
        return operands[:5]

    def backward(self, residuals: Any, cotangent: Any, wanted: Wanted) -> list[jax.Array | None]:
        """Differentiates the formulas in plain JAX, so that JAX can derive every higher order itself."""
        (logits, temperature, index, g, h), vocabulary = (x.data for x in residuals), self.vocabulary

        def gradients(logits: jax.Array, temperature: jax.Array, g: jax.Array, h: jax.Array) -> Any:
            d_logits, d_temperature = _dense_gradients(vocabulary.gathered(logits, -1), temperature, index, g, h)
            d_logits, d_temperature = vocabulary.own_part(d_logits, -1), vocabulary.share(d_temperature)
            axes = [axis - 1 for axis in self.summed or ()]
            return (
                None if self.summed is None else d_logits.sum(axes, keepdims=True).astype(logits.dtype),
                d_temperature if self.wants_temperature else None,
            )

        d_logits, d_temperature, d_g, d_h = jax.vjp(gradients, logits, temperature, g, h)[1](cotangent)
        return [d_logits, d_temperature, None, d_g, d_h, *[None] * len(SoftmaxStats._fields)]


def _mask_cotangents(
    g: jax.Array, h: jax.Array, is_inside: jax.Array, has_classes: jax.Array, joint: Shape
) -> tuple[jax.Array, jax.Array]:
    """Broadcasts the cotangents to the whole batch, and zeroes them at ignored indices and in rows of all -inf."""
    has_classes = jnp.broadcast_to(has_classes, (*joint, 1))
    return jnp.where(is_inside & has_classes, g, 0), jnp.where(has_classes, h, 0)


def _fold_batch_axes(x: jax.Array, source: Shape, batch: Shape) -> jax.Array:
    """Broadcasts `x` to the batch shape `source`, and folds the axes that `batch` sums over into its last axis."""
    axes = [axis - 1 for axis in summed_axes(batch, source)]
    moved = jnp.moveaxis(jnp.broadcast_to(x, (*source, x.shape[-1])), axes, range(-len(axes), 0))
    return moved.reshape((*batch, moved.size // math.prod(batch)))


def _dense_terms(g: jax.Array, h: jax.Array, temperature: jax.Array, stats: SoftmaxStats, batch: Shape) -> DenseTerms:
    """The dense part of the logits' gradient. Broadcast uses of a row that differ only in index share one term."""
    distinct = jnp.broadcast_shapes(batch, stats.row_max.shape[:-1])
    axes = [axis - 1 for axis in summed_axes(distinct, g.shape[:-1])] + [-1]
    is_used = (g != 0).any(axes, keepdims=True) | (h != 0).any(axes, keepdims=True)
    g, h = (x.sum(axes, keepdims=True) / stats.row_sum / temperature for x in (g, h))
    terms = DenseTerms(
        row_max=jnp.where(is_used, stats.row_max, jnp.inf),
        temperature=temperature,
        constant=jnp.where(is_used, h * stats.mean - g, 0),
        slope=jnp.where(is_used, -h, 0),
    )
    return DenseTerms(*(_fold_batch_axes(x, distinct, batch) for x in terms))


def _dense_gradients(
    logits: jax.Array, temperature: jax.Array, index: jax.Array, g: jax.Array, h: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The formulas in this module's docstring, written so that their own derivatives never meet -inf."""
    joint = jnp.broadcast_shapes(*(x.shape[:-1] for x in (logits, temperature, index, g, h)))
    logits, vocabulary = logits.astype(jnp.float32), logits.shape[-1]
    g, h = _mask_cotangents(g, h, index < vocabulary, (logits != -jnp.inf).any(-1, keepdims=True), joint)
    is_used = (g != 0).any(-1, keepdims=True) | (h != 0).any(-1, keepdims=True)
    # A row whose cotangents are all zero must not produce NaN, whatever it holds.
    logits = jnp.where(is_used | (logits < jnp.inf), logits, 0)
    temperature = jnp.where(is_used | (temperature > 0), temperature, 1)

    differences = logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True, initial=LOWEST))
    is_impossible = differences / temperature < LOWEST / 2**32
    shifted = jnp.where(is_impossible, 0, differences) / temperature
    weights = jnp.where(is_impossible | (shifted < MIN_SHIFTED), 0, jnp.exp(shifted))
    row_sum = weights.sum(-1, keepdims=True)
    p = weights / jnp.where(row_sum == 0, 1, row_sum)
    centred = jnp.where(is_impossible, 0, shifted - (p * shifted).sum(-1, keepdims=True))
    masked_centred = jnp.where(p == 0, 0, centred)

    sparse = SparseTerms.coalesced(jnp.broadcast_to(index, g.shape), g, vocabulary)
    dense_g = sparse.scatter_into(jnp.zeros_like(p), sparse.values) if vocabulary else p
    d_logits = dense_g - p * (g.sum(-1, keepdims=True) + h * masked_centred)
    d_temperature = (h * p * masked_centred * masked_centred - dense_g * centred).sum(-1, keepdims=True)
    return d_logits / temperature, d_temperature / temperature
