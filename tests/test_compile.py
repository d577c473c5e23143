"""Compiles every portable kernel for Ampere and Hopper, without a GPU, and checks that it could be launched."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import compile_kernels
from mask_twins import Twins

import jbs
from jbs.backends.device import AMPERE, HOPPER

pytestmark = [pytest.mark.compile, pytest.mark.parametrize("device", [AMPERE, HOPPER], ids=["sm_80", "sm_90"])]


@pytest.fixture
def compile_all(device):
    """Compiles a function and its gradient down to machine code. Returns the names of their kernels."""

    def run(fn, *args):
        kernels = compile_kernels(fn, args, device, "portable")
        for kernel in kernels:
            kernel.assemble()
        return {kernel.name for kernel in kernels}

    return run


def operands(block, dtype, size=8192, dynamic=False, density=0.3):
    grid = (-(-size // block[0]), -(-size // block[1]))
    mask = np.random.default_rng(0).random(grid) < density
    layout = jbs.Layout.from_mask(mask, block, shape=(size, size), capacity=int(mask.sum()) if dynamic else None)
    blocks, dense = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((layout.capacity, *block), (size, size)))
    return layout, blocks, dense


VARIANTS = [
    ((16, 16), "bfloat16", "default", 8192, False),
    ((32, 32), "bfloat16", "default", 8192, False),
    ((64, 64), "float16", "default", 8191, True),
    ((128, 128), "bfloat16", "default", 8192, False),
    ((256, 256), "float16", "default", 8200, True),
    ((256, 16), "float32", "default", 8192, False),
    ((128, 128), "float32", "default", 8192, True),
    ((128, 128), "float32", "highest", 8192, False),
    ((64, 64), "bfloat16", "default", 8192, False),
]


@pytest.mark.parametrize(("block", "dtype", "precision", "size", "dynamic"), VARIANTS, ids=map(str, VARIANTS))
def test_products(compile_all, device, block, dtype, precision, size, dynamic):
    layout, blocks, dense = operands(block, jnp.dtype(dtype), size, dynamic)

    def with_dense(blocks, dense):
        return jbs.matmul(jbs.BlockSparse(blocks, layout), dense, precision=precision)

    def with_sparse(blocks, dense):
        return jbs.matmul(jbs.BlockSparse(blocks, layout), dense, out_layout=layout, precision=precision).blocks

    has_strips = device.is_hopper and (block, dtype) == ((128, 128), "bfloat16")
    assert compile_all(with_dense, blocks, dense) == {"sample_kernel", "strip_kernel" if has_strips else "walk_kernel"}
    assert compile_all(with_sparse, blocks, dense) == {"walk_kernel"}


@pytest.mark.parametrize("block", [32, 64])
def test_products_of_two_half_full_matrices(compile_all, device, block):
    layout, blocks, _ = operands((block, block), jnp.bfloat16, dynamic=block == 32, density=0.5)

    def product(a, b):
        return jbs.matmul(jbs.BlockSparse(a, layout), jbs.BlockSparse(b, layout), out_layout=layout).blocks

    assert compile_all(product, blocks, blocks) == {"twin_kernel" if device.is_hopper else "walk_kernel"}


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


@pytest.mark.parametrize(("block", "dtype", "_", "size", "dynamic"), VARIANTS[1:6:3], ids=map(str, VARIANTS[1:6:3]))
def test_moves_reductions_and_indexing(compile_all, block, dtype, _, size, dynamic):
    layout, blocks, _ = operands(block, jnp.dtype(dtype), size, dynamic)

    def chain(blocks):
        x = jbs.tile(jbs.add_stored(jbs.BlockSparse(blocks, layout), jnp.ones(layout.shape, dtype)), (2, 1, 1))
        for axis in (-1, -2, -3):
            x = jbs.gather(x, x.astype(jnp.int32), axis)
        return jbs.row_max(jbs.merge(jbs.split(x, 2)))

    kernels = {"move_kernel", "reduce_kernel", "gather_kernel", "scatter_window_kernel", "scatter_batch_kernel"}
    assert compile_all(chain, blocks) == kernels | {"combine_kernel", "to_blocks_kernel"}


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


@pytest.mark.parametrize(("reduce", "dtype"), [("sum", "uint8"), ("sum", "int32"), ("set", "bool")])
def test_scatter_of_other_dtypes_takes_shared_memory(compile_all, reduce, dtype):
    layout, blocks, _ = operands((32, 32), jnp.float32, 256)

    def scatter(blocks):
        x = jbs.BlockSparse(blocks, layout)
        return jbs.scatter(x.astype(dtype), x.astype(jnp.int32), -1, layout, reduce=reduce).blocks.astype(jnp.float32)

    assert compile_all(scatter, blocks) == {"scatter_window_kernel"}


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize(("block", "dtype", "_", "size", "dynamic"), VARIANTS[1:6:3], ids=map(str, VARIANTS[1:6:3]))
def test_scatter_into_lines_too_long_for_shared_memory(compile_all, block, dtype, _, size, dynamic, axis):
    layout, blocks, _ = operands(block, jnp.dtype(dtype), size, dynamic)
    out = jbs.Layout.full((size, 70_000) if axis == -1 else (70_000, size), 256)

    def scatter(blocks):
        x = jbs.BlockSparse(blocks, layout)
        return jbs.scatter(x, x.astype(jnp.int32), axis, out).blocks

    assert compile_all(scatter, blocks) == {"scatter_rows_kernel", "gather_kernel"}


def test_small_batch_numbers_are_not_packed_in_pairs(compile_all):
    layout = jbs.Layout.from_mask(np.array([[[0, 1], [1, 1]], [[0, 0], [0, 0]]], bool), (32, 16), shape=(40, 20))
    blocks = jax.ShapeDtypeStruct((2, 2, 3, 32, 16), jnp.float32)
    assert compile_all(lambda blocks: jbs.repeat(jbs.BlockSparse(blocks, layout), 3, 1).blocks, blocks) == {
        "move_kernel"
    }


ATTENTION_KERNELS = {"attention_kernel", "query_gradient_kernel", "key_gradient_kernel"}
ATTENTION = [
    ("causal", 8192, 128, "bfloat16", "default"),
    (("causal", "&", "documents"), 8191, 64, "float16", "default"),
    ("lengths", 1, 256, "bfloat16", "default"),
    ("causal", 2048, 256, "bfloat16", "default"),
    ("dynamic_blocks", 2048, 100, "float32", "default"),
    ("window", 2048, 256, "float32", "highest"),
]


@pytest.mark.parametrize(("recipe", "queries", "size", "dtype", "precision"), ATTENTION, ids=map(str, ATTENTION))
def test_attention(compile_all, rng, recipe, queries, size, dtype, precision):
    shape = (queries, max(queries, 2048))
    mask, _ = Twins(rng, shape)(recipe)
    q, k = (jax.ShapeDtypeStruct((length, heads, size), dtype) for length, heads in zip(shape, (8, 2), strict=True))
    assert compile_all(lambda *qkv: jbs.attention(*qkv, mask, precision=precision), q, k, k) == ATTENTION_KERNELS


def test_attention_with_every_feature(compile_all, rng):
    q = jax.ShapeDtypeStruct((512, 2, 128), jnp.bfloat16)
    bias, table = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((512, 512), (2, 9, 128)))

    def attend(q, bias, table):
        per_head, places = table[:, 0, 0], np.arange(512)
        options = {"scale": per_head[0], "softcap": per_head[1], "sinks": per_head, "alibi_slopes": per_head}
        options |= {"relative": jbs.Relative(table, places, places, -4, 4), "dropout_key": jax.random.key(0)}
        return jbs.attention(q, q, q, bias > 0, bias=bias, dropout_rate=0.1, **options)

    assert compile_all(attend, q, bias, table) == ATTENTION_KERNELS | {"line_sums_kernel", "bias_gradient_kernel"}


def test_attention_that_searches_layouts(compile_all, rng):
    q = jax.ShapeDtypeStruct((512, 2, 64), jnp.bfloat16)
    mask, _ = Twins(rng, (512, 512), heads=2)((("dynamic_blocks", "|", "tokens"), "&", "head_blocks"))
    layout, blocks, _ = operands((32, 32), jnp.float32, 512, dynamic=True)

    def attend(q, blocks):
        return jbs.attention(q, q, q, mask, bias=jbs.BlockSparse(blocks, layout))

    assert compile_all(attend, q, blocks) == ATTENTION_KERNELS | {"bias_gradient_kernel"}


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


@pytest.mark.parametrize(("dtype", "widths"), [("float32", (128, 3)), ("bfloat16", (1028,))], ids=str)
def test_embedding_bags(compile_all, dtype, widths):
    tables = jbs.embedding.Tables(tuple(jax.ShapeDtypeStruct((2**25, w), dtype) for w in widths), (0, len(widths) - 1))
    opt = jbs.embedding.rowwise_adagrad(0.1) if dtype == "float32" else jbs.embedding.sgd(0.1)

    def train(tables, weights):
        request = jbs.embedding.Request(jnp.arange(2048), jnp.arange(0, 2049, 32), weights)
        result = jbs.embedding.lookup(tables, request, mode="mean")
        tables, request, cotangent = jax.lax.stop_gradient((tables, request, result))
        return result, opt.update(tables, opt.init(tables), request, cotangent)[0]

    names = compile_all(train, tables, jax.ShapeDtypeStruct((2048,), jnp.float32))
    assert names == {"lookup_kernel", "weight_gradient_kernel", "partial_sums_kernel", "row_sums_kernel"}


@pytest.mark.parametrize("is_plain", [True, False])
def test_swept_lookups_keep_to_their_registers(device, is_plain):
    def look_up(table, indices):
        options = {} if is_plain else {"weights": indices.astype(jnp.float32), "mode": "mean"}
        return jbs.embedding_bag(table, indices, jnp.arange(0, 2**19 + 1, 32), **options)

    args = jax.ShapeDtypeStruct((10**6, 128), jnp.float32), jax.ShapeDtypeStruct((2**19,), jnp.int32)
    (kernel,) = (x for x in compile_kernels(look_up, args, device, "portable") if x.name == "lookup_kernel")
    report, code = kernel.assemble(disassembles=True)
    assert "REDUX.MIN" in code
    assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= 16


@pytest.mark.parametrize(("shape", "group_size"), [((2**25, 128), 32), ((3, 9), 8)], ids=str)
def test_mx4(compile_all, shape, group_size):
    def convert(x):
        q = jbs.mx4.quantize(x, group_size=group_size, rounding="stochastic", key=jax.random.key(0))
        return jbs.mx4.dequantize(q, x.dtype), jbs.embedding_bag(q, jnp.arange(64), jnp.array([0, 64]))

    names = compile_all(convert, jax.ShapeDtypeStruct(shape, jnp.bfloat16))
    assert names == {"quantize_kernel", "dequantize_kernel", "lookup_kernel"}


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
    assert kernels == {"ragged_product_kernel", "ragged_sums_kernel"}
