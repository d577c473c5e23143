"""The Operations for a pooled lookup and for its gradients with respect to the tables and the weights.

The lookup is linear in the tables and in the weights, so the derivatives of each operation are the other two. The
operands of all three are (0 indices, 1 offsets, 2 weights, 3 cotangent), followed by any tables. An operand that an
operation does not use is `ABSENT`.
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
from jbs.ops.embedding.sorted_entries import SortedEntries

ABSENT = Operand(None)
FLOAT32 = np.dtype(np.float32)

type Gradients = list[jax.Array | None]


@dataclasses.dataclass(frozen=True)
class Lookup(Operation):
    """The pooled lookup: the sum or mean of each bag, as `[..., units, unit]`. The cotangent is absent."""

    plan: Plan
    dtype: np.dtype

    def result(self, *operands: Operand) -> Any:
        return jax.ShapeDtypeStruct((*joint_batch(*operands), self.plan.units, self.plan.unit), self.dtype)

    def forward(self, backend: Backend, *operands: Operand) -> Any:
        if not self.plan.catalog.rows:
            return jnp.zeros_like(self.result(*operands))
        return implementation(backend).pooled_lookup(
            self.plan, _broadcast_tables(operands[4:]), _bags(operands), self.dtype
        )

    def is_linear(self, operands: set[int]) -> bool:
        return operands == {2} or 2 not in operands

    def residuals(self, result: Any, *operands: Operand) -> Any:
        return operands

    def backward(self, residuals: Any, cotangent: Any, wanted: Wanted) -> Gradients:
        indices, offsets, weights, _, *tables = residuals
        d_weights = None
        if wanted[2] is not None:
            operation = WeightGradient(self.backend, self.plan)
            d_weights = apply(operation, indices, offsets, ABSENT, Operand(cotangent), *tables)
            d_weights = d_weights.astype(weights.data.dtype)
        operands = indices, offsets, weights, Operand(cotangent)
        return [None, None, d_weights, None, *_table_gradients(self, operands, tables, wanted[4:])]


@dataclasses.dataclass(frozen=True)
class WeightGradient(Operation):
    """The float32 gradient of the per-sample weights. The weights themselves are absent."""

    plan: Plan

    def result(self, *operands: Operand) -> Any:
        return jax.ShapeDtypeStruct((*joint_batch(*operands), operands[0].data.shape[-1]), jnp.float32)

    def forward(self, backend: Backend, *operands: Operand) -> Any:
        if not (self.plan.catalog.rows and self.plan.units):
            return jnp.zeros_like(self.result(*operands))
        return implementation(backend).weight_gradient(
            self.plan, _broadcast_tables(operands[4:]), _bags(operands), operands[3].data
        )

    def is_linear(self, operands: set[int]) -> bool:
        return operands == {3} or 3 not in operands

    def residuals(self, result: Any, *operands: Operand) -> Any:
        return operands

    def backward(self, residuals: Any, cotangent: Any, wanted: Wanted) -> Gradients:
        indices, offsets, _, lookup_cotangent, *tables = residuals
        request, d_lookup_cotangent = (indices, offsets, Vectors(cotangent)), None
        if wanted[3] is not None:
            d_lookup_cotangent = apply(
                Lookup(self.backend, self.plan, lookup_cotangent.data.dtype), *request, ABSENT, *tables
            )
        return [
            None,
            None,
            None,
            d_lookup_cotangent,
            *_table_gradients(self, (*request, lookup_cotangent), tables, wanted[4:]),
        ]


@dataclasses.dataclass(frozen=True)
class GradientSource:
    """Says how to read the first four operands as a gradient of the tables.

    Attributes:
        catalog: The tables that get a gradient.
        plan: The lookup to differentiate, or None if the operands are a sparse gradient. In that case the indices are
            global row indices, the cotangent holds those rows' gradients, and any weights are 1 or NaN.
        summed: The batch axes to sum over, counted from the end.
    """

    catalog: Catalog
    plan: Plan | None
    summed: tuple[int, ...] = ()

    def batch(self, *operands: Operand) -> Shape:
        return after_summing(joint_batch(*operands), self.summed)

    def entries(self, operands: Sequence[Operand], batch: Shape) -> SortedEntries | None:
        """Returns the gradient's entries sorted by row, or None if the shapes leave room for none."""
        values = operands[3].data
        if not (self.catalog.rows and values.size and math.prod(joint_batch(*operands))):
            return None
        if self.plan is None:
            return SortedEntries.of_rows(operands[0].data, operands[2].data, values, self.catalog, batch)
        return SortedEntries.of_bags(self.plan, _bags(operands), values, self.catalog, batch)

    def backward(
        self, backend: backends.Choice, operands: Sequence[Operand], cotangents: Sequence[jax.Array], wanted: Wanted
    ) -> Gradients:
        """The gradients of the four operands, given the cotangent of each table's dense gradient."""
        indices, offsets, weights, values = operands
        tables = [Operand(x) for x in cotangents]
        gradients: Gradients = [None] * 4
        if self.plan is None:
            gradients[3] = _gather_rows(self.catalog, cotangents, indices.data)
        else:
            # The indices into a table that gets no gradient still count towards a mean, so zeros stand in for it.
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
    """The dense gradient of each table. The tables themselves are not operands."""

    source: GradientSource
    dtype: np.dtype

    def result(self, *operands: Operand) -> Any:
        batch, catalog = self.source.batch(*operands), self.source.catalog
        shapes = zip(catalog.heights, catalog.widths, strict=True)
        return tuple(jax.ShapeDtypeStruct((*batch, *shape), self.dtype) for shape in shapes)

    def forward(self, backend: Backend, *operands: Operand) -> Any:
        entries = self.source.entries(operands, self.source.batch(*operands))
        if entries is None:
            return jax.tree.map(jnp.zeros_like, self.result(*operands))
        return implementation(backend).dense_gradient(entries, self.dtype)

    def is_linear(self, operands: set[int]) -> bool:
        return len(operands) == 1

    def residuals(self, result: Any, *operands: Operand) -> Any:
        return operands

    def backward(self, residuals: Any, cotangent: Any, wanted: Wanted) -> Gradients:
        return self.source.backward(self.backend, residuals, cotangent, wanted)


