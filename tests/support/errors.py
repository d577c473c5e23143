"""Small arguments for the tests of bad input, and the check that those tests share."""

import jax
import numpy as np
import pytest

import jbs
from jbs import BlockSparse, Layout


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def sparse(*shape, block=16, dtype=np.float32):
    return jbs.to_sparse(ones(*shape, dtype=dtype), Layout.full(shape[-2:], block))


def batched():
    return jbs.to_sparse(ones(2, 16, 32), Layout.from_mask([[[1, 0]], [[0, 1]]], 16))


FULL = Layout.full((32, 32), 16)
KEY = jax.random.key(0)
INDEX = BlockSparse(np.zeros((4, 16, 16), np.int32), FULL)


def check_refused(call, error, message):
    """Bad input must raise both eagerly and while tracing."""
    for run in (call, jax.make_jaxpr(call)):
        with pytest.raises(error, match=message):
            run()
