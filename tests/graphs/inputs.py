"""Patterns whose rows and columns differ widely in length, as those of real graphs do."""

import numpy as np
import scipy.sparse

from tests.support.reference import Input, Pattern


def skewed(rng, shape, block=1, dynamic=False):
    """Few blocks, but for a full row, a full column and a row of about half. The first and last rows are empty."""
    pattern = Pattern.random(rng, shape, block, 0.08)
    mask = pattern.mask
    mask[..., :, 1 % mask.shape[-1]] = mask[..., 2 % mask.shape[-2], :] = True
    mask[..., -2, :] = rng.random(mask[..., -2, :].shape) < 0.5
    mask[..., 0, :] = mask[..., -1, :] = False
    return Pattern(mask, pattern.block, pattern.shape, int(mask.sum((-2, -1)).max()) + 2 if dynamic else None)


def skewed_input(rng, shape, block=1, dynamic=False, dtype="float32"):
    return Input.random(rng, shape, skewed(rng, shape, block, dynamic), dtype)


def power_law(rng, nodes, edges, dtype=np.float32):
    """A SciPy graph in which a few nodes have most of the edges, and many have none."""
    ends = rng.permutation(nodes)[(nodes * rng.random((2, edges)) ** 6).astype(int)]
    return scipy.sparse.coo_array((rng.normal(size=edges).astype(dtype), ends), (nodes, nodes)).tocsr()
