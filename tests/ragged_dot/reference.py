"""`ragged_dot` as a product with every matrix, masked by group."""

import jax.numpy as jnp
import numpy as np


def dense_ragged_dot(x, w, sizes):
    ends = np.cumsum(sizes, -1, dtype=np.int64)[..., None]
    rows = np.arange(x.shape[-2])
    is_member = (ends - np.asarray(sizes)[..., None] <= rows) & (rows < ends)
    return jnp.where(is_member[..., None], x[..., None, :, :] @ w, 0).sum(-3)
