"""Mask: the base class, its combinations, and the masks made of a layout or of a boolean array."""

from __future__ import annotations

import abc
import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jbs.base import checks, staging
from jbs.base.checks import Pair, Shape
from jbs.base.sharding import batched
from jbs.expressions.binding import MAX_POSITION, Coordinates
from jbs.masks import bitmaps, coarsen
from jbs.masks.intervals import FARTHEST, Interval
from jbs.masks.rule import Rule, Term, check_terms
from jbs.sparse.array import checked_layout
from jbs.sparse.layout import Block, Layout

type MaskLike = Mask | Layout | ArrayLike
type Offset = int | jax.Array  # 0, or int32 `[...]`


class Mask(abc.ABC):
    """Says which keys each query sees. Masks are pytrees, so new data does not recompile.

    `a & b` and `a | b` combine masks with each other, with layouts and with boolean arrays. `~a` is the complement.
    """

    __array_ufunc__ = None

    @abc.abstractmethod
    def rule(self, at: Coordinates) -> Rule:
        """For the library: checks the mask against `(T, S)`, and brings it to the form that backends read."""

    @property
    def is_by_position(self) -> bool:
        """For the library: whether the mask has no data for each key, so that it applies to a paged cache."""
        return False

    @property
    def extent(self) -> Pair:
        """For the library: how far before and after its position a query may see, as far as is known while tracing."""
        return FARTHEST, FARTHEST

    def uses(self, argument: str) -> bool:
        """For the library: whether a `from_mod` function in the mask depends on "b", or on "h"."""
        return False

    def sources(self) -> Any:
        """For the library: a pytree of all that the mask is made from, to tell whether any of it is traced."""
        return self

    def __and__(self, other: MaskLike) -> Mask:
        return Combined.of("&", self, as_mask("the other side of &", other))

    def __or__(self, other: MaskLike) -> Mask:
        return Combined.of("|", self, as_mask("the other side of |", other))

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> Mask:
        return Combined.of("~", self)

    def __bool__(self) -> bool:
        raise TypeError("a mask has no truth value: combine masks with & and |, and test for one with `is None`")

    def to_dense(
        self,
        shape: Pair,
        *,
        q_offset: ArrayLike = 0,
        q_positions: ArrayLike | None = None,
        kv_positions: ArrayLike | None = None,
        batch: Shape | None = None,
        heads: int | None = None,
    ) -> jax.Array:
        """The boolean `[T, S]` array or, for batched data, `[..., 1, T, S]`.

        It is all False for a matrix whose layout or `from_fn` has overflowed.

        Args:
            shape: `(T, S)`.
            q_offset: As in `attention`.
            q_positions: As in `attention`.
            kv_positions: As in `attention`.
            batch: The batch shape whose entries `b` counts. A `from_mod` mask that uses `b` needs it.
            heads: The number of heads. A `from_mod` mask that uses `h` needs it.

        Example:
            >>> jbs.masks.window(1).to_dense((2, 4), q_offset=1).astype(int)
            Array([[1, 1, 0, 0],
                   [0, 1, 1, 0]], dtype=int32)
        """
        with checks.keeping_concrete(self.sources(), q_offset, q_positions, kv_positions):
            rule = lower(self, shape, q_offset, q_positions, kv_positions, batch, heads)
            return _dense(rule) if all(rule.shape) else jnp.zeros(rule.batch_shape + rule.shape, bool)

    def to_layout(
        self,
        shape: Pair,
        block: Block,
        *,
        q_offset: ArrayLike = 0,
        capacity: int | None = None,
        q_positions: ArrayLike | None = None,
        kv_positions: ArrayLike | None = None,
        batch: Shape | None = None,
        heads: int | None = None,
    ) -> Layout:
        """The blocks in which a query sees a key, with the options and batch axes of `to_dense`.

        Traced data needs `capacity`.

        Example:
            >>> jbs.masks.causal().to_layout((64, 64), 16)
            Layout(shape=(64, 64), block=(16, 16), nnz=10)
        """
        with checks.keeping_concrete(self.sources(), q_offset, q_positions, kv_positions):
            rule = lower(self, shape, q_offset, q_positions, kv_positions, batch, heads)
            return coarsen.to_layout(rule, checks.block_shape(block), capacity)


@jax.jit
@batched(2, gives=2)
def _dense(rule: Rule) -> jax.Array:
    corner = jnp.zeros(1, jnp.int32)
    dense = jnp.broadcast_to(rule.visible(corner, corner, rule.shape)[..., 0, :, :], rule.batch_shape + rule.shape)
    for flags in rule.overflow:
        dense &= jnp.broadcast_to(flags[..., None, None] == 0, dense.shape)
    return dense


