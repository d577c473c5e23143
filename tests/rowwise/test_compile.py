"""Compiles the portable kernels of softmax and the other row operations for Ampere and Hopper, without a GPU."""

import jax.numpy as jnp
import pytest

import jbs
from jbs.core.device import HOPPER
from tests.support.compiling import EACH_GPU, VARIANTS, operands

pytestmark = [pytest.mark.compile, EACH_GPU]


@pytest.mark.quick(block=(32, 32), device=HOPPER)
@pytest.mark.parametrize(("block", "dtype", "_", "size", "dynamic"), VARIANTS[1:6], ids=map(str, VARIANTS[1:6]))
def test_copies_and_softmax(compile_all, block, dtype, _, size, dynamic):
    layout, _, dense = operands(block, jnp.dtype(dtype), size, dynamic)

    def chain(dense):
        return jbs.to_dense(jbs.softmax(jbs.to_sparse(dense, layout), where=jbs.masks.causal() if dynamic else None).mT)

    assert compile_all(chain, dense) == {
        "to_blocks_kernel",
        "to_dense_kernel",
        "softmax_kernel",
        "softmax_gradient_kernel",
    }
