"""Programs that XLA optimises for meshes of H100s that are not there. They are compiled, and never run."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from benchmarks.harness.mocked_mesh import mesh_of
from tests.programs.contexts import kernels_in
from tests.programs.operations import CASES
from tests.programs.test_fusion import hollow_launches
from tests.support.meshes import collectives, with_gradients

pytestmark = [pytest.mark.compile, pytest.mark.slow]


def lowered(fn, devices, shapes, integers):
    """`fn` with its gradients. The first axis of each array is sharded."""
    mesh, along = mesh_of(devices), jax.P("x")
    *floats, integers = (
        jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, along))
        for shape, dtype in [*((shape, jnp.bfloat16) for shape in shapes), (integers, jnp.int32)]
    )
    mapped = jax.shard_map(fn, mesh=mesh, in_specs=along, out_specs=along)
    with hollow_launches():
        step = jax.value_and_grad(lambda floats, integers: jnp.square(mapped(*floats, integers)).sum())
        return jax.jit(step).lower(floats, integers)


def causal_ring(devices, share):
    def attend(q, k, v, positions):
        return jbs.ring_attention(q, k, v, axis_name="x", positions=positions, is_causal=True)

    return lowered(attend, devices, [(devices * share, 16, 128)] * 3, (devices * share,))


def test_a_ring_takes_the_fast_path_and_its_loops_overlap_each_transfer_with_kernels():
    program = causal_ring(8, 4096)
    assert {"hopper_attention", "hopper_attention_dqkv"} <= kernels_in(program)
    compiled = program.compile()
    assert collectives(compiled) == {"collective-permute", "all-reduce"}
    loops = compiled.as_text().partition("\nENTRY")[0]
    during = re.findall(r"u32\[.* collective-permute-start\((?s:.*?)collective-permute-done\(", loops)
    assert len(during) == 3 and all(x.count("custom-call(") >= 2 for x in during)


def test_a_ring_keeps_no_step_of_its_forward_pass():
    few, many = (causal_ring(devices, 2048).compile().memory_analysis().temp_size_in_bytes for devices in (8, 64))
    assert many < 1.05 * few


def test_experts_exchange_their_tokens_and_nothing_else():
    def layer(x, weights, gate, up, down, experts):
        return jbs.moe(x, experts, weights, gate, up, down, axis_name="x")

    shapes = [(8 * 8192, 2048), (8 * 8192, 8), (64, 2048, 768), (64, 2048, 768), (64, 768, 2048)]
    program = lowered(layer, 8, shapes, shapes[1])
    assert {"hopper_ragged_dot", "hopper_ragged_dot_dw", "sort_experts"} <= kernels_in(program)
    assert collectives(program.compile()) == {"all-to-all", "all-reduce"}


@pytest.mark.parametrize("is_set", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_every_operation_lowers_with_nothing_sharded_on_an_explicit_mesh(name, is_set):
    case, mesh = CASES[name], jax.make_mesh((1,), ("x",), devices=jax.devices()[:1])
    args = jax.device_put([draw(np.random.default_rng(0)) for draw in case.arguments], jax.NamedSharding(mesh, jax.P()))
    with hollow_launches(), jbs.use_backend(case.backend), jax.set_mesh(mesh if is_set else None):
        traced = jax.jit(with_gradients(case.fn) if case.has_gradient else case.fn).trace(*args)
        assert kernels_in(traced.lower(lowering_platforms=("cuda",))) == set(case.kernels.split())
