"""Block norms written densely. The other elementwise operations are compared with `jax.numpy`."""

import jax.numpy as jnp


def dense_norms(x, block):
    def norm(cell):  # A tiny floor gives a block of zeros the gradient 0.
        return jnp.sqrt((cell**2).sum((-2, -1)) + 2.0**-600) - 2.0**-300

    rows = [
        jnp.split(block_row, list(range(block[1], x.shape[-1], block[1])), -1)
        for block_row in jnp.split(x, list(range(block[0], x.shape[-2], block[0])), -2)
    ]
    return jnp.stack([jnp.stack([norm(cell) for cell in row], -1) for row in rows], -2)
