"""The kinds of attention mask (causal, sliding window, segments and others), each with its public constructor."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jbs.base import checks, sharding, staging
from jbs.base.checks import Pair
from jbs.expressions.binding import Binder, Coordinates
from jbs.expressions.program import Function
from jbs.expressions.tracing import call_checked, trace
from jbs.masks import bitmaps, constants
from jbs.masks.intervals import FARTHEST, Interval
from jbs.masks.mask import Blocks, Mask, Offset, along, as_array, check_fits, integers, saturated, shared_by_heads
from jbs.masks.predicate import Predicate
from jbs.masks.rule import Bound, Rule, Term
from jbs.sparse.array import checked_layout
from jbs.sparse.layout import Layout


def _bound(values: Any) -> jax.Array:
    return shared_by_heads(saturated(values, FARTHEST)[..., None, None])


def _per_example(name: str, at: Coordinates, values: Any) -> jax.Array:
    """`_bound` of `[...]` values. If sequences are packed together, each row gets that of its own."""
    if at.sequences is None or not jnp.ndim(values):
        return _bound(values)
    if values.shape != (at.num_sequences,):
        raise ValueError(f"{name} must be a scalar or [{at.num_sequences}], one for each sequence, got {values.shape}")
    return saturated(sharding.gathered(values), FARTHEST)[at.sequences]


def _diagonal(distance: Any, offset: Offset, shape: Pair) -> Bound:
    """The `column - row` of the keys with `j - i == distance`, clipped to just outside the matrix."""
    if isinstance(distance, int) and isinstance(offset, int):
        return min(max(distance + offset, -shape[0]), shape[1])
    checks.broadcast_batches(window=jnp.shape(distance), q_offset=jnp.shape(offset))
    with jax.numpy_rank_promotion("allow"):
        return _bound(jnp.clip(distance + offset, -shape[0], shape[1]))


def _band(at: Coordinates, least: Any, most: Any) -> Rule:
    """`least <= j - i <= most`. Each is an int, a `[...]` array, or None for no limit."""
    if not at.has_positions:
        low, high = (None if x is None else _diagonal(x, at.offset, at.shape) for x in (least, most))
        return Rule(at.shape, (Term(low=low, high=high),))
    i, sides = at.i(), (-FARTHEST if least is None else least, FARTHEST if most is None else most)
    least, most = (_per_example("a window's side", at, side) for side in sides)
    checks.broadcast_batches(window=jnp.broadcast_shapes(least.shape, most.shape)[:-2], positions=i.shape[:-2])
    with jax.numpy_rank_promotion("allow"):
        return _between(at, i + least, i + most + 1)


def _between(at: Coordinates, start: jax.Array, stop: jax.Array) -> Rule:
    """`start <= j < stop`, for arrays that broadcast to `[..., 1, T, 1]`."""
    start, stop = (jnp.broadcast_to(x, (*x.shape[:-2], at.shape[0], 1)) for x in (start, stop))
    return Rule(at.shape, (Term(interval=Interval(start, stop, at.kv_positions)),))


class ByPosition(Mask):
    @property
    def is_by_position(self) -> bool:
        return True


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Causal(ByPosition):
    def rule(self, at: Coordinates) -> Rule:
        return _band(at, None, 0)

    @property
    def extent(self) -> Pair:
        return FARTHEST, 0


def causal() -> Mask:
    """`j <= i`. With `q_offset=0` it is aligned at the top left, as in `jax.nn.dot_product_attention`."""
    return Causal()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Window(ByPosition):
    """A sliding window. Each of (left, right) is either in `fixed` or in `arrays`, or is None in both if it is open.

    Python ints stay static, so that the plan is built at compile time.
    """

    fixed: tuple[int | None, ...] = dataclasses.field(metadata={"static": True})
    arrays: tuple[jax.Array | None, ...]

    def rule(self, at: Coordinates) -> Rule:
        left, right = (
            fixed if array is None else saturated(array, FARTHEST)
            for fixed, array in zip(self.fixed, self.arrays, strict=True)
        )
        return _band(at, None if left is None else -left, right)

    @property
    def extent(self) -> Pair:
        before, after = (FARTHEST if side is None else side for side in self.fixed)
        return before, after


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
        fixed.append(min(int(side), FARTHEST) if isinstance(side, int | np.integer) else None)
        arrays.append(array)
    return Window(tuple(fixed), tuple(arrays))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Segments(Mask):
    q_ids: jax.Array
    kv_ids: jax.Array | None

    def rule(self, at: Coordinates) -> Rule:
        shape = at.shape
        rows = along("q_ids", self.q_ids, shape, 0)
        if self.kv_ids is None and shape[0] != shape[1]:
            raise ValueError(f"segments needs kv_ids, since there are {shape[0]} queries and {shape[1]} keys")
        columns = rows.mT if self.kv_ids is None else along("kv_ids", self.kv_ids, shape, 1)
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

    def rule(self, at: Coordinates) -> Rule:
        rows, columns = (None if length is None else _bound(length) for length in (self.q, self.kv))
        return Rule(at.shape, (Term(rows=rows, columns=columns),))


def lengths(q: ArrayLike | None = None, kv: ArrayLike | None = None) -> Mask:
    """Only the first `q` queries and the first `kv` keys take part. Each is `[...]`, or None for all.

    Example:
        >>> jbs.masks.lengths(kv=[1, 3]).to_dense((1, 4)).astype(int)[:, 0, 0]
        Array([[1, 0, 0, 0],
               [1, 1, 1, 0]], dtype=int32)
    """
    return Lengths(None if q is None else integers("q", q), None if kv is None else integers("kv", kv))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Prefix(ByPosition):
    n: jax.Array

    def rule(self, at: Coordinates) -> Rule:
        if at.kv_positions is None and at.sequences is None:
            return Lengths(None, self.n).rule(at)
        return _between(at, _bound(0), _per_example("a prefix", at, self.n))


def prefix(n: ArrayLike) -> Mask:
    """`j < n`, where `n` is `[...]`. `causal() | prefix(n)` is the mask of a prefix language model."""
    return Prefix(integers("n", n))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Ranges(ByPosition):
    start: jax.Array
    stop: jax.Array

    def rule(self, at: Coordinates) -> Rule:
        def limit(name: str, x: jax.Array) -> jax.Array:
            x = x if at.sequences is None else sharding.gathered(x)
            return along(name, saturated(x, FARTHEST), at.shape, 0) if x.ndim else _bound(x)

        checks.broadcast_batches(start=self.start.shape[:-1], stop=self.stop.shape[:-1])
        return _between(at, limit("start", self.start), limit("stop", self.stop))


def ranges(start: ArrayLike, stop: ArrayLike) -> Mask:
    """Each query sees the keys with `start <= j < stop`. OR several of these masks for several ranges.

    Args:
        start: `[..., T]` integers, or one for all the queries.
        stop: The same. A query whose range is empty sees no key.

    Example:
        >>> jbs.masks.ranges([0, 0, 2], [1, 2, 3]).to_dense((3, 3)).astype(int)
        Array([[1, 0, 0],
               [1, 1, 0],
               [0, 0, 1]], dtype=int32)
    """
    return Ranges(integers("start", start), integers("stop", stop))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Tokens(Mask):
    q: jax.Array | None
    kv: jax.Array | None

    def rule(self, at: Coordinates) -> Rule:
        shape = at.shape
        terms = [] if self.q is None else [Term(row_flags=along("tokens' q", self.q, shape, 0))]
        terms += [] if self.kv is None else [Term(column_flags=along("tokens' kv", self.kv, shape, 1))]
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
class ArrayFunction(Mask):
    fn: Callable[..., Any] = dataclasses.field(metadata={"static": True})
    arrays: tuple[Any, ...]
    capacity: int | None = dataclasses.field(metadata={"static": True})

    def rule(self, at: Coordinates) -> Rule:
        if 0 in at.shape:
            return Rule(at.shape)
        with staging.beside(self.sources(), at):
            bitmap, lost = bitmaps.from_function(self.fn, self.arrays, at, self.capacity)
        flags = () if lost is None else (_bound(lost.astype(jnp.int32)),)
        return Rule(at.shape, (Term(bitmaps=(jax.tree.map(shared_by_heads, constants.shared(bitmap)),)),), flags)

    def sources(self) -> Any:
        return bitmaps.sources_of(self.fn, self.arrays)


def from_fn(fn: Callable[..., Any], *arrays: Any, capacity: int | None = None) -> Mask:
    """A mask from any function of arrays, stored as bits. Where `from_mod` can compile it, that is faster.

    The function is evaluated for every entry, in chunks of rows, so it takes `T x S` time.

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
    return ArrayFunction(fn, arrays, None if capacity is None else checks.count("capacity", capacity))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ScalarFunction(ByPosition):
    function: Function

    def rule(self, at: Coordinates) -> Rule:
        if 0 in (*at.shape, *at.batch, at.heads):
            return Rule(at.shape)
        with staging.beside(self, at):
            binder = Binder(at)
            function = binder.bind(binder.call(jax.lax.stop_gradient(self.function)))
            if at.sequences is not None:  # Looking for empty tiles would cost as much as the longest possible sequence.
                return Rule(at.shape, (Term(predicates=(Predicate.unmapped(function),)),))
            has_data = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves((self, at)))
            predicate = Predicate.of(function, at.shape, has_data=has_data)
        return Rule(at.shape, (Term(predicates=(predicate,)),))

    def uses(self, argument: str) -> bool:
        return any(node.op == "argument" and "bhij"[node.value] == argument for node in self.function.program.nodes)


def from_mod(fn: Callable[..., Any]) -> Mask:
    """Any mask, as a function of scalars, like FlexAttention's `mask_mod`.

    The function is evaluated for all `T x S` entries to find the tiles that are empty or full, and again inside the
    kernels on the other tiles.

    Args:
        fn: `fn(b, h, i, j)` gets the batch entry, the query head and the two positions as int32 scalars, and returns a
            boolean. It is written in `jax.numpy`, and may index arrays that it closes over. Those become the mask's
            data, so new values do not recompile.

    Example:
        >>> jbs.masks.from_mod(lambda b, h, i, j: (i - j) % 2 == 0).to_dense((2, 4)).astype(int)
        Array([[1, 0, 1, 0],
               [0, 1, 0, 1]], dtype=int32)
    """
    name = "the argument of from_mod"

    def checked(b: jax.Array, h: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        result = call_checked(name, fn, b=b, h=h, i=i, j=j)
        if result.dtype != bool:
            raise TypeError(f"{name} must return a boolean, got {result.dtype}")
        return result

    return ScalarFunction(trace(name, checked, [np.int32] * 4))
