"""`matmul` on inputs that have gone wrong in other libraries, and past the limits of 16 and 32 bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from tests.support.marks import HUGE


def test_an_empty_block_row():
    a = jbs.to_sparse(jnp.ones((32, 48)), jbs.Layout.from_mask([[1, 0, 1], [0, 0, 0]], 16))
    for b in (jnp.ones((48, 32)), jbs.from_dense(jnp.ones((48, 32)), 16)):

        def dense(x):
            return jbs.to_dense(x) if isinstance(x, jbs.BlockSparse) else x

        da, db = jax.grad(lambda a, b: dense(a @ b).sum(), (0, 1))(a, b)
        np.testing.assert_array_equal(dense(a @ b), np.repeat([32, 0], 16)[:, None] * np.ones(32))
        np.testing.assert_array_equal(da.blocks, np.full((2, 16, 16), 32))
        np.testing.assert_array_equal(dense(db), np.repeat([16, 0, 16], 16)[:, None] * np.ones(32))


def test_an_empty_layout():
    a = jbs.to_sparse(jnp.ones((32, 48)), jbs.Layout.from_mask(np.zeros((2, 3)), 16))
    np.testing.assert_array_equal(a @ jnp.ones((48, 32)), np.zeros((32, 32)))


def test_scan_over_dynamic_layouts_under_checkpoint_and_leak_checking():
    traces = []

    @jax.checkpoint
    def body(x, layer):
        traces.append(None)
        return jbs.BlockSparse(*layer) @ x, None

    @jax.jit
    @jax.grad
    def gradient(blocks, layouts):
        return jax.lax.scan(body, jnp.ones((32, 4)), (blocks, layouts))[0].sum()

    blocks = jnp.ones((2, 2, 16, 16))
    with jax.checking_leaks():
        diagonal = gradient(blocks, jbs.Layout.from_mask([[[1, 0], [0, 1]]] * 2, 16, capacity=2))
        single = gradient(blocks, jbs.Layout.from_mask([[[1, 0], [0, 1]], [[0, 1], [0, 0]]], 16, capacity=2))
    assert len(traces) == 1
    np.testing.assert_array_equal(diagonal, np.full((2, 2, 16, 16), 64))
    np.testing.assert_array_equal(single, np.array([[0, 64], [64, 0]])[..., None, None] * np.ones((16, 16)))


def test_rows_split_over_devices_with_a_replicated_weight():
    mesh = jax.make_mesh((min(jax.device_count(), 2),), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
    product = jax.shard_map(jbs.matmul, mesh=mesh, in_specs=(jax.P("rows"), jax.P()), out_specs=jax.P("rows"))
    x, w = (
        jax.device_put(jnp.ones((64, 16)), jax.NamedSharding(mesh, jax.P("rows"))),
        jbs.from_dense(jnp.ones((16, 16)), 16),
    )
    gradient = jax.jit(jax.grad(lambda w, x: product(x, w).sum()))(w, x)
    np.testing.assert_array_equal(gradient.blocks, np.full((1, 16, 16), 64))
    program = jax.jit(product).lower(x, w).compile().as_text()
    assert not any(name in program for name in ("all-gather", "all-reduce", "all-to-all", "collective-permute"))


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize("along", ["batches", "block rows"])
def test_more_than_65535(along):
    count = 65_537
    numbers = jnp.arange(count, dtype=jnp.float32)[:, None, None] % 1021
    dense = (numbers + jnp.eye(16)[None]).reshape((count, 16, 16) if along == "batches" else (count * 16, 16))
    layout = jbs.Layout.full(dense.shape[-2:], 16)

    @jax.jit
    def everything(dense):
        x = jbs.to_sparse(dense, layout)
        sampled = jbs.matmul(dense, jnp.eye(16), out_layout=layout)
        squared = x @ jbs.from_dense(np.eye(16, dtype=np.float32), 16)
        return x @ jnp.eye(16), *map(jbs.to_dense, (x.mT.mT, sampled, squared)), jbs.softmax(x).blocks

    *copies, weights = everything(dense)
    assert all((copy == dense).all() for copy in copies)
    np.testing.assert_allclose(weights.reshape(count, 16, 16)[:, 15, 15], np.e / (np.e + 15), rtol=1e-5)


@HUGE
@pytest.mark.gpu
@pytest.mark.parametrize("width", [32768, 32771], ids=["tma", "pointers"])
def test_more_than_2_to_the_31_elements(width):
    height = 2**16 + 128
    if jax.devices()[0].memory_stats()["bytes_limit"] < 30 * 2**30:
        pytest.skip("needs 30 GiB of GPU memory")
    layout, thin = jbs.Layout.full((height, width), 128), jnp.zeros((width, 16), jnp.bfloat16).at[-1].set(1)
    tall = jnp.zeros((height, 16), jnp.bfloat16).at[-1].set(0.25)

    x = jbs.matmul(tall, thin, transpose_b=True, out_layout=layout)  # 4 in the last entry, and 0 elsewhere
    assert x.blocks.size > 2**31
    np.testing.assert_array_equal((x @ thin)[-2:, 0], [0, 4])
    np.testing.assert_array_equal((x.mT @ tall)[-2:, 0], [0, 1])
    np.testing.assert_allclose(float((jbs.softmax(x) @ thin)[-1, 0]), np.e**4 / (np.e**4 + width - 1), rtol=1e-2)
    dense = jbs.to_dense(x)
    del x
    corner = jbs.Layout.from_mask(np.arange(layout.grid[0])[:, None] == layout.grid[0] - 1, 128, shape=(height, 16))
    np.testing.assert_array_equal(jbs.matmul(dense, thin, out_layout=corner).blocks[0, -2:, 0], [0, 4])
    np.testing.assert_array_equal((dense @ jbs.from_dense(thin, 16))[-2:, 0], [0, 4])
    np.testing.assert_array_equal((jbs.to_sparse(dense, layout) @ thin)[-2:, 0], [0, 4])
    del dense
    wide = jbs.matmul(jbs.from_dense(tall, 16), thin, transpose_b=True)
    np.testing.assert_array_equal((wide @ jbs.from_dense(thin, 16))[-2:, 0], [0, 4])
