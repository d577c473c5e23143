"""Inline PTX, and markers for the PTX rewrite, which provides the instruction variants that Gluon cannot emit."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def emit(PTX: gl.constexpr) -> None:
    """Emits inline PTX that has no operands. Gluon requires a result, so a dummy one is added."""
    gl.inline_asm_elementwise(PTX + " mov.u32 $0, 0;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.constexpr_function
def _comment(name: str, size: int | None) -> str:
    return f"/* rewrite {name} */" if size is None else f"/* rewrite {name} {size} */"


@gluon.jit
def request_rewrite(NAME: gl.constexpr, SIZE: gl.constexpr = None) -> None:
    """Marks the next plain instruction, which `jbs.launch.patches.ptx_rewrite` replaces with the named variant."""
    emit(_comment(NAME, SIZE))


@gluon.constexpr_function
def _label(number: int) -> str:
    return f"/* branch {number} */"


@gluon.jit
def keep_apart(NUMBER: gl.constexpr) -> None:
    """At both ends of branches that are alike, this keeps the compiler from merging them and losing their requests."""
    emit(_label(NUMBER))
