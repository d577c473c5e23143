"""Has jax-triton take jbs's kernels from `builds`, which compiles them with the patched backends.

Other kernels in the process are left alone.

Reason: jax-triton 0.4.1 has no option that names a compiler backend, and it bypasses Triton's disk cache. So this wraps
its private `get_or_create_kernel`. A test fails if that method's signature changes.

Delete when the other patches of the compiler are all gone, and jax-triton keeps kernels on disk.
"""

import functools
from typing import Any

from jax_triton import triton_lib
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.nvidia.compiler import CUDABackend
from triton.experimental.gluon import GluonJITFunction

from jbs.launch import builds
from jbs.launch.patches import gluon, linker, packed_integers, ptx_rewrite


class _TritonBackend(CUDABackend):
    job: builds.Job

    def make_llir(self, module: Any, metadata: Any, *args: Any) -> Any:
        self.job.descriptors.set_result(metadata["tensordesc_meta"])
        return super().make_llir(module, metadata, *args)

    def make_ptx(self, *args: Any) -> str:
        return packed_integers.unpack(super().make_ptx(*args))


class _GluonBackend(gluon.Backend, _TritonBackend):
    def make_ptx(self, *args: Any) -> str:
        return ptx_rewrite.rewrite(super().make_ptx(*args))


@functools.cache
def install() -> None:
    gluon.add_reinterpret()
    original = triton_lib.TritonFunction.get_or_create_kernel

    @functools.wraps(original)
    def get_or_create_kernel(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_own = self.fn.fn.__module__.startswith("jbs_kernels.")
        return (_request if is_own else original)(self, *args, **kwargs)

    triton_lib.TritonFunction.get_or_create_kernel = get_or_create_kernel


def _request(
    function: Any,
    make_target: Any,
    platform: str,
    args: list[Any],
    arg_dtypes: list[str],
    *,
    in_tree: Any,
    objpaths: Any,
    compute_capability: int,
    backend_options: dict[str, Any],
    metaparams: dict[str, Any],
) -> tuple[Any, Any, Any]:
    """Returns what jax-triton's lowering needs: a kernel, its arguments' attributes, and its TMA descriptors."""
    sizes = backend_options["num_warps"], backend_options["num_ctas"], compute_capability
    target = make_target(compute_capability, backend_options["num_ctas"])
    backend = (_GluonBackend if isinstance(function.fn, GluonJITFunction) else _TritonBackend)(target)
    names = function.non_constexpr_param_names
    spec = triton_lib.KernelSpecialization.build(names, args, arg_dtypes, in_tree, objpaths, metaparams, backend)

    def compile_to_ptx(job: builds.Job) -> builds.Build:
        backend.job = job
        result = function._compile_kernel(spec, target, backend, backend_options)[-1]
        scratch = [result.global_scratch_size, result.global_scratch_align]
        descriptors = result.tensordesc_meta
        return builds.Build(result.name, *sizes, result.shared_mem_bytes, scratch, descriptors, result.binary)

    options = backend.parse_options(dict(backend_options)), get_cache_invalidating_env_vars()
    job = builds.request((function.fn.fn.__module__, function.name, spec, sizes, options), compile_to_ptx)
    has_descriptors = any(isinstance(arg, triton_lib.TensorDescriptor) for arg in args)
    return linker.kernel_of(job, function.name, *sizes), spec.attrs, job.descriptors.result() if has_descriptors else ()
