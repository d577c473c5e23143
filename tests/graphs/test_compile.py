"""The kernels for small blocks, compiled to machine code."""

import jax
import jax.numpy as jnp
import pytest

import jbs
from tests.support.compiling import EACH_GPU

pytestmark = [pytest.mark.compile, pytest.mark.slow]


@EACH_GPU
@pytest.mark.parametrize(
    ("block", "width", "dtype", "capacity"),
    [
        ((1, 1), 128, "float32", 10**8),
        ((1, 1), 1, "float64", 10**7),
        ((8, 4), 3, "bfloat16", 10**8),
        ((256, 256), 40, "int64", 100),
        ((2, 256), 4096, "float16", 1000),
    ],
    ids=str,
)
@jax.enable_x64()
def test_products_and_softmax(compile_all, block, width, dtype, capacity):
    def layer(blocks, h, columns):
        layout = jbs.Layout.from_indices(columns, block, shape=(10**6, 10**6), capacity=capacity)
        scores = jbs.BlockSparse(blocks + jbs.matmul(h, h, transpose_b=True, out_layout=layout).blocks, layout)
        return (scores if dtype == "int64" else jbs.softmax(scores)) @ h

    shapes = ((capacity, *block), dtype), ((10**6, width), dtype), ((-(-(10**6) // block[0]), 1), "int32")
    arguments = [jax.ShapeDtypeStruct(*x) for x in shapes]
    assert compile_all(lambda *x: layer(*x).astype(jnp.float32), *arguments) == {
        "csr_reduce_kernel",
        "csr_sddmm_kernel",
    }


@EACH_GPU
@pytest.mark.parametrize(
    ("block", "heads", "sizes", "dtype", "capacity"),
    [
        ((1, 1), 4, (2, 32), "float32", 10**8),
        ((1, 1), 3, (64, 64), "bfloat16", 10**6),
        ((2, 4), 8, (3, 1), "float16", 10**7),
        ((1, 1), 8, (576, 512), "float32", 10**8),
    ],
    ids=str,
)
def test_graph_attention(compile_all, block, heads, sizes, dtype, capacity):
    def layer(q, v, columns):
        layout = jbs.Layout.from_indices(columns, block, shape=(10**6, 10**6), capacity=capacity)
        options = {"softcap": 5.0, "alibi_slopes": jnp.ones(heads), "dropout_key": jax.random.key(0)}
        return jbs.attention(q, q, v, layout, dropout_rate=0.1, **options)

    shapes = *(((10**6, heads, size), dtype) for size in sizes), ((10**6 // block[0], 1), "int32")
    kernels = compile_all(layer, *(jax.ShapeDtypeStruct(*x) for x in shapes))
    assert kernels == {"graph_forward_kernel", "graph_backward_kernel", "csr_reduce_kernel"}
