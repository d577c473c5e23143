"""A lookup and its two gradients. It is linear in the tables and in the weights, so each is the others' derivative.

The first four operands of each operation are indices, offsets, weights and a cotangent. Any tables follow.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base.checks import Shape
from jbs.core import backends
from jbs.core.backends import Backend
from jbs.core.operand import Operand, Vectors, joint_batch
from jbs.core.operation import Operation, Wanted, after_summing, apply, summed_axes
from jbs.ops.embedding.dispatch import implementation
from jbs.ops.embedding.problem import Bags, Catalog, Plan
from jbs.ops.embedding.sorted_entries import Entries

ABSENT = Operand(None)
FLOAT32 = np.dtype(np.float32)

type Gradients = list[jax.Array | None]


@dataclasses.dataclass(frozen=True)
class Lookup(Operation):
    """The sum or mean of each bag, as `[..., units, unit]`. It takes no cotangent."""

    plan: Plan
    dtype: np.dtype

    def result(self, *operands: Operand) -> Any:
        return jax.ShapeDtypeStruct((*joint_batch(*operands), self.plan.units, self.plan.unit), self.dtype)

    def forward(self, backend: Backend, *operands: Operand) -> Any:
        if not self.plan.catalog.rows:
            return jnp.zeros_like(self.result(*operands))
        return implementation(backend).look_up(self.plan, _of_one_batch(operands[4:]), _bags(operands), self.dtype)

    def residuals(self, result: Any, *operands: Operand) -> Any:
        return operands

    def backward(self, residuals: Any, cotangent: Any, wanted: Wanted) -> Gradients:
        indices, offsets, weights, _, *tables = residuals
        of_weights = None
        if wanted[2] is not None:
            operation = WeightGradient(self.backend, self.plan)
            of_weights = apply(operation, indices, offsets, ABSENT, Operand(cotangent), *tables)
            of_weights = of_weights.astype(weights.data.dtype)
        operands = indices, offsets, weights, Operand(cotangent)
        return [None, None, of_weights, None, *_of_tables(self, operands, tables, wanted[4:])]


@dataclasses.dataclass(frozen=True)
class WeightGradient(Operation):
    """The float32 gradient of the weights, which it does not take."""

    plan: Plan

    def result(self, *operands: Operand) -> Any:
        return jax.ShapeDtypeStruct((*joint_batch(*operands), operands[0].data.shape[-1]), jnp.float32)

    def forward(self, backend: Backend, *operands: Operand) -> Any:
        if not (self.plan.catalog.rows and self.plan.units):
            return jnp.zeros_like(self.result(*operands))
        return implementation(backend).weight_gradient(
            self.plan, _of_one_batch(operands[4:]), _bags(operands), operands[3].data
        )

    def residuals(self, result: Any, *operands: Operand) -> Any:
        return operands

    def backward(self, residuals: Any, cotangent: Any, wanted: Wanted) -> Gradients:
        indices, offsets, _, own, *tables = residuals
        request, of_own = (indices, offsets, Vectors(cotangent)), None
        if wanted[3] is not None:
            of_own = apply(Lookup(self.backend, self.plan, own.data.dtype), *request, ABSENT, *tables)
        return [None, None, None, of_own, *_of_tables(self, (*request, own), tables, wanted[4:])]


@dataclasses.dataclass(frozen=True)
class Source:
    """How four operands make a gradient of tables.

    Attributes:
        catalog: The tables that get one.
        plan: The lookup. If None, the indices are row numbers, the cotangent has their gradients, and any weights are
            1 or NaN.
        summed: The batch axes to sum over, from the end.
    """

    catalog: Catalog
    plan: Plan | None
    summed: tuple[int, ...] = ()

    def batch(self, *operands: Operand) -> Shape:
        return after_summing(joint_batch(*operands), self.summed)

    def entries(self, operands: Sequence[Operand], batch: Shape) -> Entries | None:
        """None if there can be none."""
        values = operands[3].data
        if not (self.catalog.rows and values.size and math.prod(joint_batch(*operands))):
            return None
        if self.plan is None:
            return Entries.of_rows(operands[0].data, operands[2].data, values, self.catalog, batch)
        return Entries.of_bags(self.plan, _bags(operands), values, self.catalog, batch)

    def backward(
        self, backend: backends.Choice, operands: Sequence[Operand], cotangents: Sequence[jax.Array], wanted: Wanted
    ) -> Gradients:
        """The gradients of the four operands, given the cotangent of each table's dense gradient."""
        indices, offsets, weights, values = operands
        tables = [Operand(x) for x in cotangents]
        gradients: Gradients = [None] * 4
        if self.plan is None:
            gradients[3] = _rows_of(self.catalog, cotangents, indices.data)
        else:
            # A table that gets no gradient still counts for a mean, so here it holds zeros.
            shapes = zip(self.plan.catalog.heights, self.plan.catalog.widths, cotangents, strict=True)
            tables = [Operand(x if x.size else jnp.zeros((*x.shape[:-2], h, w), x.dtype)) for h, w, x in shapes]
            if wanted[2] is not None:
                gradients[2] = apply(WeightGradient(backend, self.plan), indices, offsets, ABSENT, values, *tables)
            if wanted[3] is not None:
                lookup = Lookup(backend, self.plan, values.data.dtype)
                gradients[3] = apply(lookup, indices, offsets, weights, ABSENT, *tables)
        joint = joint_batch(*operands, *tables)
        return [
            None if x is None else jnp.broadcast_to(x, joint + x.shape[len(joint) :]).astype(like.data.dtype)
            for x, like in zip(gradients, operands, strict=True)
        ]


