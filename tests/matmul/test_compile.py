"""Compiles the portable kernels of `matmul` for Ampere and Hopper, without a GPU."""

import jax.numpy as jnp
import pytest

import jbs
from jbs.core.device import AMPERE, HOPPER
from tests.support.compiling import EACH_GPU, VARIANTS, operands

pytestmark = [pytest.mark.compile, EACH_GPU]


@pytest.mark.quick(block=(32, 32), device=AMPERE)
@pytest.mark.quick(block=(128, 128), dtype="bfloat16", device=HOPPER)
@pytest.mark.parametrize(("block", "dtype", "precision", "size", "dynamic"), VARIANTS, ids=map(str, VARIANTS))
def test_products(compile_all, device, block, dtype, precision, size, dynamic):
    layout, blocks, dense = operands(block, jnp.dtype(dtype), size, dynamic)

    def with_dense(blocks, dense):
        return jbs.matmul(jbs.BlockSparse(blocks, layout), dense, precision=precision)

    def with_sparse(blocks, dense):
        return jbs.matmul(jbs.BlockSparse(blocks, layout), dense, out_layout=layout, precision=precision).blocks

    is_multi_tile = device.is_hopper and (block, dtype) == ((128, 128), "bfloat16")
    assert compile_all(with_dense, blocks, dense) == {
        "sddmm_kernel",
        "spmm_multi_tile_kernel" if is_multi_tile else "spmm_kernel",
    }
    assert compile_all(with_sparse, blocks, dense) == {"spmm_kernel"}


@pytest.mark.quick(block=32, device=HOPPER)
@pytest.mark.parametrize("block", [32, 64])
def test_products_of_two_half_full_matrices(compile_all, device, block):
    layout, blocks, _ = operands((block, block), jnp.bfloat16, dynamic=block == 32, density=0.5)

    def product(a, b):
        return jbs.matmul(jbs.BlockSparse(a, layout), jbs.BlockSparse(b, layout), out_layout=layout).blocks

    assert compile_all(product, blocks, blocks) == {"spgemm_kernel" if device.is_hopper else "spmm_kernel"}
