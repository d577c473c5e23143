"""Cases for Hopper's kernels. `test_hopper.py` runs them, and `test_compile.py` checks that they take those kernels."""

import jax
import jax.numpy as jnp

from tests.moe.checks import BIASES, draw, geglu, squared_relu, with_loads

EVERY_KIND = [0, 1, 130, 0, 64, 129, 17, 400]


def smooth_swiglu(g, u):
    """Like gpt-oss's, but a clamp's derivative would jump wherever a 16-bit product rounds onto the limit."""
    return g * jax.nn.sigmoid(1.702 * g) * (jnp.tanh(u) + 1)


def case(loads, features, width, dtype="bfloat16", activation=None, k=2, padding=0, **options):
    """After the tokens that make up the experts' `loads` come `padding` tokens that have no expert."""

    def arguments(rng):
        experts = with_loads(rng, loads, k, padding)
        return experts, draw(rng, experts, (len(loads), features, width), dtype, **options), activation

    return arguments


# Each takes a NumPy generator, and gives the arguments of `check_moe`.
CASES = {
    "loads of every kind": case(EVERY_KIND, 512, 512),
    "biases and partial tiles": case(EVERY_KIND, 456, 488, "float16", smooth_swiglu, k=3, biases=BIASES),
    "no gate": case([300, 0, 257, 128], 512, 512, activation=squared_relu, k=1, gated=False),
    "no gate, biases and partial tiles": case([3, 500, 77], 472, 712, "float16", gated=False, biases=BIASES[1:]),
    "one expert takes all": case([0, 0, 1300], 256, 768, activation=geglu, k=4),
    "mostly padding": case([5, 0, 70], 512, 256, padding=300, biases=BIASES),
}
