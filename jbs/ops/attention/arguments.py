"""Checks the arguments of attention, and turns each into a field of a `Problem`."""

import dataclasses
import functools
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import Precision

from jbs import masks
from jbs.base import checks, sharding
from jbs.base.checks import Shape
from jbs.core.operand import Operand
from jbs.expressions.binding import MAX_POSITION, Coordinates
from jbs.expressions.program import Function
from jbs.masks.mask import along, as_mask, coordinates, integers, lowered, saturated
from jbs.masks.predicate import Predicate
from jbs.masks.rule import Rule
from jbs.ops.attention.problem import Problem, fold_heads
from jbs.ops.attention.relative import Relative
from jbs.ops.attention.scores import Distances, ScoreTerms, score_function, traced_score_mod
from jbs.sparse import padding
from jbs.sparse.array import BlockSparse, checked
from jbs.sparse.layout import Layout

MAX_HEAD_DIM, MAX_HEAD_DIM_V = 576, 512


class Arguments:
    """Checks `q`, `k` and `v`. Each method then checks another argument against them, and returns its field.

    Attributes:
        batch: The leading axes of the result. It grows as each checked argument is broadcast into it.
    """

    _names = "q, k and v"  # in errors

    def __init__(self, q: Any, k: Any, v: Any, precision: Precision) -> None:
        self.precision, shapes = precision, self._check_tokens(q=q, k=k, v=v)
        self._check_heads(self.v.shape[-1], shapes)

    def _check_tokens(self, **given: Any) -> str:
        """Checks `q`, `k` and any `v`, for which `k` otherwise stands in. Returns their shapes, for errors."""
        arrays = {name: checks.dense_array(name, x) for name, x in given.items()}
        self._names = checks.in_words(arrays)
        shapes = checks.in_words(f"{name} {x.shape}" for name, x in arrays.items())
        if any(x.ndim < 3 for x in arrays.values()):
            raise ValueError(f"{self._names} must each be [..., tokens, heads, head size], got {shapes}")
        self.q, self.k, *values = checks.floats_of_one_dtype(**arrays)
        self.v = values[0] if values else self.k
        if self.k.shape[-3:-1] != self.v.shape[-3:-1]:
            raise ValueError(f"k and v must have the same numbers of tokens and heads, got {shapes}")
        self.shape = self.q.shape[-3], self.k.shape[-3]
        self.batch = self._token_batch = checks.broadcast_batches(**{name: x.shape[:-3] for name, x in arrays.items()})
        return shapes

    def _check_heads(self, head_dim_v: int, shapes: str) -> None:
        (self.query_heads, head_dim), key_heads = self.q.shape[-2:], self.k.shape[-2]
        if head_dim != self.k.shape[-1]:
            raise ValueError(f"q and k must have the same head size, got {shapes}")
        for names, size, most in (("q and k", head_dim, MAX_HEAD_DIM), ("v", head_dim_v, MAX_HEAD_DIM_V)):
            if not 1 <= size <= most:
                raise ValueError(f"the head size of {names} must be from 1 to {most}, got {shapes}")
        if key_heads == 0 or self.query_heads % key_heads:
            raise ValueError(
                f"the {key_heads} heads of k must divide the {self.query_heads} heads of q; "
                f"the axes are [..., tokens, heads, head size], got {shapes}"
            )
        self.heads = key_heads, self.query_heads // key_heads
        self._check_sharding()

    def _check_sharding(self) -> None:
        for name, x in zip("qkv", (self.q, self.k, self.v), strict=True):
            *batch, _, heads, _ = sharding.spec_of(x)
            sharding.require(name, x, (*batch, (), heads, ()))
        axes, (key_heads, group) = sharding.spec_of(self.q)[-2], self.heads
        counts = [sharding.count(jax.typeof(self.q).sharding.mesh, axes[:end]) for end in range(len(axes) + 1)]
        if key_heads % counts[-1] and key_heads not in counts:
            raise ValueError(
                f"the heads of q are sharded over {counts[-1]} devices, which do not divide the {key_heads} heads of "
                f"k; repeat the heads of k and v up to {group} times, or gather q with jax.reshard"
            )

    def _split(self, name: str, batch: Shape, *, may_group: bool = False) -> Shape:
        """Checks a batch shape whose last axis is the heads, and splits that axis into the GQA axes `(K, G)`."""
        *leading, heads = batch or (1,)
        splits = {self.heads[0]: (self.heads[0], 1)} if may_group else {}
        splits |= {1: (1, 1), self.query_heads: self.heads}
        if heads not in splits:
            raise ValueError(
                f"the head axis of {name} must have size {' or '.join(map(str, sorted(splits)))}, got {heads} "
                f"in batch shape {batch}; for data that the heads share, insert an axis of 1"
            )
        self.batch = checks.broadcast_batches(**{self._names: self.batch, name: tuple(leading)})
        return (*leading, *splits[heads])

    def _with_heads(self, name: str, x: Any, trailing: int = 2) -> Any:
        """Splits the head axis of an array or layout. Only a layout may have one matrix for each key head."""
        if isinstance(x, Layout):
            return x.reshape_batch(self._split(name, x.batch_shape, may_group=True)) if x.batch_shape else x
        return x.reshape(self._split(name, x.shape[:-trailing]) + x.shape[-trailing:])

    def _broadcast(self, name: str, x: jax.Array) -> jax.Array:
        """Checks `[..., heads, rows, columns]` data, and returns it as it is."""
        self._split(name, x.shape[:-2])
        return x

    def function(self, function: Function | None) -> Function | None:
        """Splits the head axis of each dense array of a bound function."""
        if function is None:
            return None
        arrays = (x if isinstance(x, Operand) else self._with_heads("a function's data", x) for x in function.arrays)
        return Function(function.program, tuple(arrays))

    def coordinates(self, q_offset: Any, q_positions: Any, kv_positions: Any) -> Coordinates:
        at = coordinates(self.shape, q_offset, q_positions, kv_positions, (), self.query_heads)
        for name, batch in at.batches.items():
            self._adds_no_axis(name, batch)
        self.batch = checks.broadcast_batches(**{self._names: self.batch}, **at.batches)
        return at

    def placed(self, at: Coordinates) -> Coordinates:
        """`at` for the batch shape that is known so far."""
        return dataclasses.replace(at, batch=self.batch)

    def rule(self, mask: Any, is_causal: bool, at: Coordinates) -> Rule:
        mask = None if mask is None else as_mask("mask", mask)
        if is_causal:
            mask = masks.causal() if mask is None else masks.causal() & mask

        def split(part: Any) -> Any:
            if isinstance(part, int):
                return part
            if isinstance(part, Predicate):
                return jax.tree.map(lambda x: self._with_heads("the mask", x), part)
            self._adds_no_axis("the mask", (part.batch_shape if isinstance(part, Layout) else part.shape[:-2])[:-1])
            return self._with_heads("the mask", part)

        at = self.placed(at)
        rule = jax.tree.map(split, lowered(mask, at), is_leaf=lambda part: isinstance(part, Layout | Predicate))
        # If one part of the mask has widened the batch, `b` must count the new entries in the others.
        is_stale = at.batch != self.batch and any(term.predicates for term in rule.nested_terms)
        return self.rule(mask, False, at) if is_stale else rule

    def _adds_no_axis(self, name: str, batch: Shape) -> None:
        checks.adds_no_axis(name, batch, self._names, self._token_batch)

    def scale(self, scale: Any) -> Any:
        return self.q.shape[-1] ** -0.5 if scale is None else _as_term(checks.scalar("scale", scale))

    def softcap(self, softcap: Any) -> Any:
        return _as_term(checks.softcap(softcap))

    def per_head(self, name: str, values: Any) -> jax.Array | None:
        if values is None:
            return None
        array = _floats(name, checks.as_array(name, values))
        if array.ndim and array.shape[-1] != self.query_heads:
            raise ValueError(
                f"{name} must be [..., {self.query_heads}], with the heads of q last, got shape {array.shape}"
            )
        return self._broadcast(name, array.astype(jnp.float32)[..., None, None])

    def sinks(self, sinks: Any) -> jax.Array | None:
        return None if sinks is None else self._with_heads("sinks", self.per_head("sinks", sinks))

    def bias(self, bias: Any) -> jax.Array | Operand | None:
        if bias is None:
            return None
        if isinstance(bias, BlockSparse):
            blocks, layout = checked("bias", bias)
            if layout.shape != self.shape:
                raise ValueError(f"a BlockSparse bias must end in (queries, keys), {self.shape}, got {bias.shape}")
            return Operand(self._with_heads("bias", _floats("bias", blocks), 3), self._with_heads("bias", layout))
        array = jnp.atleast_2d(_floats("bias", checks.dense_array("bias", bias)))
        if not checks.broadcasts_to(array.shape[-2:], self.shape):
            raise ValueError(
                f"bias must broadcast to [..., heads, queries, keys], ending in {self.shape}, got {jnp.shape(bias)}"
            )
        return self._broadcast("bias", array)

    def relative(self, relative: Any) -> list[Distances]:
        relatives = [] if relative is None else list(relative) if isinstance(relative, Sequence) else [relative]
        return [self._distances(embedding) for embedding in relatives]

    def _table(self, relative: Relative) -> jax.Array:
        table = _floats("Relative.table", checks.dense_array("Relative.table", relative.table))
        expected = (self.query_heads, relative.high - relative.low + 1, self.q.shape[-1])
        if table.shape != expected:
            raise ValueError(
                f"Relative.table must be [heads, high - low + 1, head size], {expected}, got {table.shape}"
            )
        return table.astype(jnp.float32)

    def _distances(self, relative: Any) -> Distances:
        if not isinstance(relative, Relative):
            raise TypeError(f"relative must be a jbs.Relative or a sequence of them, got {type(relative).__name__}")
        low, high = relative.low, relative.high
        if not all(isinstance(end, numbers.Integral) for end in (low, high)):
            raise TypeError(f"Relative.low and high must be Python ints, got {low!r} and {high!r}")
        if not -MAX_POSITION <= low <= high <= MAX_POSITION:
            raise ValueError(f"Relative needs low <= high, within {MAX_POSITION:,} of 0, got {low} and {high}")

        positions, valid, is_clipped = [], [], []
        for axis, side in enumerate(("q", "kv")):
            name = f"Relative.{side}_positions"
            given = integers(name, getattr(relative, f"{side}_positions"))
            positions.append(self.per_token(name, _as_int32(given), axis))
            if not jnp.can_cast(given.dtype, jnp.int32):  # Traced positions have not been checked to fit.
                is_clipped.append((given != _as_int32(given).astype(given.dtype)).any().astype(jnp.int32))
            name, flags = f"Relative.{side}_valid", getattr(relative, f"{side}_valid")
            if flags is not None:
                if (flags := checks.as_array(name, flags)).dtype != bool:
                    raise TypeError(f"{name} must be boolean, got {flags.dtype}")
                valid.append(self.per_token(name, flags, axis))
        # NaN in an unused query must not reach the table's gradient. In a used query it still shows through `q . k`.
        q = jnp.where(jnp.isfinite(self.q), self.q, 0).astype(jnp.float32)
        scores = jnp.einsum("...tnh,nrh->...ntr", q, self._table(relative), precision=self.precision)
        return Distances(functools.reduce(padding.poison, is_clipped, scores), positions, valid, int(low), int(high))

    def per_token(self, name: str, x: jax.Array, axis: int) -> jax.Array:
        """Checks `[..., T]` data and returns it as a column, or for axis 1, `[..., S]` data as a row."""
        self._adds_no_axis(name, x.shape[:-1])
        return self._broadcast(name, along(name, x, self.shape, axis))

    def score_mod(self, score_mod: Any) -> Function | None:
        """With no scores, the arrays that it indexes may be empty too, so it is then left out."""
        return None if score_mod is None or 0 in (*self.batch, *self.shape) else traced_score_mod(score_mod)

    def seeds(self, rate: Any, key: Any, is_shared: bool) -> jax.Array | None:
        if checks.is_traced(rate):
            raise TypeError("dropout_rate must be a Python float, not a traced value")
        if not 0 <= checks.scalar("dropout_rate", rate) < 1:
            raise ValueError(f"dropout_rate must be at least 0 and below 1, got {rate}")
        if not rate:
            return None
        if key is None:
            raise ValueError(f"dropout_rate={rate} needs a dropout_key, such as jax.random.key(0)")
        batch = () if is_shared else (*self.batch, self.query_heads)
        try:
            return jax.random.bits(key, (*batch, 1, 2), jnp.uint32)
        except (TypeError, ValueError) as error:
            raise TypeError(f"dropout_key must be one PRNG key, such as jax.random.key(0): {error}") from error

    def problem(self, rule: Rule, terms: ScoreTerms, at: Coordinates) -> Problem:
        """The problem without dropout and sinks. `at` must have been `placed`."""
        factor, score = score_function(terms, at)
        return Problem(
            q=fold_heads(self.q),
            k=fold_heads(self.k),
            v=fold_heads(self.v),
            rule=rule,
            score=self.function(score),
            scale=factor,
            heads=self.heads,
            precision=self.precision,
        )

    def results(self, out: jax.Array, lse: jax.Array, head_dim_v: int, return_lse: bool) -> Any:
        """A `Problem`'s output, and its log-sum-exp if that is asked for, in the caller's shapes."""
        out = out.reshape((*self.batch, self.shape[0], self.query_heads, head_dim_v))
        return (out, self.by_token(lse)) if return_lse else out

    def by_token(self, x: jax.Array) -> jax.Array:
        """A `Problem`'s `[..., K, G, 1, T]` statistic as `[..., T, N]`."""
        return x.reshape((*self.batch, self.query_heads, self.shape[0])).mT


