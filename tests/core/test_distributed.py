"""Two processes with two CPU devices each, joined by `jax.distributed` on loopback. Each runs this file."""

import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import jbs
from tests.attention.reference import dense_attention
from tests.moe.reference import dense_moe
from tests.support.meshes import KINDS, MOVES, collectives
from tests.support.paths import ROOT
from tests.support.reference import Pattern, assert_close


@pytest.mark.slow
def test_two_processes():
    if jax.default_backend() != "cpu":
        pytest.skip("runs on CPU devices")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    options = {"env": env, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [
        subprocess.Popen([sys.executable, "-m", __name__, address, rank], cwd=ROOT, **options) for rank in "01"
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    for process, output in zip(processes, outputs, strict=True):
        assert process.returncode == 0 and all(f"{name} agrees" in output for name in (*KINDS, "a model")), output


def check_own_shards(kind):
    """The batch is divided between the processes, and the heads between the devices of each."""
    rng, mesh = np.random.default_rng(0), jax.make_mesh((2, 2), ("data", "model"), (KINDS[kind],) * 2)
    x, w, pattern = rng.normal(size=(2, 24, 2, 32)), rng.normal(size=(32, 32)) / 4, Pattern.random(rng, (32, 32))
    ids = np.sort(rng.integers(3, size=(2, 24)))
    visible = np.tril(ids[:, None, :, None] == ids[:, None, None, :])

    def ours(x, blocks, ids):
        q = x @ jbs.BlockSparse(blocks, pattern.layout)
        return (jbs.attention(q, x, x, jbs.masks.segments(ids), is_causal=True) ** 2).sum()

    def reference(x, w):
        return (dense_attention(x @ (w * pattern.entries), x, x, visible)[0] ** 2).sum()

    with jax.enable_x64():
        loss, (of_x, of_w) = jax.tree.map(np.asarray, jax.jit(jax.value_and_grad(reference, (0, 1)))(x, w))
    blocks = pattern.sparse(w.astype("f")).blocks
    args = put(mesh, x.astype("f"), "data", None, "model"), put(mesh, blocks), put(mesh, ids, "data")
    with jax.set_mesh(mesh):
        compiled = jax.jit(jax.value_and_grad(ours, (0, 1))).lower(*args).compile()
    assert not collectives(compiled) & MOVES
    results = jax.tree.leaves(compiled(*args))
    assert not results[1].is_fully_addressable
    assert_own_shards(results, (loss, of_x, pattern.pack(of_w, pattern.layout.capacity, 0)))
    print(kind, "agrees")


def check_collectives():
    """A ring, experts that need later rounds, and a vocabulary, each along all four devices."""
    rng, mesh, tokens = np.random.default_rng(0), jax.make_mesh((4,), ("x",), (KINDS["auto"],)), 4 * 260
    shapes = (tokens, 8), (tokens, 2), (8, 8, 6), (8, 6, 8), (20, 8)
    floats, labels = [rng.normal(size=shape) / 2 for shape in shapes], rng.integers(20, size=tokens)
    experts = np.where(rng.random((tokens, 2)) < 0.5, 7, rng.integers(8, size=(tokens, 2)))
    order = jbs.zigzag(tokens, 4)

    @jax.shard_map(mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    def layer(x, weights, up, down, experts, positions):
        x = jbs.ring_attention(*[x[:, None]] * 3, axis_name="x", positions=positions, is_causal=True)[:, 0]
        return jbs.moe(x, experts, weights, None, up, down, axis_name="x")

    def ours(floats, integers):
        hidden = jax.lax.with_sharding_constraint(layer(*floats[:4], *integers), jax.NamedSharding(mesh, jax.P()))
        return tokens * jbs.linear_cross_entropy(hidden, floats[4].T, labels)

    def reference(floats):
        x, weights, up, down, head = floats
        x = dense_attention(*[x[:, None]] * 3, order[:, None] >= order)[0][:, 0]
        return -jax.nn.log_softmax(dense_moe(x, experts, weights, None, up, down) @ head.T)[
            np.arange(tokens), labels
        ].sum()

    with jax.enable_x64():
        expected = jax.tree.leaves(jax.device_get(jax.jit(jax.value_and_grad(reference))(floats)))
    args = [put(mesh, x.astype("f"), "x") for x in floats], [put(mesh, x, "x") for x in (experts, order)]
    assert_own_shards(jax.tree.leaves(jax.jit(jax.value_and_grad(ours))(*args)), expected)
    print("a model agrees")


def put(mesh, array, *spec):
    return jax.make_array_from_callback(array.shape, jax.NamedSharding(mesh, jax.P(*spec)), array.__getitem__)


def assert_own_shards(results, wholes):
    for actual, expected in zip(results, wholes, strict=True):
        for shard in actual.addressable_shards:
            assert_close(shard.data, np.asarray(expected[shard.index]), 1e-4, floor=0.1)


if __name__ == "__main__":
    address, rank = sys.argv[1], int(sys.argv[2])
    jax.config.update("jax_default_matmul_precision", "highest")
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    for kind in KINDS:
        check_own_shards(kind)
    check_collectives()
