"""The elementwise operations with sharded batch axes: under `shard_map`, and on Auto and Explicit meshes."""

import pytest

import jbs
from tests.support.sharding import DENSE, STATIC, P, X, Y, check_batch_axes, check_gathered, check_refused, check_vmap

CASES = {
    "exp": (jbs.exp, X),
    "scaled": (lambda x, dense: -x * dense / 2, X, DENSE),
    "union": (lambda x, y: x - y, X, Y),
    "intersection": (lambda x, y: x * y, X, STATIC),
    "block_norms": (
        lambda x, dense: (jbs.block_norms(x), jbs.block_norms(x, 32), jbs.block_norms(dense, 16)),
        X,
        DENSE,
    ),
}


@pytest.mark.quick(name="scaled", kind="auto")
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("name", CASES)
def test_batch_axes_stay_sharded(name, kind):
    check_batch_axes(CASES[name], kind)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("name", ["union"])
def test_vmap_over_sharded_axes(name, kind):
    check_vmap(CASES[name], kind)


INDIVISIBLE = {
    "the rows of norms": (lambda x: jbs.block_norms(x, 16), [DENSE], [P(None, None, "data")]),
}


@pytest.mark.parametrize("name", INDIVISIBLE)
def test_auto_axes_gather_what_cannot_be_divided(name):
    check_gathered(*INDIVISIBLE[name])


@pytest.mark.once
@pytest.mark.parametrize("name", INDIVISIBLE)
def test_explicit_axes_refuse_what_cannot_be_divided(name):
    check_refused(*INDIVISIBLE[name])
