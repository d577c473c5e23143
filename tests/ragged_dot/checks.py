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
