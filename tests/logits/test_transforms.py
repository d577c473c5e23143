"""Entropy and selective log-softmax under JAX's transformations."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from tests.logits.reference import fused, reference
from tests.support.jaxprs import equations
from tests.support.meshes import mesh
from tests.support.reference import Input, check


def check_both(rng, wrap, logits=(3, 133), temperature=(), dtype="float32", **options):
    """`wrap` turns `fused` or `reference` into a function of the logits and the temperature."""
    inputs = Input.random(rng, logits, dtype=dtype), Input(rng.uniform(0.5, 2, temperature).astype(np.float32))
    check(wrap(fused), wrap(reference), *inputs, dtype=jnp.float32, **options)


def indices(rng, *shape):
    return rng.integers(-1, 9, size=shape, dtype=np.int32)


def test_eager(rng):
    index = indices(rng, 3, 2)
    check_both(rng, lambda fn: functools.partial(fn, index=index), transform=lambda fn: fn)


@pytest.mark.quick(axes=(None, None, 0))
@pytest.mark.interpret(axes=(None, 0, 0))
@pytest.mark.parametrize("axes", list(itertools.product([0, None], repeat=3))[:-1], ids=str)
def test_grad_of_vmap_over_any_of_the_arguments(rng, axes):
    logits, temperature, index = ((2,) if axis == 0 else () for axis in axes)
    index = indices(rng, *index, 3, 2)
    check_both(rng, lambda fn: lambda x, t: jax.vmap(fn, axes)(x, t, index), (*logits, 3, 133), temperature, "bfloat16")


def test_nested_vmap_along_inner_axes(rng):
    index = indices(rng, 3, 2, 4)

    def wrap(fn):
        over_indices = jax.vmap(jax.vmap(fn, (1, None, None)), (None, None, 2))
        return lambda x, t: jax.vmap(over_indices, (None, 1, None))(x, t, index)

    check_both(rng, wrap, (3, 2, 68), (3, 5))


@pytest.mark.quick(vocabulary=133)
@pytest.mark.parametrize("vocabulary", [128, 130, 133])
def test_jacobian(rng, vocabulary):
    index = indices(rng, 2, 2)
    check_both(rng, lambda fn: lambda x, t: jax.jacrev(fn)(x, t, index), (2, vocabulary))


@pytest.mark.slow
def test_second_and_third_derivatives(rng):
    index, is_masked = indices(rng, 3, 4), np.arange(133) > 100

    def wrap(fn):
        def loss(x, t):
            return jnp.sin(fn(jnp.where(is_masked, -jnp.inf, x), t, index)).sum()

        def penalty(x, t):
            return sum(jnp.square(gradient).sum() for gradient in jax.grad(loss, (0, 1))(x, t))

        return lambda x, t: jnp.append(*jax.grad(penalty, (0, 1))(x, t))

    check_both(rng, wrap, tolerance=1e-4)


@pytest.mark.slow
def test_grad_of_vmap_of_grad_of_vmap(rng):
    index = indices(rng, 2, 4, 3, 1)

    def wrap(fn):
        def gradient(x, t, index):
            return jax.grad(lambda x: jnp.sin(jax.vmap(fn, (None, 0, 0))(x, t, index)).sum())(x)

        return lambda x, t: jax.vmap(gradient, (None, None, 0))(x, t, index)

    check_both(rng, wrap, temperature=(4,), tolerance=1e-4)


@pytest.mark.once
def test_second_derivatives_stay_finite():
    lowest = np.finfo(np.float32).min
    logits = jnp.array([[0, 1, -jnp.inf], [0, 1, lowest], [-jnp.inf] * 3, [jnp.nan] * 3, [0, 1, 2]])

    def penalty(x, t):
        gradients = jax.grad(lambda x, t: fused(x, t, jnp.array([[0], [0], [0], [-1], [-1]]))[:3].sum(), (0, 1))(x, t)
        return sum(jnp.square(gradient).sum() for gradient in gradients)

    of_logits, of_temperature = jax.jit(jax.grad(penalty, (0, 1)))(logits, jnp.array([0.5, 0.5, 0.5, 0.5, 0]))
    np.testing.assert_array_equal(of_logits != 0, [[1, 1, 0], [1, 1, 0], [0, 0, 0], [0, 0, 0], [0, 0, 0]])
    np.testing.assert_array_equal(of_logits[0], of_logits[1])
    assert np.isfinite(of_logits).all() and np.isfinite(of_temperature).all()
    assert jax.jit(jax.grad(penalty))(logits[:, :0], 0.5).shape == (5, 0)


def test_scan_and_checkpoint(rng):
    index = indices(rng, 2, 3, 1)

    def wrap(fn):
        return lambda x, t: jax.lax.scan(
            jax.checkpoint(lambda t, pair: (t * 2, fn(pair[0], t, pair[1]))), t, (x, index)
        )[1]

    with jax.checking_leaks():
        check_both(rng, wrap, (2, 3, 133))


@pytest.mark.parametrize("logits_spec", [jax.P("data"), jax.P()], ids=["split", "replicated"])
def test_shard_map(rng, logits_spec):
    index = indices(rng, 4, 2)

    def wrap(fn):
        specs = {"in_specs": (logits_spec, jax.P(), jax.P("data")), "out_specs": jax.P("data")}
        return lambda x, t: (jax.shard_map(fn, mesh=mesh(), **specs) if fn is fused else fn)(x, t, index)

    check_both(rng, wrap, (4 if logits_spec else 1, 133))


@pytest.mark.quick(count=0)
@pytest.mark.parametrize("count", [None, 0], ids=["entropy alone", "no index"])
def test_grad_of_shard_map_without_indices(rng, count):
    index = indices(rng, 1, 0)
    fn = jbs.entropy_from_logits if count is None else lambda x: jbs.log_probs_and_entropy(x, index)[1]
    sharded = jax.shard_map(fn, mesh=mesh(), in_specs=jax.P("data"), out_specs=jax.P("data"))
    check(sharded, lambda x: reference(x, 1.0, index)[:, 0], Input.random(rng, (4, 70)))


@pytest.mark.once
def test_shard_map_on_an_explicit_mesh(rng):
    logits, index = rng.normal(size=(4, 133)).astype(np.float32), indices(rng, 4, 2)
    gradient = jax.grad(lambda x, index: fused(x, 0.7, index).sum())
    expected = gradient(logits, index)
    with jax.set_mesh(mesh(jax.sharding.AxisType.Explicit)):
        sharded = jax.jit(jax.shard_map(gradient, in_specs=jax.P("data"), out_specs=jax.P("data")))
        args = jax.device_put((logits, index), jax.P("data"))
        np.testing.assert_allclose(sharded(*args), expected, atol=1e-6)
        assert "all-" not in sharded.lower(*args).compile().as_text()


def test_a_new_temperature_does_not_recompile():
    entropy = jax.jit(lambda t: jbs.entropy_from_logits(jnp.array([0.0, 1.0]), temperature=t))
    assert entropy(0.5) < entropy(2.0)
    assert entropy._cache_size() == 1


@pytest.mark.once
def test_shared_logits_get_one_gradient_and_nothing_else_is_as_large():
    logits, index = jnp.ones((3, 1000), jnp.bfloat16), jnp.zeros((7, 3, 2), int)

    def loss(logits):
        return jax.vmap(fused, (None, 0, 0))(logits, jnp.ones(7), index).sum()

    program = list(equations(jax.make_jaxpr(jax.grad(loss))(logits).jaxpr))
    assert sum(e.primitive.name == "jbs" for e in program) == 2
    assert max(var.aval.size for e in program for var in e.outvars) == logits.size


@pytest.mark.once
def test_the_backward_pass_keeps_no_copy_of_the_logits():
    logits = jnp.ones((3, 1000), jnp.bfloat16)
    program = jax.make_jaxpr(functools.partial(jax.vjp, jbs.entropy_from_logits))(logits).jaxpr
    assert max(var.aval.size for e in equations(program) for var in e.outvars) == len(logits)


def test_64_bit_mode(rng):
    index = indices(rng, 3, 2).astype(np.int64)
    with jax.enable_x64():
        check_both(rng, lambda fn: functools.partial(fn, index=index), (3, 5000))
