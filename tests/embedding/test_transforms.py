"""Lookups and updates under JAX's transformations, and with batch axes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs import embedding, mx4
from jbs.embedding import Request
from tests.embedding.reference import Case, adagrad
from tests.support.reference import Input, assert_close, check

SHAPES = [(5, 2), (3, 6)]


@pytest.fixture
def case(rng):
    return Case.random(rng, SHAPES, sizes=2, features=[0, 1, 0])


@pytest.fixture
def cases(rng, case):
    """Two requests of one shape."""
    offsets = np.append(0, np.sort(rng.integers(len(case.indices), size=6))).astype(np.int32)
    indices = np.where(np.arange(len(case.indices)) < offsets[-1], rng.permutation(case.indices), 0)
    return [case, dataclasses.replace(case, indices=indices, offsets=offsets)]


def stacked(cases):
    return jax.tree.map(lambda *x: np.stack(x), *(case.request() for case in cases))


def test_batch_axes_broadcast(rng, cases):
    def fn(weights, *arrays):
        return embedding.lookup(
            cases[0].tables(arrays), dataclasses.replace(stacked(cases), weights=weights), mode="mean"
        )

    def reference(weights, *arrays):
        return jnp.concatenate([case.reference(weights, *arrays, mode="mean") for case in cases], axis=1)

    check(fn, reference, *cases[0].inputs(rng, batch=(3, 1)))


@pytest.mark.thorough
def test_vmap_over_some_of_the_tables(rng, case):
    weights, first, _ = case.inputs(rng)
    in_axes = (None, None, 2)
    check(
        jax.vmap(case.lookup, in_axes), jax.vmap(case.reference, in_axes), weights, first, Input.random(rng, (3, 6, 2))
    )


def test_a_batch_of_mx4_tables(rng, case):
    packed = [mx4.quantize(rng.normal(size=(3, *shape)).astype("f4")) for shape in SHAPES]
    expected = case.reference(None, *(np.asarray(mx4.dequantize(q), np.float64) for q in packed))
    assert_close(jax.vmap(lambda *tables: case.lookup(None, *tables))(*packed), np.asarray(expected))


@pytest.mark.slow
def test_gradients_for_each_example(rng, cases):
    tables, (cotangent, parts) = cases[0].tables(jnp.ones(shape) for shape in SHAPES), cases[0].cotangent(rng)
    expected = [np.stack(x) for x in zip(*(case.gradients(None, parts) for case in cases), strict=True)]
    dense = jax.grad(lambda tables, request: (embedding.lookup(tables, request) * cotangent).sum())
    jax.tree.map(assert_close, jax.vmap(dense, (None, 0))(tables, stacked(cases)).to_arrays(), expected)
    sparse = jax.vmap(lambda request: embedding.sparse_grad(tables, request, cotangent))(stacked(cases))
    jax.tree.map(assert_close, sparse.to_arrays(), expected)

    opt = embedding.sgd(-1)
    each = jax.vmap(lambda request: opt.update(tables, opt.init(tables), request, cotangent)[0])(stacked(cases))
    jax.tree.map(lambda x, gradient: assert_close(x, 1 + gradient), each.to_arrays(), expected)
    # Batch axes that the tables lack are summed over, as by `jax.grad`.
    whole = embedding.sparse_grad(tables, stacked(cases), cotangent)
    for new, _ in opt.apply(tables, opt.init(tables), sparse), opt.apply(tables, opt.init(tables), whole):
        jax.tree.map(lambda x, gradient: assert_close(x, 1 + gradient.sum(0)), new.to_arrays(), expected)


def test_a_batch_of_models_steps_on_one_request(rng, case):
    arrays, (cotangent, parts) = [x.values for x in case.inputs(rng, batch=(2,))[1:]], case.cotangent(rng)
    tables, opt = case.tables(arrays), embedding.rowwise_adagrad(0.5)
    new, _ = opt.update(tables, opt.init(tables), case.request(), cotangent)
    for x, old, gradient in zip(new.arrays, arrays, case.gradients(None, parts), strict=True):
        assert_close(x, adagrad(old, 0, gradient, 0.5)[0])


@pytest.mark.once
def test_a_shared_or_frozen_table_gets_no_gradient_that_is_not_wanted():
    request = Request(jnp.zeros((64, 4), jnp.int32), jnp.array([0, 2, 4]))

    def loss(small, frozen):
        return jax.vmap(embedding.lookup, (None, Request(0, None)))(
            embedding.Tables.from_arrays([small, frozen]), request
        ).sum()

    small, frozen = jnp.ones((1000, 16)), jnp.ones((64_000, 16))
    compiled = jax.jit(jax.grad(loss)).lower(small, frozen).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * small.nbytes
    assert compiled(small, frozen)[0, 0] == 128


@pytest.mark.thorough
@pytest.mark.once
def test_checkpoint_in_a_scan(rng, case):
    def repeated(lookup):
        def fn(weights, *arrays):
            step = jax.checkpoint(lambda w, _: (jnp.tanh(w), lookup(w, *arrays)))
            return jax.lax.scan(step, weights, length=2)[1]

        return fn

    check(repeated(case.lookup), repeated(case.reference), *case.inputs(rng))


@pytest.mark.thorough
@pytest.mark.quick(argnums=(0, 2))
@pytest.mark.once
@pytest.mark.parametrize("argnums", [(0, 1, 2), (0, 2)], ids=["all tables", "one table"])
def test_second_derivatives(rng, case, argnums):
    def gradients(lookup):
        gradient = jax.grad(lambda *x: jnp.sin(lookup(*x, mode="mean")).sum(), argnums)
        return lambda *x: jnp.concatenate([part.ravel() for part in gradient(*x)])

    check(gradients(case.lookup), gradients(case.reference), *case.inputs(rng))


@pytest.mark.thorough
@pytest.mark.once
@pytest.mark.parametrize("is_fused", [False, True], ids=["apply", "update"])
def test_a_step_has_derivatives(rng, case, is_fused):
    def fn(lr, cotangent, weights, *arrays):
        tables, opt = case.tables(arrays), embedding.rowwise_adagrad(lr)
        state = jax.tree.map(jnp.ones_like, opt.init(tables))
        if is_fused:
            tables, state = opt.update(tables, state, case.request(weights), cotangent)
        else:
            tables, state = opt.apply(tables, state, embedding.sparse_grad(tables, case.request(weights), cotangent))
        return jnp.concatenate([x.ravel() for pair in zip(tables.arrays, state.sums, strict=True) for x in pair])

    def reference(lr, cotangent, weights, *arrays):
        gradients = jax.vjp(lambda arrays: case.reference(weights, *arrays), arrays)[1](cotangent)[0]
        pairs = [adagrad(x, 1, gradient, lr) for x, gradient in zip(arrays, gradients, strict=True)]
        return jnp.concatenate([x.ravel() for pair in pairs for x in pair])

    check(fn, reference, Input.random(rng, ()), Input.random(rng, (2, 10)), *case.inputs(rng))


@pytest.mark.quick(has_indices=False)
@pytest.mark.parametrize("has_indices", [True, False])
def test_shard_map_sums_the_gradient_of_replicated_tables(rng, cases, has_indices):
    if not has_indices:
        cases = [Case.random(rng, SHAPES, 2, [0, 1, 0], longest=0, padding=0)] * 2
    mesh = jax.make_mesh((min(jax.device_count(), 2),), ("data",), (jax.sharding.AxisType.Auto,))

    def fn(weights, *arrays):
        def local(weights, tables, request):
            return embedding.lookup(tables, dataclasses.replace(request, weights=weights))

        sharded = jax.shard_map(local, mesh=mesh, in_specs=(jax.P(), jax.P(), jax.P("data")), out_specs=jax.P("data"))
        return sharded(weights, cases[0].tables(arrays), stacked(cases))

    check(fn, lambda *x: jnp.stack([case.reference(*x) for case in cases]), *cases[0].inputs(rng))


def test_a_step_under_shard_map(rng, cases):
    mesh = jax.make_mesh((min(jax.device_count(), 2),), ("model",), (jax.sharding.AxisType.Auto,))
    arrays, (cotangent, parts) = [x.values for x in cases[0].inputs(rng, batch=(2,))[1:]], cases[0].cotangent(rng)
    tables, opt = cases[0].tables(arrays), embedding.rowwise_adagrad(0.5)
    spec = jax.P("model")
    step = jax.shard_map(lambda *x: opt.update(*x, cotangent), mesh=mesh, in_specs=spec, out_specs=spec)
    new, _ = jax.jit(step)(tables, opt.init(tables), stacked(cases))
    gradients = zip(*(case.gradients(None, parts) for case in cases), strict=True)
    for x, old, gradient in zip(new.arrays, arrays, gradients, strict=True):
        assert_close(x, adagrad(old, 0, np.stack(gradient), 0.5)[0])


@pytest.mark.once
def test_an_empty_batch(case):
    table = jnp.ones((4, 2))
    result, pullback = jax.vjp(lambda t: jbs.embedding_bag(t, jnp.zeros((0, 3), jnp.int32), jnp.arange(3)), table)
    assert result.shape == (0, 2, 2)
    assert pullback(result)[0].tolist() == [[0, 0]] * 4
