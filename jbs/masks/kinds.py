"""The kinds of attention mask (causal, sliding window, segments and others), each with its public constructor."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jbs.base import checks
from jbs.base.checks import Pair
from jbs.masks import bitmaps
from jbs.masks.mask import Blocks, Mask, Offset, as_array, check_fits, integers, saturated, shared_by_heads
from jbs.masks.rule import MAX_POSITION, Bound, Rule, Term
from jbs.sparse.array import checked_layout
from jbs.sparse.layout import Layout

_FARTHEST = 2 * MAX_POSITION  # No key is farther from a query.


def _bound(values: Any) -> jax.Array:
    return shared_by_heads(saturated(values, _FARTHEST)[..., None, None])


def _along(name: str, data: jax.Array, shape: Pair, axis: int) -> jax.Array:
    """`[..., T]` data as a column, or for axis 1, `[..., S]` data as a row."""
    if data.shape[-1:] != (shape[axis],):
        raise ValueError(
            f"{name} must be [..., {shape[axis]}], an entry for each {('query', 'key')[axis]}, got shape {data.shape}"
        )
    return shared_by_heads(jnp.expand_dims(data, -1 - axis))


def _diagonal(distance: Any, offset: Offset, shape: Pair) -> Bound:
    """The `column - row` of the keys with `j - i == distance`, clipped to just outside the matrix."""
    if isinstance(distance, int) and isinstance(offset, int):
        return min(max(distance + offset, -shape[0]), shape[1])
    checks.broadcast_batches(window=jnp.shape(distance), q_offset=jnp.shape(offset))
    with jax.numpy_rank_promotion("allow"):
        return _bound(jnp.clip(distance + offset, -shape[0], shape[1]))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Causal(Mask):
    def rule(self, shape: Pair, offset: Offset) -> Rule:
        return Rule(shape, (Term(high=_diagonal(0, offset, shape)),))


def causal() -> Mask:
    """`j <= i`. With `q_offset=0` it is aligned at the top left, as in `jax.nn.dot_product_attention`."""
    return Causal()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Window(Mask):
    """A sliding window. Each of (left, right) is either in `fixed` or in `arrays`, or is None in both if it is open.

    Python ints stay static, so that the plan is built at compile time.
    """

    fixed: tuple[int | None, ...] = dataclasses.field(metadata={"static": True})
    arrays: tuple[jax.Array | None, ...]

    def rule(self, shape: Pair, offset: Offset) -> Rule:
        sides = (
            fixed if array is None else saturated(array, _FARTHEST)
            for fixed, array in zip(self.fixed, self.arrays, strict=True)
        )
        low, high = (
            None if side is None else _diagonal(sign * side, offset, shape)
            for sign, side in zip((-1, 1), sides, strict=True)
        )
        return Rule(shape, (Term(low=low, high=high),))


def window(left: ArrayLike | None, right: ArrayLike | None = 0) -> Mask:
    """`i - left <= j <= i + right`. None leaves a side open. A side may be traced, or a `[...]` array.

    Example:
        >>> jbs.masks.window(1, 1).to_dense((3, 4)).sum(-1)
        Array([2, 3, 3], dtype=int32)
    """
    fixed, arrays = [], []
    for name, side in (("left", left), ("right", right)):
        if isinstance(side, tuple | list):
            raise TypeError(
                f"{name} must be one side of the window, got {side}; "
                "for a pair write window(*pair), and for a side that varies by example pass an array"
            )
        is_int = isinstance(side, int | np.integer) and not isinstance(side, bool)
        array = None if side is None or is_int else integers(name, side)
        if side is not None and not checks.is_traced(side) and (np.asarray(side) < 0).any():
            raise ValueError(f"{name} must not be negative, got {side}; None leaves that side of the window open")
        fixed.append(min(int(side), _FARTHEST) if isinstance(side, int | np.integer) else None)
        arrays.append(array)
    return Window(tuple(fixed), tuple(arrays))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Segments(Mask):
    q_ids: jax.Array
    kv_ids: jax.Array | None

    def rule(self, shape: Pair, offset: Offset) -> Rule:
        rows = _along("q_ids", self.q_ids, shape, 0)
        if self.kv_ids is None and shape[0] != shape[1]:
            raise ValueError(f"segments needs kv_ids, since there are {shape[0]} queries and {shape[1]} keys")
        columns = rows.mT if self.kv_ids is None else _along("kv_ids", self.kv_ids, shape, 1)
        lost = tuple(
            (ids > 2**31 - 1).any((-2, -1), keepdims=True).astype(jnp.int32)
            for ids in (rows, columns)
            if not np.can_cast(ids.dtype, np.int32)
        )
        return Rule(shape, (Term(ids=((saturated(rows, 2**31 - 1), saturated(columns, 2**31 - 1)),)),), lost)


def segments(q_ids: ArrayLike, kv_ids: ArrayLike | None = None) -> Mask:
    """A query sees the keys that have its id. A negative id is padding, and ids need not be sorted.

    Args:
        q_ids: `[..., T]` integers.
        kv_ids: `[..., S]`. By default, `q_ids`.

    Example:
        >>> jbs.masks.segments([7, 7, 2, -1]).to_dense((4, 4)).sum(-1)
        Array([2, 2, 1, 0], dtype=int32)
    """
    return Segments(integers("q_ids", q_ids, 1), None if kv_ids is None else integers("kv_ids", kv_ids, 1))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Lengths(Mask):
    q: jax.Array | None
    kv: jax.Array | None

    def rule(self, shape: Pair, offset: Offset) -> Rule:
        rows, columns = (None if length is None else _bound(length) for length in (self.q, self.kv))
        return Rule(shape, (Term(rows=rows, columns=columns),))


def lengths(q: ArrayLike | None = None, kv: ArrayLike | None = None) -> Mask:
    """Only the first `q` queries and the first `kv` keys take part. Each is `[...]`, or None for all.

    Example:
        >>> jbs.masks.lengths(kv=[1, 3]).to_dense((1, 4)).astype(int)[:, 0, 0]
        Array([[1, 0, 0, 0],
               [1, 1, 1, 0]], dtype=int32)
    """
    return Lengths(None if q is None else integers("q", q), None if kv is None else integers("kv", kv))


def prefix(n: ArrayLike) -> Mask:
    """`j < n`, where `n` is `[...]`. `causal() | prefix(n)` is the mask of a prefix language model."""
    return Lengths(None, integers("n", n))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Tokens(Mask):
    q: jax.Array | None
    kv: jax.Array | None

    def rule(self, shape: Pair, offset: Offset) -> Rule:
        terms = [] if self.q is None else [Term(row_flags=_along("tokens' q", self.q, shape, 0))]
        terms += [] if self.kv is None else [Term(column_flags=_along("tokens' kv", self.kv, shape, 1))]
        return Rule(shape, tuple(terms))


def tokens(q: ArrayLike | None = None, kv: ArrayLike | None = None) -> Mask:
    """Global tokens: a query flagged in `q` sees every key, and every query sees the keys flagged in `kv`.

    Args:
        q: Boolean `[..., T]`.
        kv: Boolean `[..., S]`.

    Example:
        >>> first = jnp.arange(4) == 0
        >>> (jbs.masks.window(0) | jbs.masks.tokens(first, first)).to_dense((4, 4)).sum(-1)
        Array([4, 2, 2, 2], dtype=int32)
    """
    if q is None and kv is None:
        raise ValueError("tokens needs q, kv or both")

    def flags(name: str, value: Any) -> jax.Array:
        array = as_array(name, value, 1)
        if array.dtype != bool:
            raise TypeError(f"{name} must be boolean, with True at each global token, got {array.dtype}")
        with checks.keeping_concrete(array):
            return jnp.asarray(array)

    return Tokens(None if q is None else flags("q", q), None if kv is None else flags("kv", kv))


def blocks(layout: Layout) -> Mask:
    """The stored blocks of a `(T, S)` layout, whose last batch axis is that of the heads."""
    return Blocks(checked_layout("layout", layout))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Function(Mask):
    fn: Callable[..., Any] = dataclasses.field(metadata={"static": True})
    arrays: tuple[Any, ...]
    capacity: int | None = dataclasses.field(metadata={"static": True})

    def rule(self, shape: Pair, offset: Offset) -> Rule:
        if 0 in shape:
            return Rule(shape)
        bitmap, lost = bitmaps.from_function(self.fn, self.arrays, shape, offset, self.capacity)
        flags = () if lost is None else (_bound(lost.astype(jnp.int32)),)
        return Rule(shape, (Term(bitmaps=(jax.tree.map(shared_by_heads, bitmap),)),), flags)

    def sources(self) -> Any:
        return bitmaps.sources_of(self.fn, self.arrays)


def from_fn(fn: Callable[..., Any], *arrays: Any, capacity: int | None = None) -> Mask:
    """Any mask, as a function. It is evaluated for every entry, in chunks of rows, so it takes `T x S` time.

    Args:
        fn: `fn(i, j, *arrays)` gets int32 `[rows, 1]` and `[1, columns]`, and returns booleans that broadcast
            to `[..., rows, columns]`. Any leading axes align with those of `q`.
        *arrays: The function's data. New values do not recompile.
        capacity: The most 16 x 16 tiles that are neither empty nor full, for one matrix. If the data or
            `q_offset` is traced and there is no capacity, the mask takes one bit for every entry.

    Example:
        >>> jbs.masks.from_fn(lambda i, j, n: (i - j) % n == 0, 2).to_dense((2, 4)).astype(int)
        Array([[1, 0, 1, 0],
               [0, 1, 0, 1]], dtype=int32)
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function of (i, j, *arrays), got {type(fn).__name__}")

    def on_device(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray):
            return leaf
        if jnp.issubdtype(leaf.dtype, jnp.integer):
            check_fits("the function's data", leaf, jax.dtypes.canonicalize_dtype(leaf.dtype))
        return jnp.asarray(leaf)

    with checks.keeping_concrete(arrays):
        arrays = jax.tree.map(on_device, arrays)
    return Function(fn, arrays, None if capacity is None else checks.count("capacity", capacity))
