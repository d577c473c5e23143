"""Treats all the leaves of pytrees alike, as generic code does."""

import jax
import jax.numpy as jnp


def summed_over_devices(tree):
    return jax.vmap(lambda tree: jax.lax.psum(tree, "x"), axis_name="x", out_axes=None)(tree)


def stacked(*trees):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)
