"""Pytrees whose leaves have been added, scaled or reordered as if all of them were values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import jbs
from tests.support.pytrees import stacked, summed_over_devices

pytestmark = pytest.mark.usefixtures("default_promotion")

EYE = np.eye(3, dtype=bool)


def ones_on(mask, capacity=3):
    return jbs.to_sparse(jnp.ones((48, 48)), jbs.Layout.from_mask(mask, 16, capacity=capacity))


def stepped(optimizer, x):
    return optax.apply_updates(x, optimizer.update(x, optimizer.init(x), x)[0])


ARITHMETIC = {
    "tree.map": lambda x: jax.tree.map(jnp.add, x, x),
    "psum": lambda x: summed_over_devices(stacked(x, x)),
    "difference": lambda x: jax.tree.map(jnp.subtract, x, x),
    "SGD": lambda x: stepped(optax.sgd(0.1), x),
    "Adam": lambda x: stepped(optax.adam(1e-3), x),
}
USES = {
    "to_dense": jbs.to_dense,
    "product": lambda x: x @ jnp.ones((48, 4)),
    "transpose": lambda x: jbs.to_dense(x.mT),
    "union": lambda x: jbs.to_dense(x + ones_on(EYE)),
    "with_block": lambda x: jbs.to_sparse(jnp.ones((48, 48)), x.layout.with_block(32)).blocks,
    "split": lambda x: jbs.to_dense(jbs.split(x, 3)),
    "map_rows": lambda x: jbs.map_rows(x, jnp.negative).blocks,
    "mask": lambda x: jbs.attention(*[jnp.ones((48, 1, 8))] * 3, x.layout),
}


@pytest.mark.quick(change="Adam")
@pytest.mark.parametrize(
    ("change", "use"), [(change, "to_dense") for change in ARITHMETIC] + [("tree.map", use) for use in list(USES)[1:]]
)
def test_arithmetic_on_a_dynamic_layout_gives_nan(change, use):
    def program(x):
        changed = ARITHMETIC[change](x)
        return USES[use](changed), changed.layout.overflowed

    result, flag = jax.jit(program)(ones_on(EYE))
    assert jnp.isnan(result).all() and flag


@pytest.mark.once
def test_a_layout_that_was_just_built_is_checked_only_once_its_leaves_are_handled():
    def total(change, mask):
        return (change(ones_on(mask)) @ jnp.ones((48, 16))).sum()

    untouched = jax.jit(functools.partial(total, lambda x: x))
    assert untouched(EYE) == 48 * 16 * 16
    assert np.isnan(untouched(~EYE))  # It overflows.
    assert "are_lost" not in untouched.lower(EYE).as_text()
    added = jax.jit(functools.partial(total, ARITHMETIC["tree.map"]))
    assert np.isnan(added(EYE))
    assert "are_lost" in added.lower(EYE).as_text()


@pytest.mark.once
def test_on_the_host_it_is_an_error_that_says_what_to_do(tmp_path):
    x = ones_on(EYE)
    doubled = jax.tree.map(jnp.add, x, x)
    for use in (jbs.to_scipy, lambda x: x.layout.with_capacity(None)):
        with pytest.raises(ValueError, match="Apply those to the blocks alone"):
            use(doubled)
    with pytest.raises(ValueError, match="Apply those to the blocks alone"):
        jbs.save(tmp_path / "x", jax.tree.map(jnp.add, *[ones_on(np.arange(9).reshape(3, 3) < 2, 2)] * 2))
    assert jbs.to_dense(jbs.BlockSparse(doubled.blocks, x.layout)).sum() == jbs.to_dense(x + x).sum() == 1536


@pytest.mark.slow
@pytest.mark.once
@settings(max_examples=200)
@given(arrays(bool, (2, 3, 3)), st.integers(0, 2), st.sampled_from([np.add, np.subtract, np.maximum]))
def test_combined_tables_are_flagged_or_those_of_a_real_pattern(cells, spare, combine):
    capacity = int(cells.sum((1, 2)).max()) + spare
    first, second = (jax.device_get(jbs.Layout.from_mask(x, 16, capacity=capacity)) for x in cells)
    combined = jax.tree.map(combine, first, second)
    assert not first.overflowed
    if not combined.overflowed:
        rebuilt = jbs.Layout.from_mask(combined.to_mask(), 16, capacity=capacity)
        jax.tree.map(np.testing.assert_array_equal, combined, rebuilt)
        assert combine is np.maximum or not cells.any()


@pytest.mark.quick(out_axes=0)
@pytest.mark.once
@pytest.mark.parametrize("out_axes", [0, 1])
def test_batch_axes_of_a_static_layout_cannot_be_reordered(out_axes):
    x = jbs.to_sparse(jnp.ones((2, 2, 32, 32)), jbs.Layout.from_mask(np.eye(4, dtype=bool).reshape(2, 2, 2, 2), 16))
    for moved in (jax.vmap(lambda x: x, out_axes=out_axes)(x), jax.lax.map(lambda x: x, x)):
        for use in (jbs.to_dense, lambda x: x.layout):
            with pytest.raises(ValueError, match="with_capacity"):
                use(moved)
    dynamic = jbs.BlockSparse(x.blocks, x.layout.with_capacity(1))
    expected = jnp.moveaxis(jbs.to_dense(x), 0, out_axes)
    np.testing.assert_array_equal(jbs.to_dense(jax.vmap(lambda x: x, out_axes=out_axes)(dynamic)), expected)
    shuffled = jax.tree.map(lambda leaf: leaf[::-1].swapaxes(0, 1), dynamic)
    np.testing.assert_array_equal(jbs.to_dense(shuffled), jbs.to_dense(x)[::-1].swapaxes(0, 1))
    assert jax.tree.structure(jax.tree.map(jnp.linalg.norm, x)) == jax.tree.structure(x)