def _bags(operands: Sequence[Operand]) -> Bags:
    return Bags(*(x.data for x in operands[:3]))


def _broadcast_tables(tables: Sequence[Operand]) -> tuple[jax.Array, ...]:
    """Broadcasts the tables to one batch shape. Their shapes differ only if `vmap` maps some and not others."""
    batch = joint_batch(*tables)
    return tuple(jnp.broadcast_to(x.data, (*batch, *x.shape)) for x in tables)


def _table_gradients(
    operation: Lookup | WeightGradient, operands: Sequence[Operand], tables: Sequence[Operand], wanted: Wanted
) -> Gradients:
    """The dense gradients of the tables, computed only for those that are wanted."""
    batches = [batch for batch in wanted if batch is not None]
    if not batches:
        return [None] * len(tables)
    catalog = operation.plan.catalog.only(tuple(batch is not None for batch in wanted))
    source = GradientSource(catalog, operation.plan, summed_axes(np.broadcast_shapes(*batches), joint_batch(*operands)))
    return list(apply(DenseGradient(operation.backend, source, tables[0].data.dtype), *operands))


def _gather_rows(catalog: Catalog, tables: Sequence[jax.Array], rows: jax.Array) -> jax.Array:
    """Gathers `[..., K, width]` rows by global row index. An index that is in no table gives zeros."""
    batch = jnp.broadcast_shapes(rows.shape[:-1], tables[0].shape[:-2])
    acc = jnp.zeros((*batch, rows.shape[-1], catalog.width), tables[0].dtype)
    for table, first in zip(tables, catalog.first_rows, strict=False):
        if table.size:
            local_rows = jnp.where(rows >= first, rows - first, table.shape[-2])[..., None]
            gathered = jnp.take_along_axis(table, local_rows, -2, mode="fill", fill_value=0)
            acc += jnp.pad(gathered, [(0, 0)] * (gathered.ndim - 1) + [(0, catalog.width - table.shape[-1])])
    return acc
