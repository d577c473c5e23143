"""Bad input to layouts and `BlockSparse` raises an error that says what to change."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs import BlockSparse, Layout
from tests.support.errors import FULL, KEY, batched, check_refused, ones, sparse

pytestmark = pytest.mark.once
CASES = [
    (lambda: Layout.from_mask([[1, 2]], 16), ValueError, "0/1, but holds 2"),
    (lambda: Layout.from_mask([[1, np.nan]], 16), ValueError, "0/1, but holds nan"),
    (lambda: Layout.from_mask([1, 0], 16), ValueError, r"block rows, block columns\], got shape \(2,\)"),
    (lambda: Layout.from_mask([[1]], 24), ValueError, "power of two from 1 to 256.*24"),
    (lambda: Layout.from_mask([[1]], (16, 512)), ValueError, "power of two"),
    (lambda: Layout.from_mask([[1]], 16.0), TypeError, "block must be an int"),
    (lambda: Layout.from_mask([[1]], 16, shape=(17, 16)), ValueError, r"must end in \(2, 1\).*got shape \(1, 1\)"),
    (lambda: Layout.from_mask([[1]], 16, shape=(1, 16, 16)), ValueError, r"shape must be \(M, N\)"),
    (lambda: Layout.from_mask([[1]], 16, capacity=-1), ValueError, "capacity must be from 0"),
    (lambda: Layout.full((2**31, 16), 16), ValueError, r"shape\[0\] must be from 0 to"),
    (lambda: Layout.full((2**30, 2**30), 16), ValueError, "number of blocks in the grid"),
    (lambda: jax.jit(lambda m: Layout.from_mask(m, 16))(ones(1, 1)), TypeError, "block_mask is traced.*capacity=n"),
    (lambda: jax.jit(lambda n: Layout.from_mask([[1]], 16, capacity=n))(1), TypeError, "capacity sets a shape"),
    (lambda: jax.jit(lambda k: jbs.layouts.random(k, (16, 16), 16, 1))(KEY), TypeError, "capacity=n"),
    (lambda: jbs.layouts.random(KEY, (16, 16), 16, 10), ValueError, "density must be from 0 to 1"),
    (lambda: jbs.layouts.banded((16, 16), 16, -1, 0), ValueError, "below must be from 0"),
    (lambda: jbs.layouts.top_k(ones(2, 2), 1, 16, shape=(64, 64)), ValueError, r"scores must end in \(4, 4\)"),
    (lambda: Layout.from_indices([[0.0]], 16, shape=(16, 16)), TypeError, "columns must be integers"),
    (lambda: Layout.from_indices([[1]], 16, shape=(16, 16)), ValueError, "from 0 to 0, or -1.*holds 1"),
    (lambda: Layout.from_indices([[0]], 16, shape=(32, 16)), ValueError, r"must be \[..., 2, k\]"),
    (lambda: FULL | Layout.full((32, 32), 32), ValueError, "one shape and block"),
    (lambda: FULL @ Layout.full((48, 32), 16), ValueError, "same inner size"),
    (lambda: BlockSparse(ones(3, 16, 16), FULL), ValueError, r"ending in \(4, 16, 16\).*got \(3, 16, 16\)"),
    (lambda: BlockSparse(ones(1, 16, 16), batched().layout), ValueError, r"batch shape \(2,\) must broadcast"),
    (lambda: BlockSparse(ones(4, 16, 16), ones(2, 2)), TypeError, "layout must be a Layout"),
    (lambda: np.asarray(sparse(16, 16)), TypeError, "to_dense"),
    (lambda: jax.vmap(lambda x: BlockSparse(*x))(batched()), ValueError, "lost a batch axis"),
    (lambda: jbs.layouts.random(KEY, (16, 16), 16, 1, batch_shape=2), TypeError, "batch_shape must be a tuple"),
    (lambda: jax.vmap(jbs.to_dense)(batched()), ValueError, "with_capacity"),
    (lambda: jax.lax.scan(lambda _, x: (None, -x), None, batched()), ValueError, "with_capacity"),
    (lambda: jbs.exp(jax.vmap(lambda s: batched() * s)(ones(2))), ValueError, "with_capacity"),
    (lambda: jax.vmap(jbs.to_dense)(sparse(32, 32)), ValueError, r"x.blocks must be \[..., capacity, bm, bn\]"),
    (lambda: jbs.to_sparse(ones(32, 32), jax.tree.map(jnp.float32, FULL.with_capacity(4))), ValueError, "keep their"),
]


@pytest.mark.parametrize(("call", "error", "message"), CASES, ids=[case[2] for case in CASES])
def test_bad_input(call, error, message):
    check_refused(call, error, message)
