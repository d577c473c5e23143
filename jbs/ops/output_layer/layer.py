"""One output layer's three GEMMs. Each is a grouped GEMM with one group, so that its number of rows can be traced."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.lax import Precision

from jbs.core.backends import Backend
from jbs.core.operand import Operand, Stack, Vectors
from jbs.core.sharding_rule import Axes, Placement
from jbs.launch.buffers import unsliced
from jbs.ops.logits.vocabulary import CLASSES, Vocabulary
from jbs.ops.ragged_dot.dispatch import implementation
from jbs.ops.ragged_dot.problem import Arrays, Epilogue, Product, WeightGradient

_ALIGNMENT = 8  # TMA needs each row of the logits to be a multiple of 16 bytes long.


@dataclasses.dataclass(frozen=True)
class Options:
    transposed: bool  # whether the weight is `[V, D]`
    softcap: float | None
    precision: Precision
    vocabulary: Vocabulary

    @property
    def class_axis(self) -> int:
        return -2 if self.transposed else -1

    def classes(self, weight: jax.Array) -> int:
        """The size of the whole vocabulary."""
        return self.vocabulary.size(weight.shape[self.class_axis])

    def across(self, placement: Placement) -> Self:
        return dataclasses.replace(self, vocabulary=self.vocabulary.across(placement))

    def axes(self, gradients: Sequence[Any] = (), first: int = 0) -> Axes:
        """For an operation whose operands start with hidden, weight and bias, as do `gradients`.

        Those are its results from leaf number `first` on.
        """
        names = {1: (*CLASSES, ()) if self.transposed else CLASSES, 2: CLASSES}
        present = [number for number, x in enumerate(gradients) if x is not None]
        return Axes(operands=names, results={leaf: names[n] for leaf, n in enumerate(present, first) if n in names})


@dataclasses.dataclass(frozen=True)
class Layer:
    """A weight and a bias without batch axes. Each method works on the first `count` rows, and leaves the others."""

    backend: Backend
    options: Options
    weight: jax.Array
    bias: jax.Array | None

    @property
    def classes(self) -> int:
        return self.weight.shape[self.options.class_axis]

    @property
    def vocabulary(self) -> Vocabulary:
        return self.options.vocabulary

    def aligned(self) -> Self:
        """The layer with a few more classes, whose weights are 0, if the fastest kernels need that."""
        extra = (0, 0 if self.backend == "xla" else -self.classes % _ALIGNMENT)
        weight = jnp.pad(self.weight, [extra, (0, 0)] if self.options.transposed else [(0, 0), extra])
        return dataclasses.replace(self, weight=weight, bias=None if self.bias is None else jnp.pad(self.bias, extra))

    def part(self, first: Any, classes: int) -> Self:
        weight = jax.lax.dynamic_slice_in_dim(self.weight, first, classes, self.options.class_axis % 2)
        bias = None if self.bias is None else jax.lax.dynamic_slice_in_dim(self.bias, first, classes)
        return dataclasses.replace(self, weight=weight, bias=bias)

    def logits(
        self, x: jax.Array, count: jax.Array, epilogue: Epilogue, row_values: Arrays, into: Arrays = ()
    ) -> tuple[Arrays, Any]:
        """What the epilogue makes of `x @ weight + bias`."""
        biases = [] if self.bias is None else [self.bias[None]]
        return self._product(
            x, self._matrix, count, x.dtype, biases=biases, epilogue=epilogue, row_values=row_values, into=into
        )

    def input_gradient(self, d_logits: jax.Array, count: jax.Array, **accumulation: Any) -> jax.Array:
        """`d_logits @ weight.T` in float32. The keywords are a `Product`'s `into` and `adds`."""
        return self._product(d_logits, self._matrix.T, count, jnp.dtype(jnp.float32), **accumulation)[0][0]

    def weight_gradient(
        self, x: jax.Array, d_logits: jax.Array, count: jax.Array, dtype: Any, **accumulation: Any
    ) -> jax.Array:
        """`x.T @ d_logits`, shaped like the weight with a leading axis of 1."""
        left, right = map(Operand, (d_logits, x) if self.options.transposed else (x, d_logits))
        out = Stack(jax.ShapeDtypeStruct((1, *self.weight.shape), dtype))
        problem = WeightGradient(left, right, _bounds(count), self.options.precision, out, **accumulation)
        return implementation(self.backend).weight_gradient(problem)

    @property
    def _matrix(self) -> Operand:
        # `buffers.aligned` cannot see through a loop, and XLA may remove one of a single step after it has decided.
        return Stack(unsliced(self.weight[None]), transposed=self.options.transposed)

    def _product(self, x: jax.Array, w: Operand, count: jax.Array, dtype: Any, **fused: Any) -> tuple[Arrays, Any]:
        problem = Product([Operand(x)], [w], _bounds(count), self.options.precision, dtype, fills=False, **fused)
        return implementation(self.backend).product(problem)


def _bounds(count: jax.Array) -> Operand:
    return Vectors(jnp.arange(2, dtype=jnp.int32) * count)
