"""Small inputs that have gone wrong in other sparse libraries, with answers in closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_twin import probe

import jbs

# A process keeps the GPU memory that it has used, so tests that need tens of GiB share one.
HUGE = pytest.mark.xdist_group("huge")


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


@pytest.mark.large
@pytest.mark.parametrize("dtype", [bool, np.int8, np.int16])
def test_more_blocks_than_int16_counts(dtype):
    numbers = np.arange(182 * 182, dtype=np.float32)
    dense = np.kron(numbers.reshape(182, 182), np.ones((16, 16), np.float32))
    mask = np.ones((182, 182), dtype)
    traced = jax.jit(lambda mask: jbs.Layout.from_mask(mask, 16, capacity=182 * 182))(mask)
    for layout in (jbs.Layout.from_mask(mask, 16), traced):
        x = jbs.to_sparse(dense, layout)
        assert (np.asarray(x.blocks) == numbers[:, None, None]).all()
        assert (np.asarray(jbs.to_dense(x)) == dense).all()


def test_the_maximum_of_negative_rows_over_two_blocks():
    scores = np.full((16, 32), -4, np.float32)
    scores[0], scores[0, 20], scores[1, 20] = np.finfo(np.float32).min, -0.0, -1
    y = np.asarray(jbs.to_dense(jbs.softmax(jbs.from_dense(scores, 16))))
    np.testing.assert_array_equal(y[0], np.arange(32) == 20)
    np.testing.assert_allclose(y[1, 20], 1 / (1 + 31 * np.exp(-3)), rtol=1e-5)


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


@pytest.mark.large
@pytest.mark.parametrize(
    "shape",
    [(65_537, 16, 32), pytest.param((33, 8192, 8192), marks=[pytest.mark.gpu, HUGE])],
    ids=["batches", "elements"],
)
def test_rows_indexing_and_moves_past_16_and_31_bits(shape):
    if shape[1] > 16 and jax.devices()[0].memory_stats()["bytes_limit"] < 50 * 2**30:
        pytest.skip("needs 50 GiB of GPU memory")
    layout, width = jbs.Layout.full(shape[1:], min(shape[1], 128)), shape[2]
    u, v = jnp.zeros(shape[:2], jnp.bfloat16).at[-1, -1].set(1), jnp.zeros(width, jnp.bfloat16)
    x = jbs.broadcast_add(u, v, layout)  # ones in the last row of the last matrix
    places = jnp.arange(width, dtype=jnp.int32)
    reversal = jbs.broadcast_sub(jnp.full(shape[1], width - 1, jnp.int32), places, layout)
    for step in (
        lambda: jbs.gather(x, reversal, -1),
        lambda: jbs.scatter(x, reversal, -1, layout),
        lambda: jbs.merge(jbs.split(x, 2)),
    ):
        np.testing.assert_array_equal(jbs.row_sum(step()), u * width)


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


def test_queries_that_see_nothing():
    layout, is_active = jbs.Layout.from_mask([[1, 1], [0, 0]], 16), jnp.arange(32)[:, None] != 3
    q, k, v = jax.random.normal(jax.random.key(0), (3, 32, 1, 16))
    attend = jax.jit(lambda q: jbs.attention(q, k, v, jbs.masks.blocks(layout) & is_active, return_lse=True))
    (out, lse), pullback = jax.vjp(attend, q)
    is_empty = (np.arange(32) >= 16) | (np.arange(32) == 3)
    for array in map(np.asarray, (out, *pullback((jnp.ones_like(out), jnp.ones_like(lse))))):
        assert np.isfinite(array).all()
        np.testing.assert_array_equal((array == 0).all((1, 2)), is_empty)
    np.testing.assert_array_equal(lse[:, 0] == -np.inf, is_empty)


@pytest.mark.parametrize("length", [1, 137, 192, pytest.param(1025, marks=pytest.mark.large)])
def test_lengths_that_fill_no_tile(length):
    np.testing.assert_allclose(probe(length), (length - 1) / 2, rtol=1e-6)
    np.testing.assert_allclose(probe(length, is_causal=True), np.arange(length) / 2, rtol=1e-6)


@pytest.mark.parametrize("size", [8, 80, 96])
def test_head_sizes_that_are_no_power_of_two(size):
    k = jnp.zeros((2, 1, size)).at[0, 0, -1].set(np.log(3) * size**0.5)
    v = jnp.zeros((2, 1, size)).at[0].set(1)
    np.testing.assert_allclose(jbs.attention(jnp.ones((1, 1, size)), k, v), 0.75, rtol=1e-6)


def test_a_document_that_ends_inside_a_tile():
    means = probe(128, mask=jbs.masks.segments(np.repeat([0, 1], [50, 78])), is_causal=True)
    np.testing.assert_allclose(means[[49, 50, 127]], [24.5, 50, 88.5], rtol=1e-6)


@pytest.mark.large
@pytest.mark.parametrize("shape", [(65_537, 2, 1, 1), (1, 2, 65_537, 1)], ids=["batches", "heads"])
def test_attention_over_more_than_65535(shape):
    v = jnp.arange(2 * 65_537, dtype=jnp.float32).reshape(shape) % 1021
    out, pullback = jax.vjp(lambda v: jbs.attention(0 * v, 0 * v, v, is_causal=True), v)
    np.testing.assert_allclose(out[:, 1], v.mean(1), rtol=1e-6)
    np.testing.assert_allclose(pullback(jnp.ones(shape))[0][:, 0], 1.5, rtol=1e-6)


@HUGE
@pytest.mark.gpu
@pytest.mark.parametrize("size", [128, 127], ids=["tma", "pointers"])
def test_attention_over_more_than_2_to_the_31_elements(size):
    if jax.devices()[0].memory_stats()["bytes_limit"] < 30 * 2**30:
        pytest.skip("needs 30 GiB of GPU memory")
    shape = (2**20 + 2**14, 16, size)

    @jax.jit
    def last_tokens(value):
        x = jnp.zeros(shape, jnp.bfloat16).at[-1].set(value)
        out, pullback = jax.vjp(lambda v: jbs.attention(x, x, v, jbs.masks.window(1), scale=1e-9), x)
        return out[-2:, -1, -1], pullback(x)[0][-3:, -1, -1]

    out, dv = last_tokens(jnp.bfloat16(4))
    np.testing.assert_array_equal(out, [0, 2])
    np.testing.assert_array_equal(dv, [0, 2, 2])


def test_ragged_dot_with_empty_groups_and_nan_in_the_rows_of_none():
    x, w = jnp.ones((24, 64)).at[16:].set(jnp.nan), jnp.ones((4, 64, 43))
    out, pullback = jax.vjp(lambda x, w: jbs.ragged_dot(x, w, jnp.array([8, 0, 8, 0])), x, w)
    dx, dw = pullback(jnp.ones_like(out))
    is_used = np.arange(24)[:, None] < 16
    np.testing.assert_array_equal(out, is_used * np.full((24, 43), 64))
    np.testing.assert_array_equal(dx, is_used * np.full((24, 64), 43))
    np.testing.assert_array_equal(dw, np.array([8, 0, 8, 0])[:, None, None] * np.ones((64, 43)))


@pytest.mark.large
def test_ragged_dot_of_65537_batches_or_groups():
    values = jnp.arange(65537.0)[:, None, None]
    np.testing.assert_array_equal(jbs.ragged_dot(values, jnp.ones((1, 1, 1)), [1]), values)
    out, pullback = jax.vjp(lambda w: jbs.ragged_dot(jnp.ones((65537, 1)), w, np.ones(65537, int)), values)
    np.testing.assert_array_equal(out, values[:, 0])
    np.testing.assert_array_equal(pullback(out)[0], values)


@HUGE
@pytest.mark.gpu
@pytest.mark.parametrize("width", [1024, 1023], ids=["tma", "pointers"])
def test_ragged_dot_of_more_than_2_to_the_31_elements(width):
    if jax.devices()[0].memory_stats()["bytes_limit"] < 30 * 2**30:
        pytest.skip("needs 30 GiB of GPU memory")
    rows = 2**21 + 2**13

    @jax.jit
    def last_entries(value):
        x, w = jnp.zeros((rows, width), jnp.bfloat16).at[-1].set(value), jnp.ones((64, width, width), jnp.bfloat16)
        out, pullback = jax.vjp(lambda x, w: jbs.ragged_dot(x, w, np.full(64, rows // 64)), x, w)
        dx, dw = pullback(x)
        return out[-2:, -1], dx[-2:, -1], dw[-2:, -1, -1]

    np.testing.assert_allclose(
        np.float32(last_entries(jnp.bfloat16(2))), [[0, 2 * width], [0, 2 * width], [0, 4]], 1e-2
    )


def test_entropy_with_an_impossible_class():
    entropy, gradient = jax.value_and_grad(jbs.entropy_from_logits)(jnp.array([0, np.log(3), -np.inf]))
    np.testing.assert_allclose(entropy, 0.562335, atol=1e-6)
    np.testing.assert_allclose(gradient, [0.20599, -0.20599, 0], atol=1e-6)


def test_entropy_of_the_extremes_of_float16():
    entropy, gradient = jax.value_and_grad(jbs.entropy_from_logits)(jnp.array([65504, -65504], jnp.float16))
    assert entropy == 0
    np.testing.assert_array_equal(gradient, [0, 0])


@pytest.mark.large
@pytest.mark.parametrize(
    "shape",
    [
        (65_537, 131),
        *(
            pytest.param(x, marks=[pytest.mark.gpu, HUGE])
            for x in [(16_800, 128_256), (86_000, 50_257), (3, 2**30 + 5)]
        ),
    ],
    ids=str,
)
def test_logits_past_16_and_31_bits(shape):
    rows, vocabulary = shape
    if vocabulary > 131 and jax.devices()[0].memory_stats()["bytes_limit"] < 30 * 2**30:
        pytest.skip("needs 30 GiB of GPU memory")

    @jax.jit
    def last_rows(height, index):
        logits = jnp.zeros(shape, jnp.bfloat16).at[-1, -1].set(height)
        results, pullback = jax.vjp(lambda x: jbs.log_probs_and_entropy(x, index, dtype=jnp.float32), logits)
        (gradient,) = pullback((jnp.ones(rows), jnp.zeros(rows)))
        return jnp.stack(results)[:, -2:], gradient[-2:, -30:].astype(jnp.float32)

    height = round(np.log(vocabulary))
    (log_probs, entropy), gradient = last_rows(jnp.bfloat16(height), jnp.full(rows, vocabulary - 1))
    weights = np.exp([0, height])
    totals = weights + vocabulary - 1
    np.testing.assert_allclose(log_probs, np.log(weights / totals), rtol=1e-5)
    np.testing.assert_allclose(entropy, np.log(totals) - np.log(weights) * weights / totals, rtol=1e-5)
    expected = np.where(np.arange(30) == 29, vocabulary - 1, -1) / totals[:, None]
    np.testing.assert_allclose(gradient, expected, rtol=2**-8)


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


def test_mx4_with_one_value_past_a_group():
    x = jnp.array([8.0, -6, 4, 3, 2, 1] + [0] * 26 + [1])
    q = jbs.mx4.quantize(x)
    assert q.packed[16] == 128
    np.testing.assert_array_equal(jbs.mx4.dequantize(q), x)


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
