"""Inline PTX, and requests for the variants of instructions that Gluon cannot write."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def emit(PTX: gl.constexpr) -> None:
    """Inline PTX that has no operands. Gluon insists on a result."""
    gl.inline_asm_elementwise(PTX + " mov.u32 $0, 0;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.constexpr_function
def _comment(name: str) -> str:
    return f"/* rewrite {name} */"


@gluon.jit
def request_rewrite(NAME: gl.constexpr) -> None:
    """Marks the next plain instruction. jbs's `launch/patches/ptx_rewrite.py` replaces it with the named variant."""
    emit(_comment(NAME))
