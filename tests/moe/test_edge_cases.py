"""`jbs.moe` on empty axes, on extreme routing, and on NaN that must stay where it is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs.ops.moe.activation import program_of
from tests.moe.checks import BIASES, call, check_moe, draw, routing
from tests.moe.reference import dense_moe
from tests.support.float64 import assert_all_close, in_float64
from tests.support.reference import assert_close

pytestmark = pytest.mark.slow

SHAPE = (4, 16, 24)


def with_gradients(fn, experts, arrays):
    """For a cotangent that does not depend on the result."""
    result, pullback = jax.vjp(lambda arrays: call(fn, experts, arrays), arrays)
    return result, *pullback(jnp.cos(jnp.arange(result.size, dtype=result.dtype)).reshape(result.shape))


@pytest.mark.parametrize(
    ("tokens", "shape"),
    [((0,), SHAPE), ((3, 0), SHAPE), ((5,), (4, 0, 8)), ((5,), (4, 8, 0)), ((5,), (0, 8, 8))],
    ids=str,
)
def test_empty_axes(rng, tokens, shape):
    experts = routing(rng, tokens, 2, 4)
    check_moe(experts, draw(rng, experts, shape, biases=BIASES))


ROUTINGS = {
    "no token has an expert": np.full((20, 2), -1),
    "all are past the last": np.full((20, 2), 4),
    "one expert takes all, three times": np.full((50, 3), 2),
    "only the last slot is used": np.pad([[3]], ((19, 0), (1, 0)), constant_values=-1),
    "padding at the end": np.where(np.arange(20)[:, None] < 7, [[0, 3]], -1),
}


@pytest.mark.parametrize("name", ROUTINGS)
def test_extreme_routing(rng, name):
    experts = ROUTINGS[name].astype(np.int32)
    check_moe(experts, draw(rng, experts, SHAPE, biases=BIASES))


def test_weights_of_zero_have_a_gradient_and_negative_ones_subtract(rng):
    experts = routing(rng, (15,), 2, 4, dropped=0)
    check_moe(
        experts, draw(rng, experts, SHAPE, biases=BIASES) | {"weights": np.float32([[0, -2], [0, 0], [3, 0]] * 5)}
    )


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32", "int64"])
def test_experts_of_any_integer_dtype(rng, dtype):
    """The largest number of each dtype is out of range, and so is one that would wrap around into it."""
    experts = routing(rng, (9,), 2, 4, dropped=0)
    experts[0, 0] = experts[5, 1] = -1
    arrays = draw(rng, experts, SHAPE)
    given = experts.astype(dtype)
    given[0, 0], given[5, 1] = np.iinfo(dtype).max, 2**32 + 1 if dtype == "int64" else 4
    np.testing.assert_array_equal(call(jbs.moe, given, arrays), call(jbs.moe, experts, arrays))


def test_an_expert_that_no_token_names_may_hold_nan(rng):
    experts = rng.choice(np.int32([-1, 1, 2]), (15, 2))
    arrays = draw(rng, experts, SHAPE, biases=BIASES)
    expected = in_float64(lambda arrays: with_gradients(dense_moe, experts, arrays), arrays)
    for name in ("gate", "up", "down", *BIASES):
        arrays[name][[0, 3]] = np.nan
    assert_all_close(jax.jit(lambda arrays: with_gradients(jbs.moe, experts, arrays))(arrays), expected)


@pytest.mark.parametrize("token", [0, 7, 14])
def test_a_bad_token_spoils_only_itself_and_its_experts(rng, token):
    experts = routing(rng, (15,), 2, 4)
    experts[token] = 1, -1
    arrays = draw(rng, experts, SHAPE, biases=BIASES)
    step = jax.jit(lambda arrays: with_gradients(jbs.moe, experts, arrays))
    clean, expected = jax.device_get(step(arrays))
    arrays["x"][token] = np.nan
    result, gradients = jax.device_get(step(arrays))
    assert np.isnan(result[token]).all() and np.isnan(gradients["down"][1]).all()
    np.testing.assert_array_equal(np.delete(result, token, 0), np.delete(clean, token, 0))
    for name, gradient in gradients.items():
        spoiled = token if name in ("x", "weights") else 1
        np.testing.assert_array_equal(np.delete(gradient, spoiled, 0), np.delete(expected[name], spoiled, 0), name)


def test_a_token_without_experts_may_have_any_cotangent(rng):
    experts = routing(rng, (15,), 2, 4)
    experts[::7] = -1
    arrays = draw(rng, experts, SHAPE, biases=BIASES)
    cotangent = np.where(np.isnan(arrays["x"]), np.nan, rng.normal(size=(15, 16))).astype(np.float32)

    def gradients(fn):
        return lambda arrays, cotangent: jax.vjp(lambda arrays: call(fn, experts, arrays), arrays)[1](cotangent)

    expected = in_float64(gradients(dense_moe), arrays, np.nan_to_num(cotangent))
    assert_all_close(jax.jit(gradients(jbs.moe))(arrays, cotangent), expected)


def test_an_activation_that_is_nan_at_zero_spoils_nothing(rng):
    """Tiles and unused slots are padded with zeros, which the activation then sees."""
    experts = routing(rng, (15,), 2, 4)
    arrays = draw(rng, experts, (4, 12, 20), biases=BIASES[:1])
    arrays["gate_bias"] += 10
    check_moe(experts, arrays, lambda g, u: jnp.log(g) * u)


def test_a_tokens_outputs_are_summed_in_float32():
    """In bfloat16, 256 + 1 is 256."""
    one = jnp.ones((1, 1, 1), jnp.bfloat16)
    weights = np.float32([[256] + [1] * 8])
    result = jbs.moe(one[0], np.zeros((1, 9), np.int32), weights, None, one, one, activation=lambda u: u)
    np.testing.assert_array_equal(np.float32(result), [[264]])


@pytest.mark.large
def test_more_than_65536_assignments_and_256_experts(rng):
    experts = routing(rng, (35_000,), 2, 300)
    arrays = draw(rng, experts, (300, 4, 4), poison=False)
    some = {name: x[-200:] if name in ("x", "weights") else x for name, x in arrays.items()}
    expected = in_float64(lambda arrays: call(dense_moe, experts[-200:], arrays), some)
    assert_close(call(jbs.moe, experts, arrays)[-200:], expected)


@jax.custom_vjp
def with_clipped_gradient(x):
    return x


with_clipped_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.clip(cotangent, -0.1, 0.1),))


def squared_norm_of(fn, experts, activation):
    return lambda arrays: jnp.square(call(fn, experts, arrays, activation=activation)).sum()


def test_a_custom_gradient_that_is_not_linear(rng):
    experts = np.array([rng.permutation(3)[:2] for _ in range(9)])  # The reference would clip a repeated one's sum.
    arrays, activation = draw(rng, experts, (3, 8, 12)), lambda g, u: with_clipped_gradient(g) * u
    ours, dense = (jax.grad(squared_norm_of(fn, experts, activation)) for fn in (jbs.moe, dense_moe))
    assert_all_close(jax.jit(ours)(arrays), in_float64(dense, arrays))


@pytest.mark.slow
@pytest.mark.parametrize("fn", [jax.nn.softplus, jax.nn.mish, jax.nn.relu], ids=["softplus", "mish", "relu"])
def test_second_derivatives_of_an_activation_with_a_custom_rule(rng, fn):
    experts = routing(rng, (9,), 2, 3, dropped=0)
    arrays, direction = (draw(rng, experts, (3, 8, 12)) for _ in range(2))

    def hessian_product(moe):
        gradient = jax.grad(squared_norm_of(moe, experts, lambda g, u: fn(g) * u))
        return lambda arrays, direction: jax.jvp(gradient, (arrays,), (direction,))[1]

    expected = in_float64(hessian_product(dense_moe), arrays, direction)
    assert_all_close(jax.jit(hessian_product(jbs.moe))(arrays, direction), expected)


@pytest.mark.once
@pytest.mark.parametrize(
    "name", ["silu", "gelu", "relu", "relu6", "leaky_relu", "elu", "tanh", "sigmoid", "hard_swish"]
)
def test_the_usual_activations_are_fused(name):
    assert program_of(lambda g, u: getattr(jax.nn, name)(g) * jnp.clip(u, -7, 7), 2) is not None


def test_a_narrow_bias_does_not_round_a_float32_result(rng):
    experts = routing(rng, (9,), 2, 3)
    arrays = draw(rng, experts, (3, 8, 12), biases=BIASES, poison=False)
    arrays |= {name: arrays[name].astype(jnp.bfloat16) for name in BIASES}
    assert_close(call(jbs.moe, experts, arrays), in_float64(lambda x: call(dense_moe, experts, x), arrays))


def test_small_weights_do_not_underflow_in_float16():
    """The weight times the hidden value is 2^-26, which float16 would round to 0."""
    x, up, down = (
        jnp.full(shape, value, jnp.float16) for shape, value in (((1, 1), 1), ((1, 1, 1), 2**-14), ((1, 1, 1), 2**12))
    )
    y = jbs.moe(
        x, np.zeros((1, 1), np.int32), np.full((1, 1), 2**-12, np.float32), None, up, down, activation=lambda u: u
    )
    assert y.item() == 2**-14
