"""What users' checkpoints hold: the names, shapes and meaning of the leaves. A change here needs a migration."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jbs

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


@pytest.mark.parametrize("part", ["static", "layout"])
def test_a_checkpoint_is_restored_only_onto_its_own_static_pattern(tmp_path, part):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", state_on(MASK))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "saved", state_on(MASK, fill=0))
        jax.tree.map(np.testing.assert_array_equal, restored, state_on(MASK))
        with pytest.raises(ValueError, match="pattern_"):
            checkpointer.restore(tmp_path / "saved", state_on(MASK) | {part: state_on(MASK[::-1])[part]})


def test_the_name_of_a_static_pattern():
    paths = jax.tree.leaves_with_path(jbs.Layout.from_mask(MASK, 16), is_leaf=lambda node: node == ())
    assert [jax.tree_util.keystr(path, simple=True) for path, _ in paths] == [
        "pattern_d06c0447f29b165876122091fe04b504"
    ]


def test_a_checkpoint_from_release_0_1(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "data" / "checkpoint_0.1.zip", tmp_path / "old")
    with ocp.StandardCheckpointer() as checkpointer:
        state = jbs.migrate_checkpoint(lambda x: checkpointer.restore(tmp_path / "old", x), state_on(MASK, fill=0))
        checkpointer.save(tmp_path / "new", state)
        checkpointer.wait_until_finished()
        for restored in (state, checkpointer.restore(tmp_path / "new", state_on(MASK, fill=0))):
            jax.tree.map(np.testing.assert_array_equal, restored, state_on(MASK))
            np.testing.assert_array_equal(jbs.to_dense(restored["dynamic"]), jbs.to_dense(restored["static"]))
