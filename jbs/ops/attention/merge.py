"""Merges the results of attention over disjoint sets of keys."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jbs.base import checks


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
    outs, row_maxes = _stacked("outputs", outputs), _stacked("lses", lses)
    if outs.ndim < 4 or outs.shape[:-1] != row_maxes.shape:
        raise ValueError(
            f"each output must be [..., T, N, Hv] and have an lse of [..., T, N], "
            f"got {len(outs)} outputs of {outs.shape[1:]} and {len(row_maxes)} lses of {row_maxes.shape[1:]}"
        )
    lse = row_maxes.astype(jnp.float32)[..., None]
    row_max = jax.lax.stop_gradient(lse).max(0, keepdims=True)
    weights = jnp.exp(lse - jnp.where(row_max == -jnp.inf, 0, row_max))
    row_sum = weights.sum(0, keepdims=True)
    row_sum = jnp.where(row_sum == 0, 1, row_sum)
    out = (jnp.where(lse == -jnp.inf, 0, outs.astype(jnp.float32)) * (weights / row_sum)).sum(0)
    return out.astype(outs.dtype), (row_max + jnp.log(row_sum))[0, ..., 0]


def _stacked(name: str, parts: Sequence[ArrayLike]) -> jax.Array:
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
    return jnp.stack(arrays)
