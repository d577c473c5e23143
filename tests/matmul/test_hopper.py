"""Hopper's kernels for `matmul`, against float64 and the portable kernels. Needs a Hopper GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jbs
from jbs.core import device
from tests.matmul.checks import check_product
from tests.nn.reference import with_params
from tests.support.hopper import check_bad_layouts, check_repeatable, fast_kernels, on
from tests.support.reference import Input, Pattern, check

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("small_hopper")]


@pytest.mark.parametrize("seed", range(18))
def test_products_over_random_shapes_and_layouts(seed):
    rng, mix = np.random.default_rng(seed), ["sdd", "dsd", "dds"][seed % 3]
    blocks = (64,) * 3 if seed < 6 else (128,) * 3 if seed < 12 else tuple(map(int, rng.choice([64, 128, 256], 3)))
    sizes = [1024] * 3
    sizes[{"sdd": 2, "dsd": 0, "dds": 1}[mix]] = int(rng.choice([504, 1000, 1024]))  # the side of no sparse matrix
    options = {"transposed": tuple(rng.random(2) < 0.5), "density": 0.6, "dynamic": seed // 3 % 2 == 1}
    dtype = ["bfloat16", "float16"][seed % 2]
    check_product(rng, mix, sizes, blocks, dtype=dtype, transform=on({"spmm", "sddmm"}), **options)


@pytest.mark.parametrize("block", [64, 128])
@pytest.mark.parametrize("batches", [((), (3,), ()), ((2, 1), (2,), ())], ids=str)
def test_products_that_broadcast_and_sum_over_batches(rng, block, batches):
    options = {"batches": batches, "dtype": "bfloat16", "transform": on({"spmm", "sddmm"})}
    check_product(rng, "sdd", (1024, 1024, 512), (block,) * 3, **options)


@pytest.mark.parametrize("block", [64, 128])
@pytest.mark.parametrize("density", [0, 0.03], ids=["empty", "nearly empty"])
def test_products_with_empty_rows_and_a_partial_last_one(rng, block, density):
    options = {"density": density, "dynamic": True, "dtype": "bfloat16", "transform": on({"spmm"})}
    check_product(rng, "sdd", (1000, 1024, 1024), (block,) * 3, **options)


@pytest.mark.parametrize(("block", "width"), [(64, 4096), (64, 4344), (128, 4344), (128, 3840)])
def test_short_work_items_on_the_whole_gpu_are_exact(rng, dynamic, block, width):
    """There are more 64-row tiles than are matched at once, and an odd number of them.

    A width of 4,344 leaves a cluster half empty, and one of 3,840 takes no clusters.
    """
    pattern = Pattern.random(rng, (131 * 64, 1024), block, 0.15, dynamic)
    a, b = (rng.integers(-2, 3, shape).astype("f") for shape in (pattern.entries.shape, (1024, width)))
    args = jbs.to_sparse(jnp.asarray(a, jnp.float16), pattern.layout), b.astype(np.float16)
    with device.assume(device.attached()):
        assert fast_kernels(jbs.matmul, *args) == {"spmm"}
        np.testing.assert_array_equal(np.asarray(jax.jit(jbs.matmul)(*args), "f"), (a * pattern.entries) @ b)


@pytest.mark.parametrize(("block", "dtype"), [(64, "float16"), (128, "bfloat16"), ((64, 256), "bfloat16")], ids=str)
@pytest.mark.parametrize("density", [0.03, 0.6], ids=["empty columns", "dense"])
def test_a_layers_bias_is_added_in_the_kernel(rng, block, dtype, density):
    pattern = Pattern.random(rng, (1024, 1000), block, density)
    layer = jbs.nn.SparseLinear(1024, 1000, pattern.layout, rngs=nnx.Rngs(0))
    x, w, bias = (
        Input.random(rng, *args, dtype) for args in (((2, 504, 1024), None), ((1024, 1000), pattern), ((1000,), None))
    )
    check(
        lambda x, w, bias: with_params(layer, kernel=w.blocks, bias=8 * bias)(x),
        lambda x, w, bias: x @ w + 8 * bias,
        *(x, w, bias),
        transform=on({"spmm"}),
    )


def test_a_bias_hides_no_overflow():
    layer = jbs.nn.SparseLinear(1024, 1024, jbs.layouts.banded((1024, 1024), 128, 0, 0), dtype="f2", rngs=nnx.Rngs(0))
    nnx.jit(lambda layer, cells: layer.relayout(jbs.Layout.from_mask(cells, 128, capacity=8)))(layer, np.tri(8) > 0)
    x = jnp.ones((1024, 1024))
    assert fast_kernels(lambda x: layer(x), x) == {"spmm"}
    assert jnp.isnan(layer(x)).all()


def test_short_sums_into_groups_of_an_odd_number_of_blocks(rng):
    """Work items follow each other so fast that one's result is still leaving shared memory when the next is ready."""
    pattern = Pattern.random(rng, (4096, 4096), (128, 64), 0.1, dynamic=True)
    a, b = (rng.integers(-2, 3, (4096, 8)).astype("f") for _ in range(2))
    step = jax.jit(lambda a, b, layout: jbs.matmul(a, b, transpose_b=True, out_layout=layout).blocks)
    args = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), pattern.layout
    assert fast_kernels(step, *args) == {"sddmm"}
    np.testing.assert_array_equal(np.asarray(step(*args), "f"), pattern.pack(a @ b.T, pattern.capacity, 0))


def multiply_with(layout):
    def product(blocks, dense):
        return jbs.BlockSparse(blocks, layout) @ dense

    ones = functools.partial(jnp.ones, dtype=jnp.bfloat16)
    result, pullback = jax.vjp(product, ones((2, 1, layout.capacity, *layout.block)), ones((2, 1, 512, 1024)))
    return result, *pullback(result)


@pytest.mark.parametrize("block", [128, 64])
def test_overflow_and_tables_of_garbage_harm_no_other_matrix(rng, block):
    check_bad_layouts(rng, multiply_with, block, {"spmm", "sddmm"})


def test_200_runs_on_the_whole_gpu_give_the_same_bits(rng):
    narrow, wide = (Pattern.random(rng, (4096, 4096), block, 0.3).layout for block in (64, 128))
    shapes = [(4, 4096, 2048), (4, narrow.capacity, 64, 64), (4, wide.capacity, 128, 128)]

    def fn(x, first, second):
        return jbs.BlockSparse(first, narrow) @ x + jbs.BlockSparse(second, wide) @ x

    check_repeatable(fn, shapes, {"spmm", "sddmm"})
