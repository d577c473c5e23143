"""Which cases of `matmul` take Hopper's kernels, and that those compile to something that fits. Needs no GPU."""

import jax
import numpy as np
import pytest

import jbs
from jbs.core.device import HOPPER, assume
from jbs.ops.matmul.api import linear
from tests.support.compiling import check_fit, chosen, lower_for_cuda, recorded_kernels
from tests.support.reference import Pattern

pytestmark = pytest.mark.compile
SPMM, SDDMM = "hopper_spmm_kernel", "hopper_sddmm_kernel"


def blocks(block, length=4096, **options):
    return Pattern.random(np.random.default_rng(0), (length, length), block, 0.1, **options).layout


def product(block, rows=8192, dtype="bfloat16", size=8192, dynamic=False, **options):
    """A dense matrix times a sparse one that is half full, and its arguments."""
    layout = Pattern.random(np.random.default_rng(0), (size, size), block, 0.5, dynamic).layout
    shapes = (rows, size), (layout.capacity, *layout.block)
    args = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    return lambda x, stored: jbs.matmul(x, jbs.BlockSparse(stored, layout), **options), args


@pytest.mark.quick(block=128)
@pytest.mark.parametrize(
    ("block", "options"), [(128, {}), (64, {"dtype": "float16"}), ((256, 64), {"dynamic": True})], ids=str
)
def test_products_fit(block, options):
    check_fit(*product(block, 2048, size=16384, **options), {SPMM, SDDMM})


@pytest.mark.slow
def test_a_result_of_the_other_16_bit_dtype_fits():
    check_fit(*product(128, 2048, "float16", 16384, preferred_element_type="bfloat16"), {SPMM, SDDMM})


@pytest.mark.slow
@pytest.mark.parametrize("block", [64, 128])
def test_a_product_with_a_bias_fits(block):
    layout = blocks(block, 16384, dynamic=True)
    shapes = (2048, 16384), (layout.capacity, block, block), (16384,)
    args = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes]
    check_fit(lambda x, stored, bias: linear(x, jbs.BlockSparse(stored, layout), bias, None), args, {SPMM, SDDMM})


@pytest.mark.quick(rows=4096)
@pytest.mark.parametrize(("rows", "cluster"), [(4096, 2), (2304, 1), (4352, 2)])
def test_programs_that_share_loads_are_launched_together(rows, cluster):
    fn, args = product(128, rows)
    with recorded_kernels() as kernels, assume(HOPPER), jbs.use_backend("triton"):
        lower_for_cuda(fn, *args)
    assert (kernels[-1].name, kernels[-1].cluster) == (SPMM, cluster)
    code = kernels[-1].assemble(disassembles=True)[1]
    assert ("MULTICAST" in code) == ("UCGABAR" in code) == ("mapa" in kernels[-1].ptx) == (cluster == 2)


@pytest.mark.parametrize(
    "options",
    [{"block": 32}, {"dtype": "float32"}, {"rows": 8}, {"size": 512, "rows": 512}, {"size": 8191}],
    ids=str,
)
def test_products_that_take_the_portable_kernels(options):
    assert SPMM not in chosen(*product(**{"block": 128} | options))


@pytest.mark.parametrize("where", [{"gpu": "A100"}, {"backend": "portable"}], ids=["ampere", "forced"])
def test_other_gpus_and_the_portable_backend(where):
    assert chosen(*product(128))
    assert not chosen(*product(128), **where)
