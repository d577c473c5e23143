"""One suite for every backend: `JBS_BACKEND` says which one this run tests."""

import gc
import itertools
import os
import sys

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JBS_CACHE_DIR", os.path.join(os.path.dirname(os.path.dirname(__file__)), "build", "kernels"))
if os.environ.get("JAX_PLATFORMS") == "cpu" and os.environ.get("JBS_BACKEND") == "triton":
    sys.path.append(os.path.join(sys.prefix, "xla-cuda"))  # XLA's GPU compiler, which is kept off the path
    os.environ["JAX_TRITON_PTXAS_EXTRA_FLAGS"] = ""  # jbs then leaves ptxas to the tests that want it.

import hypothesis
import jax
import numpy as np
import pytest

import jbs
from jbs.core.device import Device, assume, attached
from tests.support.compiling import compile_kernels
from tests.support.ranks import bound_axis
from tests.support.reference import portable

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")

hypothesis.settings.register_profile("quick", max_examples=12, derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


def pytest_configure(config):
    """The suite's time goes into compiling small programs, so XLA is told to spend less on each."""
    flags = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    if config.getoption("quick"):
        # The older emitters compile in half the time, but some large cases would then run for many minutes.
        flags += " --xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true"
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        os.environ.setdefault("XLA_FLAGS", flags)


def pytest_collection_finish():
    """JAX's caches keep millions of objects alive, which Python's garbage collector would scan again and again."""
    gc.freeze()
    gc.set_threshold(100_000, 20, 100)


_FINISHED_TESTS = itertools.count(1)


def pytest_runtest_logfinish():
    """Each program that JAX keeps has memory maps of its own, and Linux allows a process only 65,530 by default."""
    if next(_FINISHED_TESTS) % 200 == 0:
        jax.clear_caches()
        gc.collect()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and attached() is None:
        pytest.skip("needs a CUDA GPU")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def default_promotion():
    """JAX's own rules, which Flax's layers and the docs' examples rely on."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture
def ranks_axis():
    with bound_axis():
        yield


@pytest.fixture(params=[80, 90], ids=["ampere", "hopper"])
def architecture(request):
    """Takes that architecture's portable tiles, for a GPU so small that little problems get the largest ones."""
    if request.param == 80 and jbs.current_backend() == "xla":
        pytest.skip("the xla backend has no tiles")
    with assume(Device(request.param, multiprocessors=1)), portable():
        yield


@pytest.fixture(params=[False, True], ids=["static", "dynamic"])
def dynamic(request):
    return request.param


@pytest.fixture
def small_hopper():
    """A Hopper GPU so small that little problems fill it, and that each of its programs gets several work items."""
    if not attached().is_hopper or jbs.current_backend() != "triton":
        pytest.skip("needs the triton backend on a Hopper GPU")
    with assume(Device(90, multiprocessors=2)):
        yield


@pytest.fixture
def compile_all(device):
    """Compiles a function and its gradient down to machine code for `device`. Returns the names of their kernels."""

    def run(fn, *args):
        kernels = compile_kernels(fn, args, device, "portable")
        for kernel in kernels:
            kernel.assemble()
        return {kernel.name for kernel in kernels}

    return run
