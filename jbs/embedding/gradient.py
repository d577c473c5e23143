"""The gradient of a lookup, for the rows that it used."""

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
from jbs.embedding.tables import Tables, trainable
from jbs.ops.common.random_bits import murmur_mix
from jbs.ops.embedding.operations import ABSENT, FLOAT32, DenseGradient, Source
from jbs.ops.embedding.problem import Catalog, Plan
from jbs.ops.embedding.updates import SparseGradient
from jbs.sparse import padding


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SparseGrad:
    """A pytree of the rows that were used, each once, from `sparse_grad`. It has `+`, and `*` and `/` by a scalar.

    To add many, `accumulate` them, or gather or stack them and `sum`. `psum` and `tree.map` would add the row numbers
    too. Using such a result raises ValueError or, if it is traced, gives NaN.

    Attributes:
        rows: int32 `[K]`, rising, then -1 in unused places. Rows are numbered through the tables, one after another.
        values: float32 `[K, the greatest width]`, with zeros in unused places and past a table's own width.
        catalog: The `heights` and `widths` of the tables.
    """

    rows: jax.Array
    values: jax.Array
    catalog: Catalog = dataclasses.field(metadata={"static": True})
    _hashes: jax.Array  # of the rows. A sum of hashes is not the hash of the sum, so arithmetic on the leaves shows.

    @classmethod
    def zeros(cls, tables: Tables, capacity: int) -> SparseGrad:
        """A gradient of zero to `accumulate` into, with room for `capacity` different rows, or for all if fewer."""
        tables = trainable(tables)
        shape = (*tables.batch_shape, min(checks.count("capacity", capacity), tables.catalog.rows))
        rows, values = jnp.full(shape, -1, jnp.int32), jnp.zeros((*shape, tables.catalog.width), jnp.float32)
        return cls(rows, values, tables.catalog, _hashed(rows))

    def accumulate(self, other: SparseGrad) -> SparseGrad:
        """`self + other` in the shape of `self`, so that it can be a `scan`'s carry.

        If the sum has more rows than fit, it raises ValueError or, if it is traced, its values are NaN.

        Example:
            >>> tables = jbs.embedding.Tables.from_arrays([jnp.zeros((1000, 1))])
            >>> def add(total, indices):
            ...     request = jbs.embedding.Request(indices, jnp.array([0, 2]))
            ...     return total.accumulate(jbs.embedding.sparse_grad(tables, request, jnp.ones((1, 1)))), None
            >>> total, _ = jax.lax.scan(add, jbs.embedding.SparseGrad.zeros(tables, 4), jnp.array([[7, 2], [7, 5]]))
            >>> total.rows.tolist(), total.values.ravel().tolist()
            ([2, 5, 7, -1], [1.0, 1.0, 2.0, 0.0])
        """
        require_tables(other, self.catalog)
        total, capacity = self + other, self.rows.shape[-1]
        extra = (total.rows[..., capacity:] >= 0).sum(-1, dtype=jnp.int32)
        if not checks.is_traced(extra) and extra.any():
            raise ValueError(
                f"the sum has {capacity + int(extra.max()):,} rows, more than the capacity of {capacity:,}"
            )
        rows, values = total.rows[..., :capacity], padding.poison(total.values[..., :capacity, :], extra)
        return SparseGrad(rows, values, self.catalog, _hashed(rows))

    def to_arrays(self) -> list[jax.Array]:
        """The dense float32 gradient of each table."""
        require_tables(self, self.catalog)
        return list(apply(DenseGradient(backends.choice(), Source(self.catalog, None), FLOAT32), *operands(self)))

    def sum(self) -> SparseGrad:
        """The sum over all its leading axes, as from `all_gather` or `scan`."""
        require_tables(self, self.catalog)
        return _sparse_grad(backends.choice(), (), self)

    def __add__(self, other: SparseGrad) -> SparseGrad:
        if not isinstance(other, SparseGrad):
            return NotImplemented
        for term in (self, other):
            require_tables(term, self.catalog)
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
        return dataclasses.replace(self, values=self.values * scalar("the factor", factor))

    __rmul__ = __mul__
    __array_ufunc__ = None  # NumPy's scalars then leave `*` to this class.

    def __truediv__(self, divisor: ArrayLike) -> SparseGrad:
        return dataclasses.replace(self, values=self.values / scalar("the divisor", divisor))


def sparse_grad(tables: Tables, request: Request, cotangent: Any, *, mode: str = "sum") -> SparseGrad:
    """The gradient that `jax.grad` gives the tables of a `lookup`, for the rows that it used alone.

    It has room for one row an index, or for all the rows if they are fewer.

    Args:
        tables: Only their shapes matter.
        request: As for `lookup`.
        cotangent: The gradient of the lookup's result, and shaped like it.
        mode: "sum" or "mean".

    Example:
        >>> tables = jbs.embedding.Tables.from_arrays([jnp.zeros((1000, 1))])
        >>> request = jbs.embedding.Request(jnp.array([900, 7, 900]), jnp.array([0, 2, 3]))
        >>> gradient = jbs.embedding.sparse_grad(tables, request, jnp.array([[1.0], [10.0]]))
        >>> gradient.rows.tolist(), gradient.values.tolist()
        ([7, 900, -1], [[1.0], [11.0], [0.0]])
    """
    tables = trainable(tables)
    return _sparse_grad(backends.choice(), tables.batch_shape, LookupGrad.checked(tables, request, cotangent, mode))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LookupGrad:
    """A gradient that is still a request and its cotangent."""

    request: Request
    cotangents: list[jax.Array]
    plan: Plan = dataclasses.field(metadata={"static": True})

    @classmethod
    def checked(cls, tables: Tables, request: Any, cotangent: Any, mode: Any) -> LookupGrad:
        request = requests.checked(request)
        plan = plan_of(tables, request, mode)
        if plan.is_joined:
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
    """The four operands of its `Source`."""
    if isinstance(gradient, SparseGrad):
        # A value whose row number has been changed becomes NaN, in a row that exists.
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


def source_of(gradient: SparseGrad | LookupGrad, batch: Shape) -> tuple[Source, tuple[Operand, ...]]:
    """Sums over the batch axes that tables of that batch shape are shared along, as `jax.grad` does."""
    given = operands(gradient)
    summed = summed_axes(batch, jnp.broadcast_shapes(batch, joint_batch(*given)))
    return Source(gradient.catalog, gradient.plan if isinstance(gradient, LookupGrad) else None, summed), given


def require_tables(gradient: Any, catalog: Catalog) -> None:
    """Requires a SparseGrad of tables with those shapes."""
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
    """Rows whose values are all 0 do not count, so `zeros_like` of a gradient is one."""
    return ((gradient._hashes != _hashed(gradient.rows)) & (gradient.values != 0).any(-1)).any()


def scalar(name: str, value: Any) -> jax.Array:
    """Returns one real number, which may be traced, as float32."""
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
    own = source.batch(*given)
    rows, values = (x.reshape(own[max(len(own) - len(batch), 0) :] + x.shape[len(own) :]) for x in results)
    rows, values = jnp.broadcast_to(rows, batch + rows.shape[-1:]), jnp.broadcast_to(values, batch + values.shape[-2:])
    return SparseGrad(rows, values, gradient.catalog, _hashed(rows))


@functools.partial(jax.jit, static_argnums=0)
def _add(backend: backends.Choice, left: SparseGrad, right: SparseGrad) -> SparseGrad:
    batch = left.rows.shape[:-1]
    return _sparse_grad(backend, batch, jax.tree.map(lambda *parts: jnp.concatenate(parts, len(batch)), left, right))
