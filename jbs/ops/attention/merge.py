"""Merges the results of attention over disjoint sets of keys."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jbs.base import checks


class Partial(NamedTuple):
    """Attention over some of the keys. Its log-sum-exp is `row_max + log(row_sum)`."""

    out: Any  # [..., T, N, Hv]
    row_max: Any  # float32 [..., T, N, 1], and -inf for a query that saw no key
    row_sum: Any = 1.0


def exp_below(values: jax.Array, row_max: jax.Array) -> jax.Array:
    """`exp(values - row_max)`, and 0 where both are -inf."""
    return jnp.exp(values - jnp.where(row_max == -jnp.inf, 0, row_max))


def merged(*parts: Partial) -> Partial:
    """Attention over the keys of all the parts, in float32."""
    row_max = jax.lax.stop_gradient(functools.reduce(jnp.maximum, (x.row_max for x in parts)))
    weights = [x.row_sum * exp_below(x.row_max, row_max) for x in parts]
    row_sum = functools.reduce(jnp.add, weights)
    row_sum = jnp.where(row_sum == 0, 1, row_sum)
    terms = (
        jnp.where(x.row_max == -jnp.inf, 0, x.out.astype(jnp.float32)) * (weight / row_sum)
        for x, weight in zip(parts, weights, strict=True)
    )
    return Partial(functools.reduce(jnp.add, terms), row_max, row_sum)


def log_sum_exp(row_max: jax.Array, row_sum: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The log-sum-exp and its rounding error, the residue."""
    lse = jax.lax.optimization_barrier(row_max + jnp.log(row_sum))
    return lse, jnp.where(jnp.isfinite(lse), (row_max - lse) + jnp.log(row_sum), 0)


def merge_attention(outputs: Sequence[ArrayLike], lses: Sequence[ArrayLike]) -> tuple[jax.Array, jax.Array]:
    """Combines the results of attention over disjoint sets of keys into the result over all of them.

    A part in which a query saw no key has no effect on that query, whatever its output holds. Both arguments have
    gradients.

    Args:
        outputs: The `[..., T, N, Hv]` output of each part, in a list or along a first axis.
        lses: The `[..., T, N]` log-sum-exp of each part, from `return_lse=True`.

    Returns:
        The output, in the dtype of `outputs`, and the float32 log-sum-exp. A query that saw no key gives 0 and -inf.

    Example:
        >>> q, v = jnp.zeros((1, 1, 8)), jnp.arange(4.0).reshape(4, 1, 1)
        >>> parts = [jbs.attention(q, q.repeat(2, 0), half, return_lse=True) for half in (v[:2], v[2:])]
        >>> jbs.merge_attention(*zip(*parts))[0].ravel()
        Array([1.5], dtype=float32)
    """
    outs, maxes = _checked("outputs", outputs), _checked("lses", lses)
    if outs[0].ndim < 3 or len(outs) != len(maxes) or outs[0].shape[:-1] != maxes[0].shape:
        raise ValueError(
            f"each output must be [..., T, N, Hv] and have an lse of [..., T, N], "
            f"got {len(outs)} outputs of {outs[0].shape} and {len(maxes)} lses of {maxes[0].shape}"
        )
    out, row_max, row_sum = merged(*map(Partial, outs, (x.astype(jnp.float32)[..., None] for x in maxes)))
    return out.astype(outs[0].dtype), (row_max + jnp.log(row_sum))[..., 0]


def _checked(name: str, parts: Sequence[ArrayLike]) -> list[jax.Array]:
    if not isinstance(parts, Sequence) and not getattr(parts, "ndim", 0):
        raise TypeError(
            f"{name} must be a list of arrays, or an array with an axis for the parts, got {type(parts).__name__}"
        )
    arrays = [checks.dense_array(name, part) for part in parts]
    for x in arrays:
        checks.floating(name, x.dtype)
    if len(kinds := sorted({f"{x.dtype}{list(x.shape)}" for x in arrays})) != 1:
        raise ValueError(
            f"{name} must be one or more arrays of one shape and dtype, got {' and '.join(kinds) or 'none'}"
        )
    return arrays
