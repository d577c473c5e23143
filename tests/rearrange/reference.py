"""`split` and `merge` on dense arrays. `tile` and `repeat` are compared with `jax.numpy`."""

import jax.numpy as jnp


def dense_split(x, parts, axis):
    return jnp.stack(jnp.split(x, parts, axis), -3)


def dense_merge(x, axis):
    return jnp.concatenate(jnp.unstack(x, axis=-3), axis)
