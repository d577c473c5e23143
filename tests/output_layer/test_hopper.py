"""The output layer on Hopper's kernels. Needs a Hopper GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jbs.core import device
from tests.output_layer.checks import (
    POSITIONAL,
    arguments_of,
    check_form,
    draw,
    functions_of,
    normal,
    positional_arguments,
    with_gradients,
)
from tests.output_layer.hopper_cases import CASES, REAL_SIZE
from tests.support.float64 import check_program
from tests.support.hopper import fast_kernels, requiring
from tests.support.reference import TOLERANCE, row_scales

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("small_hopper")]

KERNELS = {"ragged_dot", "ragged_dot_dw"}


@pytest.mark.parametrize("name", CASES)
def test_against_float64(rng, name):
    form, arguments, keywords = CASES[name](rng)
    check_form(form, *arguments, {"transform": requiring(KERNELS)}, **keywords)


def test_vmap_over_weights_in_several_chunks(rng, chunks_of):
    """The first layer's labelled rows end just after a chunk's edge, and the second has none."""
    chunks_of(512)
    examples = zip(*(positional_arguments(rng, (1100,), 512, 1000) for _ in range(3)), strict=True)
    hidden, weight, bias, scales, labels = map(np.stack, examples)
    labels[0], labels[1] = np.where(np.arange(1100) < 513, abs(labels[0]), -1), -1
    arguments = *(x.astype(jnp.bfloat16) for x in (hidden, weight, bias)), scales, labels

    def program(fn, *args):
        return jax.vmap(jax.value_and_grad(fn, (0, 1, 2, 3)))(*args)

    assert fast_kernels(lambda *x: program(POSITIONAL["loss"][0], *x), *arguments) == KERNELS
    check_program(program, *POSITIONAL["loss"], *arguments)


def test_log_probs_in_several_chunks_of_rows_and_classes(rng, chunks_of):
    chunks_of(512)
    arguments = draw(rng, (1500,), 512, 1003, "bfloat16", ignored=0.3)
    check_form("entropy", *arguments, {"transform": requiring(KERNELS)}, bias=normal(rng, 1003))


@pytest.mark.parametrize("form", ["loss", "entropy"])
def test_a_real_vocabulary_on_the_whole_gpu_gives_the_same_bits_every_time(rng, form):
    """It takes two chunks. The reference is float32, on the GPU."""
    ours, reference = functions_of(form)
    arguments = jax.device_put(arguments_of(ours, *draw(rng, *REAL_SIZE, "bfloat16", ignored=0.1), {}))
    labels, arrays, cotangent = arguments
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        expected = jax.jit(with_gradients(reference, {}))(labels, jax.tree.map(jnp.float32, arrays), cotangent)

    @jax.jit
    def error(actual, expected):
        actual, expected = jnp.atleast_1d(actual.astype(jnp.float32), expected)
        return (abs(actual - expected) / row_scales(expected, xp=jnp)).max()

    step = jax.jit(with_gradients(ours, {}))
    with device.assume(device.attached()):
        assert fast_kernels(step, *arguments) == KERNELS
        first = step(*arguments)
        for name, actual in first.items():
            assert float(error(actual, expected[name])) <= TOLERANCE[actual.dtype.name], name
        for _ in range(30):
            assert jax.tree.all(jax.tree.map(jnp.array_equal, step(*arguments), first))
