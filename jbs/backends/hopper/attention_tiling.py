"""Whether Hopper's kernels serve an attention problem, and with which tiles."""

from jbs.backends.device import Device
from jbs.backends.gpu.attention_tiling import cached_heads, width_of
from jbs.backends.gpu.describe import Batches
from jbs.backends.hopper.launch import WARPS
from jbs.backends.problem import Problem
from jbs_kernels.specs import Tiles


def _is_supported(problem: Problem) -> bool:
    has_sizes = all(32 < size <= 128 and size % 8 == 0 for size in (problem.size, problem.value_size))
    has_mask = not any(term.bitmaps for term in problem.rule.terms) and all(min(x.block) >= 64 for x in problem.layouts)
    return problem.q.dtype.itemsize == 2 and problem.is_plain and problem.seeds is None and has_sizes and has_mask


def choose(problem: Problem, batches: Batches, result: str, device: Device) -> Tiles | None:
    """Tiles for "out", "dq", "dk" or "all" three gradients, or None to use another kernel."""
    flipped = result in ("dk", "all")
    if not (device.is_hopper and _is_supported(problem)) or (batches.summed > 1 and not flipped):
        return None
    band = min(cached_heads(problem, flipped), batches.matrices)
    if any(min(x.block) < 128 for x in problem.layouts):
        if result != "out" and width_of(problem) > 64:
            return None
        return Tiles(64, 64, depth=1 if result == "out" else 2, warps=8, stages=2 if width_of(problem) > 64 else 3, band=band, registers=128)
    if result == "out":
        return Tiles(128, 128, depth=1, warps=WARPS, stages=2, band=band)
    if result == "all":
        return Tiles(128, 64, depth=1, warps=WARPS, stages=3, band=band)
    return Tiles(128, 64 if width_of(problem) > 64 else 128, depth=2, warps=WARPS, stages=3, band=band)
