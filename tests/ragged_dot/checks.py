"""The check of `jbs.ragged_dot` against the reference."""

import jax
import jax.numpy as jnp
import numpy as np

import jbs
from tests.ragged_dot.reference import dense_ragged_dot
from tests.support.reference import Input, check


def check_ragged(rng, sizes, shape, batches=((), ()), dtype="float32", meant=None, **options):
    """The sizes are traced. `shape` is `(M, K, N)`, and `meant` the sizes that bad ones stand for."""
    sizes, (m, k, n) = np.asarray(sizes, np.int32), shape
    x = Input.random(rng, (*batches[0], m, k), dtype=dtype)
    w = Input.random(rng, (*batches[1], sizes.shape[-1], k, n), dtype=dtype)
    check(
        lambda x, w: jbs.ragged_dot(x, w, jax.lax.optimization_barrier(jnp.asarray(sizes))),
        lambda x, w: dense_ragged_dot(x, w, sizes if meant is None else meant),
        x,
        w,
        **options,
    )


def check_offset(rng, sizes, offset, matrices, shape, dtype="float32", is_traced=True, result=None, **options):
    """`w` has that many `matrices`. Rows that belong to none of them hold NaN. `result` is the result's dtype."""
    sizes, (m, k, n) = np.asarray(sizes, np.int32), shape
    numbers = np.searchsorted(np.cumsum(sizes), np.arange(m), side="right")
    is_member = (numbers == offset + np.arange(matrices)[:, None]) & (numbers < len(sizes))  # [matrices, M]
    x, w = Input.random(rng, (m, k), dtype=dtype), Input.random(rng, (matrices, k, n), dtype=dtype)
    x.values[~is_member.any(0)] = np.nan

    def ours(x, w):
        given = jax.lax.optimization_barrier((jnp.asarray(sizes), jnp.int32(offset))) if is_traced else (sizes, offset)
        return jbs.ragged_dot(x, w, given[0], preferred_element_type=result, group_offset=given[1])

    check(ours, lambda x, w: (jnp.where(is_member[..., None], x, 0) @ w).sum(0), x, w, dtype=result, **options)