def checked_value_size(name: str, is_given: bool, shape: Shape, value_size: Any) -> int:
    """The values' head size. `shape` is that of the values, called `name`, or of the keys if those are not given."""
    if not is_given and value_size is None:
        raise ValueError(f"with {name}=None, value_size must say how many of the keys' channels are the values")
    size = shape[-1] if value_size is None else checks.count("value_size", value_size, shape[-1])
    if is_given and size != shape[-1]:
        raise ValueError(f"value_size is for {name}=None, but is {value_size} beside {name} {shape}")
    return size


def _as_term(scalar: Any) -> Any:
    """A traced scalar as the `[1, 1]` array that `ScoreTerms` takes."""
    return scalar.reshape(1, 1) if checks.is_traced(scalar) else scalar


def _as_int32(positions: jax.Array) -> jax.Array:
    return positions if positions.dtype == jnp.int32 else saturated(positions, 2**31 - 1)


def _floats(name: str, array: Any) -> jax.Array:
    """Returns `array` in a dtype that the kernels read. Any other real dtype becomes float32."""
    if not checks.is_real(array.dtype):
        raise TypeError(f"{name} must be real numbers, got {array.dtype}; a boolean array belongs in mask=")
    return jnp.asarray(array, array.dtype if array.dtype in checks.FLOATS else jnp.float32)
