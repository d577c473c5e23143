"""Compiles the portable kernels of `ragged_dot` for Ampere and Hopper, without a GPU."""

import jax
import jax.numpy as jnp
import pytest

import jbs
from jbs.core.device import AMPERE
from tests.support.compiling import EACH_GPU

pytestmark = [pytest.mark.compile, EACH_GPU]


@pytest.mark.quick(rows=65536, device=AMPERE)
@pytest.mark.parametrize(
    ("rows", "shape", "dtype", "precision"),
    [
        (65536, (64, 2048, 1024), "bfloat16", "default"),
        (100, (64, 2047, 1001), "float16", "default"),
        (2**22, (8, 1024, 1024), "float32", "default"),
        (4096, (8, 1024, 1024), "float32", "highest"),
    ],
    ids=str,
)
def test_ragged_dot(compile_all, rows, shape, dtype, precision):
    args = [jax.ShapeDtypeStruct(x, dtype) for x in ((rows, shape[1]), shape)]
    kernels = compile_all(lambda x, w: jbs.ragged_dot(x, w, jnp.zeros(shape[0], int), precision), *args)
    assert kernels == {"ragged_dot_kernel", "ragged_dot_dw_kernel"}
