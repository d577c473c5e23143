"""Builds of kernels: each is found in memory or in the kernel cache, or else is compiled on another thread.

A build includes the machine code. JAX would otherwise run ptxas on each kernel in turn, in every process.
"""

import base64
import dataclasses
import functools
import hashlib
import json
import os
import shutil
import subprocess
import tempfile
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jax._src.lib import cuda_path

from jbs.base import fingerprint
from jbs.launch import cache

# Each run of a program costs the host time for every byte of its kernels, and line numbers would triple those.
# ptxas ignores the second option without the first.
_STRIPPED = ("--generate-line-info", "--suppress-debug-info")


@dataclasses.dataclass(frozen=True)
class Build:
    """A compiled kernel, with all that a launch needs to know of it."""

    name: str
    num_warps: int
    num_ctas: int
    capability: int
    shared_memory: int
    scratch: list[int]  # the size and alignment of any global memory that Triton wants for itself
    descriptors: list[dict[str, Any]]  # the swizzle, tile and dtype of each TMA descriptor
    ptx: str
    cubin: bytes = b""  # empty if assembling is left to JAX

    def to_bytes(self) -> bytes:
        return zlib.compress(json.dumps(vars(self) | {"cubin": base64.b64encode(self.cubin).decode()}).encode(), 1)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Build":
        fields = json.loads(zlib.decompress(data))
        return cls(**fields | {"cubin": base64.b64decode(fields["cubin"])})


@dataclasses.dataclass(frozen=True)
class Job:
    """A build that may be under way. Its descriptors, which lowering needs, are known long before its code."""

    key: str
    descriptors: Future[Any] = dataclasses.field(default_factory=Future)
    build: Future[Build] = dataclasses.field(default_factory=Future)

    def finish(self, build: Build) -> None:
        if not self.descriptors.done():
            self.descriptors.set_result(build.descriptors)
        self.build.set_result(build)


_jobs: dict[str, Job] = {}


def request(identity: Any, compile_to_ptx: Callable[[Job], Build]) -> Job:
    """Returns at once with the job for a kernel. `identity` is all that the PTX depends on, other than source code."""
    ptxas = find_ptxas()
    assembler = ptxas and (ptxas, os.path.getsize(ptxas), os.path.getmtime(ptxas))
    new = Job(hashlib.sha256(repr((fingerprint.AT_IMPORT, assembler, _plain(identity))).encode()).hexdigest())
    job = _jobs.setdefault(new.key, new)
    if job is new:
        try:
            _threads().submit(_run, job, compile_to_ptx, ptxas)
        except RuntimeError:  # Python closes every pool when the main thread ends, although other threads may go on.
            _run(job, compile_to_ptx, ptxas)
    return job


def find_ptxas() -> str | None:
    """The assembler of JAX's own CUDA, whose code the driver can load. None if JAX is to assemble the kernels."""
    if any(name.startswith("JAX_TRITON_PTXAS_") for name in os.environ):  # options that only JAX passes on
        return None
    return (cuda_path and shutil.which("ptxas", path=Path(cuda_path, "bin"))) or shutil.which("ptxas")


@functools.cache
def _threads() -> ThreadPoolExecutor:
    """Triton's passes, LLVM and ptxas all run without the GIL."""
    return ThreadPoolExecutor(len(os.sched_getaffinity(0)), "jbs-compile")


def _plain(value: Any) -> Any:
    """`value` in built-in types, whose `repr` says all and is the same in every process."""
    if dataclasses.is_dataclass(value):
        fields = [_plain(getattr(value, field.name)) for field in dataclasses.fields(value)]
        return type(value).__module__, type(value).__qualname__, fields
    if isinstance(value, Mapping):
        return {_plain(name): _plain(item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return (type(value).__qualname__, *map(_plain, value))
    if isinstance(value, None | bool | int | float | str):
        return value
    raise TypeError(f"a kernel's compile-time arguments must be plain data, got {type(value).__name__}")


def _run(job: Job, compile_to_ptx: Callable[[Job], Build], ptxas: str | None) -> None:
    try:
        data = cache.read(job.key)
        cached = None if data is None else Build.from_bytes(data)
        build = cached or compile_to_ptx(job)
        if ptxas is not None and not build.cubin:  # An earlier failure of ptxas may have been a passing one.
            build = dataclasses.replace(build, cubin=_assembled(build, ptxas))
        # Kernels are imported late, so after an update this one may be newer than the key says.
        if build != cached and fingerprint.of_installed_code() == fingerprint.AT_IMPORT:
            cache.write(job.key, build.to_bytes())
        job.finish(build)
    except BaseException as error:
        del _jobs[job.key]
        for future in (job.descriptors, job.build):
            if not future.done():
                future.set_exception(error)


def _assembled(build: Build, ptxas: str) -> bytes:
    """The machine code, or nothing if this ptxas fails. JAX may then know of a newer one, or else reports the error."""
    architecture = f"sm_{build.capability}{'a' if build.capability >= 90 else ''}"
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(build.ptx)
        done = subprocess.run([ptxas, f"-arch={architecture}", *_STRIPPED, source, "-o", cubin], capture_output=True)
        return b"" if done.returncode else cubin.read_bytes()