def lower(
    mask: Mask | None,
    shape: Any,
    q_offset: ArrayLike = 0,
    q_positions: Any = None,
    kv_positions: Any = None,
    batch: Shape | None = None,
    heads: int | None = None,
) -> Rule:
    """Lowers a mask to its `Rule`. None gives the rule under which every query sees every key."""
    if mask is not None and batch is None and mask.uses("b"):
        raise ValueError("the mask's function uses b, so pass the batch shape as batch=, which may be ()")
    if mask is not None and heads is None and mask.uses("h"):
        raise ValueError("the mask's function uses h, so pass the number of heads as heads=")
    batch, heads = () if batch is None else batch, 1 if heads is None else heads
    return lowered(mask, coordinates(shape, q_offset, q_positions, kv_positions, batch, heads))


def lowered(mask: Mask | None, at: Coordinates) -> Rule:
    """As `lower`, for checked coordinates. It also hides the unused slots."""
    rule = Rule(at.shape) if mask is None else mask.rule(at)
    if checks.is_traced(at.offset):
        rule &= Rule(at.shape, lost=((abs(at.offsets) > MAX_POSITION).astype(jnp.int32),))
    if not at.has_positions or at.sequences is not None:
        return rule
    given = [x for x in (at.q_positions, at.kv_positions) if x is not None]
    start = jnp.zeros((at.shape[0], 1), jnp.int32)
    stop = start + FARTHEST if at.q_positions is None else jnp.where(at.q_positions < 0, 0, FARTHEST).astype(jnp.int32)
    lost = tuple(
        (x == MAX_POSITION).any((-2, -1), keepdims=True).astype(jnp.int32) for x in given if checks.is_traced(x)
    )
    return rule & Rule(at.shape, (Term(interval=Interval(start, stop, at.kv_positions)),), lost)


def coordinates(
    shape: Any, q_offset: Any, q_positions: Any, kv_positions: Any, batch: Shape, heads: int
) -> Coordinates:
    """Checks what places the tokens. A traced position that is too large becomes `MAX_POSITION`."""
    shape = checks.matrix_shape(shape)
    for name, size in zip(("queries", "keys"), shape, strict=True):
        checks.count(f"the number of {name}", size, MAX_POSITION)
    offset = checked_offset(q_offset)
    if q_positions is not None and (checks.is_traced(offset) or np.any(np.asarray(offset))):
        raise ValueError("q_offset and q_positions both place the queries: add the offset to the positions")

    def checked(name: str, value: Any, axis: int) -> jax.Array | None:
        if value is None:
            return None
        positions = integers(name, value, 1)
        if not checks.is_traced(positions) and np.asarray(positions).max(initial=0) >= MAX_POSITION:
            raise ValueError(f"{name} must be below {MAX_POSITION:,}, but holds {np.asarray(positions).max()}")
        with staging.beside(positions):
            return along(name, saturated(positions, MAX_POSITION), shape, axis)

    sides = checked("q_positions", q_positions, 0), checked("kv_positions", kv_positions, 1)
    batch = tuple(checks.count("batch", size) for size in (batch if isinstance(batch, tuple | list) else (batch,)))
    at = Coordinates(shape, offset, *sides, batch, checks.count("heads", heads))
    checks.broadcast_batches(batch=batch, **at.batches)
    return at


def along(name: str, data: jax.Array, shape: Pair, axis: int) -> jax.Array:
    """`[..., T]` data as a column, or for axis 1, `[..., S]` data as a row."""
    if data.shape[-1:] != (shape[axis],):
        raise ValueError(
            f"{name} must be [..., {shape[axis]}], an entry for each {('query', 'key')[axis]}, got shape {data.shape}"
        )
    return shared_by_heads(jnp.expand_dims(data, -1 - axis))


def checked_offset(q_offset: Any) -> Offset:
    if isinstance(q_offset, int) and q_offset == 0:
        return 0
    offset = integers("q_offset", q_offset)
    if not checks.is_traced(offset) and (np.abs(np.asarray(offset, np.int64)) > MAX_POSITION).any():
        raise ValueError(f"q_offset must be within {MAX_POSITION:,} of 0, got {q_offset}")
    with staging.beside(offset):
        return saturated(offset, MAX_POSITION + 1)  # `lowered` flags one that is past the limit.


def integers(name: str, value: Any, min_ndim: int = 0) -> jax.Array:
    """An integer array. Concrete values stay concrete, and must fit int32."""
    array = as_array(name, value, min_ndim)
    checks.integral(name, array.dtype)
    check_fits(name, array, np.dtype(np.int32))
    with staging.beside(array):
        return jnp.asarray(array)


