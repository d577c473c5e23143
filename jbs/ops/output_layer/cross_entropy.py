"""The `Operation` for a weighted sum of cross-entropies, whose forward pass can compute its gradients too."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jbs.core.backends import Backend
from jbs.core.operand import Operand, Vectors, joint_batch
from jbs.core.operation import Operation, Wanted, after_summing, apply
from jbs.core.sharding_rule import Axes, Placement
from jbs.ops.output_layer.by_classes import Gradients
from jbs.ops.output_layer.by_rows import Loss, loss_and_gradients, weighted
from jbs.ops.output_layer.layer import Layer, Options
from jbs.ops.output_layer.log_probs import LinearLogProbs
from jbs.ops.output_layer.rows import for_each_layer


class Inputs(NamedTuple):
    """A label is either a class or negative."""

    hidden: Any
    weight: Any
    bias: Any
    weights: Any
    labels: Any
    label_smoothing: Any  # `Operand(None)` if there is none
    z_loss: Any


def _worked_on(inputs: Inputs, skips: bool) -> jax.Array:
    """The labels, without those of the rows of weight 0. Unless it `skips`, such a row stays if it is finite."""
    is_skipped = (inputs.weights == 0) & (skips or ~jnp.isfinite(inputs.hidden).all(-1, keepdims=True))
    return jnp.where(is_skipped, -1, inputs.labels)


@dataclasses.dataclass(frozen=True)
class LinearCrossEntropy(Operation):
    """Sums the weighted losses over the last `token_axes` batch axes.

    The cotangent of that sum only scales the gradients. So they are computed beside it, while each chunk's logits are
    at hand, and follow it in the result.
    """

    options: Options
    token_axes: int
    saves: tuple[bool, ...] = (False,) * 4  # which of the first four `Inputs` get a gradient
    checkpoint_name = "jbs.linear_cross_entropy"

    def _kept(self, operands: Any) -> tuple[int, ...]:
        return after_summing(joint_batch(*operands), tuple(range(-self.token_axes, 0)))

    def result(self, *operands: Operand) -> Any:
        joint, kept = joint_batch(*operands), self._kept(operands)
        # The gradient of `hidden` has its dtype already, because devices that divide the vocabulary must sum it.
        batches, dtypes = (joint, kept, kept, joint), (operands[0].data.dtype, *[jnp.float32] * 3)
        gradients = [
            jax.ShapeDtypeStruct((*batch, *x.data.shape[len(joint) :]), dtype) if is_saved else None
            for x, batch, dtype, is_saved in zip(operands, batches, dtypes, self.saves, strict=False)
        ]
        return jax.ShapeDtypeStruct((*kept, 1), jnp.float32), gradients

    def axes(self, *operands: Operand) -> Axes:
        return self.options.axes(self.result(*operands)[1], first=1)

    def across(self, placement: Placement) -> "LinearCrossEntropy":
        return dataclasses.replace(self, options=self.options.across(placement))

    def forward(self, backend: Backend, *operands: Operand) -> Any:
        if 0 in joint_batch(*operands):
            return jax.tree.map(jnp.zeros_like, self.result(*operands))
        if not any(self.saves):
            return self._total(Inputs(*operands), skips=True), []
        inputs = Inputs(*(x.data for x in operands))
        labels = _worked_on(inputs, skips=not self.saves[3])

        def of_layer(arrays: Any, rows: Any) -> Any:
            layer, wanted = Layer(backend, self.options, *arrays), Gradients(*self.saves[:3])
            losses, found = loss_and_gradients(layer, *rows, wanted=wanted)
            return (losses, found.hidden.astype(inputs.hidden.dtype) if wanted.hidden else None), found[1:]

        rows = Loss(*inputs[5:]), inputs.hidden, labels, inputs.weights
        (losses, d_hidden), others = for_each_layer(of_layer, self._kept(operands), inputs[1:3], rows)
        losses = self.options.vocabulary.share(losses)
        return self._summed(weighted(inputs.weights, losses)), [d_hidden, *others, losses if self.saves[3] else None]

    def _summed(self, losses: jax.Array) -> jax.Array:
        return losses.sum(range(-1 - self.token_axes, -1), keepdims=True)

    def _total(self, inputs: Inputs, skips: bool) -> jax.Array:
        """The result by way of `LinearLogProbs`. If `skips`, rows of weight 0 take no work."""
        arrays = Inputs(*(x.data for x in inputs))
        index, loss = Vectors(_worked_on(arrays, skips)), Loss(*arrays[5:])
        operation = LinearLogProbs(self.backend, self.options, has_entropy=False, has_mean=loss.is_smoothed)
        rows, _ = apply(operation, *inputs[:3], Vectors(jnp.ones(1, jnp.float32)), index)
        vocabulary = self.options.vocabulary
        return vocabulary.share(self._summed(weighted(arrays.weights, loss.of(vocabulary.sum(rows)))))

    def decomposition(self, wanted: Wanted, *operands: Operand) -> Callable[..., Any] | None:
        inputs, batches = Inputs(*operands), Inputs(*wanted)
        needs_log_probs = (
            any(self.saves)  # a higher order
            or any(batch is not None for batch in batches[5:])
            # Losses that share a weight would each save a gradient of its size.
            or any(batch not in (None, self._kept(operands)) for batch in batches[1:3])
            # `by_rows` needs float32's range of exponents, and adds label smoothing apart from the cap's slope.
            or inputs.hidden.data.dtype == jnp.float16
            or (inputs.label_smoothing.data is not None and self.options.softcap is not None)
        )
        skips = batches.weights is None and not self.saves[3]
        return functools.partial(self._by_log_probs, skips) if needs_log_probs else None

    def _by_log_probs(self, skips: bool, *operands: Operand) -> Any:
        types = self.result(*operands)[1]

        def total(saved: list[Any]) -> jax.Array:
            given = [
                x if y is None else dataclasses.replace(x, data=y.astype(x.data.dtype))
                for x, y in zip(operands, saved, strict=False)
            ]
            return self._total(Inputs(*given, *operands[4:]), skips)

        saved = [
            None if like is None else jnp.broadcast_to(x.data, like.shape).astype(like.dtype)
            for x, like in zip(operands, types, strict=False)
        ]
        if not any(self.saves):
            return total(saved), saved
        value, pullback = jax.vjp(total, saved)
        return value, pullback(jnp.ones_like(value))[0]

    def before_backward(self, wanted: Wanted) -> "LinearCrossEntropy":
        return dataclasses.replace(self, saves=tuple(batch is not None for batch in wanted[:4]))

    def residuals(self, result: Any, *operands: Operand) -> Any:
        """Each gradient comes with a scalar of the dtype that it must get."""
        return [
            None if x is None else (x, jnp.zeros((), like.data.dtype))
            for x, like in zip(result[1], operands, strict=False)
        ]

    def backward(self, residuals: Any, cotangent: Any, wanted: Wanted) -> list[jax.Array | None]:
        def scaled(gradient: jax.Array, like: jax.Array) -> jax.Array:
            factor = jnp.expand_dims(cotangent[0], range(cotangent[0].ndim, gradient.ndim))
            return (factor * gradient.astype(jnp.float32)).astype(like.dtype)

        return [*(None if saved is None else scaled(*saved) for saved in residuals), None, None, None]
