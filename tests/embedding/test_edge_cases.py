"""Lookups and updates on inputs that have gone wrong in other libraries, and past the limits of 16 and 32 bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from tests.support.marks import HUGE


@pytest.mark.quick(width=3)
@pytest.mark.interpret(width=1028)
@pytest.mark.parametrize("width", [1, 3, 1028])
def test_empty_bags_between_and_after_others(width):
    table = jnp.broadcast_to(jnp.arange(1.0, 6)[:, None], (5, width))
    for mode, expected in {"sum": [1, 0, 5, 9, 0], "mean": [1, 0, 2.5, 4.5, 0]}.items():
        result = jbs.embedding_bag(table, jnp.arange(5), jnp.array([0, 1, 1, 3, 5, 5]), mode=mode)
        np.testing.assert_array_equal(result, np.tile(expected, (width, 1)).T)


def test_an_index_past_one_table_does_not_read_the_next():
    tables = jbs.embedding.Tables.from_arrays([jnp.ones((4, 1)), jnp.full((4, 1), 100.0)])
    request = jbs.embedding.Request(jnp.array([3, 4, -1]), jnp.array([0, 3, 3]))
    result, pullback = jax.vjp(lambda tables: jbs.embedding.lookup(tables, request), tables)
    assert result.tolist() == [[1, 0]]
    assert [x.ravel().tolist() for x in pullback(jnp.ones((1, 2)))[0].arrays] == [[0, 0, 0, 1], [0, 0, 0, 0]]


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize("width", [2, 128])
def test_more_than_65535_bags(width):
    table, indices = jnp.broadcast_to(jnp.arange(7.0)[:, None], (7, width)), jnp.arange(65_537) % 7
    result, pullback = jax.vjp(lambda table: jbs.embedding_bag(table, indices, jnp.arange(65_538)), table)
    np.testing.assert_array_equal(result[:, -1], indices)
    np.testing.assert_array_equal(pullback(jnp.ones_like(result))[0][:, -1], np.bincount(indices))


@HUGE
@pytest.mark.gpu
@pytest.mark.parametrize("width", [128, 127])
def test_a_table_of_more_than_2_to_the_31_elements(width):
    if jax.devices()[0].memory_stats()["bytes_limit"] < 30 * 2**30:
        pytest.skip("needs 30 GiB of GPU memory")
    rows, opt = 2**25 + 2**20, jbs.embedding.rowwise_adagrad(1.0)  # Packed, it has over 2^31 bytes too.
    request = jbs.embedding.Request(jnp.array([rows - 1, rows - 1, rows]), jnp.array([0, 3]))
    table = jax.jit(lambda x: jnp.zeros((rows, width), jnp.bfloat16).at[-1].set(x))(jnp.bfloat16(3))

    def lookup(table):
        return jbs.embedding.lookup(jbs.embedding.Tables.from_arrays([table]), request)

    def step(tables):
        return opt.update(tables, opt.init(tables), request, jnp.ones((1, width)))[0].arrays[0]

    def ends(fn, x):
        return jax.jit(lambda x: fn(x)[-2:, -1])(x).tolist()

    packed = jbs.mx4.quantize(table)
    assert ends(lookup, table) == ends(lookup, packed) == [6]
    assert ends(lambda q: jbs.mx4.dequantize(q, jnp.bfloat16), packed) == [0, 3]
    assert ends(jax.grad(lambda table: lookup(table).sum()), table) == [0, 2]
    assert jax.jit(step, donate_argnums=0)(jbs.embedding.Tables.from_arrays([table]))[-2:, -1].tolist() == [0, 2]


@HUGE
@pytest.mark.gpu
def test_a_lookup_that_gives_more_than_2_to_the_31_elements():
    if jax.devices()[0].memory_stats()["bytes_limit"] < 30 * 2**30:
        pytest.skip("needs 30 GiB of GPU memory")
    bags = 2**24 + 8

    @jax.jit
    def last_rows(table, weights):
        indices, offsets = jnp.zeros(bags, jnp.int32).at[-1].set(1), jnp.arange(bags + 1)
        result, pullback = jax.vjp(lambda t, w: jbs.embedding_bag(t, indices, offsets, weights=w), table, weights)
        of_table, of_weights = pullback(result)
        return result[-2:, -1], of_table[:, -1], of_weights[-2:]

    table = jnp.zeros((2, 128), jnp.bfloat16).at[1].set(2)
    assert [x.tolist() for x in last_rows(table, jnp.ones(bags))] == [[0, 2], [0, 2], [0, 512]]


@pytest.mark.gpu
def test_the_most_tables():
    tables = jbs.embedding.Tables.from_arrays([np.full((2, 4), n, np.float32) for n in range(1024)])
    request, opt = jbs.embedding.Request(jnp.ones(1024, jnp.int32), jnp.arange(1025)), jbs.embedding.rowwise_adagrad(1)
    result = jbs.embedding.lookup(tables, request)
    np.testing.assert_array_equal(result[0], np.arange(1024).repeat(4))
    new, _ = opt.update(tables, opt.init(tables), request, result + 1)
    np.testing.assert_allclose(np.array(new.arrays)[:, :, 0], np.arange(1024)[:, None] - np.array([[0, 1]]), atol=1e-4)
