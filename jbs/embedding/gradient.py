"""The row-sparse gradient of a pooled lookup, which holds only the rows that were looked up."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jbs.base import checks
from jbs.base.checks import Shape
from jbs.core import backends
from jbs.core.operand import Operand, Vectors, joint_batch
from jbs.core.operation import apply, summed_axes
from jbs.embedding import request as requests
from jbs.embedding.lookups import operands_of, plan_of
from jbs.embedding.request import Request
from jbs.embedding.tables import Tables, checked_trainable
from jbs.ops.common.random_bits import murmur_mix
from jbs.ops.embedding.operations import ABSENT, FLOAT32, DenseGradient, GradientSource
from jbs.ops.embedding.problem import Catalog, Plan
from jbs.ops.embedding.updates import SparseGradient
from jbs.sparse import padding


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SparseGrad:
    """A row-sparse gradient of the tables, as `sparse_grad` returns. It is a pytree that holds each used row once.

    Two gradients can be added with `+`, and one can be scaled by a scalar with `*` or `/`. To add many, use
    `accumulate`, or stack or all-gather them and call `sum`. Do not add them with `psum` or `tree.map`, which would add
    the row indices too. Using such a result raises ValueError or, if it is traced, gives NaN.

    Attributes:
        rows: int32 `[K]` row indices in increasing order, padded with -1. Rows are numbered as if the tables were
            concatenated.
        values: float32 `[K, width of the widest table]`. It is zero in the padding, and past a table's own width.
        catalog: The `heights` and `widths` of the tables.
    """

    rows: jax.Array
    values: jax.Array
    catalog: Catalog = dataclasses.field(metadata={"static": True})
    # A hash of each row index. A sum of hashes is not the hash of the sum, so this detects arithmetic on the leaves.
    _hashes: jax.Array

    @classmethod
    def zeros(cls, tables: Tables, capacity: int) -> SparseGrad:
        """Returns a zero gradient to `accumulate` into.

        It has room for `capacity` distinct rows, or for all the tables' rows if there are fewer.
        """
        tables = checked_trainable(tables)
        shape = (*tables.batch_shape, min(checks.count("capacity", capacity), tables.catalog.rows))
        rows, values = jnp.full(shape, -1, jnp.int32), jnp.zeros((*shape, tables.catalog.width), jnp.float32)
        return cls(rows, values, tables.catalog, _hashed(rows))

    def accumulate(self, other: SparseGrad) -> SparseGrad:
        """Returns `self + other` with the same shape as `self`, so that it can be the carry of a `scan`.

        If the sum has more rows than fit, this raises ValueError or, when traced, gives NaN values.

        Example:
            >>> tables = jbs.embedding.Tables.from_arrays([jnp.zeros((1000, 1))])
            >>> def add(total, indices):
            ...     request = jbs.embedding.Request(indices, jnp.array([0, 2]))
            ...     return total.accumulate(jbs.embedding.sparse_grad(tables, request, jnp.ones((1, 1)))), None
            >>> total, _ = jax.lax.scan(add, jbs.embedding.SparseGrad.zeros(tables, 4), jnp.array([[7, 2], [7, 5]]))
            >>> total.rows.tolist(), total.values.ravel().tolist()
            ([2, 5, 7, -1], [1.0, 1.0, 2.0, 0.0])
        """
        require_catalog(other, self.catalog)
        total, capacity = self + other, self.rows.shape[-1]
        overflow = (total.rows[..., capacity:] >= 0).sum(-1, dtype=jnp.int32)
        if not checks.is_traced(overflow) and overflow.any():
            raise ValueError(
                f"the sum has {capacity + int(overflow.max()):,} rows, more than the capacity of {capacity:,}"
            )
        rows, values = total.rows[..., :capacity], padding.poison(total.values[..., :capacity, :], overflow)
        return SparseGrad(rows, values, self.catalog, _hashed(rows))

    def to_arrays(self) -> list[jax.Array]:
        """The dense float32 gradient of each table."""
        require_catalog(self, self.catalog)
        return list(
            apply(DenseGradient(backends.choice(), GradientSource(self.catalog, None), FLOAT32), *operands(self))
        )

    def sum(self) -> SparseGrad:
        """Sums over all the leading axes, such as those that `all_gather` or `scan` adds."""
        require_catalog(self, self.catalog)
        return _sparse_grad(backends.choice(), (), self)

    def __add__(self, other: SparseGrad) -> SparseGrad:
        if not isinstance(other, SparseGrad):
            return NotImplemented
        for addend in (self, other):
            require_catalog(addend, self.catalog)
        if self.rows.shape[:-1] != other.rows.shape[:-1]:  # Broadcasting would count one of them many times.
            raise ValueError(
                f"sparse gradients to add must have the same leading axes, got {self.rows.shape[:-1]} and "
                f"{other.rows.shape[:-1]}; call sum() on a stack first"
            )
        return _add(backends.choice(), self, other)

    def __radd__(self, other: int) -> SparseGrad:
        """For the library: lets `sum` start from 0."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __mul__(self, factor: ArrayLike) -> SparseGrad:
        return dataclasses.replace(self, values=self.values * checked_scalar("the factor", factor))

    __rmul__ = __mul__
    __array_ufunc__ = None  # NumPy's scalars then leave `*` to this class.

    def __truediv__(self, divisor: ArrayLike) -> SparseGrad:
        return dataclasses.replace(self, values=self.values / checked_scalar("the divisor", divisor))


