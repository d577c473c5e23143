"""Whether Hopper's kernels serve an attention problem, and with which tiles."""

from jbs.backends.device import Device
from jbs.backends.gpu.attention_tiling import cached_heads
from jbs.backends.gpu.describe import Batches
from jbs.backends.hopper.launch import WARPS
from jbs.backends.problem import Problem
from jbs_kernels.specs import Tiles


def _is_supported(problem: Problem) -> bool:
    has_sizes = all(32 < size <= 128 and size % 8 == 0 for size in (problem.size, problem.value_size))
    has_mask = not any(term.bitmaps for term in problem.rule.terms) and all(min(x.block) >= 128 for x in problem.layouts)
    return problem.q.dtype.itemsize == 2 and problem.is_plain and problem.seeds is None and has_sizes and has_mask


def choose(problem: Problem, batches: Batches, result: str, device: Device) -> Tiles | None:
    """Tiles for "out", "dq" or "dk", or None to use the portable kernel."""
    flipped = result in ("dk", "all")
    if not (device.is_hopper and _is_supported(problem)) or (batches.summed > 1 and not flipped):
        return None
    band = min(cached_heads(problem, flipped), batches.matrices)
    if result == "out":
        return Tiles(128, 128, depth=1, warps=WARPS, stages=2, band=band)
    if result == "all":
        return Tiles(128, 64, depth=1, warps=WARPS, stages=3, band=band)
    return Tiles(128, 64, depth=2, warps=WARPS, stages=3, band=band, options=() if flipped else ("rs",))
