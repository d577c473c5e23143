"""Compiles the kernels of a computation down to machine code, without a GPU."""

import contextlib
import dataclasses
import functools
import re
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax.extend.mlir import ir

import jbs
from jbs.core.device import AMPERE, HOPPER, assume
from jbs.launch import builds


@dataclasses.dataclass
class Compiled:
    name: str
    warps: int  # that are launched
    cluster: int
    shared_memory: int
    ptx: str

    @property
    def required_warps(self):
        return int(re.search(r"\.reqntid (\d+)", self.ptx)[1]) // 32

    def assemble(self, disassembles=False, ptxas=None):
        """What `ptxas -v` says, and the machine code. The default is CUDA 12.9's ptxas, which comes with Triton."""
        import triton

        tools, architecture = triton.knobs.nvidia, re.search(r"\.target (\w+)", self.ptx)[1]
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "kernel.ptx").write_text(self.ptx)
            run = functools.partial(subprocess.run, cwd=folder, check=True, capture_output=True, text=True)
            report = run([ptxas or tools.ptxas.path, "-v", f"-arch={architecture}", "kernel.ptx", "-o", "cubin"]).stderr
            return report, run([tools.nvdisasm.path, "-c", "cubin"]).stdout if disassembles else None


@contextlib.contextmanager
def recorded_kernels():
    """Yields a list that, after the block, holds each kernel that was launched in it, whether cached or not."""
    jobs, kernels, request = {}, [], builds.request

    def record(*args):
        job = request(*args)
        return jobs.setdefault(job.key, job)

    with mock.patch.object(builds, "request", record):
        yield kernels
    for build in (job.build.result() for job in jobs.values()):
        kernels.append(Compiled(build.name, build.num_warps, build.num_ctas, build.shared_memory, build.ptx))


def lower_for_cuda(fn, *args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",))


def launches_in(lowered):
    """The serialised launches of a program, which hold their kernels."""
    found = []

    def visit(op):
        if op.name == "stablehlo.custom_call" and op.attributes["call_target_name"].value.startswith("triton"):
            found.append(zlib.decompress(op.attributes["mhlo.backend_config"]["opaque"].value_bytes))
        return ir.WalkResult.ADVANCE

    lowered.compiler_ir().operation.walk(visit)
    return found


def ptxas_13():
    """CUDA 13.0's ptxas, which `make dev` installs."""
    return str(Path(sys.prefix, "ptxas-13.0", "nvidia", "cu13", "bin", "ptxas"))


def with_gradient(fn):
    def both(*args):
        result, pullback = jax.vjp(fn, *args)
        return result, pullback(result)

    return both


def compile_kernels(fn, args, device, backend, has_gradient=True):
    """The kernels of a function and its gradient, each checked for what a launch needs."""
    with recorded_kernels() as kernels, assume(device), jbs.use_backend(backend):
        lower_for_cuda(with_gradient(fn) if has_gradient else fn, *args)
    for kernel in kernels:
        assert kernel.shared_memory <= device.shared_memory, kernel.name
        assert kernel.warps == kernel.required_warps, kernel.name
        assert f".target sm_{device.capability}" in kernel.ptx
        assert not re.search(r"\.[su]16x2", kernel.ptx), "ptxas drops the constants of packed integer arithmetic"
    return kernels


def operands(block, dtype, size=8192, dynamic=False, density=0.3):
    grid = (-(-size // block[0]), -(-size // block[1]))
    mask = np.random.default_rng(0).random(grid) < density
    layout = jbs.Layout.from_mask(mask, block, shape=(size, size), capacity=int(mask.sum()) if dynamic else None)
    blocks, dense = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((layout.capacity, *block), (size, size)))
    return layout, blocks, dense


VARIANTS = [
    ((16, 16), "bfloat16", "default", 8192, False),
    ((32, 32), "bfloat16", "default", 8192, False),
    ((64, 64), "float16", "default", 8191, True),
    ((128, 128), "bfloat16", "default", 8192, False),
    ((256, 256), "float16", "default", 8200, True),
    ((256, 16), "float32", "default", 8192, False),
    ((128, 128), "float32", "default", 8192, True),
    ((128, 128), "float32", "highest", 8192, False),
    ((64, 64), "bfloat16", "default", 8192, False),
]

EACH_GPU = pytest.mark.parametrize("device", [AMPERE, HOPPER], ids=["sm_80", "sm_90"])


def check_fit(fn, args, expected, spills=0):
    """Compiles and returns Hopper's kernels, which must be those expected. A thread may spill `spills` bytes."""
    kernels = [x for x in compile_kernels(fn, args, HOPPER, "triton") if x.name.startswith("hopper_")]
    assert {kernel.name for kernel in kernels} == expected
    for kernel in kernels:
        report, _ = kernel.assemble()
        assert "serialized" not in report, report
        assert "ignored" not in report, report
        assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= spills, report
        sharing = 2**16 // (32 * kernel.warps * int(re.search(r"Used (\d+) registers", report)[1]))
        assert sharing * (kernel.shared_memory + 1024) <= HOPPER.shared_memory + 1024, report
    return kernels


def chosen(fn, args, gpu="H100", backend="triton"):
    """The names of Hopper's kernels among those of `fn` and its gradient. None is compiled."""
    with jbs.use_backend(backend):
        names = jbs.kernels_used(with_gradient(fn), *args, gpu=gpu)
    assert names
    return {name for name in names if name.startswith("hopper_")}
