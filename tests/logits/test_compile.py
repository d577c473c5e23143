"""Compiles the portable kernels of the operations on logits for Ampere and Hopper, without a GPU."""

import jax
import jax.numpy as jnp
import pytest

import jbs
from jbs.core.device import AMPERE
from tests.support.compiling import EACH_GPU, compile_kernels

pytestmark = [pytest.mark.compile, EACH_GPU]


@pytest.mark.quick(shape=(8192, 50257), device=AMPERE)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((8192, 50_257), "bfloat16"), ((20_000, 128_256), "float16"), ((2, 2**20 + 1), "float32"), ((999, 7), "bfloat16")],
    ids=str,
)
def test_logits(device, shape, dtype):
    def at_two_temperatures(logits, temperatures):
        index = jnp.zeros((*shape[:-1], 2), jnp.int32)
        return jax.vmap(lambda t: jbs.log_probs_and_entropy(logits, index, temperature=t))(temperatures)

    logits, temperatures = jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct((2,), jnp.float32)
    for fn, args in ((jbs.entropy_from_logits, [logits]), (at_two_temperatures, [logits, temperatures])):
        kernels = compile_kernels(fn, args, device, "portable")
        assert {kernel.name for kernel in kernels} == {"logit_moments_kernel", "logit_gradient_kernel"}
        for kernel in kernels:
            report, code = kernel.assemble(disassembles=True)
            assert " 0 bytes spill stores" in report
            assert shape[1] < 128 or "LDG.E.128" in code, "rows of any length are read 16 bytes at a time"
