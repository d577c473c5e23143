"""`gather`, `scatter` and `from_targets`."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from tests.indexing.reference import dense_scatter, resized, targets
from tests.support.reference import Input, Pattern, check

AXES = pytest.mark.parametrize("axis", [-1, -2, -3])


def random_index(rng, shape, pattern, size, beyond=0):
    """Dense indices from both ends, and the same as a BlockSparse whose padding points at real entries."""
    dense = rng.integers(-size - beyond, size + beyond, shape).astype(np.int32)
    return dense, pattern.sparse(dense, padding=0)


def check_gather(rng, axis, shape, index_shape, blocks=(16, 16), dynamic=False, dtype="float32", density=0.6, shared=0):
    x = Input.random(rng, shape, Pattern.random(rng, shape[shared:], blocks[0], density, dynamic), dtype)
    out = Pattern.random(rng, index_shape[shared:], blocks[1], density, dynamic)
    dense, index = random_index(rng, index_shape, out, shape[axis], beyond=1)
    if index_shape[-1] == 1 and axis == -2:  # Every column takes the one column of indices.
        out = Pattern.covering(np.broadcast_to(out.entries, (index_shape[-2], shape[-1])), out.block)

    def reference(x):
        rank = max(x.ndim, dense.ndim)
        return jnp.take_along_axis(*(a.reshape((1,) * (rank - a.ndim) + a.shape) for a in (x, dense)), axis)

    check(lambda x: jbs.gather(x, index, axis), reference, x, out=out)


def check_scatter(rng, axis, shape, size, reduce, blocks=(16, 16), dynamic=False, dtype="float32", density=0.6):
    x = Input.random(rng, shape, Pattern.random(rng, shape, blocks[0], density, dynamic), dtype)
    out = Pattern.random(rng, resized(shape, axis, size), blocks[1], max(density, 0.7), dynamic)
    dense, index = random_index(rng, shape, x.pattern, size, beyond=1)
    reference = dense_scatter(dense, x.pattern.entries, axis, resized(shape, axis, size), reduce)
    check(lambda x: jbs.scatter(x, index, axis, out.layout, reduce=reduce), reference, x, out=out)


@pytest.mark.quick(dynamic=False, blocks=(16, 16), axis=-1)
@AXES
@pytest.mark.parametrize(("blocks", "dtype"), [((16, 16), "float32"), (((32, 16), (16, 32)), "bfloat16")])
def test_gather(rng, dynamic, axis, blocks, dtype):
    shape = (2, 40, 36)
    check_gather(rng, axis, shape, resized(shape, axis, 3 if axis == -3 else 50), blocks, dynamic, dtype)


@pytest.mark.quick(shape=(20, 24))
@pytest.mark.interpret(axis=0)
@pytest.mark.interpret(shape=(3, 32, 20))
@pytest.mark.parametrize(
    ("axis", "shape", "index_shape", "shared"),
    [
        (-1, (20, 32), (3, 20, 16), 0),
        (-2, (3, 32, 20), (1, 16, 20), 0),
        (-1, (1, 40), (20, 16), 0),
        (-2, (20, 24), (16, 1), 0),
        (-4, (3, 1, 16, 20), (2, 2, 16, 20), 0),
        (0, (3, 16, 20), (2, 16, 20), 1),
        (-3, (3, 16, 20), (16, 20), 0),
    ],
)
def test_gather_broadcasts(rng, axis, shape, index_shape, shared):
    check_gather(rng, axis, shape, index_shape, density=1, shared=shared)


@pytest.mark.quick(dynamic=True, reduce="sum", axis=-2)
@pytest.mark.quick(dynamic=False, reduce="set", axis=-3)
@pytest.mark.interpret(dynamic=False, reduce="sum", axis=-1)
@pytest.mark.interpret(dynamic=False, reduce="set", axis=-2)
@AXES
@pytest.mark.parametrize("reduce", ["sum", "set"])
def test_scatter(rng, dynamic, axis, reduce):
    blocks, dtype = (((32, 16), (16, 32)), "float16") if dynamic else ((16, 16), "float32")
    check_scatter(rng, axis, (3, 24, 36), 2 if axis == -3 else 20, reduce, blocks, dynamic, dtype)


@pytest.mark.slow
@pytest.mark.large
@AXES
@pytest.mark.parametrize("block", [16, 64, 256])
def test_larger_matrices(rng, axis, block):
    shape = (3, 300, 520)
    check_gather(rng, axis, shape, shape, (block, block), dtype="bfloat16")
    check_scatter(rng, axis, shape, shape[axis], "sum", (block, block), dtype="bfloat16")
    check_scatter(rng, axis, shape, shape[axis], "set", (block, block), dynamic=True)


@pytest.mark.quick(reduce="sum", axis=-2)
@pytest.mark.interpret(reduce="sum", axis=-3)
@AXES
@pytest.mark.parametrize("reduce", ["sum", "set"])
def test_scatter_broadcasts(rng, axis, reduce):
    """One x for several indices, and one index for several x."""
    pattern, shape = Pattern.random(rng, (16, 20), density=1), resized((2, 3, 16, 20), axis, 5)
    out = Pattern.random(rng, shape[1:], density=1)
    for x_batch, index_batch in [((1, 1), (2, 3)), ((2, 3), (1, 1))]:
        dense, index = random_index(rng, (*index_batch, 16, 20), pattern, 5)
        reference = dense_scatter(np.broadcast_to(dense, (2, 3, 16, 20)), pattern.entries, axis, shape, reduce)
        x = Input.random(rng, (*x_batch, 16, 20), pattern)
        check(lambda x, index=index: jbs.scatter(x, index, axis, out.layout, reduce=reduce), reference, x, out=out)


@pytest.mark.quick(axis=-3)
@pytest.mark.large
@AXES
def test_layouts_too_sparse_for_a_table_of_all_blocks(rng, axis):
    shape, mask = (2, 640, 640), np.zeros((2, 40, 40), bool)
    mask[:, 3, [1, 5, 39]], mask[0, [7, 20], 5] = True, True
    pattern = Pattern(mask, (16, 16), shape[1:])
    dense = (
        rng.integers(0, 2, shape)
        if axis == -3
        else rng.choice([1, 3, 5, 7, 39], shape) * 16 + rng.integers(0, 16, shape)
    )
    index, x = pattern.sparse(dense.astype(np.int32), 0), Input.random(rng, shape, pattern)
    check(lambda x: jbs.gather(x, index, axis), lambda x: jnp.take_along_axis(x, dense, axis), x, out=pattern)


@pytest.mark.quick(size=3, axis=-2)
@AXES
@pytest.mark.parametrize("size", [1, 3, 40])
def test_sums_have_one_order_and_are_made_in_float32(rng, axis, size):
    """Entries that meet are added as a loop would. With this spread of sizes, no other order gives the same bits."""
    if jbs.current_backend() == "interpret" and size > 1:
        pytest.skip("too slow for the interpreter")
    if jbs.current_backend() == "xla" and jax.default_backend() == "gpu":
        pytest.skip("XLA's scatter adds in any order on a GPU")
    shape = resized((1, 16, 16), axis, 96)
    values = (rng.normal(size=shape) * 2.0 ** rng.integers(-12, 12, shape)).astype(np.float32)
    full, dense = Pattern.random(rng, shape[1:], density=1), rng.integers(0, size, shape).astype(np.int32)
    out = Pattern.random(rng, resized(shape, axis, size), density=1)
    for dtype in (np.float32, jnp.bfloat16):
        expected = np.zeros(resized(shape, axis, size), np.float32)
        np.add.at(
            expected.ravel(),
            targets(dense, True, axis, expected.shape).ravel(),
            values.astype(dtype).astype(np.float32).ravel(),
        )
        result = jbs.scatter(full.sparse(values.astype(dtype)), full.sparse(dense, 0), axis, out.layout)
        np.testing.assert_array_equal(jbs.to_dense(result), expected.astype(dtype), strict=True)


@pytest.mark.quick(dtype="uint32")
@pytest.mark.interpret(dtype="uint8")
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "int16", "int32", "uint32", "complex64"])
def test_any_dtype(rng, dtype):
    """Integers use all their bits, so their sums wrap around."""
    limit = 2**32 if "int" in dtype else 9
    layout, values = jbs.Layout.full((16, 16), 16), rng.integers(0, limit, (16, 16)).astype(dtype)
    dense = rng.integers(-2, 18, (16, 16)).astype(np.int8)
    x, index = jbs.to_sparse(values, layout), jbs.to_sparse(dense, layout)
    np.testing.assert_array_equal(jbs.gather(x, index, 1).blocks[0], jnp.take_along_axis(values, dense, 1), strict=True)
    for reduce in ("set",) if dtype == "bool" else ("set", "sum"):
        expected = np.zeros_like(values)
        for (i, j), k in np.ndenumerate(dense):
            if k < 16:
                expected[i, k] = np.add(values[i, j], expected[i, k]) if reduce == "sum" else values[i, j]
        np.testing.assert_array_equal(jbs.scatter(x, index, 1, layout, reduce=reduce).blocks[0], expected, strict=True)


@pytest.mark.quick(dtype="uint32")
@pytest.mark.parametrize(
    ("dtype", "far"), [("uint32", 2**32 - 1), ("int64", 2**32), ("int64", -(2**32)), ("int32", -(2**31))]
)
def test_wide_indices_do_not_wrap(dtype, far):
    with jax.enable_x64(dtype == "int64"):
        layout = jbs.Layout.full((1, 2), 16)
        x = jbs.BlockSparse(jnp.ones((1, 16, 16), jnp.float32), layout)
        index = jbs.BlockSparse(jnp.full((1, 16, 16), far, dtype).at[0, 0, 1].set(1), layout)
        np.testing.assert_array_equal(jbs.gather(x, index, -1).blocks[0, 0, :2], [np.nan, 1])
        np.testing.assert_array_equal(jbs.scatter(x, index, -1, layout).blocks[0, 0, :2], [0, 1])


@pytest.mark.quick(dynamic=False, axis=-2)
@AXES
def test_nothing_stored(rng, dynamic, axis):
    shape = (2, 20, 20)
    full, empty = (Pattern.random(rng, shape, density=density, dynamic=dynamic) for density in (1, 0))
    dense, index = random_index(rng, shape, full, shape[axis], beyond=1)
    nothing, x = Input.random(rng, shape, empty), Input.random(rng, shape, full)
    check(lambda x: jbs.gather(x, index, axis), lambda x: jnp.take_along_axis(x, dense, axis), nothing, out=full)
    check(lambda x: jbs.scatter(x, index, axis, empty.layout, reduce="set"), lambda x: 0 * x, x, out=empty)
    check(lambda x: jbs.scatter(x, empty.sparse(dense, 0), axis, full.layout), lambda x: 0 * x, nothing, out=full)


def test_a_traced_index_on_another_layout_gives_nan():
    masks = np.array([[[1, 0]], [[0, 1]]])
    ours, theirs = (jbs.Layout.from_mask(mask, 16, capacity=1) for mask in (masks, masks[[0, 0]]))
    x, index = jbs.to_sparse(jnp.ones((16, 32)), ours), jbs.to_sparse(jnp.zeros((16, 32), int), theirs)
    result = jax.jit(lambda x, index: jbs.scatter(x, index, -1, jbs.Layout.full((16, 1), 16)))(x, index)
    np.testing.assert_array_equal(result.blocks[:, 0, 0, 0], [16, np.nan])
    with pytest.raises(ValueError, match="index must have x's layout"):
        jbs.scatter(x, index, -1, ours)


@pytest.mark.quick(size=90)
@pytest.mark.quick(traced=False, axis=0)
@pytest.mark.quick(traced=False, size=0)
@pytest.mark.once
@pytest.mark.parametrize(("axis", "size"), [(-1, 600), (-2, 90), (-1, 5000), (-2, 2**20), (0, 4), (1, 300), (-1, 0)])
@pytest.mark.parametrize("traced", [False, True])
def test_from_targets(rng, axis, size, traced):
    near = (2, 3, 20, 40)
    pattern, shape = (
        Pattern.random(rng, near[1:] if axis else near, (16, 32), dynamic=traced),
        resized(near, axis, size),
    )
    dense = rng.choice([0, size // 2, -1, size, -size - 1, size // 3], near, p=[0.001] * 3 + [0.5, 0.496, 0.001])
    index = pattern.sparse(dense.astype(np.int32), padding=size // 5)
    expected = np.zeros((*shape[:2], -(-shape[2] // 16), -(-shape[3] // 32)), bool)
    positions = targets(dense, pattern.entries, axis, shape)
    if size:
        batch, head, row, column = np.unravel_index(positions[positions >= 0], shape)
        expected[batch, head, row // 16, column // 32] = True

    def build(index):
        return jbs.layouts.from_targets(index, axis, shape, capacity=16 if traced else None)

    layout = (jax.jit(build) if traced else build)(index)
    assert (layout.shape, layout.block, layout.is_static) == (shape[2:], (16, 32), not traced)
    np.testing.assert_array_equal(layout.to_mask(), expected, strict=True)


@pytest.mark.slow
@hypothesis.given(
    st.integers(0, 2**32 - 1), st.tuples(*(st.integers(1, top) for top in (3, 20, 20))), st.integers(0, 2)
)
def test_scatter_undoes_a_gather_by_a_permutation(seed, shape, axis):
    rng = np.random.default_rng(seed)
    x = Input.random(rng, shape, Pattern.random(rng, shape))
    order = Pattern.random(rng, shape, density=1).sparse(rng.random(shape).argsort(axis).astype(np.int32), 0)
    back = jax.jit(lambda x: jbs.to_dense(jbs.scatter(jbs.gather(x, order, axis), order, axis, x.layout, reduce="set")))
    np.testing.assert_array_equal(back(x.operand), np.where(x.pattern.entries, x.values, 0))


@pytest.mark.quick(size=9000, axis=-2)
@pytest.mark.large
@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize(
    ("size", "short_rows"),
    [(9000, 0), (70000, 0), (140_000, 64)],
    ids=["two windows", "global memory", "many windows in a few rows"],
)
def test_scatter_into_long_rows_equals_a_loop(rng, size, short_rows, axis):
    values = rng.standard_normal((20, 700), np.float32)
    targets = rng.choice(rng.integers(0, size, 200), values.shape).astype(np.int32)
    expected = {"sum": np.zeros((20, size), np.float32), "set": np.zeros((20, size), np.float32)}
    for column in range(700):
        expected["sum"][np.arange(20), targets[:, column]] += values[:, column]
        expected["set"][np.arange(20), targets[:, column]] = values[:, column]

    def turned(array):
        return array.T if axis == -2 else array

    shape = 20 + short_rows, size
    stored = np.zeros((-(-shape[0] // 16), -(-size // 16)), bool)
    stored[:2] = stored[:, 3] = True
    layout = jbs.Layout.from_mask(stored, 16, shape=shape, capacity=int(stored.sum()) if short_rows else None)
    padded = (turned(np.pad(a, [(0, short_rows), (0, 0)])) for a in (values, targets))
    x, index = (jbs.to_sparse(a, jbs.Layout.full(a.shape, 32)) for a in padded)
    for reduce, wanted in expected.items():
        result = jbs.scatter(x, index, axis, turned(layout), reduce=reduce)
        np.testing.assert_array_equal(jbs.to_dense(result), turned(np.pad(wanted, [(0, short_rows), (0, 0)])))


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize(("size", "dtype"), [(20_000, "float32"), (100_000, "float32"), (100_000, "int8")])
@pytest.mark.parametrize("reduce", ["sum", "set"])
def test_long_sources_are_scattered_in_order(rng, size, dtype, reduce):
    """Every warp has many turns, every program has several rows, and a few targets are hit all the time."""
    shape = 2, 288, 20_000
    values = (rng.standard_normal(shape) * 10 ** rng.uniform(0, 1.4, shape)).astype(dtype)
    targets = np.where(rng.random(shape) < 0.5, rng.integers(size, size=shape), size - rng.integers(1, 9, shape))
    expected, (batch, rows) = np.zeros((*shape[:2], size), dtype), np.indices(shape[:2])
    for column in range(shape[-1]):
        at = batch, rows, targets[..., column]
        expected[at] = values[..., column] + (expected[at] if reduce == "sum" else 0)
    x, index = (jbs.to_sparse(a, jbs.Layout.full(shape[1:], 32)) for a in (values, targets.astype(np.int32)))
    result = jbs.scatter(x, index, -1, jbs.Layout.full((shape[1], size), 32), reduce=reduce)
    np.testing.assert_array_equal(jbs.to_dense(result), expected)


@pytest.mark.slow
def test_64_bit_values_are_scattered_inside_a_scan(rng):
    values, targets = rng.standard_normal((3, 64, 96)), rng.integers(96, size=(3, 64, 96), dtype=np.int32)
    layout, expected = jbs.Layout.full((64, 96), 32), np.zeros(values.shape)
    np.add.at(expected, (*np.indices(values.shape)[:2], targets), values)
    with jax.enable_x64():
        operands = jbs.to_sparse(values, layout), jbs.to_sparse(targets, layout)
        result = jax.lax.map(lambda pair: jbs.scatter(*pair, -1, layout), operands)
        np.testing.assert_allclose(jbs.to_dense(result), expected, rtol=1e-12)
