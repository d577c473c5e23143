"""Reads the programs that XLA optimises for an H100, without a GPU. `jbs.launch.buffers` has the two faults."""

import collections
import contextlib
import importlib
import pkgutil
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jbs
from benchmarks.harness.mocked_mesh import mesh_of
from jbs.core import device
from jbs.launch import builds
from tests.programs.contexts import CONTEXTS, EXAMPLES, kernels_in
from tests.programs.operations import CASES

pytestmark = pytest.mark.compile


@contextlib.contextmanager
def hollow_launches():
    """Launches keep their operands and aliases, but no kernel is compiled.

    jax-triton's own target would refuse an empty kernel. XLA treats all FFI targets alike, so another stands in.
    """
    from jax_triton import triton_lib

    plugin = mock.MagicMock()
    plugin.TritonKernelCall().to_proto.return_value = b""
    job = builds.Job("")
    job.descriptors.set_result([collections.defaultdict(int)] * 64)  # more than any kernel takes
    with (
        mock.patch.object(triton_lib, "triton_kernel_call_lib", plugin),
        mock.patch.object(triton_lib, "CUSTOM_CALL_TARGET_NAME", "cusolver_getrf_ffi"),
        mock.patch.object(builds, "request", return_value=job),
        device.assume(device.HOPPER),
    ):
        yield


def lowered(jitted, *args, backend="triton", devices=1):
    whole = jax.NamedSharding(mesh_of(devices), jax.P())
    with hollow_launches(), jbs.use_backend(backend):
        return jitted.lower(*jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), args))


def fused_launches(compiled):
    """The text of each dynamic-slice fusion that holds a launch."""
    return [x for x in compiled.as_text().split("\n\n") if x.startswith("%dynamic-slice-fusion") and "jbs_kernel" in x]


def program_of(name, where):
    case, context = CASES[name], CONTEXTS[where]
    arguments = tuple(draw(np.random.default_rng(0)) for draw in case.arguments)
    example = arguments, jax.eval_shape(case.fn, *arguments)
    if context.is_stacked:
        example = jax.tree.map(lambda x: jax.ShapeDtypeStruct((EXAMPLES, *x.shape), x.dtype), example)
    program = lowered(context.jitted(case), *example, backend=case.backend)
    assert kernels_in(program) == set(case.kernels.split())
    return program.compile()


@pytest.mark.quick(name="scatter")
@pytest.mark.quick(name="dense @ sparse")
@pytest.mark.quick(name="causal attention")
@pytest.mark.parametrize("name", CASES)
def test_no_aliased_launch_is_fused_with_a_slice(name):
    for fusion in fused_launches(program_of(name, "scan of outputs")):
        assert "output_to_operand_aliasing" not in fusion
        assert "dynamic-update-slice(" not in fusion


@pytest.mark.quick(name="ragged_dot")
@pytest.mark.parametrize("name", ["causal attention", "ragged_dot", "embedding_bag"])
def test_nor_with_the_residuals_of_a_scan(name):
    assert not any("output_to_operand_aliasing" in x for x in fused_launches(program_of(name, "scan of residuals")))


def test_xla_logs_nothing_about_two_learned_arrays(capfd):
    def loss(tables, q):
        return jbs.attention(q, q, q, score_mod=lambda x, b, h, i, j: x * tables[0][i % 7] + tables[1][i * j % 7]).sum()

    lowered(jax.jit(jax.grad(loss)), [jnp.ones(7)] * 2, jnp.ones((512, 2, 64))).compile()
    assert "DynamicSliceFusion" not in capfd.readouterr().err


@pytest.mark.quick(name="portable product")
@pytest.mark.parametrize(
    "name",
    [
        "decoding",
        "portable product",
        "dense @ sparse",
        "embedding_bag",
        "softmax",
        "moe",
        "linear_log_probs",
        "linear_cross_entropy",
    ],
)
def test_no_launch_is_handed_part_of_a_vector(name):
    assert not fused_launches(program_of(name, "slices of vectors"))


