"""Compiles the portable kernels of `gather` and `scatter` for Ampere and Hopper, without a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs.core.device import AMPERE, HOPPER
from tests.support.compiling import EACH_GPU, VARIANTS, operands

pytestmark = [pytest.mark.compile, EACH_GPU]


@pytest.mark.quick(size=8192, device=HOPPER)
@pytest.mark.parametrize(("block", "dtype", "_", "size", "dynamic"), VARIANTS[1:6:3], ids=map(str, VARIANTS[1:6:3]))
def test_moves_reductions_and_indexing(compile_all, block, dtype, _, size, dynamic):
    layout, blocks, _ = operands(block, jnp.dtype(dtype), size, dynamic)

    def chain(blocks):
        x = jbs.tile(jbs.add_stored(jbs.BlockSparse(blocks, layout), jnp.ones(layout.shape, dtype)), (2, 1, 1))
        for axis in (-1, -2, -3):
            x = jbs.gather(x, x.astype(jnp.int32), axis)
        return jbs.row_max(jbs.merge(jbs.split(x, 2)))

    kernels = {
        "rearrange_kernel",
        "row_reduce_kernel",
        "gather_kernel",
        "scatter_window_kernel",
        "scatter_batch_kernel",
    }
    assert compile_all(chain, blocks) == kernels | {"broadcast_add_kernel", "to_blocks_kernel"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reduce", "dtype", "capacity", "height", "kernels"),
    [
        ("sum", "bfloat16", None, 9590, {"scatter_window_kernel", "to_blocks_kernel"}),
        ("set", "float32", 900, 9590, {"scatter_window_kernel", "to_blocks_kernel"}),
        ("sum", "float16", 2049, 65_537, {"scatter_window_kernel", "to_blocks_kernel"}),
    ],
)
def test_scatter_collects_lines_in_shared_memory_if_they_fit(compile_all, reduce, dtype, capacity, height, kernels):
    layout = jbs.Layout.from_mask(
        np.eye(-(-height // 32), 300, dtype=bool), 32, shape=(height, 9590), capacity=capacity
    )

    def scatter(blocks):
        x = jbs.BlockSparse(blocks, layout)
        return jbs.scatter(x, x.astype(jnp.int32), -2, layout, reduce=reduce).blocks

    assert compile_all(scatter, jax.ShapeDtypeStruct((layout.capacity, 32, 32), dtype)) == kernels | {"gather_kernel"}


@pytest.mark.quick(dtype="uint8", device=HOPPER)
@pytest.mark.parametrize(("reduce", "dtype"), [("sum", "uint8"), ("sum", "int32"), ("set", "bool")])
def test_scatter_of_other_dtypes_takes_shared_memory(compile_all, reduce, dtype):
    layout, blocks, _ = operands((32, 32), jnp.float32, 256)

    def scatter(blocks):
        x = jbs.BlockSparse(blocks, layout)
        return jbs.scatter(x.astype(dtype), x.astype(jnp.int32), -1, layout, reduce=reduce).blocks.astype(jnp.float32)

    assert compile_all(scatter, blocks) == {"scatter_window_kernel"}


@pytest.mark.quick(size=8192, axis=-1, device=AMPERE)
@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize(("block", "dtype", "_", "size", "dynamic"), VARIANTS[1:6:3], ids=map(str, VARIANTS[1:6:3]))
def test_scatter_into_lines_too_long_for_shared_memory(compile_all, block, dtype, _, size, dynamic, axis):
    layout, blocks, _ = operands(block, jnp.dtype(dtype), size, dynamic)
    out = jbs.Layout.full((size, 70_000) if axis == -1 else (70_000, size), 256)

    def scatter(blocks):
        x = jbs.BlockSparse(blocks, layout)
        return jbs.scatter(x, x.astype(jnp.int32), axis, out).blocks

    transposes = {"to_blocks_kernel"} if axis == -2 else set()
    assert compile_all(scatter, blocks) == {"scatter_window_kernel", "gather_kernel"} | transposes


@pytest.mark.quick(device=AMPERE)
def test_scatter_of_64_bit_values(compile_all):
    layout, blocks, _ = operands((32, 32), jnp.float32, 256)

    def scatter(blocks):
        x = jbs.BlockSparse(blocks, layout)
        return jbs.scatter(x.astype(jnp.float64), x.astype(jnp.int32), -1, layout).blocks

    with jax.enable_x64():
        assert compile_all(scatter, blocks) == {"scatter_rows_kernel", "gather_kernel"}
