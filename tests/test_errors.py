"""Bad input raises, eagerly and while tracing, with a message that says what to change."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs import BlockSparse, Layout

pytestmark = pytest.mark.once


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def sparse(*shape, block=16, dtype=np.float32):
    return jbs.to_sparse(ones(*shape, dtype=dtype), Layout.full(shape[-2:], block))


def batched():
    return jbs.to_sparse(ones(2, 16, 32), Layout.from_mask([[[1, 0]], [[0, 1]]], 16))


FULL = Layout.full((32, 32), 16)
KEY = jax.random.key(0)
INDEX = BlockSparse(np.zeros((4, 16, 16), np.int32), FULL)
CASES = [
    (lambda: jbs.row_sum(INDEX), TypeError, "int32"),
    (lambda: jbs.row_add(sparse(32, 32), ones(31)), ValueError, "a value for each row"),
    (lambda: jbs.add_stored(sparse(32, 32), ones(2, 32)), ValueError, "must broadcast"),
    (lambda: jbs.broadcast_add(ones(32), ones(16), FULL), ValueError, "a value for each column"),
    (lambda: jbs.map_rows(sparse(32, 32), lambda rows: rows[:, :1]), ValueError, "must keep the shape"),
    (lambda: jbs.block_norms(ones(32, 32)), TypeError, "block is required"),
    (lambda: jbs.gather(sparse(32, 32), sparse(32, 32), -1), TypeError, "must hold integers"),
    (lambda: jbs.gather(sparse(48, 32), INDEX, -1), ValueError, "must broadcast"),
    (lambda: jbs.scatter(sparse(32, 32), INDEX, -1, FULL, reduce="max"), ValueError, "'sum' or 'set'"),
    (lambda: jbs.scatter(sparse(32, 32, block=32), INDEX, -1, FULL), ValueError, "must have x's layout"),
    (lambda: jbs.gather(sparse(2, 32, 32), INDEX, 1), ValueError, "axis 1 is not the same axis"),
    (lambda: jbs.scatter(sparse(32, 32), jbs.tile(INDEX, (2, 1, 1)), 1, FULL), ValueError, "count it from the end"),
    (lambda: jbs.scatter(jbs.relayout(INDEX, FULL.with_capacity(5)), INDEX, 0, FULL), ValueError, "another capacity"),
    (lambda: jbs.repeat(INDEX, np.ones(32, int), 0), TypeError, "repeats must be an int"),
    (lambda: jbs.split(INDEX, np.array(2.0)), TypeError, "parts must be an int"),
    (lambda: jbs.split(INDEX, 2, np.array([0, 1])), TypeError, "axis must be a Python int"),
    (lambda: jbs.scatter(sparse(2, 32, 32), INDEX, -3, FULL), ValueError, "needs at least 1 batch axes"),
    (lambda: jbs.layouts.from_targets(INDEX, -1, (48, 32)), ValueError, "must match index's shape"),
    (lambda: jbs.split(sparse(32, 32), 3), ValueError, "parts must divide"),
    (lambda: jbs.split(sparse(2, 32, 32), 2, 0), ValueError, "the rows or the columns"),
    (lambda: jbs.merge(sparse(32, 32)), ValueError, "parts, M, N"),
    (lambda: jbs.tile(sparse(32, 32), 2**30), ValueError, "the result's size"),
    (lambda: jbs.relayout(sparse(32, 48), FULL), ValueError, "the result's shape"),
    (lambda: Layout.from_mask([[1, 2]], 16), ValueError, "0/1, but holds 2"),
    (lambda: Layout.from_mask([[1, np.nan]], 16), ValueError, "0/1, but holds nan"),
    (lambda: Layout.from_mask([1, 0], 16), ValueError, r"block rows, block columns\], got shape \(2,\)"),
    (lambda: Layout.from_mask([[1]], 24), ValueError, "power of two from 16 to 256.*24"),
    (lambda: Layout.from_mask([[1]], (16, 512)), ValueError, "power of two"),
    (lambda: Layout.from_mask([[1]], 16.0), TypeError, "block must be an int"),
    (lambda: Layout.from_mask([[1]], 16, shape=(17, 16)), ValueError, r"must end in \(2, 1\).*got shape \(1, 1\)"),
    (lambda: Layout.from_mask([[1]], 16, shape=(1, 16, 16)), ValueError, r"shape must be \(M, N\)"),
    (lambda: Layout.from_mask([[1]], 16, capacity=-1), ValueError, "capacity must be from 0"),
    (lambda: Layout.full((2**31, 16), 16), ValueError, r"shape\[0\] must be from 0 to"),
    (lambda: Layout.full((2**30, 2**30), 16), ValueError, "number of blocks in the grid"),
    (lambda: jax.jit(lambda m: Layout.from_mask(m, 16))(ones(1, 1)), TypeError, "block_mask is traced.*capacity=n"),
    (lambda: jax.jit(lambda n: Layout.from_mask([[1]], 16, capacity=n))(1), TypeError, "capacity sets a shape"),
    (lambda: jax.jit(lambda x: jbs.from_dense(x, 16))(ones(16, 16)), TypeError, "dense is traced.*capacity=n"),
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
    (lambda: jbs.to_dense(ones(16, 16)), TypeError, "x must be a BlockSparse"),
    (lambda: jbs.to_dense(sparse(16, 16), ones(16)), ValueError, "fill_value must be a scalar"),
    (lambda: jbs.to_dense(sparse(16, 16, dtype=np.int32), -np.inf), ValueError, "must fit x's dtype int32"),
    (lambda: jbs.to_sparse(ones(32, 16), FULL), ValueError, r"\(32, 32\), got shape \(32, 16\)"),
    (lambda: jbs.to_sparse(sparse(32, 32), FULL), TypeError, "dense must be a dense array, got BlockSparse"),
    (lambda: jbs.to_sparse(ones(3, 16, 32), batched().layout), ValueError, r"dense has \(3,\), layout has \(2,\)"),
    (lambda: sparse(32, 32) @ ones(16, 32), ValueError, r"a is \(32, 32\) and b is \(16, 32\)"),
    (lambda: sparse(32, 32) @ ones(32, 32, dtype=np.float16), TypeError, "float32 and float16; use astype"),
    (lambda: sparse(32, 32, dtype=np.int32) @ ones(32, 32), TypeError, "a must be float32, bfloat16 or float16"),
    (lambda: sparse(32, 32) @ sparse(32, 32, block=32), ValueError, "a's columns and b's rows.*16 and 32"),
    (lambda: sparse(2, 32, 32) @ ones(3, 32, 32), ValueError, r"a has \(2,\), b has \(3,\)"),
    (lambda: sparse(32, 32) @ 2.0, ValueError, "b must have at least 1"),
    (
        lambda: jbs.matmul(sparse(32, 32, block=32), ones(32, 32), out_layout=FULL),
        ValueError,
        "a's rows and out_layout",
    ),
    (lambda: jbs.matmul(ones(32, 32), sparse(32, 32, block=32), out_layout=FULL), ValueError, "b's columns and out_"),
    (lambda: jbs.matmul(ones(32, 8), ones(8, 16), out_layout=FULL), ValueError, r"\(32, 16\), got \(32, 32\)"),
    (lambda: jbs.matmul(ones(32, 8), ones(8), out_layout=FULL), ValueError, "is a vector"),
    (lambda: jbs.matmul(sparse(32, 32), ones(32, 8), precision="best"), ValueError, "precision must be"),
    (lambda: jbs.matmul(sparse(32, 32), ones(32, 8), preferred_element_type=int), TypeError, "preferred_element_type"),
    (lambda: jbs.softmax(sparse(16, 16, dtype=np.int32)), TypeError, "x must be float32"),
    (lambda: jbs.softmax(sparse(16, 16), where=ones(16, 16)), TypeError, "where must be boolean"),
    (lambda: sparse(16, 16) + 1, TypeError, "x.map"),
    (lambda: ones(16, 16) - sparse(16, 16), TypeError, "to_dense"),
    (lambda: sparse(32, 32) + sparse(32, 32, block=32), ValueError, "one matrix shape and block size"),
    (lambda: sparse(32, 32) * ones(16), ValueError, r"against shape \(32, 32\), got \(16,\)"),
    (lambda: sparse(32, 32) / sparse(32, 32), TypeError, "must be a dense array"),
    (lambda: sparse(32, 32).map(jnp.sum), ValueError, "must be elementwise"),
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
    for run in (call, jax.make_jaxpr(call)):
        with pytest.raises(error, match=message):
            run()
