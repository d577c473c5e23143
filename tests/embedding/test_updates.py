"""Sparse gradients and optimisers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jbs
from jbs import embedding
from jbs.embedding import Request, Tables
from tests.embedding.reference import Case, adagrad
from tests.support.reference import assert_close, check

MIXED = [(5, 1), (30, 3), (0, 4), (7, 20)]


def arrays_of(case, rng, dtype="float32"):
    weights, *tables = (x.values for x in case.inputs(rng, dtype))
    return weights, tables


@pytest.mark.quick(sizes=3)
@pytest.mark.parametrize(("sizes", "mode"), [(3, "sum"), ([2, 4, 1, 0, 3], "mean")], ids=str)
def test_sparse_grad_has_each_used_row_once(rng, sizes, mode):
    case = Case.random(rng, MIXED, sizes, features=[3, 1, 2, 0, 3])
    (weights, arrays), (cotangent, parts) = arrays_of(case, rng), case.cotangent(rng)
    gradient = embedding.sparse_grad(case.tables(arrays), case.request(weights), cotangent, mode=mode)
    expected = case.gradients(weights, parts, mode)

    rows = np.flatnonzero(np.concatenate(case.touched()))
    unused = min(len(case.indices), 42) - len(rows)
    assert gradient.rows.tolist() == rows.tolist() + [-1] * unused
    stacked = np.concatenate([np.pad(x, ((0, 0), (0, 20 - x.shape[1]))) for x in expected])
    assert_close(gradient.values, np.pad(stacked[rows], ((0, unused), (0, 0))))
    jax.tree.map(assert_close, gradient.to_arrays(), expected)


@pytest.mark.thorough
def test_sparse_grads_add_and_scale(rng):
    shapes = [(9, 2), (6, 5)]
    tables, terms, expected = Tables.from_arrays([jnp.zeros(shape) for shape in shapes]), [], []
    for size in (2, 4):
        case = Case.random(rng, shapes, size)
        cotangent, parts = case.cotangent(rng)
        terms.append(embedding.sparse_grad(tables, case.request(), cotangent))
        expected.append(case.gradients(None, parts))
    total = sum([np.float32(3) * terms[0], terms[1] / 2])
    rows = total.rows[total.rows >= 0].tolist()
    assert rows == sorted({*terms[0].rows.tolist(), *terms[1].rows.tolist()} - {-1})
    jax.tree.map(lambda x, a, b: assert_close(x, 3 * a + b / 2), total.to_arrays(), *expected)


def check_steps(case, rng, name, dtype="float32", mode="sum", is_fused=True, steps=2):
    weights, arrays = arrays_of(case, rng, dtype)
    opt = getattr(embedding, name)(0.3)

    @jax.jit
    def step(tables, state, cotangent):
        if is_fused:
            return opt.update(tables, state, case.request(weights), cotangent, mode=mode)
        return opt.apply(tables, state, embedding.sparse_grad(tables, case.request(weights), cotangent, mode=mode))

    tables, sums = case.tables(arrays), [np.zeros(len(x)) for x in arrays]
    state = opt.init(tables)
    for _ in range(steps):
        (cotangent, parts), before = case.cotangent(rng, dtype), jax.tree.map(np.asarray, tables.to_arrays())
        tables, state = step(tables, state, cotangent)
        for n, (gradient, used) in enumerate(zip(case.gradients(weights, parts, mode), case.touched(), strict=True)):
            expected = before[n].astype(np.float64) - 0.3 * gradient
            if name == "rowwise_adagrad":
                expected, sums[n] = adagrad(before[n].astype(np.float64), sums[n], gradient, 0.3)
                assert_close(state.sums[n], sums[n])
            assert tables.arrays[n].dtype == dtype
            assert_close(tables.arrays[n], expected)
            np.testing.assert_array_equal(np.asarray(tables.arrays[n])[~used], before[n][~used])
    assert state.steps == steps


@pytest.mark.quick(dtype="float16")
@pytest.mark.quick(dtype="bfloat16")
@pytest.mark.parametrize(
    ("name", "dtype", "mode", "is_fused"),
    [
        ("sgd", "float32", "mean", True),
        ("sgd", "float16", "sum", False),
        ("rowwise_adagrad", "float32", "sum", False),
        ("rowwise_adagrad", "bfloat16", "mean", True),
    ],
)
def test_steps(rng, name, dtype, mode, is_fused):
    check_steps(Case.random(rng, MIXED, features=[3, 1, 2, 0, 3]), rng, name, dtype, mode, is_fused)


@pytest.mark.thorough
@pytest.mark.quick(dtype="float32")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_many_tables_of_one_width(rng, dtype):
    """The xla backend chooses among them in nested switches of ten."""
    case = Case.random(rng, [(3 + n % 4, 2) for n in range(23)], features=[*range(22, -1, -1), 5])
    check_steps(case, rng, "rowwise_adagrad", dtype, steps=1)
    check(case.lookup, case.reference, *case.inputs(rng, dtype))


@pytest.mark.quick(widths=(1028, 2))
@pytest.mark.interpret(widths=(1028, 2))
@pytest.mark.parametrize("widths", [(128, 64), (1028, 2)], ids=str)
def test_adagrad_on_wide_rows(rng, widths):
    check_steps(Case.random(rng, [(4, width) for width in widths], sizes=[3, 2]), rng, "rowwise_adagrad")


@pytest.mark.slow
@settings(max_examples=5)
@given(runs=st.lists(st.sampled_from([1, 2, 31, 32, 33, 64, 70]), min_size=1, max_size=4), seed=st.integers(0, 2**16))
def test_runs_around_the_size_of_a_partial_sum(runs, seed):
    rng = np.random.default_rng(seed)
    indices = rng.permutation(np.repeat(np.arange(len(runs)), runs)).astype(np.int32)
    offsets = np.array([0, *np.sort(rng.integers(len(indices), size=5)), len(indices)], np.int32)
    check_steps(Case([(4, 3)], [0], [6], indices, offsets), rng, "rowwise_adagrad", steps=1)


@pytest.mark.quick(count=2300)
@pytest.mark.interpret
@pytest.mark.parametrize("count", [2_300, pytest.param(1_200_000, marks=pytest.mark.large)])
def test_hot_rows_are_summed_accurately_and_alike_on_every_run(rng, count):
    indices = rng.choice(4, size=(2, count), p=[0.01, 0.95, 0.001, 0.039]).astype(np.int32)
    cotangent = rng.normal(1, size=(count, 5)).astype(np.float32)
    tables = Tables.from_arrays([jnp.zeros((4, 1)), jnp.zeros((4, 4))])
    request, opt = Request(indices.ravel(), np.arange(2 * count + 1)), embedding.sgd(-1)
    step = jax.jit(lambda request, g: opt.update(tables, opt.init(tables), request, g)[0].to_arrays())
    first = step(request, cotangent)
    for table, own, columns in zip(first, indices, np.split(cotangent.astype(np.float64), [1], axis=1), strict=True):
        expected = [columns[own == row].sum(0) for row in range(4)]
        np.testing.assert_allclose(table, expected, rtol=2e-6, atol=1e-6)
    if jbs.current_backend() != "interpret":
        jax.tree.map(np.testing.assert_array_equal, first, step(request, cotangent))


def test_a_zero_gradient_with_no_epsilon_moves_nothing():
    tables, opt = Tables.from_arrays([jnp.ones((2, 2))]), embedding.rowwise_adagrad(1, eps=0)
    tables, _ = opt.update(tables, opt.init(tables), Request(jnp.arange(2), jnp.arange(3)), jnp.eye(2).at[0].set(0))
    assert_close(tables.arrays[0], np.array([[1, 1], [1, 1 - 2**0.5]]))


@pytest.mark.quick(offsets=[0])
@pytest.mark.parametrize("offsets", [[0], [0, 0]], ids=["no bags", "no indices"])
def test_an_empty_request_changes_nothing(offsets):
    tables, opt = Tables.from_arrays([jnp.ones((2, 3))]), embedding.rowwise_adagrad(1)
    request, cotangent = Request(jnp.zeros(0, jnp.int32), jnp.array(offsets)), jnp.ones((len(offsets) - 1, 3))
    gradient = embedding.sparse_grad(tables, request, cotangent)
    assert (gradient.rows < 0).all()
    for new, state in (
        opt.update(tables, opt.init(tables), request, cotangent),
        opt.apply(tables, opt.init(tables), gradient),
    ):
        assert (new.arrays[0] == 1).all()
        assert (state.steps, state.sums[0].tolist()) == (1, [0, 0])


@pytest.mark.slow
@pytest.mark.once
def test_a_schedule_and_a_traced_rate_in_a_scan():
    tables, request = Tables.from_arrays([jnp.zeros((2, 1))]), Request(jnp.array([1]), jnp.array([0, 1]))

    def train(lr):
        opt = embedding.sgd(lr)
        step = lambda carry, _: (opt.update(*carry, request, jnp.ones((1, 1))), None)  # noqa: E731
        return jax.lax.scan(step, (tables, opt.init(tables)), length=3)[0][0].arrays[0][1, 0]

    with jax.numpy_dtype_promotion("standard"):
        assert train(optax.linear_schedule(8.0, 0.0, 4)) == -(8 + 6 + 4)
    assert jax.jit(train)(0.5) == -1.5
    assert jax.vmap(train)(jnp.array([1.0, 2.0])).tolist() == [-3, -6]
    assert jax.grad(train)(0.5) == -3


@pytest.mark.quick(is_fused=True, name="rowwise_adagrad")
@pytest.mark.once
@pytest.mark.parametrize("name", ["sgd", "rowwise_adagrad"])
@pytest.mark.parametrize("is_fused", [False, True], ids=["apply", "update"])
def test_a_donated_step_is_in_place(rng, name, is_fused):
    case = Case.random(rng, [(50_000, 16), (40_000, 24)], sizes=8)
    tables, opt = case.tables(jnp.ones(shape) for shape in case.shapes), getattr(embedding, name)(0.1)

    def step(tables, state, request):
        cotangent = 2 * embedding.lookup(tables, request)
        if is_fused:
            return opt.update(tables, state, request, cotangent)
        return opt.apply(tables, state, embedding.sparse_grad(tables, request, cotangent))

    arguments = tables, opt.init(tables), case.request()
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < tables.arrays[0].nbytes / 20
    addresses = [x.unsafe_buffer_pointer() for x in tables.arrays]
    assert [x.unsafe_buffer_pointer() for x in compiled(*arguments)[0].arrays] == addresses


def test_a_stack_of_gradients_sums_to_one():
    tables = embedding.Tables.from_arrays([jnp.zeros((8, 1))])

    def gradient(_, indices):
        return None, embedding.sparse_grad(tables, embedding.Request(indices, jnp.array([0, 2])), jnp.ones((1, 1)))

    total = jax.lax.scan(gradient, None, jnp.array([[5, 1], [1, 2], [1, -1]]))[1].sum()
    assert total.rows.tolist() == [1, 2, 5, -1, -1, -1]
    assert total.values[:, 0].tolist() == [3, 1, 1, 0, 0, 0]


@pytest.mark.quick(name="rowwise_adagrad")
@pytest.mark.parametrize(
    ("name", "dtype", "start", "lr"),
    [
        ("sgd", "bfloat16", 1, 1e-3),
        ("sgd", "float16", -1, 1e-4),
        ("sgd", "float16", 2e-6, 1e-8),
        ("rowwise_adagrad", "bfloat16", 1, 1e-3),
    ],
)
def test_steps_below_the_spacing_of_a_16_bit_table_add_up(name, dtype, start, lr):
    table, optimizer = jnp.full((8, 128), start, dtype), getattr(embedding, name)(lr)
    count, request = 12 if jbs.current_backend() == "interpret" else 50, Request(np.arange(7), np.array([0, 7]))

    @jax.jit
    def train(tables):
        def step(_, carry):
            return optimizer.update(*carry, request, jnp.ones((1, 128)))

        return jax.lax.fori_loop(0, count, step, (tables, optimizer.init(tables)))[0].arrays[0]

    trained = train(Tables.from_arrays([table]))
    moved = np.asarray(table, np.float64) - np.asarray(trained, np.float64)
    distance = lr * (count if name == "sgd" else (np.arange(1, count + 1) ** -0.5).sum())
    np.testing.assert_allclose(moved[:7].mean(), distance, rtol=0.1)
    assert not moved[7].any() and len(np.unique(moved, axis=0)) == 8
    np.testing.assert_array_equal(train(Tables.from_arrays([table])), trained)


@pytest.mark.interpret
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_stochastic_rounding_keeps_what_needs_none(dtype):
    values = jnp.array([[0, 1, -3, 2**-20, jnp.finfo(dtype).max, np.inf, -np.inf, np.nan]], dtype)
    tables, optimizer = Tables.from_arrays([values]), embedding.sgd(1.0)
    new, _ = optimizer.update(tables, optimizer.init(tables), Request(np.arange(1), np.arange(2)), jnp.zeros((1, 8)))
    np.testing.assert_array_equal(np.asarray(new.arrays[0], "f"), np.asarray(values, "f"))
