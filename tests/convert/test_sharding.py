"""The conversions with sharded batch axes: under `shard_map`, and on Auto and Explicit meshes."""

import pytest

import jbs
from tests.support.sharding import BAND, DENSE, P, X, check_batch_axes, check_gathered, check_refused, normal

CASES = {
    "to_sparse": (jbs.to_sparse, DENSE, X.layout),
    "to_sparse of a shared matrix": (jbs.to_sparse, [DENSE[0, 0]], X.layout),
    "to_sparse on a shared layout": (jbs.to_sparse, DENSE, [BAND.with_capacity(4)]),
    "to_dense": (jbs.to_dense, X, [normal()]),
    "from_dense": (lambda x: jbs.from_dense(x, 16, capacity=4), DENSE),
}


@pytest.mark.quick(name="to_sparse", kind="explicit")
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("name", CASES)
def test_batch_axes_stay_sharded(name, kind):
    check_batch_axes(CASES[name], kind)


INDIVISIBLE = {
    "the rows of a conversion": (lambda x: jbs.to_sparse(x, BAND), [DENSE], [P(None, None, "data")]),
}


@pytest.mark.parametrize("name", INDIVISIBLE)
def test_auto_axes_gather_what_cannot_be_divided(name):
    check_gathered(*INDIVISIBLE[name])


@pytest.mark.once
@pytest.mark.parametrize("name", INDIVISIBLE)
def test_explicit_axes_refuse_what_cannot_be_divided(name):
    check_refused(*INDIVISIBLE[name])
