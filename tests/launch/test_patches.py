"""The patches of jax-triton, Triton and PTX."""

import inspect
import re
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax._src.interpreters import partial_eval

from tests.support.compiling import Compiled, lower_for_cuda

pytestmark = pytest.mark.compile


@pytest.mark.parametrize("between", ["ret;", "$L__BB0_1:\n@%p1 mbarrier.arrive.shared::cta.b64 _, [%r1];"])
def test_a_ptx_rewrite_that_finds_no_instruction_is_an_error(between):
    from jbs.launch.patches.ptx_rewrite import rewrite

    with pytest.raises(RuntimeError, match="arrive_twice"):
        rewrite(f"/* rewrite arrive_twice */\n{between}")


@pytest.mark.parametrize(
    ("trim", "expected"),
    [("depth 32", [(16, 8)] * 2 + [(16, 8)] * 3), ("columns 8", [(8, 4)] * 3 + [(16, 8)] * 3)],
    ids=["depth", "columns"],
)
def test_a_ptx_rewrite_trims_only_the_next_product(trim, expected):
    from jbs.launch.patches.ptx_rewrite import rewrite

    wgmma = "wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 {%r0,%r1,%r2,%r3,%r4,%r5,%r6,%r7}, %rd1, %rd2, 1;\n"
    ptx = rewrite(f"/* rewrite {trim} */\n" + 2 * (3 * wgmma + "wgmma.commit_group.sync.aligned;\n"))
    found = re.findall(r"m64n(\d+)k16\S* \{(.*?)\}", ptx)
    assert [(int(columns), len(registers.split(","))) for columns, registers in found] == expected


def test_jax_triton_still_needs_the_correction_and_other_kernels_do_not_get_it(monkeypatch):
    """If this fails, jax-triton has changed: see `jbs.launch.patches.compiler`."""
    import jax_triton
    from jax_triton import triton_lib
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl

    from jbs.launch.patches import compiler

    compiler.install()
    original, ours = (
        [(x.kind, x.name if x.kind == x.KEYWORD_ONLY else "") for x in inspect.signature(fn).parameters.values()]
        for fn in (triton_lib.TritonFunction.get_or_create_kernel, compiler._request)
    )
    assert original == ours

    @gluon.jit
    def write(out_ptr):
        gl.store(out_ptr, 1)

    @gluon.jit
    def foreign(out_ptr):
        gl.warp_specialize([(write, (out_ptr,)), (write, (out_ptr + 1,))], [4])

    # Under JAX 0.12, this rule of jax-triton's fails. jbs launches while lowering, after dead code has been removed.
    monkeypatch.delitem(partial_eval.dce_rules, triton_lib.triton_kernel_call_p)
    out = jax.ShapeDtypeStruct((2,), jnp.int32)
    plugin = triton_lib.triton_kernel_call_lib
    with mock.patch.object(plugin, "TritonKernel", wraps=plugin.TritonKernel) as made:
        lower_for_cuda(lambda: jax_triton.triton_call(kernel=foreign, out_type=out, grid=1, compute_capability=90))
    kernel = Compiled(*made.call_args.args[:5])
    assert (kernel.warps, kernel.required_warps) == (4, 8)
