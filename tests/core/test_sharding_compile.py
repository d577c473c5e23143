"""Compiles the kernels for a mesh of eight GPUs that JAX mocks from one. Such a program cannot run."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from tests.support.meshes import KINDS, MOVES, collectives, with_gradients
from tests.support.paths import ROOT

P, BAND = jax.P, jbs.layouts.banded((1024, 1024), 128, 1, 0)
# Each function, and then the shape and sharding of each argument. Attention's share is enough for Hopper's kernels.
CASES = {
    "attention": (
        lambda q: jbs.attention(q, q, q, is_causal=True),
        ((4, 4096, 32, 64), P("data", None, "model")),
    ),
    "product": (
        lambda x, blocks: x @ jbs.BlockSparse(blocks, BAND),
        ((4, 512, 1024), P("data", "model")),
        ((BAND.capacity, 128, 128), P()),
    ),
    "ragged_dot": (
        lambda x, w: jbs.ragged_dot(x, w, [100, 0, 156]),
        ((4, 256, 64), P("data")),
        ((3, 64, 128), P(None, None, "model")),
    ),
    "entropy": (jbs.entropy_from_logits, ((4, 8, 1000), P("data", "model"))),
}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_the_kernels_compile_for_eight_gpus_with_no_array_moved(kind):
    env = os.environ | {"XLA_FLAGS": "--xla_gpu_shard_autotuning=false"}
    command = [sys.executable, "-m", __name__, kind]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=600)
    assert done.stdout.split() == list(CASES), done.stderr


if __name__ == "__main__":
    jax.config.update("jax_mock_gpu_topology", "1x8x1")
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (4, 2)), ("data", "model"), (KINDS[sys.argv[1]],) * 2)
    for name, (fn, *arrays) in CASES.items():
        args = [jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=jax.NamedSharding(mesh, at)) for shape, at in arrays]
        with jax.set_mesh(mesh):
            compiled = jax.jit(with_gradients(fn)).lower(*args).compile()
        assert not collectives(compiled) & MOVES, name
        assert 'custom_call_target="triton' in compiled.as_text(), name
        print(name, flush=True)
