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
        assert process.returncode == 0 and "auto agrees" in output and "explicit agrees" in output, output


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

    def put(array, *spec):
        return jax.make_array_from_callback(array.shape, jax.NamedSharding(mesh, jax.P(*spec)), array.__getitem__)

    with jax.enable_x64():
        loss, (of_x, of_w) = jax.tree.map(np.asarray, jax.jit(jax.value_and_grad(reference, (0, 1)))(x, w))
    args = put(x.astype("f"), "data", None, "model"), put(pattern.sparse(w.astype("f")).blocks), put(ids, "data")
    with jax.set_mesh(mesh):
        compiled = jax.jit(jax.value_and_grad(ours, (0, 1))).lower(*args).compile()
    assert not collectives(compiled) & MOVES
    results = jax.tree.leaves(compiled(*args))
    assert not results[1].is_fully_addressable
    for actual, expected in zip(results, (loss, of_x, pattern.pack(of_w, pattern.layout.capacity, 0)), strict=True):
        for shard in actual.addressable_shards:
            assert_close(shard.data, np.asarray(expected[shard.index]), 1e-4)
    print(kind, "agrees")


if __name__ == "__main__":
    address, rank = sys.argv[1], int(sys.argv[2])
    jax.config.update("jax_default_matmul_precision", "highest")
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    for kind in KINDS:
        check_own_shards(kind)
