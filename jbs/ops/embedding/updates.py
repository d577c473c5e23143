"""The Operations for sparse embedding gradients and for fused optimiser steps.

Their first four operands are those of a `GradientSource`, and they touch only the rows that were looked up. Their own
derivatives go through dense gradients, because training does not need them.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jbs.core.backends import Backend
from jbs.core.operand import Operand, Vectors
from jbs.core.operation import Operation, Wanted, apply
from jbs.core.sharding_rule import Axes
from jbs.ops.embedding.dispatch import implementation
from jbs.ops.embedding.operations import ABSENT, FLOAT32, DenseGradient, Gradients, GradientSource
from jbs.ops.embedding.sorted_entries import optimizer_change


@dataclasses.dataclass(frozen=True)
class SparseGradient(Operation):
    """The `[..., capacity]` global indices of the rows that were looked up, and those rows' float32 gradients."""

    source: GradientSource
    capacity: int

    def result(self, *operands: Operand) -> Any:
        rows = jax.ShapeDtypeStruct((*self.source.batch(*operands), self.capacity), jnp.int32)
        return rows, jax.ShapeDtypeStruct((*rows.shape, self.source.catalog.width), jnp.float32)

    def axes(self, *operands: Operand) -> Axes:
        return Axes(whole=self.source.summed)

    def forward(self, backend: Backend, *operands: Operand) -> Any:
        entries = self.source.entries(operands, self.source.batch(*operands))
        if entries is None:
            rows, values = self.result(*operands)
            return jnp.full_like(rows, -1), jnp.zeros_like(values)
        return entries.unique_rows(self.capacity), implementation(backend).sparse_gradient(entries, self.capacity)

    def residuals(self, result: Any, *operands: Operand) -> Any:
        return operands, result[0]

    def backward(self, residuals: Any, cotangent: Any, wanted: Wanted) -> Gradients:
        operands, rows = residuals
        densify = DenseGradient(self.backend, GradientSource(self.source.catalog, None), FLOAT32)
        dense = apply(densify, Vectors(rows), ABSENT, ABSENT, Operand(cotangent[1]))
        return self.source.backward(self.backend, operands, dense, wanted)


@dataclasses.dataclass(frozen=True)
class Step(Operation):
    """One fused optimiser step, which returns the new tables and states.

    After the source's four operands come the `[..., 3]` rates, then the tables, and then for Adagrad their states.
    """

    source: GradientSource

    def result(self, *operands: Operand) -> Any:
        batch = self.source.batch(*operands)
        return tuple(
            jax.ShapeDtypeStruct(batch + x.data.shape[len(x.data_batch) :], x.data.dtype) for x in operands[5:]
        )

    def axes(self, *operands: Operand) -> Axes:
        return Axes(whole=self.source.summed)

    def forward(self, backend: Backend, *operands: Operand) -> Any:
        batch = self.source.batch(*operands)
        rates, *arrays = (jnp.broadcast_to(x.data, batch + x.data.shape[len(batch) :]) for x in operands[4:])
        entries, count = self.source.entries(operands[:4], batch), len(self.source.catalog.heights)
        if entries is None:
            return arrays
        return implementation(backend).step(entries, tuple(arrays[:count]), tuple(arrays[count:]), rates)

    def residuals(self, result: Any, *operands: Operand) -> Any:
        return operands

    def backward(self, residuals: Any, cotangent: Any, wanted: Wanted) -> Gradients:
        def dense_step(gradients: Any, rates: jax.Array, arrays: list[jax.Array]) -> tuple[jax.Array, ...]:
            tables, states = arrays[: len(gradients)], arrays[len(gradients) :]
            pairs = [optimizer_change(states[n] if states else None, x, rates) for n, x in enumerate(gradients)]
            results = [x.astype(jnp.float32) + change for x, (change, _) in zip(tables, pairs, strict=True)]
            results += [state for _, state in pairs if state is not None]
            return tuple(
                jnp.broadcast_to(x, like.shape).astype(like.dtype) for x, like in zip(results, cotangent, strict=True)
            )

        gradients = apply(DenseGradient(self.backend, self.source, FLOAT32), *residuals[:4])
        _, pullback = jax.vjp(dense_step, gradients, residuals[4].data, [x.data for x in residuals[5:]])
        d_gradients, d_rates, d_arrays = pullback(tuple(cotangent))
        return [*self.source.backward(self.backend, residuals[:4], d_gradients, wanted), d_rates, *d_arrays]
