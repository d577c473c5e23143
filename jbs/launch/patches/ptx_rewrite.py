"""Rewrites marked instructions in the PTX of Gluon kernels.

A kernel calls `jbs_kernels.hopper.ptx.request_rewrite` just before a plain operation, which leaves a comment in the
PTX. `rewrite` then replaces the instruction that follows that comment.

Reason: in Triton 3.8, Gluon's TMA stores take no cache hint, its own clusters need every tensor laid out across
programs, and its arrivals at a barrier first synchronise all warps. Inline PTX cannot do the job, because it has no
access to the addresses of descriptors and barriers. The sides of Gluon's products are also always powers of two.

Delete "evict_first" when Gluon's TMA store takes an eviction policy, and "arrive_per_warp" when one warp can arrive
alone. Delete "depth" and "columns" when a product's sides may be any multiple of 16. Delete the other two when Gluon
can multicast a load, and arrive at another program's barrier, in a kernel whose tensors each stay within one program.
"""

import itertools
import re

# For each name: the plain instruction, and what it becomes.
_REWRITES = {
    # A TMA load that is multicast to both programs of a cluster, and signals the mbarrier of each.
    "multicast": (
        r"(cp\.async\.bulk\.tensor\.\dd)\.shared::cta(\S+) (.*);",
        r"\1.shared::cluster\2.multicast::cluster \3, 3;",
    ),
    # An arrival at the same mbarrier in both programs of a cluster.
    "arrive_twice": (
        r"(@\S+) mbarrier\.arrive\.shared::cta\.b64 _, \[(.*)\];",
        r"{ .reg .b32 far; mapa.shared::cluster.u32 far, \2, 0; \1 mbarrier.arrive.shared::cluster.b64 _, [far];"
        r" mapa.shared::cluster.u32 far, \2, 1; \1 mbarrier.arrive.shared::cluster.b64 _, [far]; }",
    ),
    # An arrival by one thread of each warp, if the wait's phase is not 0.
    "arrive_per_warp": (
        r"mbarrier\.try_wait\S+ (\w+), (\[.*\]), (\S+);\s+@!\1 bra\S* \w+;",
        r"elect.sync _|\1, -1; setp.ne.and.b32 \1, \3, 0, \1; @\1 mbarrier.arrive.shared::cta.b64 _, \2;",
    ),
    # A TMA store whose cache lines are the first to be evicted from L2.
    "evict_first": (
        r"(@\S+) (cp\.async\.bulk\.tensor\.\dd\.global\S+) (.*);",
        r"{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy; \1 \2.L2::cache_hint \3, policy; }",
    ),
}
_REQUEST = re.compile(r"/\* rewrite (\w+) ?(\d*) \*/")
# One 16-bit product, which has a WGMMA for every 16 of its depth.
_PRODUCT = r"(?s)wgmma\.mma_async.*?wgmma\.commit_group"
# A WGMMA: what comes before its number of columns, what lies between that and its accumulator's registers, and those.
_WGMMA = re.compile(r"(wgmma\.mma_async\S*m64n)\d+(k16\S* \{)([^}]*)(\}[^;]*;)")


def rewrite(ptx: str) -> str:
    """Applies every requested rewrite, or raises. No branch or label may lie between a request and its instruction."""
    parts = _REQUEST.split(ptx)
    for index in range(1, len(parts), 3):
        name, size, code = parts[index : index + 3]
        found = re.search(_PRODUCT if size else _REWRITES[name][0], code)
        if found is None or "$L__BB" in code[: found.end()]:
            raise RuntimeError(f"Triton emitted no instruction for jbs to rewrite as {name}: set JBS_BACKEND=portable")
        new = _trimmed(found[0], name, int(size)) if size else found.expand(_REWRITES[name][1])
        parts[index : index + 3] = code[: found.start()], new, code[found.end() :]
    return "".join(parts)


def _trimmed(product: str, side: str, size: int) -> str:
    """Cuts a product to a "depth", or to its first "columns"."""
    if side == "depth":
        depths = itertools.count(0, 16)
        return _WGMMA.sub(lambda x: x[0] if next(depths) < size else "", product)
    return _WGMMA.sub(lambda x: f"{x[1]}{size}{x[2]}{','.join(x[3].split(',')[: size // 2])}{x[4]}", product)
