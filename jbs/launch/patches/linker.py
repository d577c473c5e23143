"""Puts the kernels into a program once JAX has lowered all of it. Until then, each launch holds a stub.

Reasons:

- jax-triton compiles each kernel when JAX lowers its launch, and so one after another. With stubs, lowering goes on
  while all of a program's kernels compile in parallel. JAX has no hook at the end of lowering, so this wraps
  `lower_jaxpr_to_module`. A program without a jbs kernel passes through unchanged.
- JAX's serialised launch, a protocol buffer, has a field for machine code, but no Python function fills it. Appending
  one serialised message to another merges them, so the launch is amended without being parsed.

Delete when jax-triton compiles in parallel, and caches machine code.
"""

import contextvars
import functools
import re
import zlib
from typing import Any

from jax._src.interpreters import mlir
from jax.extend.mlir import ir

from jbs.launch.builds import Build, Job

_STUB, _LINKED = "jbs stub ", "jbs code "  # They are equally long, so that one can replace the other in a message.
_STUB_KEY = re.compile(_STUB.encode() + rb"([0-9a-f]{64})")
# The numbers of the nested fields kernel_call, kernel, module_image and object_file, in JAX's triton.proto.
_CUBIN_FIELDS = (1, 1, 11, 1)

# The jobs of the stubs in the program that is being lowered.
_stubs: contextvars.ContextVar[dict[str, Job]] = contextvars.ContextVar("stubs")


def install() -> None:
    """Runs when jbs is imported, since the first launch comes in the middle of a lowering."""
    original = mlir.lower_jaxpr_to_module

    @functools.wraps(original)
    def lower_and_link(*args: Any, **kwargs: Any) -> Any:
        jobs: dict[str, Job] = {}
        token = _stubs.set(jobs)
        try:
            lowered = original(*args, **kwargs)
        finally:
            _stubs.reset(token)
        if jobs:  # An exported program keeps its PTX, which the machine that loads it assembles.
            _link(lowered.module, jobs, as_ptx=kwargs["lowering_parameters"].for_export)
        return lowered

    mlir.lower_jaxpr_to_module = lower_and_link


def kernel_of(job: Job, name: str, num_warps: int, num_ctas: int, capability: int) -> Any:
    """The `TritonKernel` to launch: a stub or, in a lowering that bypassed the wrapper, the finished kernel."""
    jobs = _stubs.get(None)
    if jobs is None:
        return _finished(job.build.result(), as_ptx=True)
    jobs[job.key] = job
    return _plugin().TritonKernel(name, num_warps, num_ctas, 0, _STUB + job.key, "", capability)


def _plugin() -> Any:
    from jax_triton import triton_lib

    return triton_lib.triton_kernel_call_lib


def _finished(build: Build, *, as_ptx: bool) -> Any:
    sizes = build.num_warps, build.num_ctas, build.shared_memory
    return _plugin().TritonKernel(build.name, *sizes, build.ptx if as_ptx else "", "", build.capability, *build.scratch)


def _link(module: ir.Module, jobs: dict[str, Job], *, as_ptx: bool) -> None:
    launches = []

    def collect(op: Any) -> Any:
        if op.name == "stablehlo.custom_call" and op.attributes["call_target_name"].value == "triton_kernel_call_ffi":
            launches.append(op)
        return ir.WalkResult.ADVANCE

    @functools.cache
    def linked(opaque: bytes) -> bytes:
        message = zlib.decompress(opaque)
        found = _STUB_KEY.search(message)
        if found is None:  # not jbs's, or from an exported program
            return opaque
        message = message.replace(found[0], _LINKED.encode() + found[1])
        return zlib.compress(message + _amendment(jobs[found[1].decode()].build.result(), as_ptx=as_ptx))

    module.operation.walk(collect)
    with module.context:
        for op in launches:
            config = {entry.name: entry.attr for entry in op.attributes["mhlo.backend_config"]}
            config["opaque"] = ir.StringAttr.get(linked(config["opaque"].value_bytes))
            op.attributes["mhlo.backend_config"] = ir.DictAttr.get(config)


def _amendment(build: Build, *, as_ptx: bool) -> bytes:
    """A launch with only its kernel filled in. Beside machine code the stub's text stays: JAX keys kernels by it."""
    as_ptx = as_ptx or not build.cubin
    message = _plugin().TritonKernelCall(_finished(build, as_ptx=as_ptx), 0, 0, 0, []).to_proto("", b"")
    return message if as_ptx else message + functools.reduce(_field, reversed(_CUBIN_FIELDS), build.cubin)


def _field(content: bytes, number: int) -> bytes:
    """A length-delimited field. The length is a varint: seven bits to a byte, the lowest first."""
    header, length = bytearray([number << 3 | 2]), len(content)
    while length > 0x7F:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length]) + content
