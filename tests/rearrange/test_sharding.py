"""The rearranging operations with sharded batch axes: under `shard_map`, and on Auto and Explicit meshes."""

import pytest

import jbs
from tests.support.sharding import BOTH, X, Y, check_batch_axes, check_gathered, check_refused, sparse

CASES = {
    "tile": (lambda x: jbs.tile(x, (2, 1)), X),
    "repeat": (lambda x: jbs.repeat(x, 2, -1), X),
    "repeat the heads": (lambda x: jbs.repeat(x, 2, 1), X),
    "split and merge": (lambda x: jbs.merge(jbs.split(x, 2), -2), X),
    "relayout": (jbs.relayout, X, Y.layout),
    "relayout of a shared matrix": (jbs.relayout, [sparse(batch=())], Y.layout),
}


@pytest.mark.quick(name="tile", kind="auto")
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("name", CASES)
def test_batch_axes_stay_sharded(name, kind):
    check_batch_axes(CASES[name], kind)


INDIVISIBLE = {
    "the parts of a merge": (jbs.merge, [X], [BOTH]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", INDIVISIBLE)
def test_auto_axes_gather_what_cannot_be_divided(name):
    check_gathered(*INDIVISIBLE[name])


@pytest.mark.once
@pytest.mark.parametrize("name", INDIVISIBLE)
def test_explicit_axes_refuse_what_cannot_be_divided(name):
    check_refused(*INDIVISIBLE[name])
