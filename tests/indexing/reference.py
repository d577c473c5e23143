"""`scatter` with each entry's target found by plain loops. `gather` is compared with `jnp.take_along_axis`."""

import jax.numpy as jnp
import numpy as np


def resized(shape, axis, size):
    shape = list(shape)
    shape[axis] = size
    return tuple(shape)


def targets(index, is_stored, axis, shape):
    """For each entry, its position in a flat array of `shape`, or -1."""
    size, positions = shape[axis], np.full(index.shape, -1)
    for entry in zip(*np.nonzero(is_stored & (-size <= index) & (index < size)), strict=True):
        positions[entry] = np.ravel_multi_index(resized(entry, axis, index[entry] % size), shape)
    return positions


def dense_scatter(index, is_stored, axis, shape, reduce):
    near = resized(shape, axis, index.shape[axis])
    positions = targets(np.broadcast_to(index, near), is_stored, axis, shape).ravel()
    sent = np.flatnonzero(positions >= 0)
    if reduce == "set":  # Row-major order is the order along any one axis too.
        sent = np.array(list({positions[entry]: entry for entry in sent}.values()), int)
    return lambda x: (
        jnp.zeros(np.prod(shape)).at[positions[sent]].add(jnp.broadcast_to(x, near).ravel()[sent]).reshape(shape)
    )
