"""The `Operation`s for the output layer's results for each row, and for their gradients.

The operands of both start with `Inputs`. Every axis of `hidden` but the last is a batch axis.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jbs.base.checks import Shape
from jbs.core import backends
from jbs.core.backends import Backend
from jbs.core.operand import Operand, Vectors, joint_batch
from jbs.core.operation import Operation, Wanted, after_summing, apply, summed_axes
from jbs.core.sharding_rule import Axes, Placement
from jbs.ops.logits.operations import LogProbs
from jbs.ops.output_layer import by_classes, config, epilogues
from jbs.ops.output_layer.by_classes import Gradients
from jbs.ops.output_layer.layer import Layer, Options
from jbs.ops.output_layer.rows import for_each_layer
from jbs.ops.output_layer.statistics import RowResults, RowStatistics, statistics


class Inputs(NamedTuple):
    """A negative index marks a row to skip, and one equal to the size of the vocabulary names no class."""

    hidden: Any
    weight: Any
    bias: Any  # `Operand(None)` if there is none
    temperature: Any
    index: Any


def layers_batch(inputs: Any) -> Shape:
    return joint_batch(inputs.weight, inputs.bias)


@dataclasses.dataclass(frozen=True)
class LinearLogProbs(Operation):
    """Computes `RowResults`, and the `RowStatistics` that the backward pass needs."""

    options: Options
    has_entropy: bool  # if false, that result is meaningless
    has_mean: bool  # the same for the mean logit
    for_temperature_gradient: bool = False
    checkpoint_name = "jbs.linear_log_probs"

    def result(self, *operands: Operand) -> Any:
        per_row = jax.ShapeDtypeStruct((*joint_batch(*operands), 1), jnp.float32)
        return RowResults(*[per_row] * len(RowResults._fields)), RowStatistics(*[per_row] * len(RowStatistics._fields))

    def axes(self, *operands: Operand) -> Axes:
        return self.options.axes()

    def across(self, placement: Placement) -> "LinearLogProbs":
        return dataclasses.replace(self, options=self.options.across(placement))

    def forward(self, backend: Backend, *operands: Operand) -> Any:
        inputs, order = Inputs(*(x.data for x in operands)), self.has_entropy + self.for_temperature_gradient

        def of_layer(arrays: Any, rows: Any) -> Any:
            layer = Layer(backend, self.options, *arrays)
            return statistics(layer, *rows, order=order, sums_logits=self.has_mean), None

        rows = inputs.hidden, inputs.temperature, inputs.index
        stats, _ = for_each_layer(of_layer, layers_batch(Inputs(*operands)), (inputs.weight, inputs.bias), rows)
        results = RowResults(*(jnp.where(inputs.index < 0, 0, x) for x in stats.results(inputs.temperature)))
        return self.options.vocabulary.share((results, stats))

    def before_backward(self, wanted: Wanted) -> "LinearLogProbs":
        return dataclasses.replace(self, for_temperature_gradient=Inputs(*wanted).temperature is not None)

    def residuals(self, result: Any, *operands: Operand) -> Any:
        return operands, [*map(Vectors, self.options.vocabulary.sum(jax.lax.stop_gradient(result[1])))]

    def backward(self, residuals: Any, cotangent: Any, wanted: Wanted) -> list[jax.Array | None]:
        (operands, stats), batches = residuals, Inputs(*wanted)
        joint, kept = joint_batch(*operands), layers_batch(Inputs(*operands))
        forward = dataclasses.replace(self, backend=None, for_temperature_gradient=False)
        gradient = LinearLogProbsGradient(
            self.backend, forward, summed_axes(kept, joint), tuple(x is not None for x in batches[:4])
        )
        return [*apply(gradient, *operands, *map(Vectors, cotangent[0]), *stats), None]


@dataclasses.dataclass(frozen=True)
class LinearLogProbsGradient(Operation):
    """The gradients of the first four `Inputs`. After those come the cotangents of `RowResults`, and the statistics."""

    of: LinearLogProbs
    summed: tuple[int, ...]  # the batch axes over which the gradients of the weight and the bias are summed
    wanted: tuple[bool, ...]

    def result(self, *operands: Operand) -> Any:
        joint, (hidden, weight, bias) = joint_batch(*operands), (x.data for x in operands[:3])
        kept = after_summing(joint, self.summed)
        types = (
            jax.ShapeDtypeStruct((*joint, hidden.shape[-1]), hidden.dtype),
            jax.ShapeDtypeStruct((*kept, *weight.shape[-2:]), weight.dtype),
            None if bias is None else jax.ShapeDtypeStruct((*kept, bias.shape[-1]), bias.dtype),
            jax.ShapeDtypeStruct((*joint, 1), jnp.float32),
        )
        return tuple(x if is_wanted else None for x, is_wanted in zip(types, self.wanted, strict=True))

    def axes(self, *operands: Operand) -> Axes:
        return self.of.options.axes(self.result(*operands))

    def across(self, placement: Placement) -> "LinearLogProbsGradient":
        return dataclasses.replace(self, of=self.of.across(placement))

    def forward(self, backend: Backend, *operands: Operand) -> Any:
        arrays, types, of = [x.data for x in operands], self.result(*operands), self.of
        if 0 in joint_batch(*operands):
            return jax.tree.map(jnp.zeros_like, types)
        inputs, stats = Inputs(*arrays[:5]), RowStatistics(*arrays[9:])
        cotangent = self._masked(RowResults(*arrays[5:9]), inputs, (inputs.index >= 0) & (stats.row_sum != 0))
        epilogue = epilogues.Gradient(of.options.softcap, of.has_entropy, of.has_mean)

        def of_layer(arrays: Any, rows: Any) -> Any:
            layer, wanted = Layer(backend, of.options, *arrays), Gradients(*self.wanted[:3])
            found = by_classes.gradients(layer, epilogue, *rows, wanted=wanted)
            return found.hidden, found[1:]

        rows = (inputs.hidden, inputs.temperature, inputs.index), stats, cotangent
        kept = after_summing(joint_batch(*operands), self.summed)
        d_hidden, others = for_each_layer(of_layer, kept, (inputs.weight, inputs.bias), rows)
        d_temperature = of.options.vocabulary.share(_temperature_gradient(stats, cotangent, inputs.temperature))
        gradients = d_hidden, *others, d_temperature
        return tuple(
            None if like is None else jnp.broadcast_to(x, like.shape).astype(like.dtype)
            for x, like in zip(gradients, types, strict=True)
        )

    def _masked(self, cotangent: RowResults, inputs: Inputs, is_used: jax.Array) -> RowResults:
        has_class = inputs.index < self.of.options.classes(inputs.weight)
        masks = has_class, self.of.has_entropy, True, self.of.has_mean
        return RowResults(*(jnp.where(is_used & mask, x, 0) for x, mask in zip(cotangent, masks, strict=True)))

    def is_linear(self, operands: set[int]) -> bool:
        return operands <= {5, 6, 7, 8}

    def residuals(self, result: Any, *operands: Operand) -> Any:
        return operands

    def backward(self, residuals: Any, cotangent: Any, wanted: Wanted) -> list[jax.Array | None]:
        """Differentiates the unfused layer, a few rows at a time, so that JAX can derive every higher order itself."""
        arrays, types = [x.data for x in residuals], self.result(*residuals)
        inputs, joint = Inputs(*arrays[:5]), joint_batch(*residuals)
        vocabulary, class_axis = self.of.options.vocabulary, self.of.options.class_axis
        kept, is_used = (
            after_summing(joint, self.summed),
            (inputs.index >= 0) & (RowStatistics(*arrays[9:]).row_sum != 0),
        )

        def gradients(hidden: Any, weight: Any, bias: Any, temperature: Any, *cotangents: jax.Array) -> Any:
            given = self._masked(RowResults(*jnp.broadcast_arrays(*cotangents)), inputs, is_used)
            has_effect = jnp.concatenate(jnp.broadcast_arrays(*given), axis=-1).any(-1, keepdims=True)
            # A row that has no effect must not produce NaN, whatever it holds.
            hidden = jnp.where(has_effect | jnp.isfinite(hidden), hidden, 0)
            temperature = jnp.where(has_effect | (temperature > 0), temperature, 1)
            weight = vocabulary.gathered(weight, class_axis)
            bias = None if bias is None else vocabulary.gathered(bias, -1)
            primals = [
                None if x is None else jnp.broadcast_to(x, (*batch, *x.shape[len(joint) :])).astype(jnp.float32)
                for x, batch in zip((hidden, weight, bias, temperature), (joint, kept, kept, joint), strict=True)
            ]
            unfused = functools.partial(_unfused, self.backend, self.of.options, kept, inputs.index)
            found = jax.vjp(unfused, *primals)[1](RowResults(*(jnp.broadcast_to(x, (*joint, 1)) for x in given)))
            d_bias = None if bias is None else vocabulary.own_part(found[2], -1)
            d_hidden, d_temperature = vocabulary.share((found[0], found[3]))
            own: Any = d_hidden, vocabulary.own_part(found[1], class_axis), d_bias, d_temperature
            return tuple(None if like is None else x.astype(like.dtype) for x, like in zip(own, types, strict=True))

        found = jax.vjp(gradients, *inputs[:4], *arrays[5:9])[1](cotangent)
        return [*found[:4], None, *found[4:], *[None] * len(RowStatistics._fields)]


def _temperature_gradient(stats: RowStatistics, cotangent: RowResults, temperature: jax.Array) -> jax.Array:
    centred = (stats.label_logit - stats.row_max) / temperature - stats.mean
    slopes = (
        jnp.where(centred == -jnp.inf, 0, -centred),  # A probability of 0 is the same at every temperature.
        stats.variance,
        -(stats.row_max / temperature + stats.mean),
        -stats.mean_logit / temperature,
    )
    terms = (jnp.where(x == 0, 0, x * slope / temperature) for x, slope in zip(cotangent, slopes, strict=True))
    return functools.reduce(jnp.add, terms)


def _unfused(backend: backends.Choice, options: Options, batch: Shape, index: jax.Array, *arrays: Any) -> RowResults:
    hidden, weight, bias, temperature = arrays

    def of_layer(arrays: Any, rows: Any) -> Any:
        weight, bias = arrays

        @jax.checkpoint
        def of_row(row: Any) -> RowResults:
            x, temperature, index = row
            products = jnp.matmul(x, weight.T if options.transposed else weight, precision=options.precision)
            logits = epilogues.capped(products if bias is None else products + bias, options.softcap)
            classes = jnp.concatenate(
                [jnp.where(index < 0, len(logits), index), logits.argmax(keepdims=True).astype(jnp.int32)]
            )
            log_probs, entropy, _ = apply(LogProbs(backend, True), *map(Vectors, (logits, temperature, classes)))
            finite = jnp.where(logits == -jnp.inf, 0, logits)
            logsumexp = finite[classes[1:]] / temperature - log_probs[1:]
            return RowResults(log_probs[:1], entropy, logsumexp, finite.mean(keepdims=True) / temperature)

        return jax.lax.map(of_row, rows, batch_size=config.TILE), None

    return for_each_layer(of_layer, batch, (weight, bias), (hidden, temperature, index))[0]
