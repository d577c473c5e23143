"""What users' checkpoints hold: the names, shapes and meaning of the leaves. A change here needs a migration."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jbs
from tests.support.paths import DATA

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("default_promotion")]

MASK = [[False, True, True], [True, False, False]]
# Those of MASK at a capacity of 4, in the order that a LayoutVariable keeps them.
TABLES = {
    "row_starts": [0, 2, 3],
    "rows": [0, 0, 1, -1],
    "columns": [1, 2, 0, -1],
    "column_starts": [0, 1, 2, 3],
    "column_rows": [1, 0, 0, -1],
    "column_slots": [2, 0, 1, 3],
    "overflowed": 0,
}


def leaves(tree):
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in jax.tree.leaves_with_path(tree)}


def types(tree):
    return {name: f"{x.dtype}{list(x.shape)}" for name, x in leaves(tree).items()}


def test_the_leaves_of_a_sparse_array():
    blocks = jnp.ones((4, 16, 16))
    saved = leaves(jbs.BlockSparse(blocks, jbs.Layout.from_mask(MASK, 16, capacity=4)))
    assert saved.pop("blocks") is blocks
    assert {name: x.tolist() for name, x in saved.items()} == {f"layout/tables/{k}": v for k, v in TABLES.items()}
    assert types(jbs.BlockSparse(blocks[:3], jbs.Layout.from_mask(MASK, 16))) == {"blocks": "float32[3, 16, 16]"}


def test_the_leaves_of_tables_and_their_optimiser():
    tables = jbs.embedding.Tables.from_arrays([jnp.ones((5, 32))])
    assert types(tables) == {"arrays/0": "float32[5, 32]"}
    assert types(jbs.embedding.rowwise_adagrad(0.1).init(tables)) == {"steps": "int32[]", "sums/0": "float32[5]"}
    assert types(jbs.mx4.MX4(jnp.zeros((5, 17), jnp.uint8), 32)) == {"packed": "uint8[5, 17]"}


def test_the_state_of_the_layers():
    layers = {
        "linear": jbs.nn.SparseLinear(32, 48, jbs.Layout.from_mask(MASK, 16), rngs=nnx.Rngs(0)),
        "moe": jbs.nn.MoE(4, 8, num_experts=3, top_k=2, rngs=nnx.Rngs(0)),
        "bag": jbs.nn.EmbeddingBag(5, 4, rngs=nnx.Rngs(0)),
    }
    assert types({name: nnx.to_pure_dict(nnx.state(layer)) for name, layer in layers.items()}) == {
        "linear/kernel": "float32[3, 16, 16]",
        "linear/bias": "float32[48]",
        "linear/layout": "int32[20]",
        "moe/router": "float32[4, 3]",
        "moe/gate": "float32[3, 4, 8]",
        "moe/up": "float32[3, 4, 8]",
        "moe/down": "float32[3, 8, 4]",
        "bag/embedding": "float32[5, 4]",
    }


def test_a_saved_sparse_linear_keeps_its_meaning():
    layer = jbs.nn.SparseLinear(32, 48, jbs.layouts.banded((32, 48), 16, 0, 1), use_bias=False, rngs=nnx.Rngs(0))
    kernel = jnp.ones((4, 16, 16)) * jnp.array([1.0, 2, 3, 0])[:, None, None]
    nnx.update(layer, {"kernel": kernel, "layout": jnp.asarray(np.hstack(list(TABLES.values())), jnp.int32)})
    weight = np.kron([[0, 1, 2], [3, 0, 0]], np.ones((16, 16)))
    outputs, pull_back = jax.vjp(layer, jnp.eye(32))  # The two directions read different tables.
    np.testing.assert_array_equal(outputs, weight)
    np.testing.assert_array_equal(pull_back(jnp.eye(32, 48))[0], weight.T[:32])


def state_on(mask, fill=None):
    """With `MASK`, what `data/checkpoint_0.1.zip` holds. Release 0.1 wrote it with Orbax: never write it again."""
    layout, blocks = jbs.Layout.from_mask(mask, 16), jnp.arange(4 * 256.0).reshape(4, 16, 16)
    state = {
        "static": jbs.BlockSparse(blocks[:3], layout),
        "dynamic": jbs.BlockSparse(blocks, layout.with_capacity(4)),
        "layout": layout.T,
        "step": jnp.int32(7),
    }
    return state if fill is None else jax.tree.map(lambda x: jnp.full_like(x, fill), state)


def restore_whole(path, target):
    return ocp.StandardCheckpointer().restore(path, target)


def restore_partly(path, target):
    placements = ocp.checkpoint_utils.construct_restore_args(target)
    return ocp.PyTreeCheckpointer().restore(path, ocp.args.PyTreeRestore(target, placements, partial_restore=True))


def save(path, state):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, state)


@pytest.mark.parametrize("wrap", [dict, lambda x: nnx.State({"w": nnx.Variable(x)})], ids=["plain", "nnx"])
@pytest.mark.parametrize(("restore", "unwanted"), [(restore_whole, {}), (restore_partly, {"moments": np.ones(3)})])
def test_a_checkpoint_is_restored_only_onto_its_own_static_pattern(tmp_path, wrap, restore, unwanted):
    path = tmp_path / "saved"
    save(path, wrap(state_on(MASK) | unwanted))
    jax.tree.map(np.testing.assert_array_equal, restore(path, wrap(state_on(MASK, fill=0))), wrap(state_on(MASK)))
    for part in ("static", "layout"):
        with pytest.raises(ValueError, match=f"{part}.*tables"):
            restore(path, wrap(state_on(MASK) | {part: state_on(MASK[::-1])[part]}))


@pytest.mark.parametrize("capacities", [(None, 3), (3, None)], ids=["onto dynamic", "onto static"])
def test_a_partial_restore_refuses_the_other_kind_of_layout(tmp_path, capacities):
    saved, target = (
        {"w": jbs.BlockSparse(jnp.ones((3, 16, 16)), jbs.Layout.from_mask(mask, 16, capacity=capacity))}
        for mask, capacity in zip((MASK, MASK[::-1]), capacities, strict=True)
    )
    save(tmp_path / "saved", saved)
    with pytest.raises(TypeError, match=r"layout.*tables"):
        restore_partly(tmp_path / "saved", target)


def test_a_partial_restore_keeps_a_sparse_array_that_the_checkpoint_lacks(tmp_path):
    save(tmp_path / "saved", {"step": jnp.int32(7)})
    restored = restore_partly(tmp_path / "saved", state_on(MASK) | {"step": jnp.int32(0)})
    jax.tree.map(np.testing.assert_array_equal, restored, state_on(MASK))


def test_the_fingerprint_of_a_static_pattern():
    layout = jbs.Layout.from_mask(MASK, 16)
    (((key,), fingerprint),) = jax.tree.leaves_with_path(layout, is_leaf=lambda node: node is not layout)
    assert key.name == "tables"
    assert fingerprint == tuple(((),) * length for length in [1, 2, 1, 1, 1, 4, 3, 2, 1, 1, 2, 4])


@pytest.mark.parametrize("restore", [restore_whole, restore_partly])
def test_a_checkpoint_from_release_0_1(tmp_path, restore):
    shutil.unpack_archive(DATA / "checkpoint_0.1.zip", tmp_path / "old")
    state = jbs.migrate_checkpoint(lambda target: restore(tmp_path / "old", target), state_on(MASK, fill=0))
    save(tmp_path / "new", state)
    for restored in (state, restore(tmp_path / "new", state_on(MASK, fill=0))):
        jax.tree.map(np.testing.assert_array_equal, restored, state_on(MASK))
        np.testing.assert_array_equal(jbs.to_dense(restored["dynamic"]), jbs.to_dense(restored["static"]))