@dataclasses.dataclass(frozen=True)
class DenseGradient(Operation):
    """The gradient of each table. It takes no tables."""

    source: Source
    dtype: np.dtype

    def result(self, *operands: Operand) -> Any:
        batch, catalog = self.source.batch(*operands), self.source.catalog
        shapes = zip(catalog.heights, catalog.widths, strict=True)
        return tuple(jax.ShapeDtypeStruct((*batch, *shape), self.dtype) for shape in shapes)

    def forward(self, backend: Backend, *operands: Operand) -> Any:
        entries = self.source.entries(operands, self.source.batch(*operands))
        if entries is None:
            return jax.tree.map(jnp.zeros_like, self.result(*operands))
        return implementation(backend).dense_sums(entries, self.dtype)

    def residuals(self, result: Any, *operands: Operand) -> Any:
        return operands

    def backward(self, residuals: Any, cotangent: Any, wanted: Wanted) -> Gradients:
        return self.source.backward(self.backend, residuals, cotangent, wanted)


def _bags(operands: Sequence[Operand]) -> Bags:
    return Bags(*(x.data for x in operands[:3]))


def _of_one_batch(tables: Sequence[Operand]) -> tuple[jax.Array, ...]:
    """They differ only if `vmap` maps some of the tables."""
    batch = joint_batch(*tables)
    return tuple(jnp.broadcast_to(x.data, (*batch, *x.shape)) for x in tables)


def _of_tables(
    operation: Lookup | WeightGradient, operands: Sequence[Operand], tables: Sequence[Operand], wanted: Wanted
) -> Gradients:
    batches = [batch for batch in wanted if batch is not None]
    if not batches:
        return [None] * len(tables)
    catalog = operation.plan.catalog.only(tuple(batch is not None for batch in wanted))
    source = Source(catalog, operation.plan, summed_axes(np.broadcast_shapes(*batches), joint_batch(*operands)))
    return list(apply(DenseGradient(operation.backend, source, tables[0].data.dtype), *operands))


def _rows_of(catalog: Catalog, tables: Sequence[jax.Array], rows: jax.Array) -> jax.Array:
    """`[..., K, width]`: the rows with those numbers, and zeros where there is none."""
    batch = jnp.broadcast_shapes(rows.shape[:-1], tables[0].shape[:-2])
    total = jnp.zeros((*batch, rows.shape[-1], catalog.width), tables[0].dtype)
    for table, first in zip(tables, catalog.first_rows, strict=False):
        if table.size:
            places = jnp.where(rows >= first, rows - first, table.shape[-2])[..., None]
            found = jnp.take_along_axis(table, places, -2, mode="fill", fill_value=0)
            total += jnp.pad(found, [(0, 0)] * (found.ndim - 1) + [(0, catalog.width - table.shape[-1])])
    return total
