"""Has jax-triton take jbs's kernels from `builds`, and compiles them with the other patches applied.

Other kernels in the process are left alone.

Reason: jax-triton 0.4.1 has no option that names a compiler backend, and it bypasses Triton's disk cache. So this wraps
its private `get_or_create_kernel`. A test fails if that method's signature changes.

Delete when the other patches of the compiler are all gone, and jax-triton keeps kernels on disk.
"""

import atexit
import functools
from typing import Any

from jax_triton import triton_lib
from triton._C.libtriton import get_cache_invalidating_env_vars, ir
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import ASTSource
from triton.experimental.gluon import GluonJITFunction
from triton.experimental.gluon._runtime import GluonASTSource

from jbs.launch import builds
from jbs.launch.patches import dead_code, gluon, linker, packed_integers, ptx_rewrite, vectorizer

_TENSOR_MEMORY_COLUMNS = 512  # on Blackwell. A kernel that asks for more would hang.


@functools.cache
def install() -> None:
    dead_code.install()
    vectorizer.install()
    gluon.add_reinterpret()
    atexit.register(gluon.release_layouts)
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
    kernel, sizes = function.fn, (backend_options["num_warps"], backend_options["num_ctas"], compute_capability)
    backend_type = gluon.Backend if isinstance(kernel, GluonJITFunction) else CUDABackend
    backend = backend_type(make_target(compute_capability, backend_options["num_ctas"]))
    names, options = function.non_constexpr_param_names, backend.parse_options(dict(backend_options))
    spec = triton_lib.KernelSpecialization.build(names, args, arg_dtypes, in_tree, objpaths, metaparams, backend)
    identity = kernel.fn.__module__, function.name, spec, sizes, options, get_cache_invalidating_env_vars()
    job = builds.request(identity, functools.partial(_compile, kernel, spec, backend, options, sizes))
    has_descriptors = any(isinstance(arg, triton_lib.TensorDescriptor) for arg in args)
    return linker.kernel_of(job, function.name, *sizes), spec.attrs, job.descriptors.result() if has_descriptors else ()


def _compile(
    kernel: Any, spec: Any, backend: Any, options: Any, sizes: tuple[int, int, int], job: builds.Job
) -> builds.Build:
    """Runs Triton's stages as far as PTX. jax-triton would also print each stage's IR, while holding the GIL."""
    is_gluon, context = isinstance(kernel, GluonJITFunction), ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    source = (GluonASTSource if is_gluon else ASTSource)(kernel, spec.signature, spec.constants, spec.attrs)
    codegen = backend.get_codegen_implementation(options)
    module = source.make_ir(backend.target, options, codegen, backend.get_module_map(), context)
    found: dict[str, Any] = {}
    settings = found, options, backend.target.arch
    if is_gluon:  # Its layouts are written out, so lowering can go on to the next kernel before any pass has run.
        job.descriptors.set_result(module.get_tensordesc_metadata())
    module = backend.make_ttgir(backend.make_ttir(module, *settings), *settings)
    if not is_gluon:
        job.descriptors.set_result(found["tensordesc_meta"])
    assert job.descriptors.result() == found["tensordesc_meta"]
    with vectorizer.chosen_for(kernel):
        module = backend.make_llir(module, *settings)
    ptx = packed_integers.unpack(backend.make_ptx(module, *settings))
    if found["tmem_size"] > _TENSOR_MEMORY_COLUMNS:
        raise RuntimeError(f"{found['name']} needs more tensor memory than this GPU has: set JBS_BACKEND=xla")
    size = found["global_scratch_size"]
    scratch = [size, found["global_scratch_align"]] if size else []
    ptx = ptx_rewrite.rewrite(ptx) if is_gluon else ptx
    return builds.Build(found["name"], *sizes, found["shared"], scratch, found["tensordesc_meta"], ptx)
