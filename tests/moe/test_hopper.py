"""`jbs.moe` on Hopper's kernels. Needs a Hopper GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from tests.moe.checks import BIASES, call, check_moe, draw, routing, tolerance_of
from tests.moe.hopper_cases import CASES
from tests.moe.reference import dense_moe
from tests.support.float64 import check_program
from tests.support.hopper import check_repeatable, fast_kernels, requiring

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("small_hopper")]

KERNELS = {"ragged_dot", "ragged_dot_dw"}


@pytest.mark.parametrize("name", CASES)
def test_against_float64(rng, name):
    check_moe(*CASES[name](rng), transform=requiring(KERNELS))


@pytest.mark.parametrize("mapped", [("x", "weights"), ("gate", "up", "down", *BIASES)], ids=["tokens", "layers"])
def test_grad_of_vmap(rng, mapped):
    experts = routing(rng, (2, 150), 2, 3)
    one, other = (draw(rng, each, (3, 512, 256), "bfloat16", biases=BIASES, poison=False) for each in experts)
    arrays = {name: np.stack([x, other[name]]) if name in mapped else x for name, x in one.items()}
    axes, cotangent = {name: 0 if name in mapped else None for name in arrays}, np.stack([other["x"], one["x"]])

    def program(fn, arrays, cotangent):
        each = jax.vmap(lambda experts, arrays: call(fn, experts, arrays), (0, axes))
        result, pullback = jax.vjp(lambda arrays: each(experts, arrays), arrays)
        return result, pullback(cotangent)

    assert fast_kernels(lambda *x: program(jbs.moe, *x), arrays, cotangent) == KERNELS
    check_program(program, jbs.moe, dense_moe, arrays, cotangent, tolerance=tolerance_of(cotangent.dtype))


def test_skewed_routing_on_the_whole_gpu_gives_the_same_bits_every_time(rng):
    experts = jnp.asarray(rng.zipf(1.3, (8192, 4)).clip(max=33) - 1, jnp.int32)  # 32 is no expert.
    shapes = (8192, 1024), (8192, 4), (32, 1024, 512), (32, 1024, 512), (32, 512, 1024)
    check_repeatable(lambda x, *others: jbs.moe(x / 32, experts, *others), shapes, KERNELS)