def check_fits(name: str, array: Any, dtype: np.dtype) -> None:
    """Refuses concrete integers that would wrap around in `dtype`."""
    if not checks.is_traced(array) and not np.can_cast(array.dtype, dtype):
        host = np.asarray(array)
        if (wrong := host[host != host.astype(dtype)]).size:
            raise ValueError(f"{name} must fit {dtype}, but holds {wrong[0]}")


def as_array(name: str, value: Any, min_ndim: int = 0) -> Any:
    """`checks.as_array`, with at least `min_ndim` axes."""
    array = checks.as_array(name, value)
    if array.ndim < min_ndim:
        raise ValueError(f"{name} must have at least {min_ndim} axis, got shape {array.shape}")
    return array


def saturated(values: Any, limit: int) -> jax.Array:
    """Integers of any dtype as int32, clipped to `limit` on either side of 0."""
    values = jnp.asarray(values)
    info = jnp.iinfo(values.dtype)
    return jnp.clip(values, max(-limit, info.min), min(limit, info.max)).astype(jnp.int32)


def shared_by_heads(data: jax.Array) -> jax.Array:
    """Gives `[..., rows, columns]` data a head axis of 1, if it has batch axes."""
    return data[..., None, :, :] if data.ndim > 2 else data


def as_mask(name: str, value: Any) -> Mask:
    """A mask from a mask, a layout or a boolean array."""
    if isinstance(value, Mask):
        return value
    if isinstance(value, Layout):
        return Blocks(value)
    if not isinstance(value, jax.Array | np.ndarray | np.bool_ | bool):
        raise TypeError(
            f"{name} must be a mask from jbs.masks, a Layout or a boolean array, got {type(value).__name__}"
            + "; masks.from_mod makes a mask of a function" * callable(value)
            + "; pass its .layout" * hasattr(value, "layout")
        )
    if jnp.result_type(value) != np.bool_:
        raise TypeError(
            f"{name} must be boolean, with True where a query attends, got {jnp.result_type(value)}; "
            "pass a comparison such as mask != 0, or numbers to add to the scores as bias="
        )
    return Entries(value)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Combined(Mask):
    """An AND, an OR or a complement of masks. A chain of one operator is kept flat, to limit recursion."""

    parts: tuple[Mask, ...]
    symbol: str = dataclasses.field(metadata={"static": True})
    depth: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, symbol: str, *sides: Mask) -> Mask:
        if symbol == "~" and isinstance(sides[0], Combined) and sides[0].symbol == "~":
            return sides[0].parts[0]
        parts: tuple[Mask, ...] = ()
        depth = 1
        for side in sides:
            if isinstance(side, Combined):
                depth = max(depth, side.depth + (side.symbol != symbol))
            parts += side.parts if isinstance(side, Combined) and side.symbol == symbol else (side,)
        check_terms(depth // 2)  # Every other level is an OR or a complement, and adds a term.
        return cls(parts, symbol, depth)

    def rule(self, at: Coordinates) -> Rule:
        join = operator.and_ if self.symbol == "&" else operator.or_
        rule = functools.reduce(join, (part.rule(at) for part in self.parts))
        return ~rule if self.symbol == "~" else rule

    @property
    def is_by_position(self) -> bool:
        return all(part.is_by_position for part in self.parts)

    @property
    def extent(self) -> Pair:
        if self.symbol == "~":
            return super().extent
        before, after = map(min if self.symbol == "&" else max, zip(*(x.extent for x in self.parts), strict=True))
        return before, after

    def uses(self, argument: str) -> bool:
        return any(part.uses(argument) for part in self.parts)

    def sources(self) -> Any:
        return [part.sources() for part in self.parts]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Blocks(Mask):
    layout: Layout

    def rule(self, at: Coordinates) -> Rule:
        shape = at.shape
        if checked_layout("the mask's layout", self.layout).shape != shape:
            raise ValueError(
                f"the mask's layout must have the shape (queries, keys), {shape}, but was built for {self.layout.shape}"
            )
        return Rule(shape, (Term(layouts=(self.layout,)),))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Entries(Mask):
    array: Any

    def rule(self, at: Coordinates) -> Rule:
        array, shape = jnp.atleast_2d(self.array), at.shape
        if not checks.broadcasts_to(array.shape[-2:], shape):
            raise ValueError(
                f"a boolean mask must broadcast to [..., heads, queries, keys], ending in {shape}, "
                f"got shape {jnp.shape(self.array)}"
            )
        if array.shape[-2] == 1 or array.size == 0:
            term = Term(column_flags=jnp.broadcast_to(array.any(-2, keepdims=True), (*array.shape[:-2], 1, shape[1])))
        else:
            term = Term(row_flags=array) if array.shape[-1] == 1 else Term(bitmaps=(bitmaps.from_array(array),))
        return Rule(shape, (term,))
