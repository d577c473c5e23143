"""Random arguments for `jbs.moe`, and its check against the reference."""

import jax
import jax.numpy as jnp
import numpy as np

import jbs
from tests.moe.reference import dense_moe
from tests.support.reference import TOLERANCE, Input, check

BIASES = "gate_bias", "up_bias", "down_bias"


def routing(rng, tokens, k, count, dropped=0.15):
    """`[*tokens, k]` experts out of `count`. A token may name one twice, and some numbers are out of range."""
    experts = rng.integers(count, size=(*tokens, k))
    outside = rng.choice([-1, -1, count, -(2**31), 2**31 - 1], experts.shape)
    return np.where(rng.random(experts.shape) < dropped, outside, experts).astype(np.int32)


def with_loads(rng, loads, k, padding=0):
    """`[T, k]` experts in a random order, of which expert `e` has `loads[e]`. The last `padding` tokens have none."""
    experts = np.repeat(np.arange(len(loads), dtype=np.int32), loads)
    experts = rng.permutation(np.pad(experts, (0, k - len(experts) % k), constant_values=-1)).reshape(-1, k)
    return np.pad(experts, ((0, padding), (0, 0)), constant_values=-1)


def draw(rng, experts, shape, dtype="float32", gated=True, biases=(), poison=True):
    """The floating arguments by name, for a `shape` of `(E, D, N)`. With `poison`, what must not be read is NaN."""
    (count, features, width), is_valid = shape, (experts >= 0) & (experts < shape[0])

    def normal(*shape, fan_in=1):
        return (rng.normal(size=shape) / max(fan_in, 1) ** 0.5).astype(jnp.dtype(dtype))

    arrays = {
        "x": normal(*experts.shape[:-1], features),
        "weights": rng.uniform(0.2, 1, experts.shape).astype(np.float32),
        "gate": normal(count, features, width, fan_in=features),
        "up": normal(count, features, width, fan_in=features),
        "down": normal(count, width, features, fan_in=width),
    }
    if poison:
        arrays["x"][~is_valid.any(-1)], arrays["weights"][~is_valid] = np.nan, np.nan
    if not gated:
        del arrays["gate"]
    return arrays | {name: normal(count, features if name == "down_bias" else width, fan_in=4) for name in biases}


def call(fn, experts, arrays, **keywords):
    """Calls `jbs.moe` or the reference on what `draw` returns."""
    biases = tuple(map(arrays.get, BIASES)) if arrays.keys() & BIASES else None
    matrices = map(arrays.get, ("gate", "up", "down"))
    return fn(arrays["x"], experts, arrays["weights"], *matrices, biases=biases, **keywords)


def tolerance_of(dtype):
    """In 16 bits, the hidden layer, each expert's output and their gradients are rounded on the way."""
    return TOLERANCE[dtype.name] * (1 if dtype.itemsize == 4 else 2)


def check_moe(experts, arrays, activation=None, **options):
    """The experts are traced."""

    def bound(fn):
        def of_arrays(*values):
            traced = jax.lax.optimization_barrier(jnp.asarray(experts))
            return call(fn, traced, dict(zip(arrays, values, strict=True)), activation=activation)

        return of_arrays

    inputs = map(Input, arrays.values())
    check(bound(jbs.moe), bound(dense_moe), *inputs, tolerance=tolerance_of(arrays["x"].dtype), **options)


def _positional(fn):
    return lambda x, weights, gate, up, down, up_bias, down_bias, experts: fn(
        x, experts, weights, gate, up, down, biases=(None, up_bias, down_bias)
    )


# jbs's function and its reference, with every array as a positional argument.
POSITIONAL = _positional(jbs.moe), _positional(dense_moe)


def positional_arguments(rng, tokens=(9,), shape=(3, 12, 20)):
    """Arguments for `POSITIONAL`. They hold no NaN, so that one example's experts can go with another's tokens."""
    experts = routing(rng, tokens, 2, shape[0])
    return [*draw(rng, experts, shape, biases=BIASES[1:], poison=False).values(), experts]


def geglu(g, u):
    return jax.nn.gelu(g) * u


def squared_relu(u):
    return jnp.square(jax.nn.relu(u))


def clamped_swiglu(g, u):
    """gpt-oss's activation, with a limit that small test values reach."""
    g = jnp.minimum(g, 1.5)
    return g * jax.nn.sigmoid(1.702 * g) * (jnp.clip(u, -1.5, 1.5) + 1)