def sparse_grad(tables: Tables, request: Request, cotangent: Any, *, mode: str = "sum") -> SparseGrad:
    """Computes the gradient of a `lookup` with respect to its tables, only for the rows that it used.

    The values are those that `jax.grad` gives. The result has room for one row per index, or for all the tables' rows
    if there are fewer.

    Args:
        tables: The tables of the lookup. Only their shapes matter.
        request: The request of the lookup.
        cotangent: The gradient with respect to the lookup's result, with the same shape as that result.
        mode: "sum" or "mean", as in the lookup.

    Example:
        >>> tables = jbs.embedding.Tables.from_arrays([jnp.zeros((1000, 1))])
        >>> request = jbs.embedding.Request(jnp.array([900, 7, 900]), jnp.array([0, 2, 3]))
        >>> gradient = jbs.embedding.sparse_grad(tables, request, jnp.array([[1.0], [10.0]]))
        >>> gradient.rows.tolist(), gradient.values.tolist()
        ([7, 900, -1], [[1.0], [11.0], [0.0]])
    """
    tables = checked_trainable(tables)
    return _sparse_grad(backends.choice(), tables.batch_shape, LookupGrad.checked(tables, request, cotangent, mode))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LookupGrad:
    """A gradient of the tables that has not been summed yet: a request and the cotangent of its lookup."""

    request: Request
    cotangents: list[jax.Array]
    plan: Plan = dataclasses.field(metadata={"static": True})

    @classmethod
    def checked(cls, tables: Tables, request: Any, cotangent: Any, mode: Any) -> LookupGrad:
        request = requests.checked(request)
        plan = plan_of(tables, request, mode)
        if plan.is_concatenated:
            given = {"cotangent": (cotangent, (plan.batch_sizes[0], sum(plan.widths)))}
        elif isinstance(cotangent, list | tuple) and len(cotangent) == len(plan.widths):
            shapes = zip(plan.batch_sizes, plan.widths, strict=True)
            given = {f"cotangent[{n}]": pair for n, pair in enumerate(zip(cotangent, shapes, strict=True))}
        else:
            raise TypeError(f"with batch_sizes, cotangent must be a list of {len(plan.widths)} arrays, one a feature")
        arrays = {name: checks.dense_array(name, x) for name, (x, _) in given.items()}
        for name, x in arrays.items():
            checks.floating(name, x.dtype)
            if x.shape[-2:] != given[name][1]:
                raise ValueError(f"{name} must be shaped like the lookup's result, {given[name][1]}, got {x.shape}")
        batches = {name: x.shape[:-2] for name, x in arrays.items()}
        checks.broadcast_batches(tables=tables.batch_shape, **requests.batch_shapes(request), **batches)
        requests.check_padding(request)
        return cls(request, list(arrays.values()), plan)

    @property
    def catalog(self) -> Catalog:
        return self.plan.catalog


