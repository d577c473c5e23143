"""Softmax and the other row operations with sharded batch axes: under `shard_map`, and on Auto and Explicit meshes."""

import jax
import jax.numpy as jnp
import pytest

import jbs
from jbs import layouts, masks
from tests.support.sharding import (
    COLUMNS,
    DENSE,
    FULL,
    ROWS,
    SCORES,
    SHAPE,
    STATIC,
    P,
    X,
    check_batch_axes,
    check_gathered,
    check_refused,
    check_vmap,
    normal,
)

CASES = {
    "softmax": (lambda x: jbs.softmax(x, where=masks.causal()), STATIC),
    "masked softmax": (lambda x, seen: jbs.softmax(x, where=masks.window(9) & seen), X, DENSE > 0),
    "row_sum": (jbs.row_sum, X),
    "row_max": (jbs.row_max, X),
    "row_add": (lambda x, u, v: jbs.row_sub(jbs.row_add(x, u), v), X, ROWS, [normal(24)]),
    "add_stored": (jbs.add_stored, X, [DENSE[0, 0]]),
    "broadcast_add": (jbs.broadcast_add, ROWS, COLUMNS, X.layout),
    "map_rows": (lambda x, gain: jbs.map_rows(x, lambda rows: gain * jax.nn.standardize(rows)), X, [normal()]),
    "map_rows, few blocks": (
        lambda x, at: jbs.map_rows(jbs.to_sparse(x, layouts.top_k(at, 1, 16, shape=SHAPE, per_row=False)), jnp.sin),
        DENSE,
        SCORES,
    ),
}


@pytest.mark.quick(name="softmax", kind="shard_map")
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("name", CASES)
def test_batch_axes_stay_sharded(name, kind):
    check_batch_axes(CASES[name], kind)


@pytest.mark.quick(kind="auto")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("name", ["map_rows"])
def test_vmap_over_sharded_axes(name, kind):
    check_vmap(CASES[name], kind)


INDIVISIBLE = {
    "the blocks": (lambda x: jbs.softmax(jbs.BlockSparse(x, FULL)), [normal(4, 16, 16)], [P("data")]),
}


@pytest.mark.parametrize("name", INDIVISIBLE)
def test_auto_axes_gather_what_cannot_be_divided(name):
    check_gathered(*INDIVISIBLE[name])


@pytest.mark.once
@pytest.mark.parametrize("name", INDIVISIBLE)
def test_explicit_axes_refuse_what_cannot_be_divided(name):
    check_refused(*INDIVISIBLE[name])
