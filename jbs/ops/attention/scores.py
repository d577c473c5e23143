"""Builds attention's score function from its options and `score_mod`, and the function that says what dropout keeps."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base import checks
from jbs.expressions.binding import Binder, Coordinates
from jbs.expressions.builder import is_ordinary
from jbs.expressions.program import Function
from jbs.expressions.tracing import call_checked, trace
from jbs.ops.common.random_bits import murmur_mix


class Distances(NamedTuple):
    """One relative embedding. It adds column `clip(q position - key position, low, high) - low` of its scores."""

    scores: jax.Array  # float32 [..., T, high - low + 1]: each query times the table
    positions: Sequence[jax.Array]  # int32 [..., T, 1] and [..., 1, S]
    valid: Sequence[jax.Array]  # the same in booleans, for the sides that have them
    low: int
    high: int


class ScoreTerms(NamedTuple):
    """The checked options, in the order in which they apply. Arrays broadcast to `[..., heads, T, S]`."""

    scale: float | jax.Array
    softcap: float | jax.Array | None
    bias: Any  # an array, a sparse `Operand` or None
    slopes: jax.Array | None
    relative: Sequence[Distances]
    score_mod: Function | None


def traced_score_mod(score_mod: Callable[..., Any]) -> Function:
    def checked(score: jax.Array, b: jax.Array, h: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        result = call_checked("score_mod", score_mod, score=score, b=b, h=h, i=i, j=j)
        if not checks.is_real(result.dtype):
            raise TypeError(
                f"score_mod must return a real score, got {result.dtype}; a condition belongs in masks.from_mod"
            )
        return result.astype(jnp.float32)

    return trace("score_mod", checked, [np.float32, *[np.int32] * 4], is_differentiated=True)


def score_function(terms: ScoreTerms, at: Coordinates) -> tuple[float, Function | None]:
    """A positive constant and a function of `q . k`, whose product is the score. None stands for `q . k` itself."""
    is_plain = not terms.relative and all(x is None for x in (terms.softcap, terms.bias, terms.slopes, terms.score_mod))
    if is_plain and isinstance(terms.scale, float) and terms.scale > 0 and is_ordinary(terms.scale):
        return float(np.float32(terms.scale)), None  # Building a program would slow every eager call.
    binder = Binder(at)
    apply = binder.apply

    def value(x: Any) -> int:
        return binder.constant(x, "float32") if isinstance(x, float) else binder.load(x)

    score = apply("mul", binder.product, value(terms.scale))
    if terms.softcap is not None:
        score = apply("mul", apply("tanh", apply("div", score, value(terms.softcap))), value(terms.softcap))
    if terms.bias is not None:
        score = apply("add", score, value(terms.bias))
    if terms.slopes is not None:
        distance = apply("abs", binder.convert(apply("sub", binder.i, binder.j), "float32"))
        score = apply("sub", score, apply("mul", value(terms.slopes), distance))
    for embedding in terms.relative:
        score = apply("add", score, _relative_score(binder, embedding))
    if terms.score_mod is not None:
        score = binder.call(terms.score_mod, score)
    factor, rest = binder.factors(score)
    if factor < 0:
        factor, rest = -factor, apply("neg", rest)
    return factor, None if rest == binder.product else binder.bind(rest)


def _relative_score(binder: Binder, embedding: Distances) -> int:
    (*batch, queries, width), low, high = embedding.scores.shape, embedding.low, embedding.high

    def place(row: jax.Array, q_position: jax.Array, kv_position: jax.Array) -> jax.Array:
        distance, is_later = q_position - kv_position, q_position > kv_position
        distance = jnp.where(
            (distance > 0) == is_later, distance, jnp.where(is_later, np.int32(high), np.int32(low))
        )  # It may wrap.
        return row * width + (jnp.clip(distance, low, high) - low)

    size = checks.count("the number of queries times the rows of Relative.table", queries * width)
    (index,) = binder.inline(
        trace("relative", place, [np.int32] * 3), [binder.row, *map(binder.load, embedding.positions)]
    )
    score = binder.read("gather", embedding.scores.reshape((*batch, 1, size)), index)
    for valid in embedding.valid:
        score = binder.apply("select_n", binder.load(valid), binder.like(0, score), score)
    return score


def dropout_function(seeds: jax.Array, rate: float, at: Coordinates) -> Function:
    """Whether a weight is kept, given uint32 `[..., 1, 2]` seeds.

    Each row and each column hashes to an odd number, and a weight's random bits are the product of the two. That is
    multiply-shift hashing: the weights of a row, or of a column, are independent, and a score costs one multiplication.
    """
    binder = Binder(at)
    with jax.numpy_rank_promotion("allow"):
        rows, columns = (
            binder.load(
                murmur_mix(seeds[..., side, None] ^ jnp.expand_dims(jnp.arange(length, dtype=jnp.uint32), 1 - side)) | 1
            )
            for side, length in enumerate(at.shape)
        )
    threshold = binder.constant(min(round(rate * 2**32), 2**32 - 1), "uint32")
    return binder.bind(binder.apply("ge", binder.apply("mul", rows, columns), threshold))