def operands(gradient: SparseGrad | LookupGrad) -> tuple[Operand, ...]:
    """The four operands that the gradient's `GradientSource` describes."""
    if isinstance(gradient, SparseGrad):
        # If a row index has been changed, its values become NaN, and are sent to a row that exists so that they show.
        is_intact = gradient._hashes == _hashed(gradient.rows)
        rows = jnp.where(is_intact, gradient.rows, gradient.rows % max(gradient.catalog.rows, 1))
        scales = jnp.where(is_intact, jnp.float32(1), jnp.nan)
        return Vectors(rows), ABSENT, Vectors(scales), Operand(jnp.asarray(gradient.values))
    parts, unit = gradient.cotangents, gradient.plan.unit
    batch = jnp.broadcast_shapes(*(x.shape[:-2] for x in parts))
    dtype = parts[0].dtype if len({x.dtype for x in parts}) == 1 else FLOAT32
    parts = [jnp.broadcast_to(x, (*batch, *x.shape[-2:])).astype(dtype) for x in parts]
    parts = [x.reshape((*batch, math.prod(x.shape[-2:]) // unit, unit)) for x in parts]
    return *operands_of(gradient.request), Operand(jnp.concatenate(parts, axis=-2))


def source_of(gradient: SparseGrad | LookupGrad, batch: Shape) -> tuple[GradientSource, tuple[Operand, ...]]:
    """Returns the gradient's `GradientSource` and operands, for tables with the batch shape `batch`.

    Like `jax.grad`, the source sums over the batch axes along which the tables are broadcast.
    """
    given = operands(gradient)
    summed = summed_axes(batch, jnp.broadcast_shapes(batch, joint_batch(*given)))
    return GradientSource(gradient.catalog, gradient.plan if isinstance(gradient, LookupGrad) else None, summed), given


def require_catalog(gradient: Any, catalog: Catalog) -> None:
    """Checks that `gradient` is an intact SparseGrad for tables with the shapes in `catalog`."""
    if not isinstance(gradient, SparseGrad):
        raise TypeError(f"sparse_grad must be what embedding.sparse_grad returns, got {type(gradient).__name__}")
    if gradient.catalog != catalog:
        theirs, ours = (list(zip(x.heights, x.widths, strict=True)) for x in (gradient.catalog, catalog))
        raise ValueError(f"sparse_grad is for tables of shapes {theirs}, not {ours}")
    rows, values = gradient.rows, gradient.values
    if rows.dtype != jnp.int32:
        raise TypeError(f"sparse_grad.rows must be int32, got {rows.dtype}; scale a sparse gradient with * or /")
    checks.floating("sparse_grad.values", values.dtype)
    if rows.ndim == 0 or values.shape != (*rows.shape, catalog.width):
        raise ValueError(f"sparse_grad.values must be {(*rows.shape, catalog.width)}, got {values.shape}")
    if not checks.is_traced(gradient):
        with checks.keeping_concrete():
            is_changed = bool(_has_changed_rows(gradient))
        if is_changed:
            raise ValueError(
                "the row numbers of sparse_grad have been changed, as by jax.tree.map or psum. Add sparse gradients "
                "with + or accumulate, or with all_gather and then sum, and scale them with * or /"
            )


def _hashed(rows: ArrayLike) -> jax.Array:
    return murmur_mix(jnp.asarray(rows).astype(jnp.uint32) ^ 0x5BD1E995)


@jax.jit
def _has_changed_rows(gradient: SparseGrad) -> jax.Array:
    """Whether any row index fails its hash. Rows of zeros are exempt, so `zeros_like` of a gradient is valid."""
    return ((gradient._hashes != _hashed(gradient.rows)) & (gradient.values != 0).any(-1)).any()


def checked_scalar(name: str, value: Any) -> jax.Array:
    """Checks that `value` is one real number, which may be traced, and returns it as float32."""
    value = checks.dense_array(name, value)
    if value.ndim or not jnp.isdtype(value.dtype, ("real floating", "integral")):
        raise TypeError(f"{name} must be a real scalar, got {value.dtype}{list(value.shape)}")
    return value.astype(jnp.float32)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _sparse_grad(backend: backends.Choice, batch: Shape, gradient: SparseGrad | LookupGrad) -> SparseGrad:
    source, given = source_of(gradient, batch)
    joint = jnp.broadcast_shapes(batch, joint_batch(*given))
    entries = given[0].data.shape[-1] * math.prod(joint[axis] for axis in source.summed)
    results = apply(SparseGradient(backend, source, min(entries, gradient.catalog.rows)), *given)
    source_batch = source.batch(*given)
    rows, values = (
        x.reshape(source_batch[max(len(source_batch) - len(batch), 0) :] + x.shape[len(source_batch) :])
        for x in results
    )
    rows, values = jnp.broadcast_to(rows, batch + rows.shape[-1:]), jnp.broadcast_to(values, batch + values.shape[-2:])
    return SparseGrad(rows, values, gradient.catalog, _hashed(rows))


@functools.partial(jax.jit, static_argnums=0)
def _add(backend: backends.Choice, left: SparseGrad, right: SparseGrad) -> SparseGrad:
    batch = left.rows.shape[:-1]
    return _sparse_grad(backend, batch, jax.tree.map(lambda *parts: jnp.concatenate(parts, len(batch)), left, right))
