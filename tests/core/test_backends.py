"""The choice of backend, and what happens when it cannot run."""

import jax
import jax.numpy as jnp
import pytest

import jbs
from jbs.core import device
from tests.support.processes import python

pytestmark = pytest.mark.once

X = "import jax, jbs; x = jbs.BlockSparse(jax.numpy.ones((1, 16, 16)), jbs.Layout.full((16, 16), 16))\n"
FOR_CUDA = "jax.jit(jbs.to_dense).trace(x).lower(lowering_platforms=('cuda',))"


def operations(fn, *args):
    return [e.params["operation"] for e in jax.make_jaxpr(fn)(*args).eqns if e.primitive.name == "jbs"]


def test_a_cpu_uses_xla_and_never_imports_triton():
    code = X + "jbs.to_dense(x); import sys; print(jbs.current_backend(), 'triton' in sys.modules)"
    assert python(code).strip() == "xla False"


@pytest.mark.slow
def test_kernels_import_neither_jax_nor_jbs():
    code = """
        import importlib, pkgutil, sys, jbs_kernels
        for module in pkgutil.walk_packages(jbs_kernels.__path__, "jbs_kernels."):
            importlib.import_module(module.name)
        print("triton" in sys.modules, "jax" in sys.modules, "jbs" in sys.modules)
    """
    assert python(code).strip() == "True False False"


def test_the_backend_is_part_of_the_cache_key():
    seen = []
    step = jax.jit(lambda: seen.append(jbs.current_backend()))
    for name in ("xla", "triton", "portable", "xla"):
        with jbs.use_backend(name):
            step.trace()
    assert seen == ["xla", "triton", "portable"]


def test_gradients_keep_the_backend_and_precision_of_the_call():
    def loss(x):
        with jbs.use_backend("triton"), jax.default_matmul_precision("bfloat16"):
            return (x @ jnp.ones((16, 4))).sum()

    with jbs.use_backend("xla"):
        used = operations(jax.grad(loss), jbs.BlockSparse(jnp.ones((1, 16, 16)), jbs.Layout.full((16, 16), 16)))
    assert [(op.backend, op.precision) for op in used] == [("triton", jax.lax.Precision.DEFAULT)] * 2


@pytest.mark.parametrize(
    ("given", "level"),
    [
        ("float32", "HIGHEST"),
        ("tensorfloat32", "HIGH"),
        (("default", "highest"), "HIGHEST"),
        (jax.lax.DotAlgorithmPreset.TF32_TF32_F32, "DEFAULT"),
        ("BF16_BF16_F32_X6", "HIGHEST"),
    ],
)
def test_precision_is_read_as_jax_reads_it(given, level):
    (product,) = operations(lambda x: jbs.matmul(x, x, precision=given), jnp.ones((4, 4)))
    assert product.precision.name == level


@pytest.mark.parametrize(
    ("name", "message"), [("cuda", "'triton', 'portable' or 'xla'"), ("interpret", "JBS_BACKEND=interpret")]
)
def test_use_backend_refuses(name, message):
    with pytest.raises(ValueError, match=message), jbs.use_backend(name):
        pass


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "variables", "message"),
    [
        ("jbs.to_dense(x)", {"JBS_BACKEND": "gpu"}, "JBS_BACKEND must be one of triton, portable, xla, interpret"),
        ("jbs.to_dense(x)", {"JBS_BACKEND": "triton"}, "the triton backend needs a CUDA GPU"),
        ("import sys; sys.modules['triton'] = None;" + FOR_CUDA, {}, "need triton, which failed to import"),
        (
            "import triton; triton.__version__ = '3.6.0';" + FOR_CUDA,
            {},
            "need triton 3.8 or 3.9, found 3.6.0. On Linux, run",
        ),
        (FOR_CUDA, {"TRITON_INTERPRET": "1"}, "TRITON_INTERPRET is set"),
        ("import triton; jbs.to_dense(x)", {"JBS_BACKEND": "interpret"}, "start Python with TRITON_INTERPRET=1"),
    ],
)
def test_a_backend_that_cannot_run_says_why(code, variables, message):
    assert message in python(X + code, **variables)


@pytest.mark.slow
def test_kernels_used_names_each_kernel_once():
    code = """
        import jax, jbs
        x = jbs.BlockSparse(jax.numpy.ones((1, 16, 16)), jbs.Layout.full((16, 16), 16))
        step = lambda x, *, times: jbs.to_dense(jbs.softmax(jbs.softmax(x))) * times
        print(jbs.kernels_used(step, x, times=2), jbs.kernels_used(jax.jit(step, static_argnames="times"), x, times=2))
    """
    assert python(code, JBS_BACKEND="interpret").strip() == " ".join(["['softmax_kernel', 'to_dense_kernel']"] * 2)


def test_a_gpu_before_ampere_is_refused():
    x = jbs.BlockSparse(jnp.ones((1, 16, 16)), jbs.Layout.full((16, 16), 16))
    with (
        device.assume(device.Device(75, 40)),
        jbs.use_backend("triton"),
        pytest.raises(RuntimeError, match=r"has 7\.5"),
    ):
        jax.jit(jbs.to_dense).trace(x).lower(lowering_platforms=("cuda",))


@pytest.mark.gpu
def test_arrays_on_the_cpu_of_a_gpu_machine_use_xla():
    code = X + "print(jbs.current_backend(), jbs.to_dense(jax.device_put(x, jax.devices('cpu')[0])).device.platform)"
    assert "triton cpu" in python(code, JAX_PLATFORMS="")
