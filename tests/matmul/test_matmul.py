"""`matmul` for every mix of sparse and dense operands, in values and gradients."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jbs
from jbs.core.operand import Operand
from jbs.ops.matmul import xla_slabs
from jbs.ops.matmul.xla_work_list import for_each_chunk
from tests.matmul.checks import check_product
from tests.support.reference import Input, Pattern, assert_close, check

# Whether a, b and out_layout are sparse. Sparse @ sparse -> dense is the gradient of "dss" and "sds".
MIXES = ["".join(mix) for mix in itertools.product("ds", repeat=3)]


@pytest.mark.quick(mix="sds", transposed=(True, True))
@pytest.mark.quick(mix="ddd", transposed=(False, True))
@pytest.mark.quick(mix="dds", transposed=(True, False))
@pytest.mark.quick(mix="dsd", transposed=(False, True))
@pytest.mark.quick(mix="sss", transposed=(False, True))
@pytest.mark.quick(mix="sdd", transposed=(False, False))
@pytest.mark.quick(mix="ssd", transposed=(False, False))
@pytest.mark.interpret(mix="sdd", transposed=(True, False))
@pytest.mark.interpret(mix="sds", transposed=(False, False))
@pytest.mark.parametrize("transposed", list(itertools.product([False, True], repeat=2)), ids=str)
@pytest.mark.parametrize("mix", MIXES)
def test_every_mix_and_transposition(rng, mix, transposed):
    check_product(rng, mix, transposed=transposed, dynamic=transposed[0] != transposed[1])


@pytest.mark.quick(mix="sdd", dtype="bfloat16")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("mix", ["sdd", "dsd", "dds", "sss"])
def test_half_precision(rng, mix, dtype):
    check_product(rng, mix, (64, 96, 64), (32, 32, 32), dtype=dtype)


@pytest.mark.quick(architecture=90, mix="dds")
@pytest.mark.parametrize("mix", ["sdd", "dds", "sds", "sss"])
def test_odd_sizes_that_tma_cannot_take(rng, architecture, mix):
    check_product(rng, mix, (37, 43, 29), dynamic=True, dtype="bfloat16")


@pytest.mark.quick(architecture=90, mix="sss", block=128)
@pytest.mark.interpret(architecture=90, mix="sdd", block=16)
@pytest.mark.parametrize("block", [16, 32, 64, 128, 256])
@pytest.mark.parametrize("mix", ["sdd", "dsd", "sss"])
def test_every_block_size_on_the_largest_tiles(rng, architecture, mix, block):
    width = 2 * block if mix == "sss" else max(2 * block, 528)
    sizes = (2 * block, width, width) if mix == "sdd" else (width, 2 * block, width)
    check_product(rng, mix, sizes, (block,) * 3, density=0.7, dtype="bfloat16")


@pytest.mark.quick(mix="ssd", blocks=(64, 128, 256))
@pytest.mark.parametrize("blocks", [(16, 256, 32), (256, 16, 64), (64, 128, 256)], ids=str)
@pytest.mark.parametrize("mix", ["sdd", "dss", "ssd"])
def test_oblong_blocks_with_partial_tiles(rng, mix, blocks):
    check_product(rng, mix, tuple(block + block // 2 for block in blocks), blocks, density=0.8, dtype="float16")


@pytest.mark.quick(architecture=90, mix="dsd")
@pytest.mark.interpret(architecture=90, mix="sdd")
@pytest.mark.parametrize("mix", ["sdd", "dsd"])
def test_multi_tile_spmm_with_empty_and_uneven_rows(rng, architecture, mix):
    pattern = Pattern(np.array([[[0, 1], [0, 0], [1, 1]], [[1, 1], [1, 0], [0, 0]]], bool), (128, 128), (376, 256))
    sparse, dense = (
        Input.random(rng, (2, 376, 256), pattern, "bfloat16"),
        Input.random(rng, (256, 1024), None, "bfloat16"),
    )
    if mix == "sdd":
        check(jbs.matmul, jnp.matmul, sparse, dense)
    else:
        check(
            lambda a, b: jbs.matmul(b, a, transpose_a=True, transpose_b=True), lambda a, b: b.mT @ a.mT, sparse, dense
        )


def test_groups_of_blocks_in_a_dynamic_layout(rng, architecture):
    check_product(rng, "dds", (64, 256, 800), (32, 32, 32), batches=((2,), (), (2,)), dynamic=True, dtype="bfloat16")


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", [90], indirect=True)
@pytest.mark.parametrize("missing", [0, 8], ids=["whole", "partial"])
@pytest.mark.parametrize(
    ("mix", "sizes"), [("sdd", (192, 1152, 2048)), ("dsd", (2048, 1152, 192)), ("dds", (192, 2112, 1280))], ids=str
)
def test_the_widest_tiles_for_blocks_of_64(rng, architecture, dynamic, mix, sizes, missing):
    sizes = tuple(size - missing for size in sizes)
    check_product(rng, mix, sizes, (64,) * 3, transposed=(dynamic,) * 2, density=0.9, dynamic=dynamic, dtype="bfloat16")


@pytest.mark.quick(dynamic=False)
@pytest.mark.interpret(dynamic=False)
@pytest.mark.parametrize("architecture", [90], indirect=True)
@pytest.mark.parametrize(
    ("block", "grid"),
    [(16, (1, 12, 3)), *(pytest.param(block, (19, 90, 5), marks=pytest.mark.gpu) for block in (16, 32, 64))],
    ids=str,
)
def test_spgemm_with_odd_rows_and_unused_slots(rng, architecture, dynamic, block, grid):
    sizes = (grid[0] * block - 3, grid[1] * block, grid[2] * block - 5)
    check_product(
        rng, "sss", sizes, (block,) * 3, transposed=(dynamic, dynamic), batches=((2,), (), (2,)), density=0.9,
        dynamic=dynamic, dtype="bfloat16",
    )  # fmt: skip


@pytest.mark.gpu
def test_result_blocks_taken_in_l2_swizzle_groups(rng, monkeypatch, dynamic):
    monkeypatch.setattr("jbs.ops.matmul.config._HOPPER_CACHED_BYTES", 0)
    check_product(rng, "sss", (40, 640, 1100), batches=((), (), (2,)), dynamic=dynamic)


@pytest.mark.quick(mix="dds", flip=False)
@pytest.mark.once
@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("mix", ["sdd", "dsd", "dds"])
def test_slabs_with_a_short_last_one(rng, monkeypatch, mix, flip):
    monkeypatch.setattr(xla_slabs, "_SLAB_ELEMENTS", 0)
    monkeypatch.setattr(xla_slabs, "_MIN_SLAB_ROWS", 20)
    check_product(
        rng, mix, (59, 61, 55), transposed=(flip, flip), batches=((2, 1), (3,), ()), density=0.8, dynamic=flip
    )


def test_few_blocks_with_a_long_sum(rng):
    check_product(rng, "dds", (20, 2100, 24), density=1, dynamic=True, dtype="bfloat16")


@pytest.mark.interpret
def test_block_rows_longer_than_the_window_that_matches_them(rng):
    check_product(rng, "ssd", (16, 16 * 150, 16), density=0.7, dtype="float16")


@pytest.mark.quick(mix="ssd", shared_layouts=False)
@pytest.mark.interpret(mix="dsd", shared_layouts=False)
@pytest.mark.parametrize("shared_layouts", [False, True])
@pytest.mark.parametrize("mix", MIXES[1:])
def test_batch_axes_broadcast(rng, mix, shared_layouts):
    check_product(rng, mix, (24, 32, 20), batches=((2, 1), (3,), (2, 1)), shared_layouts=shared_layouts)


@pytest.mark.quick(dynamic=False, mix="dds")
@pytest.mark.parametrize("mix", ["dds", "sds"])
def test_only_the_out_layout_has_a_batch(rng, mix, dynamic):
    check_product(rng, mix, (24, 32, 20), batches=((), (), (3,)), dynamic=dynamic)


@pytest.mark.quick(dynamic=True)
def test_a_batch_of_inputs_to_one_weight(rng, dynamic):
    check_product(rng, "dsd", (5, 48, 32), batches=((2, 3), (), ()), dynamic=dynamic)


@pytest.mark.quick(mix="ssd", sizes=(32, 0, 32))
@pytest.mark.parametrize("sizes", [(0, 32, 32), (32, 0, 32), (32, 32, 0)], ids=str)
@pytest.mark.parametrize("mix", ["sdd", "dds", "ssd"])
def test_an_axis_of_size_zero(rng, mix, sizes):
    check_product(rng, mix, sizes, dynamic=sizes[1] == 0)


@pytest.mark.parametrize("mix", ["sdd", "dsd", "dss"])
def test_an_empty_batch(rng, mix):
    check_product(rng, mix, batches=((0,), (), ()))


@pytest.mark.quick(dynamic=True, mix="dds")
@pytest.mark.parametrize("mix", ["sdd", "dds", "sss"])
def test_no_stored_blocks(rng, mix, dynamic):
    check_product(rng, mix, density=0, dynamic=dynamic)


def test_vectors(rng):
    matrix = Input.random(rng, (2, 40, 24), Pattern.random(rng, (40, 24)))
    check(jbs.matmul, jnp.matmul, matrix, Input.random(rng, (24,)))
    check(jbs.matmul, jnp.matmul, Input.random(rng, (40,)), matrix)
    check(jbs.matmul, jnp.matmul, Input.random(rng, (40,)), Input.random(rng, (40,)))


def test_sums_are_made_in_float32():
    a = jbs.from_dense(jnp.ones((16, 1040), jnp.bfloat16), 16)
    b = jnp.ones((1040, 16), jnp.bfloat16).at[0].set(2)
    assert (jbs.matmul(a, b, preferred_element_type=jnp.float32) == 1041).all()


@pytest.mark.parametrize("mix", ["sdd", "dds"])
def test_preferred_element_type(rng, mix):
    check_product(rng, mix, dtype="bfloat16", preferred_element_type=jnp.float32, tolerance=1e-2)


@pytest.mark.parametrize("mix", ["sdd", "dsd", "sss"])
def test_default_precision(rng, architecture, mix):
    check_product(rng, mix, (256, 256, 256), (128, 128, 128), precision="default", tolerance=4e-3)


@pytest.mark.gpu
def test_float32_follows_the_precision_setting():
    a, b = jbs.from_dense(jnp.eye(64) * (1 + 2**-16), 32), jnp.ones((64, 64))
    assert (a @ b == 1 + 2**-16).all()
    with jax.default_matmul_precision("tensorfloat32"):
        assert (jbs.matmul(a, b, precision="highest") == 1 + 2**-16).all()
        if jbs.current_backend() == "triton":
            assert (a @ b == 1).all()


def test_absent_blocks_are_never_read(architecture):
    a = jbs.to_sparse(jnp.ones((32, 48)), jbs.Layout.from_mask([[1, 0, 1], [0, 0, 1]], 16))
    b = jnp.ones((48, 16)).at[16:32].set(jnp.nan)
    np.testing.assert_array_equal(a @ b, np.repeat([32.0, 16.0], 16)[:, None] * np.ones(16))


def test_infinity_stays_out_of_the_padding():
    pattern = Pattern(np.ones((2, 2), bool), (16, 16), (20, 20), capacity=5)
    infinite = jnp.full((20, 20), jnp.inf)
    for a in (infinite, pattern.sparse(infinite)):
        result = jbs.matmul(a, infinite, out_layout=pattern.layout)
        np.testing.assert_array_equal(result.blocks, pattern.pack(np.asarray(infinite), 5, 0))


def test_the_same_inputs_give_the_same_bits(rng):
    pattern = Pattern.random(rng, (96, 96), 32)
    w, x = Input.random(rng, (96, 96), pattern).operand, Input.random(rng, (3, 40, 96)).operand
    step = jax.jit(jax.grad(lambda w, x: jnp.sin(x @ w).sum(), (0, 1)))
    first = step(w, x)
    for _ in range(2):
        jax.tree.map(np.testing.assert_array_equal, step(w, x), first)


def test_operators_on_either_side(rng):
    pattern = Pattern.random(rng, (32, 32))
    x, dense = Input.random(rng, (32, 32), pattern), rng.normal(size=(32, 32)).astype(np.float32)
    matrix = (x.values * pattern.entries).astype(np.float64)
    assert_close(x.operand @ dense, matrix @ dense)
    assert_close(dense @ x.operand, dense @ matrix)
    assert_close(jnp.asarray(dense) @ x.operand, dense @ matrix)
    assert_close(jbs.to_dense(x.operand @ x.operand), matrix @ matrix)


@pytest.mark.slow
@given(
    mix=st.sampled_from(MIXES[1:]),
    sizes=st.tuples(*[st.integers(1, 70)] * 3),
    blocks=st.tuples(*[st.sampled_from([16, 32])] * 3),
    transposed=st.tuples(st.booleans(), st.booleans()),
    batches=st.tuples(*[st.sampled_from([(), (1,), (2,), (2, 1)])] * 3),
    dynamic=st.booleans(),
    seed=st.integers(0, 99),
)
def test_random_products(mix, sizes, blocks, transposed, batches, dynamic, seed):
    rng = np.random.default_rng(seed)
    check_product(rng, mix, sizes, blocks, transposed=transposed, batches=batches, dynamic=dynamic)


@pytest.mark.large
def test_heads_moved_in_front_of_the_sequence(rng):
    """With two batch axes and a transposed operand, XLA's simplifier can build an invalid product."""
    pattern = Pattern(np.tri(4, dtype=bool), (32, 32), (128, 128))
    weights, v = Input.random(rng, (8, 2, 128, 128), pattern), Input.random(rng, (8, 128, 2, 64))

    def mix(weights, v):
        return (weights @ v.swapaxes(1, 2)).swapaxes(1, 2)

    check(mix, mix, weights, v)


@pytest.mark.once
def test_xla_lists_no_more_pairs_than_meet(dynamic):
    """A full row times a band: the row and the result are the sparsest, but make 64 * 64 pairs."""
    row, band = jbs.Layout.full((16, 1024), 16), jbs.layouts.banded((1024, 1024), 16, 1, 1)
    row = row.with_capacity(64) if dynamic else row

    @jax.jit
    def items(row):
        sparse = {"mk": Operand(None, row), "mn": Operand(None, row), "kn": Operand(None, band)}
        return for_each_chunk(sparse, rank=0, chunk=1, step=lambda _, count: count + 1, state=jnp.int32(0))

    assert items(row) == band.nnz
