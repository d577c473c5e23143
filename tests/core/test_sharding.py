"""The sharding rules that all operations share. Each family's folder tests its own operations on a mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs import layouts
from tests.support.meshes import MOVES, assert_same, check_sharded, mesh_of, put
from tests.support.reference import Pattern
from tests.support.sharding import BAND, BATCH, BOTH, DENSE, SCORES, SHAPE, WEIGHT, P, normal


@pytest.mark.once
def test_six_devices():
    check_sharded(mesh_of("auto", 3, 2), jbs.matmul, [normal(2, 3, 5, 32), WEIGHT], [P("model", "data"), P()])


def test_a_mesh_with_both_kinds_of_axis():
    check_sharded(mesh_of("mixed"), jbs.matmul, [DENSE, WEIGHT], [BOTH, P()], BOTH)


# JAX cannot call the interpreter from a `shard_map` that leaves Auto axes out.
@pytest.mark.quick(kind="explicit")
@pytest.mark.parametrize("kind", [pytest.param("auto", marks=pytest.mark.once), "explicit"])
def test_shard_map_over_some_of_the_axes(kind):
    mapped = jax.shard_map(jbs.matmul, in_specs=(P("data"), P()), out_specs=P("data"), axis_names={"data"})
    check_sharded(mesh_of(kind), mapped, [DENSE, WEIGHT], [BOTH, P()], whole=jbs.matmul)


@pytest.mark.quick(names={"data", "model"})
@pytest.mark.parametrize(
    "names", [pytest.param({"data"}, marks=pytest.mark.once), {"data", "model"}], ids=["one axis", "both"]
)
def test_a_layout_made_under_shard_map_is_known_to_vary(names):
    """Otherwise the gradient of what the devices share would be summed in the wrong place."""

    def picked(scores, dense):
        layout = layouts.top_k(scores, 1, 16, shape=SHAPE)
        assert len({jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves((scores, layout, layout.T))}) == 1
        return jbs.to_sparse(dense, layout)

    mapped = jax.shard_map(picked, in_specs=(P("data"), P()), out_specs=P("data"), axis_names=names)
    check_sharded(mesh_of("auto"), mapped, [SCORES, DENSE[0, 0]], [P("data"), P()], whole=picked)


@pytest.mark.once
@pytest.mark.skipif(jax.device_count() < 8, reason="one device needs no partitioning")
def test_programs_on_auto_axes_differ_as_their_operations_do(monkeypatch):
    """The persistent cache can be told to ignore all else that tells them apart."""

    def label(layout):
        text = (
            jax.jit(lambda x: jbs.to_sparse(x, layout).blocks).lower(*put(mesh_of("auto"), [DENSE], [BOTH])).as_text()
        )
        return text.split("jbs_operation = ")[1][:64]

    assert label(BAND) == label(layouts.banded(SHAPE, 16, 1, 0)) != label(layouts.banded(SHAPE, 16, 0, 1))
    before = label(BAND)
    monkeypatch.setattr("jbs.base.fingerprint.AT_IMPORT", "another commit of the same version")
    assert label(BAND) != before


@pytest.mark.thorough
@pytest.mark.quick(kind="auto")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_static_layout_that_differs_along_sharded_axes(kind):
    layout = Pattern.random(np.random.default_rng(1), (*BATCH, *SHAPE)).layout
    check_sharded(mesh_of(kind), lambda x: jbs.softmax(jbs.to_sparse(x, layout)).mT @ x, [DENSE], [BOTH], BOTH)


@pytest.mark.quick(kind="explicit")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_empty_arrays(kind):
    nothing = jbs.Layout.from_mask(np.zeros((2, 2)), 16, shape=SHAPE)
    check_sharded(
        mesh_of(kind), lambda x: jbs.softmax(jbs.to_sparse(x, nothing)) @ x.mT, [DENSE], [BOTH], allowed=MOVES
    )
    check_sharded(mesh_of(kind), jbs.matmul, [DENSE[..., :0, :], WEIGHT], [BOTH, P()], allowed=MOVES)


@pytest.mark.quick(kind="auto")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_under_scan_and_checkpoint(kind):
    def layers(x, w):
        return jax.lax.scan(jax.checkpoint(lambda x, _: (jnp.tanh(x @ w / 4), None)), x, length=2)[0]

    check_sharded(mesh_of(kind), layers, [DENSE, WEIGHT], [BOTH, P()], BOTH)


@pytest.mark.quick(transform=jax.jit, kind="explicit")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("transform", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
def test_with_no_mesh_set(kind, transform):
    def chain(x, w):
        return jbs.row_max(jbs.softmax(jbs.to_sparse(x @ w, BAND)))

    x, w = put(mesh_of(kind), [DENSE, WEIGHT], [BOTH, P()])
    result = transform(chain)(x, w)
    assert_same(result, chain(DENSE, WEIGHT))
    assert result.sharding.is_equivalent_to(x.sharding, 3)


@pytest.mark.quick(kind="explicit")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_mesh_of_one(kind):
    """Its axes divide nothing, so they may lie anywhere."""
    check_sharded(mesh_of(kind, 1, 1), jbs.matmul, [DENSE, WEIGHT], [P("data", None, None, "model"), P()])
