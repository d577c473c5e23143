"""Compiles the output layer for several GPUs without one, and reads how much memory XLA gives it on an H100."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import jbs
from jbs.core.device import BY_NAME, Device
from tests.output_layer.checks import FORMS, arguments_of, functions_of, with_gradients
from tests.output_layer.hopper_cases import CASES, REAL_SIZE
from tests.programs.test_fusion import lowered
from tests.support.compiling import check_fit, compile_kernels

pytestmark = pytest.mark.compile

PORTABLE = {"ragged_dot_kernel", "ragged_dot_dw_kernel"}
FAST = {f"hopper_{name}" for name in PORTABLE}
GIB = 2**30


def layer(form, rows=(16_384,), features=2048, classes=128_256, dtype="bfloat16", has_options=False):
    """A function and its abstract arguments. With options, the weight is tied, and there are a bias and a cap."""
    shapes = [((*rows, features), dtype), ((classes, features) if has_options else (features, classes), dtype)]
    shapes += [(rows, "int32"), *[((classes,), "float32"), (rows, "float32")] * has_options]

    def fn(hidden, weight, labels, bias=None, scales=None):
        keywords = {"transpose_weight": True, "softcap": 30.0, "weights" if form == "loss" else "temperature": scales}
        keywords = keywords if has_options else {}
        return functions_of(form)[0](hidden, weight, labels, bias=bias, precision="default", **keywords)

    return fn, [jax.ShapeDtypeStruct(*x) for x in shapes]


VARIANTS = {
    "plain": {},
    "options": {"has_options": True},
    "odd float16": {"rows": (3, 3333), "features": 1000, "classes": 50_257, "dtype": "float16", "has_options": True},
}


@pytest.mark.quick(form="loss", variant="plain")
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("form", FORMS)
def test_hoppers_kernels_fit(form, variant):
    check_fit(*layer(form, **VARIANTS[variant]), FAST, spills=96)  # once for each tile, outside the main loop


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "options"),
    [("loss", {}), ("entropy", VARIANTS["odd float16"]), ("loss", {"dtype": "float32", "has_options": True})],
    ids=["loss", "entropy", "float32"],
)
@pytest.mark.parametrize("gpu", ["H100", "A100", "A10", "B200"])
def test_the_portable_kernels(gpu, form, options):
    kernels = compile_kernels(*layer(form, **options), BY_NAME[gpu], "portable" if gpu == "H100" else "triton")
    assert {kernel.name for kernel in kernels} == PORTABLE
    for kernel in kernels:
        assert f"for 'sm_{BY_NAME[gpu].capability}" in kernel.assemble()[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_cases_for_a_gpu_take_only_the_fast_path(rng, name):
    form, arguments, keywords = CASES[name](rng)
    fn = functions_of(form)[0]
    with mock.patch.dict(BY_NAME, H100=Device(90, multiprocessors=2)):
        names = set(jbs.kernels_used(with_gradients(fn, keywords), *arguments_of(fn, *arguments, keywords), gpu="H100"))
    assert names == FAST | {"allocate_kernel"}


@pytest.mark.slow
@pytest.mark.parametrize("size", [REAL_SIZE, ()], ids=["the test's", "the benchmark's"])
@pytest.mark.parametrize("form", FORMS)
def test_real_sizes_take_only_the_fast_path(form, size):
    fn, args = layer(form, *size)
    names = jbs.kernels_used(functools.partial(step, fn), *args, gpu="H100")
    assert set(names) == FAST | {"allocate_kernel"} and not names.refusals


def step(fn, *args):
    return jax.value_and_grad(lambda *x: sum(jnp.square(y).sum() for y in jax.tree.leaves(fn(*x))), (0, 1))(*args)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["loss", "entropy"])
def test_at_the_benchmarks_size_the_host_never_waits_to_learn_a_loops_length(form):
    fn, args = layer(form)
    lines = lowered(jax.jit(functools.partial(step, fn)), *args).compile().as_text().splitlines()
    loops = [line for line in lines if " while(" in line or " conditional(" in line]
    assert loops and all("known_trip_count" in line for line in loops)


def temporaries(form, **options):
    fn, args = layer(form, **options)
    return lowered(jax.jit(functools.partial(step, fn)), *args).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.slow
@pytest.mark.parametrize(("form", "limit"), [("loss", 1.6 * GIB), ("entropy", GIB)], ids=["loss", "entropy"])
def test_the_logits_never_exist_whole(form, limit):
    """They would take 3.9 GiB in bfloat16, and their gradient as much again."""
    assert temporaries(form) < limit


@pytest.mark.slow
def test_ten_times_the_tokens_add_only_arrays_like_hidden():
    """There may be a copy of the used rows, their float32 gradient, and that gradient in the tokens' order."""
    hidden = 163_840 * 2048 * 2
    assert temporaries("entropy", rows=(163_840,)) < 1.5 * temporaries("entropy") + 4 * hidden
