"""Forward mode and transposes, and the solvers that are built on them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.sparse.linalg import bicgstab, gmres

import jbs
from tests.core.test_transforms import BAND, FULL, TARGETS, dense_layer, dense_shuffle, inputs, layer, shuffle
from tests.embedding.reference import Case, adagrad
from tests.logits.reference import fused, reference
from tests.ragged_dot.reference import dense_ragged_dot
from tests.support.meshes import assert_same, mesh, mesh_of, put
from tests.support.reference import Input, Pattern, assert_close, check

LABELS = np.array([[3], [-100], [0]])
SIZES = np.array([5, 0, 14])
BAGS = Case.random(np.random.default_rng(0), [(5, 4), (9, 2)])


def step(cotangent, table):
    tables, optimizer = jbs.embedding.Tables.from_arrays([table]), jbs.embedding.rowwise_adagrad(0.5)
    request = jbs.embedding.Request(np.array([0, 2, 2, 1]), np.array([0, 2, 4]))
    return optimizer.update(tables, optimizer.init(tables), request, cotangent)[0].arrays[0]


def dense_step(cotangent, table):
    return adagrad(table, 0, np.array([[1.0, 0], [0, 1], [1, 1]]) @ cotangent, 0.5)[0]


def dense(rng, *shapes):
    return [Input.random(rng, shape) for shape in shapes]


# Each function, its reference, and a function that draws their inputs.
FUNCTIONS = {
    "products and softmax": (layer, dense_layer, lambda rng: inputs(rng, (2,), dynamic=True)),
    "moving entries": (shuffle, dense_shuffle, lambda rng: inputs(rng, ())),
    "logits": (
        lambda x, t: fused(x, jnp.exp(t / 4), LABELS),
        lambda x, t: reference(x, jnp.exp(t / 4), LABELS),
        lambda rng: dense(rng, (3, 20), (3,)),
    ),
    "ragged_dot": (
        lambda x, w: jbs.ragged_dot(x, w, SIZES),
        lambda x, w: dense_ragged_dot(x, w, SIZES),
        lambda rng: dense(rng, (20, 16), (3, 16, 24)),
    ),
    "embedding bags": (
        functools.partial(BAGS.lookup, mode="mean"),
        functools.partial(BAGS.reference, mode="mean"),
        BAGS.inputs,
    ),
    "Adagrad's step": (step, dense_step, lambda rng: dense(rng, (2, 8), (3, 8))),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_jvp(rng, name):
    fn, dense_fn, draw = FUNCTIONS[name]
    check(fn, dense_fn, *draw(rng), jvp=True)


def curvature(fn, outer, inner):
    """The Hessian of a scalar made from `fn`, in two numbers: one moves the first input, and one scales the rest."""

    def of_factors(factors, first, *others):
        scaled = jax.tree.map(lambda x: x * factors[1] if jnp.issubdtype(x.dtype, jnp.floating) else x, others)
        return jnp.sin(fn(first + factors[0] * jnp.cos(first), *scaled) / 4).sum()

    return lambda *arrays: outer(inner(of_factors))(np.array([0.5, 0.75], arrays[0].dtype), *arrays)


@pytest.mark.thorough
@pytest.mark.quick(name="logits", outer=jax.jacfwd, inner=jax.jacrev)
@pytest.mark.quick(name="ragged_dot", outer=jax.jacrev, inner=jax.jacfwd)
@pytest.mark.quick(name="ragged_dot", outer=jax.jacfwd, inner=jax.jacfwd)
@pytest.mark.parametrize(
    ("outer", "inner"),
    [(jax.jacfwd, jax.jacrev), (jax.jacrev, jax.jacfwd), (jax.jacfwd, jax.jacfwd)],
    ids=["hessian", "reverse over forward", "forward over forward"],
)
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.usefixtures("default_promotion")
def test_second_derivatives(rng, name, outer, inner):
    fn, dense_fn, draw = FUNCTIONS[name]
    given = draw(rng)
    actual = jax.jit(curvature(fn, outer, inner))(*jax.tree.map(jnp.nan_to_num, [x.operand for x in given]))
    with jax.enable_x64():
        wide = [np.float64(x.values) * (1 if x.pattern is None else x.pattern.entries) for x in given]
        expected = np.asarray(jax.jit(curvature(dense_fn, jax.jacfwd, jax.jacrev))(*wide))
    assert_close(actual, expected, 1e-3)


@pytest.mark.slow
def test_jvp_eagerly(rng):
    check(jbs.matmul, jnp.matmul, *inputs(rng, (2,)), transform=lambda fn: fn, jvp=True)


@pytest.mark.slow
def test_jvp_through_scan_checkpoint_and_vmap(rng):
    def stack(fn):
        body = jax.checkpoint(lambda x, w: (jnp.tanh(jax.vmap(fn, (0, None))(x, w)), None))
        return lambda x, w: jax.lax.scan(body, x, w)[0]

    check(stack(layer), stack(dense_layer), *inputs(rng, (2,), (2,), (2,), dynamic=True), jvp=True)


@pytest.mark.slow
def test_jvp_under_shard_map(rng):
    sharded = jax.shard_map(layer, mesh=mesh(), in_specs=(jax.P("data"), jax.P()), out_specs=jax.P("data"))
    check(sharded, dense_layer, *inputs(rng, (2,)), jvp=True)


@pytest.mark.quick(kind="explicit")
@pytest.mark.parametrize("kind", ["auto", "explicit", "mixed"])
def test_jvp_on_a_mesh(rng, kind):
    def tangent(x):
        return jax.jvp(lambda x: jbs.softmax(jbs.to_sparse(x, BAND.layout)) @ x, (x,), (jnp.cos(x),))[1]

    x, devices = rng.normal(size=(4, 24, 24)).astype("f"), mesh_of(kind)
    expected = jax.jit(tangent)(x)
    with jax.set_mesh(devices):
        assert_same(jax.jit(tangent)(*put(devices, [x], [jax.P("data")])), expected)


def test_a_products_tangent_has_the_range_of_its_result():
    x, w = jnp.full((16, 32), 300, jnp.float16), jbs.to_sparse(jnp.full((32, 32), 300, jnp.float16), FULL)
    product = functools.partial(jbs.matmul, preferred_element_type=jnp.float32)
    np.testing.assert_array_equal(jax.jvp(product, (x, w), (x, w))[1], 2 * 32 * 300 * 300)


def test_a_row_of_nan_logits_has_a_tangent_of_nan_and_spoils_no_other():
    logits = jnp.array([[0, jnp.nan, 1], [0, 1, -jnp.inf]])
    tangent = jax.jvp(lambda x: jbs.selective_log_softmax(x, np.array([0, 0])), (logits,), (jnp.eye(2, 3),))[1]
    np.testing.assert_allclose(tangent, [np.nan, -1 / (1 + np.exp(-1))], rtol=1e-5)


WEIGHT = Input.random(np.random.default_rng(1), (32, 32), Pattern.random(np.random.default_rng(1), (32, 32)))
DENSE_WEIGHT = WEIGHT.values * WEIGHT.pattern.entries
EXPERTS = np.random.default_rng(2).normal(size=(3, 32, 8)).astype("f")


def moved(x):
    index, stored = jbs.to_sparse(TARGETS, FULL), jbs.to_sparse(x, FULL)
    h = jbs.scatter(jbs.row_add(jbs.gather(stored, index, -2), x[0]), index, -1, FULL)
    h = jbs.merge(jbs.split(jbs.tile(jbs.add_stored(h.mT, x), (1, 2)), 4, -2), -2)
    return jbs.to_dense(jbs.relayout(2 * h - h, h.layout.with_block(32))) + jbs.row_sum(h)[:, None]


def dense_moved(x):
    h = jnp.take_along_axis(x, TARGETS, -2) + x[0, :, None]
    h = jnp.tile(jnp.zeros_like(h).at[np.arange(32)[:, None], TARGETS].add(h).T + x, (1, 2))
    return h + h.sum(-1, keepdims=True)


# It has padding and an empty block row, which `map` and `map_rows` fill with copies of stored values.
GAPPY = Pattern(np.array([[1, 1], [0, 0]], bool), (16, 16), (30, 30), 4)


def mapped(x):
    doubled = jbs.to_sparse(x[:30, :30], GAPPY.layout).map(lambda x: 2 * x)
    return jbs.to_dense(jbs.map_rows(-doubled, lambda rows: 3 * rows))


# Linear functions of a 32 x 32 matrix, and their references.
LINEAR = {
    "sparse @ dense": (lambda x: WEIGHT.operand @ x, lambda x: DENSE_WEIGHT @ x),
    "a product's blocks": (lambda x: EXPERTS.mT @ jbs.to_sparse(x, FULL), lambda x: EXPERTS.mT @ x),
    "ragged_dot": (lambda x: jbs.ragged_dot(x, EXPERTS, SIZES), lambda x: dense_ragged_dot(x, EXPERTS, SIZES)),
    "moving entries": (moved, dense_moved),
    "linear maps": (mapped, lambda x: jnp.where(GAPPY.entries, -6 * x[:30, :30], 0)),
    "embedding_bag": (
        lambda x: jbs.embedding_bag(x, np.array([3, 3, -1, 7]), np.array([0, 3, 4]), mode="mean"),
        lambda x: x[np.array([3, 7])],
    ),
}


@pytest.mark.thorough
@pytest.mark.quick(name="moving entries")
@pytest.mark.quick(name="embedding_bag")
@pytest.mark.quick(name="linear maps")
@pytest.mark.parametrize("name", LINEAR)
def test_linear_transpose(rng, name):
    def transposed(fn):
        return lambda y: jax.linear_transpose(fn, jnp.zeros((32, 32), y.dtype))(y)[0]

    fn, dense_fn = LINEAR[name]
    y = Input.random(rng, jax.eval_shape(fn, jnp.zeros((32, 32))).shape)
    check(transposed(fn), lambda y: jax.vjp(dense_fn, jnp.zeros((32, 32), y.dtype))[1](y)[0], y)


@pytest.mark.quick(solve=bicgstab)
@pytest.mark.parametrize("solve", [bicgstab, functools.partial(gmres, solve_method="incremental")], ids=["bi", "gmres"])
@pytest.mark.usefixtures("default_promotion")
def test_a_solver_and_its_derivatives(rng, solve):
    is_stored = np.abs(np.subtract.outer(np.arange(40), np.arange(40))) <= 1
    matrix = Input(
        (rng.uniform(-1, 1, (40, 40)) * is_stored + 4 * np.eye(40)).astype("f"), Pattern.covering(is_stored, 16)
    )
    check(
        lambda x, b: solve(lambda u: x @ u, b, tol=1e-7, maxiter=50)[0],
        jnp.linalg.solve,
        matrix,
        Input.random(rng, (40,)),
        tolerance=1e-4,
        jvp=True,
    )


@pytest.mark.once
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jbs.softmax(jbs.to_sparse(x, FULL)).blocks,
        lambda x: jbs.row_max(jbs.to_sparse(x, FULL)),
        lambda x: jbs.to_sparse(x, FULL) @ x,
        lambda x: jbs.attention(*[x[:, None]] * 3),
        lambda x: jbs.to_dense(jbs.from_dense(x, 16, capacity=4)),
    ],
    ids=["softmax", "row_max", "a square", "attention", "a pattern from the input"],
)
def test_what_is_not_linear_has_no_transpose(fn):
    x = jnp.ones((32, 32))
    with pytest.raises(TypeError, match=r"jbs's \w+ is not linear .* use jax.vjp"):
        jax.jit(jax.linear_transpose(fn, x)).trace(jax.eval_shape(fn, x))


@pytest.mark.once
@pytest.mark.parametrize("transform", [jax.jacfwd, jax.hessian, lambda fn: lambda x: jax.jvp(fn, (x,), (x,))])
def test_attention_says_that_it_has_no_forward_mode(transform):
    with pytest.raises(NotImplementedError, match=r"jbs\.attention has no .* jbs\.matmul and jbs\.softmax"):
        jax.jit(transform(lambda q: jbs.attention(q, q, q).sum())).lower(jnp.ones((4, 1, 8)))
