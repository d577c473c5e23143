"""Layouts and `BlockSparse` with sharded batch axes: under `shard_map`, and on Auto and Explicit meshes."""

import pytest

import jbs
from jbs import layouts
from tests.support.sharding import BATCH, SCORES, SHAPE, X, check_batch_axes, check_vmap, integers

CASES = {
    "from_mask": (lambda x: jbs.Layout.from_mask(x > 0, 16, capacity=4), SCORES),
    "from_indices": (lambda x: jbs.Layout.from_indices(x, 16, shape=SHAPE), integers(2, *BATCH, 2, 2)),
    "top_k": (lambda x: layouts.top_k(x, 1, 16), SCORES),
    "of a layout": (lambda at: (at.to_mask(), at.density, at.with_block(32), at.with_capacity(9)), X.layout),
}


@pytest.mark.quick(name="top_k", kind="explicit")
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("name", CASES)
def test_batch_axes_stay_sharded(name, kind):
    check_batch_axes(CASES[name], kind)


@pytest.mark.quick(kind="explicit")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("name", ["top_k"])
def test_vmap_over_sharded_axes(name, kind):
    check_vmap(CASES[name], kind)
