"""`matmul` with sharded batch axes: under `shard_map`, and on Auto and Explicit meshes."""

import jax
import jax.numpy as jnp
import pytest

import jbs
from tests.support.meshes import check_sharded, collectives, mesh_of, put
from tests.support.sharding import (
    BAND,
    BATCH,
    BOTH,
    DENSE,
    WEIGHT,
    P,
    X,
    Y,
    check_batch_axes,
    check_gathered,
    check_refused,
    check_vmap,
    normal,
)

CASES = {
    "dense @ shared": (jbs.matmul, DENSE, [WEIGHT]),
    "sparse @ dense": (lambda x, y: jbs.matmul(x, y, transpose_b=True), X, DENSE),
    "sparse @ vector": (jbs.matmul, X, [normal(32)]),
    "sampled": (lambda a, b, at: jbs.matmul(a, b, out_layout=at), DENSE, normal(*BATCH, 32, 32), X.layout),
    "sparse @ sparse": (lambda x, y: x @ y.mT, X, Y),
}


@pytest.mark.quick(name="dense @ shared", kind="auto")
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("name", CASES)
def test_batch_axes_stay_sharded(name, kind):
    check_batch_axes(CASES[name], kind)


@pytest.mark.quick(kind="explicit")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("name", ["dense @ shared"])
def test_vmap_over_sharded_axes(name, kind):
    check_vmap(CASES[name], kind)


INDIVISIBLE = {
    "the inner axis of a sparse product": (jbs.matmul, [DENSE, WEIGHT], [P(None, None, None, "data"), P()]),
    "operands that disagree": (jbs.matmul, [X, DENSE.mT], [P("data"), P("model")]),
}


@pytest.mark.quick(name="the inner axis of a sparse product")
@pytest.mark.parametrize("name", INDIVISIBLE)
def test_auto_axes_gather_what_cannot_be_divided(name):
    check_gathered(*INDIVISIBLE[name])


@pytest.mark.once
@pytest.mark.parametrize("name", INDIVISIBLE)
def test_explicit_axes_refuse_what_cannot_be_divided(name):
    check_refused(*INDIVISIBLE[name])


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_the_forward_pass_of_a_shared_weight_has_no_collective(kind):
    assert not collectives(jax.jit(jbs.matmul).lower(*put(mesh_of(kind), [DENSE, WEIGHT], [BOTH, P()])).compile())


@pytest.mark.quick(kind="auto")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_gradients_for_each_example(kind):
    gradient = jax.vmap(jax.grad(lambda w, x: jnp.sin(x @ jbs.BlockSparse(w, BAND.T)).sum()), (None, 0))
    check_sharded(mesh_of(kind), gradient, [normal(3, 16, 16), DENSE], [P(), P("data")], P("data"))


@pytest.mark.thorough
@pytest.mark.quick(kind="auto")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_rows_of_a_dense_operand(kind):
    both = ("data", "model")
    check_sharded(mesh_of(kind), jbs.matmul, [normal(64, 32), WEIGHT], [P(both), P()], P(both))
    check_sharded(mesh_of(kind), jbs.matmul, [DENSE, WEIGHT], [P("data", None, "model"), P()])


@pytest.mark.quick(kind="auto")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_the_inner_axis_of_a_sampled_product(kind):
    args, specs = [normal(24, 8), normal(8, 32)], [P(None, "data"), P("data")]
    check_sharded(mesh_of(kind), lambda a, b: jbs.matmul(a, b, out_layout=BAND), args, specs, P())