def test_the_cases_take_every_kernel():
    package = importlib.import_module("jbs_kernels")
    modules = [importlib.import_module(x.name) for x in pkgutil.walk_packages(package.__path__, "jbs_kernels.")]
    kernels = {name.removesuffix("_kernel") for x in modules for name in vars(x) if re.fullmatch(r"\w+_kernel", name)}
    # The serial scatter takes only 64-bit values, which the contexts do not have. It is scanned in `tests/indexing`.
    assert kernels - {"scatter_rows"} == {name for case in CASES.values() for name in case.kernels.split()}


SIZE = 2**20
entropy = jbs.entropy_from_logits


def unravelled(flat):
    return ravel_pytree((jnp.zeros(3), jnp.zeros((256, 4096))))[1](flat)[1]


def on_each_device(fn):
    return jax.shard_map(fn, mesh=mesh_of(2), in_specs=jax.P(), out_specs=jax.P())


UNALIGNED = {
    "ravel_pytree": (lambda x: entropy(unravelled(x)), (3 + SIZE,), 1),
    "a stack in a vector": (lambda x: entropy(x[1:].reshape(2, 256, -1)[0]), (1 + 2 * SIZE,), 1),
    "a vector in a stack": (lambda x: jax.lax.map(lambda x: entropy(unravelled(x)), x), (3, 3 + SIZE), 1),
    "odd rows": (lambda x: entropy(x[1:].reshape(256, -1)), (1 + 2**15, 33), 1),
    "into shard_map": (lambda x: on_each_device(entropy)(unravelled(x)), (3 + SIZE,), 2),
}
ALIGNED = {
    "a whole array": (entropy, (3, 256, 4096), 1),
    "a layer": (lambda x: entropy(x[1]), (2, 333, 4096), 1),
    "layers in a scan": (lambda x: jax.lax.map(entropy, x), (3, 256, 4096), 1),
    "a layer into shard_map": (lambda x: on_each_device(entropy)(x[1]), (2, 256, 4096), 2),
}


def compiled(fn, shape, devices):
    return lowered(jax.jit(fn), jax.ShapeDtypeStruct(shape, jnp.float32), devices=devices).compile()


@pytest.mark.parametrize("name", UNALIGNED)
def test_a_large_slice_that_may_be_unaligned_is_copied(name):
    assert not fused_launches(compiled(*UNALIGNED[name]))


@pytest.mark.parametrize("name", ALIGNED)
def test_a_large_aligned_slice_is_not_copied(name):
    assert compiled(*ALIGNED[name]).memory_analysis().temp_size_in_bytes < SIZE


@pytest.mark.slow
@pytest.mark.parametrize("has_starts", [False, True], ids=["decoding", "mixed"])
@pytest.mark.parametrize("cached", ["bfloat16", "float8_e4m3fn"])
def test_a_donated_pool_is_not_copied_in_a_scan_over_layers(cached, has_starts):
    def step(pools, q, table, *tables):
        def layer(state, number):
            own = table + number * 2**14, *tables
            pools = [jbs.append_to_pages(pool, state[1], *own, scale=2.0) for pool in state[0]]
            return (pools, jbs.paged_attention(state[1], *pools, *own)), None

        return jax.lax.scan(layer, (pools, q), jnp.arange(4))[0]

    pool, q = jax.ShapeDtypeStruct((2**16, 16, 8, 128), cached), jax.ShapeDtypeStruct((64, 8, 128), "bfloat16")
    tables = [np.zeros(shape, np.int32) for shape in ((64, 256), (64,), (65,))[: 2 + has_starts]]
    memory = lowered(jax.jit(step, donate_argnums=0), [pool, pool], q, *tables).compile().memory_analysis()
    assert memory.temp_size_in_bytes < pool.size / 8
