"""Variants of instructions that Gluon cannot write, and that inline PTX cannot, for want of their addresses.

A kernel calls `request` just before the plain operation, which leaves a comment in the PTX. `amend` then rewrites the
instruction that follows it.
"""

import re

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# For each name: the plain instruction, and what it becomes.
_AMENDMENTS = {
    # A load of one box that lands in both programs of a pair, and reports to the barrier of each.
    "multicast": (
        r"(cp\.async\.bulk\.tensor\.\dd)\.shared::cta(\S+) (.*);",
        r"\1.shared::cluster\2.multicast::cluster \3, 3;",
    ),
    # An arrival at a barrier in both programs of a pair.
    "arrive_twice": (
        r"(@\S+) mbarrier\.arrive\.shared::cta\.b64 _, \[(.*)\];",
        r"{ .reg .b32 far; mapa.shared::cluster.u32 far, \2, 0; \1 mbarrier.arrive.shared::cluster.b64 _, [far];"
        r" mapa.shared::cluster.u32 far, \2, 1; \1 mbarrier.arrive.shared::cluster.b64 _, [far]; }",
    ),
    # A store whose lines are the first to leave L2.
    "evict_first": (
        r"(@\S+) (cp\.async\.bulk\.tensor\.\dd\.global\S+) (.*);",
        r"{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy; \1 \2.L2::cache_hint \3, policy; }",
    ),
}
_REQUEST = re.compile(r"/\* amend (\w+) \*/")


@gluon.jit
def emit(PTX: gl.constexpr) -> None:
    """Inline PTX that has no operands. Gluon insists on a result."""
    gl.inline_asm_elementwise(PTX + " mov.u32 $0, 0;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.constexpr_function
def _comment(name: str) -> str:
    return f"/* amend {name} */"


@gluon.jit
def request(NAME: gl.constexpr) -> None:
    emit(_comment(NAME))


def amend(ptx: str) -> str:
    """Meets every request, or raises. No branch or label may lie between a request and its instruction."""
    parts = _REQUEST.split(ptx)
    for place in range(1, len(parts), 2):
        name, code = parts[place : place + 2]
        plain, amended = _AMENDMENTS[name]
        found = re.search(plain, code)
        if found is None or "$L__BB" in code[: found.start()]:
            raise RuntimeError(f"Triton emitted no instruction for jbs to amend with {name}: set JBS_BACKEND=portable")
        parts[place : place + 2] = "", re.sub(plain, amended, code, count=1)
    return "".join(parts)
