"""The patches of jax-triton, Triton and PTX."""

import inspect

import jax
import jax.numpy as jnp
import pytest

from tests.support.compiling import lower_for_cuda, without_a_plugin

pytestmark = pytest.mark.compile


@pytest.mark.parametrize("between", ["ret;", "$L__BB0_1:\n@%p1 mbarrier.arrive.shared::cta.b64 _, [%r1];"])
def test_a_ptx_rewrite_that_finds_no_instruction_is_an_error(between):
    from jbs.launch.patches.ptx_rewrite import rewrite

    with pytest.raises(RuntimeError, match="arrive_twice"):
        rewrite(f"/* rewrite arrive_twice */\n{between}")


def test_jax_triton_still_needs_the_correction_and_other_kernels_do_not_get_it():
    """If this fails, jax-triton has changed: see `jbs.launch.patches.compiler`."""
    import jax_triton
    from jax_triton import triton_lib
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl

    from jbs.launch.patches import compiler

    compiler.install()
    wrapped = inspect.unwrap(triton_lib.TritonFunction._compile_kernel)
    assert list(inspect.signature(wrapped).parameters) == ["self", "spec", "gpu_target", "backend", "backend_options"]

    @gluon.jit
    def write(out_ptr):
        gl.store(out_ptr, 1)

    @gluon.jit
    def foreign(out_ptr):
        gl.warp_specialize([(write, (out_ptr,)), (write, (out_ptr + 1,))], [4])

    out = jax.ShapeDtypeStruct((2,), jnp.int32)
    with without_a_plugin() as kernels:
        lower_for_cuda(lambda: jax_triton.triton_call(kernel=foreign, out_type=out, grid=1, compute_capability=90))
    assert [(kernel.warps, kernel.required_warps) for kernel in kernels] == [(4, 8)]
