"""Compiles the portable kernels of MX4 for Ampere and Hopper, without a GPU."""

import jax
import jax.numpy as jnp
import pytest

import jbs
from jbs.core.device import HOPPER
from tests.support.compiling import EACH_GPU

pytestmark = [pytest.mark.compile, EACH_GPU]


@pytest.mark.quick(shape=(3, 9), device=HOPPER)
@pytest.mark.parametrize(("shape", "group_size"), [((2**25, 128), 32), ((3, 9), 8)], ids=str)
def test_mx4(compile_all, shape, group_size):
    def convert(x):
        q = jbs.mx4.quantize(x, group_size=group_size, rounding="stochastic", key=jax.random.key(0))
        return jbs.mx4.dequantize(q, x.dtype), jbs.embedding_bag(q, jnp.arange(64), jnp.array([0, 64]))

    names = compile_all(convert, jax.ShapeDtypeStruct(shape, jnp.bfloat16))
    assert names == {"quantize_kernel", "dequantize_kernel", "lookup_kernel"}
