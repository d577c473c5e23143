"""Compiles `jbs.moe` and the router for several GPUs without one, and reads how much memory they take on an H100."""

from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jbs
from jbs.core.device import BY_NAME, Device
from tests.moe.checks import call, clamped_swiglu, squared_relu
from tests.moe.hopper_cases import CASES
from tests.moe.test_sort import sort
from tests.programs.test_fusion import lowered
from tests.support.compiling import check_fit, compile_kernels, with_gradient

pytestmark = pytest.mark.compile

PORTABLE = {"ragged_dot_kernel", "ragged_dot_dw_kernel"}
SORTING = {"count_experts_kernel", "sort_experts_kernel"}
FAST = {f"hopper_{name}" for name in PORTABLE}


def experts(tokens=32_768, shape=(128, 2048, 768), dtype="bfloat16", gated=True, has_biases=False, activation=None):
    """A function and its abstract arguments, with eight experts for each token."""
    count, features, width = shape
    shapes = {"x": (tokens, features), "weights": (tokens, 8), "up": shape, "down": (count, width, features)}
    shapes |= {"gate": shape} if gated else {}
    shapes |= {"gate_bias": (count, width), "up_bias": (count, width)} if has_biases else {}
    arrays = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}

    def fn(experts, arrays):
        return call(jbs.moe, experts, arrays, activation=activation, precision="default")

    return fn, [jax.ShapeDtypeStruct((tokens, 8), jnp.int32), arrays]


def check_fast_path(names):
    """Only a bias's gradient, which is a product with one column of ones, may take a portable GEMM."""
    assert set(names) >= FAST and "ragged_dot_kernel" not in names
    assert all("matrices of (1, " in refusal for refusal in names.refusals), names


VARIANTS = {
    "Qwen3": {},
    "gpt-oss": {"tokens": 9999, "shape": (32, 2880, 2880), "has_biases": True, "activation": clamped_swiglu},
    "no gate": {"shape": (64, 1000, 1480), "dtype": "float16", "gated": False, "activation": squared_relu},
    "decoding": {"tokens": 64},
    "float32": {"tokens": 4096, "dtype": "float32", "has_biases": True},
}


@pytest.mark.quick(variant="Qwen3")
@pytest.mark.parametrize("variant", ["Qwen3", "gpt-oss", "no gate"])
def test_hoppers_kernels_fit(variant):
    fn, args = experts(**VARIANTS[variant])
    check_fit(fn, args, FAST, spills=32)
    check_fast_path(jbs.kernels_used(with_gradient(fn), *args, gpu="H100"))


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["gpt-oss", "decoding", "float32"])
@pytest.mark.parametrize("gpu", ["H100", "A100", "A10", "B200"])
def test_the_portable_kernels(gpu, variant):
    kernels = compile_kernels(*experts(**VARIANTS[variant]), BY_NAME[gpu], "portable" if gpu == "H100" else "triton")
    sorting = {"sort_experts_kernel"} if variant == "decoding" else SORTING
    assert {kernel.name for kernel in kernels} == PORTABLE | sorting | {"lookup_kernel"}
    for kernel in kernels:
        assert f"for 'sm_{BY_NAME[gpu].capability}" in kernel.assemble()[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_cases_for_a_gpu_take_only_the_fast_path(rng, name):
    chosen, arrays, activation = CASES[name](rng)
    with mock.patch.dict(BY_NAME, H100=Device(90, multiprocessors=2)):
        step = with_gradient(lambda arrays: call(jbs.moe, chosen, arrays, activation=activation))
        check_fast_path(jbs.kernels_used(step, arrays, gpu="H100"))


def abstract_layer(num_experts=128, **options):
    return nnx.split(
        nnx.eval_shape(
            lambda: jbs.nn.MoE(2048, 768, num_experts, 8, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0), **options)
        )
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"num_experts": 384, "scoring": "sigmoid", "num_groups": 8, "top_groups": 4}],
    ids=["softmax", "groups"],
)
@pytest.mark.parametrize("gpu", ["H100", "A100", "A10", "B200"])
def test_the_router(gpu, options):
    graph, state = abstract_layer(**options)
    args = state, jax.ShapeDtypeStruct((9999, 2048), jnp.bfloat16)
    kernels = compile_kernels(lambda state, x: nnx.merge(graph, state).route(x), args, BY_NAME[gpu], "triton", False)
    assert {kernel.name for kernel in kernels} == {"router_top_k_kernel"}
    for kernel in kernels:
        assert " 0 bytes spill stores" in kernel.assemble()[0]


@pytest.mark.slow
@pytest.mark.parametrize(("length", "count"), [(2**18, 1023), (2**20, 8), (2**20, 255)])
@pytest.mark.parametrize("gpu", ["H100", "A10"])
def test_the_largest_sorts(gpu, length, count):
    args = [jax.ShapeDtypeStruct((length,), jnp.int32)]
    kernels = compile_kernels(lambda experts: sort(experts, count), args, BY_NAME[gpu], "triton", False)
    assert {kernel.name for kernel in kernels} == SORTING
    for kernel in kernels:
        assert " 0 bytes spill stores" in kernel.assemble()[0]


@pytest.mark.slow
def test_the_temporaries_of_a_layer_with_its_gradients():
    """One copy of the tokens for each of their experts takes 1 GiB."""
    graph, state = abstract_layer()

    def step(state, x, cotangent):
        results, pullback = jax.vjp(lambda state, x: nnx.merge(graph, state)(x), state, x)
        return results, pullback((cotangent, jnp.float32(1)))

    x = jax.ShapeDtypeStruct((32_768, 2048), jnp.bfloat16)
    assert lowered(jax.jit(step), state, x, x).compile().memory_analysis().temp_size_in_bytes < 2.2 * 2**30
