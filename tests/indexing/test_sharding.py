"""`gather` and `scatter` with sharded batch axes: under `shard_map`, and on Auto and Explicit meshes."""

import pytest

import jbs
from jbs import layouts
from tests.support.meshes import check_sharded, mesh_of
from tests.support.sharding import (
    BOTH,
    FULL,
    INDEX,
    SHAPE,
    P,
    X,
    Y,
    check_batch_axes,
    check_gathered,
    check_refused,
    integers,
    sparse,
)

CASES = {
    "gather": (lambda x, index: jbs.gather(x, index, -2), Y, INDEX),
    "gather from a shared matrix": (lambda x, index: jbs.gather(x, index, -1), [sparse(batch=())], INDEX),
    "scatter": (lambda x, index: jbs.scatter(x, index, -1, FULL), X, INDEX),
    "scatter to targets": (
        lambda x, index: jbs.scatter(x, index, -2, layouts.from_targets(index, -2, SHAPE, capacity=4), reduce="set"),
        X,
        INDEX,
    ),
}


@pytest.mark.quick(name="scatter", kind="auto")
@pytest.mark.quick(name="scatter", kind="explicit")
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("name", CASES)
def test_batch_axes_stay_sharded(name, kind):
    check_batch_axes(CASES[name], kind)


INDIVISIBLE = {
    "the axis of a gather": (lambda x, index: jbs.gather(x, index, 0), [Y, INDEX], [BOTH, BOTH]),
}


@pytest.mark.parametrize("name", INDIVISIBLE)
def test_auto_axes_gather_what_cannot_be_divided(name):
    check_gathered(*INDIVISIBLE[name])


@pytest.mark.once
@pytest.mark.parametrize("name", INDIVISIBLE)
def test_explicit_axes_refuse_what_cannot_be_divided(name):
    check_refused(*INDIVISIBLE[name])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_gather_across_a_batch_axis_that_is_whole(kind):
    index = jbs.BlockSparse(integers(2, *X.blocks.shape), X.layout)

    def there_and_back(x, index):
        targets = layouts.from_targets(index, 1, x.shape, capacity=4)
        return jbs.scatter(jbs.gather(x, index, 1), index, 1, targets)

    check_sharded(mesh_of(kind), there_and_back, [Y, index], [P("data")] * 2, P("data"))
