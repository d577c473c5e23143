"""`ragged_dot` with sharded batch axes: under `shard_map`, and on Auto and Explicit meshes."""

import jax.numpy as jnp
import pytest

import jbs
from tests.support.meshes import check_sharded, mesh_of
from tests.support.sharding import (
    BATCH,
    DENSE,
    P,
    check_batch_axes,
    check_gathered,
    check_refused,
    check_vmap,
    integers,
    normal,
)

CASES = {
    "ragged_dot": (jbs.ragged_dot, DENSE, [normal(3, 32, 8)], integers(9, *BATCH, 3)),
}


@pytest.mark.quick(kind="explicit")
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("name", CASES)
def test_batch_axes_stay_sharded(name, kind):
    check_batch_axes(CASES[name], kind)


@pytest.mark.thorough
@pytest.mark.quick(kind="auto")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("name", ["ragged_dot"])
def test_vmap_over_sharded_axes(name, kind):
    check_vmap(CASES[name], kind)


INDIVISIBLE = {
    "the experts": (lambda x, w: jbs.ragged_dot(x, w, [3, 9, 0, 12]), [DENSE, normal(4, 32, 8)], [P(), P("data")]),
}


@pytest.mark.parametrize("name", INDIVISIBLE)
def test_auto_axes_gather_what_cannot_be_divided(name):
    check_gathered(*INDIVISIBLE[name])


@pytest.mark.once
@pytest.mark.parametrize("name", INDIVISIBLE)
def test_explicit_axes_refuse_what_cannot_be_divided(name):
    check_refused(*INDIVISIBLE[name])


@pytest.mark.thorough
@pytest.mark.quick(kind="auto")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_the_hidden_axis_of_experts(kind):
    def experts(x, up, down):
        return jbs.ragged_dot(jnp.tanh(jbs.ragged_dot(x, up, [9, 0, 12])), down, [9, 0, 12])

    args, specs = (
        [DENSE, normal(3, 32, 8) / 4, normal(3, 8, 32)],
        [P("data"), P(None, None, "model"), P(None, "model")],
    )
    check_sharded(mesh_of(kind), experts, args, specs, P("data"))
