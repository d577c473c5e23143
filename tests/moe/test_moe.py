"""`jbs.moe` in values and gradients, over shapes, dtypes, biases and activations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jbs
from tests.moe.checks import BIASES, call, check_moe, clamped_swiglu, draw, geglu, routing, squared_relu, with_loads
from tests.moe.reference import dense_moe
from tests.support.float64 import check_program, in_float64
from tests.support.jaxprs import equations
from tests.support.reference import assert_close

DTYPES = ["float32", "bfloat16", "float16"]


@pytest.mark.quick(architecture=90, dtype="bfloat16")
@pytest.mark.interpret(architecture=90, dtype="bfloat16")
@pytest.mark.parametrize("dtype", DTYPES)
def test_gated_experts_with_loads_of_every_kind(rng, architecture, dtype):
    experts = with_loads(rng, [0, 1, 70, 0, 17], 2)
    check_moe(experts, draw(rng, experts, (5, 40, 24), dtype, biases=BIASES))


@pytest.mark.slow
@pytest.mark.interpret(architecture=90, dtype="float32")
@pytest.mark.parametrize("dtype", DTYPES)
def test_experts_without_a_gate(rng, architecture, dtype):
    experts = routing(rng, (2, 11), 3, 4)
    check_moe(experts, draw(rng, experts, (4, 19, 33), dtype, gated=False), squared_relu)


@pytest.mark.slow
def test_the_default_without_a_gate_is_silu(rng):
    experts = routing(rng, (9,), 2, 3)
    check_moe(experts, draw(rng, experts, (3, 8, 12), gated=False, biases=BIASES[1:]))


@pytest.mark.slow
@pytest.mark.parametrize("biases", [(), *((name,) for name in BIASES)], ids=str)
def test_each_bias_alone(rng, biases):
    experts = routing(rng, (15,), 2, 3)
    check_moe(experts, draw(rng, experts, (3, 16, 24), biases=biases))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "name", "other"),
    [("bfloat16", "weights", "bfloat16"), ("float16", "weights", "float16"), ("bfloat16", "biases", "float32")],
)
def test_weights_and_biases_of_other_dtypes(rng, dtype, name, other):
    experts = routing(rng, (15,), 2, 3)
    arrays = draw(rng, experts, (3, 16, 24), dtype, biases=BIASES)
    names = BIASES if name == "biases" else [name]
    check_moe(experts, arrays | {name: arrays[name].astype(jnp.dtype(other)) for name in names})


ACTIVATIONS = {
    "GeGLU": geglu,
    "exact GeGLU": lambda g, u: jax.nn.gelu(g, approximate=False) * u,
    "ReGLU": lambda g, u: jax.nn.relu(g) * u,
    "clamped SwiGLU": clamped_swiglu,
    "not 0 at 0": lambda g, u: jnp.cos(g) + jnp.exp(u / 4),
    "blind to the gate": lambda g, u: jnp.tanh(u),
    "the gate itself": lambda g, u: g,
    "stopped gradient": lambda g, u: jax.lax.stop_gradient(g) * u + g,
    "not compiled": lambda g, u: jax.scipy.special.i0e(g) * u,
    "with a loop": lambda g, u: jax.lax.fori_loop(0, 3, lambda _, y: jnp.sin(y) + g, u),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(rng, name):
    experts = routing(rng, (15,), 2, 3)
    check_moe(experts, draw(rng, experts, (3, 16, 24), biases=BIASES[:2]), ACTIVATIONS[name])


@pytest.mark.slow
def test_an_activation_keeps_its_own_derivative(rng):
    @jax.custom_vjp
    def steep(g):
        return jnp.tanh(g)

    steep.defvjp(lambda g: (steep(g), None), lambda _, cotangent: (3 * cotangent,))
    experts = routing(rng, (15,), 2, 3)
    check_moe(experts, draw(rng, experts, (3, 16, 24)), lambda g, u: steep(g) * u)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(), (24,)], ids=["scalar", "by channel"])
def test_arrays_that_an_activation_closes_over_get_gradients(rng, shape):
    experts = routing(rng, (15,), 2, 3)

    def program(fn, arrays, slope):
        def total(arrays, slope):
            def activation(g, u):
                return g * jax.nn.sigmoid(jnp.broadcast_to(slope, g.shape) * g) * u + jnp.broadcast_to(slope, g.shape)

            return jnp.sin(call(fn, experts, arrays, activation=activation)).sum()

        return jax.value_and_grad(total, (0, 1))(arrays, slope)

    slope = np.asarray(rng.uniform(0.5, 2, shape), np.float32)
    check_program(program, jbs.moe, dense_moe, draw(rng, experts, (3, 16, 24)), slope)


@pytest.mark.slow
def test_activations_that_differ_only_in_a_constant_are_kept_apart(rng):
    experts = routing(rng, (9,), 2, 3)
    arrays = draw(rng, experts, (3, 8, 12))
    for scale in (1.0, 2.0, jnp.float32(3), jnp.float32(4)):
        keywords = {"activation": lambda g, u, scale=scale: jnp.tanh(scale * g) * u}
        expected = in_float64(lambda arrays, keywords=keywords: call(dense_moe, experts, arrays, **keywords), arrays)
        assert_close(call(jbs.moe, experts, arrays, **keywords), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "k", "shape"),
    [
        ((), 2, (3, 8, 8)),
        ((1,), 1, (1, 1, 1)),
        ((2, 1, 3), 5, (2, 7, 3)),
        ((3,), 2, (40, 16, 16)),
        ((9,), 3, (2, 130, 140)),
    ],
    ids=str,
)
def test_odd_shapes(rng, tokens, k, shape):
    experts = routing(rng, tokens, k, shape[0], dropped=0)
    check_moe(experts, draw(rng, experts, shape, biases=BIASES))


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_several_tiles_along_every_axis(rng, architecture, dtype):
    experts = with_loads(rng, [900, 5, 0, 300], 4)
    check_moe(experts, draw(rng, experts, (4, 264, 520), dtype, biases=BIASES))


@pytest.mark.slow
@given(st.data())
def test_any_size_and_options(data):
    rng = np.random.default_rng(data.draw(st.integers(0, 999)))
    tokens = tuple(data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=2)))
    shape, gated = [data.draw(st.integers(1, most)) for most in (9, 40, 40)], data.draw(st.booleans())
    experts = routing(rng, tokens, data.draw(st.integers(1, 4)), shape[0], data.draw(st.sampled_from([0, 0.3, 0.8])))
    biases = [name for name in BIASES[not gated :] if data.draw(st.booleans())]
    check_moe(experts, draw(rng, experts, shape, gated=gated, biases=biases), geglu if gated else jnp.tanh, floor=0.1)


@pytest.mark.once
def test_no_sum_is_a_scatter(rng):
    """A scatter-add would sum in any order on a GPU."""
    experts = routing(rng, (2, 7), 2, 3)
    gradient = jax.grad(lambda arrays: call(jbs.moe, experts, arrays).sum())
    jaxpr = jax.make_jaxpr(gradient)(draw(rng, experts, (3, 8, 12), biases=BIASES)).jaxpr
    floating = [eqn for eqn in equations(jaxpr) if any(jnp.issubdtype(x.aval.dtype, jnp.floating) for x in eqn.outvars)]
    assert floating and not any(eqn.primitive.name == "scatter-add" for eqn in floating)
