"""Small blocks in the operations that move entries, in layouts and masks, and in files."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jbs
from tests.graphs.inputs import power_law, skewed_input
from tests.indexing.reference import resized, targets
from tests.indexing.test_indexing import check_gather, check_scatter, random_index
from tests.masks.reference import RandomMasks, name_of
from tests.rearrange.reference import dense_merge, dense_split
from tests.rearrange.test_rearrange import check_move
from tests.support.reference import Input, Pattern, check

pytestmark = pytest.mark.slow
BLOCKS = pytest.mark.parametrize("block", [1, (2, 8), (32, 1)], ids=str)


@BLOCKS
def test_conversions(rng, block, dynamic):
    x = Input.random(rng, (2, 7, 11), Pattern.random(rng, (2, 7, 11), block, dynamic=dynamic))
    check(jbs.to_dense, lambda x: x, x)
    check(jbs.transpose, lambda x: x.mT, x, out=x.pattern.T)
    layout = x.pattern.layout
    check(
        lambda y: jbs.to_sparse(y, layout),
        lambda y: jnp.broadcast_to(y, (2, 7, 11)),
        Input.random(rng, (7, 11)),
        out=x.pattern,
    )
    dense = x.values * x.pattern.entries
    np.testing.assert_array_equal(jbs.from_dense(dense, block).layout.to_mask(), x.pattern.mask)


@BLOCKS
def test_rearrangements(rng, block, dynamic):
    x = Input.random(rng, (2, 6, 9), Pattern.random(rng, (2, 6, 9), block, dynamic=dynamic))
    check_move(lambda x: jbs.tile(x, (2, 3)), lambda x: jnp.tile(x, (2, 3)), x)
    check_move(lambda x: jbs.repeat(x, 3, -1), lambda x: jnp.repeat(x, 3, -1), x)
    check_move(lambda x: jbs.split(x, 3), lambda x: dense_split(x, 3, -1), x)
    check_move(lambda x: jbs.merge(x, -2), lambda x: dense_merge(x, -2), x)
    for new in (16, (4, 1)):
        check_move(lambda x, new=new: jbs.relayout(x, x.layout.with_block(new)), lambda x: x, x, new)


@pytest.mark.parametrize("blocks", [(1, 1), ((2, 4), 16), (16, 1)], ids=str)
@pytest.mark.parametrize("axis", [-1, -2, -3])
def test_gather_and_scatter(rng, axis, blocks):
    shape, dynamic = (2, 5, 6), axis == -2
    check_gather(rng, axis, shape, resized(shape, axis, 3), blocks, dynamic)
    for reduce in ("sum", "set"):
        check_scatter(rng, axis, shape, 3, reduce, blocks, dynamic)


@pytest.mark.parametrize("block", [1, (2, 1), 4], ids=str)
@pytest.mark.parametrize("axis", [-1, -2, -3])
def test_from_targets(rng, axis, block):
    pattern, shape = Pattern.random(rng, (2, 5, 6), block), resized((2, 5, 6), axis, 9)
    dense, index = random_index(rng, (2, 5, 6), pattern, 9, beyond=1)
    is_hit = np.isin(np.arange(np.prod(shape)), targets(dense, pattern.entries, axis, shape)).reshape(shape)
    np.testing.assert_array_equal(
        jbs.layouts.from_targets(index, axis, shape).to_mask(), Pattern.covering(is_hit, block).mask
    )


def test_operators_and_norms(rng, dynamic):
    x, y = (skewed_input(rng, (7, 9), 1, dynamic) for _ in range(2))
    check(
        lambda x, y: x - 2 * y, lambda x, y: x - 2 * y, x, y, out=x.pattern.with_mask(x.pattern.mask | y.pattern.mask)
    )
    check(lambda x, y: x * y, jnp.multiply, x, y, out=x.pattern.with_mask(x.pattern.mask & y.pattern.mask))
    check(lambda x, v: x * v, jnp.multiply, x, Input.random(rng, (7, 1)), out=x.pattern)
    check(lambda x: jbs.map_rows(x, lambda rows: rows.cumsum(-1)), lambda x: x.cumsum(-1), x, out=x.pattern)
    norms = np.linalg.norm(np.pad(x.values * x.pattern.entries, ((0, 1), (0, 3))).reshape(2, 4, 3, 4), axis=(1, 3))
    np.testing.assert_allclose(jbs.block_norms(x.operand, 4), norms, rtol=1e-6)


@pytest.mark.parametrize("block", [1, (4, 32)], ids=str)
@pytest.mark.parametrize(
    "recipe", ["window", "array", "documents", "static_mod", ("causal", "|", "blocks")], ids=name_of
)
def test_a_mask_as_a_layout(rng, recipe, block):
    mask, visible = RandomMasks(rng, (37, 50))(recipe)
    mask, expected = jbs.masks.window(None, None) & mask, Pattern.covering(visible, block).mask
    np.testing.assert_array_equal(*np.broadcast_arrays(mask.to_layout((37, 50), block).to_mask(), expected))
    traced = jax.jit(lambda offset, n: mask.to_layout((37, 50), block, q_offset=offset, capacity=n), static_argnums=1)
    np.testing.assert_array_equal(*np.broadcast_arrays(traced(0, int(expected.sum())).to_mask(), expected))
    assert traced(0, int(expected.sum()) - 1).overflowed.all()


@BLOCKS
def test_files(rng, tmp_path, block, dynamic):
    x = Input.random(rng, (7, 11), Pattern.random(rng, (7, 11), block, dynamic=dynamic)).operand
    jbs.save(tmp_path / "x", x)
    loaded = jbs.load(tmp_path / "x")
    assert (loaded.layout.block, loaded.layout.is_static) == (x.layout.block, not dynamic)
    jax.tree.map(np.testing.assert_array_equal, (loaded.blocks, loaded.layout.tables), (x.blocks, x.layout.tables))


def test_a_pruned_layer(rng, default_promotion):
    layout = jbs.layouts.random(jax.random.key(0), (12, 10), 1, density=0.25)
    layer, x = jbs.nn.SparseLinear(12, 10, layout, rngs=nnx.Rngs(0)), rng.normal(size=(3, 12)).astype(np.float32)
    assert layer.kernel.shape == (30, 1, 1)
    np.testing.assert_allclose(layer(x), x @ np.asarray(jbs.to_dense(layer.weight)), atol=1e-6)


@pytest.mark.once
def test_pictures_of_a_graph(rng):
    x = jbs.from_scipy(power_law(rng, 1_000_000, 5000))
    assert f"{x.layout.capacity:,} of 1,000,000,000,000 blocks" in x._repr_html_()
    for figure in (jbs.plot(x), jbs.plot(jbs.masks.causal(), shape=(20, 20), block=2)):
        assert figure.figure.axes
