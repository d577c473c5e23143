"""Whether Hopper's kernels serve an attention problem, and with which tiles. The tiles were measured."""

import dataclasses

import jax

from jbs.backends.device import Device
from jbs.backends.gpu.attention_tiling import cached_heads, width_of
from jbs.backends.gpu.describe import Batches
from jbs.backends.hopper.launch import WARPS
from jbs.backends.problem import Problem
from jbs.masks.rule import Rule
from jbs_kernels.specs import Tiles

# The fused kernel saves 6% at twice this length and 3% at it, since it must clear and round a float32 gradient.
FUSED_LENGTH = 4096


def _has_cheap_mask(rule: Rule) -> bool:
    """Whether its tiles can be large, and masking one fits the registers that the products leave."""
    if any(term.bitmaps or term.row_flags is not None or term.column_flags is not None for term in rule.terms):
        return False
    if len(rule.terms) > 1:
        return len(rule.terms) == 2 and not any(term.ids or term.layouts for term in rule.terms)
    return len(rule.terms[0].ids) <= 1 and all(min(layout.block) >= 64 for layout in rule.layouts)


def _is_supported(problem: Problem) -> bool:
    has_sizes = all(32 < size <= 128 and size % 8 == 0 for size in (problem.size, problem.value_size))
    has_scores = problem.q.dtype.itemsize == 2 and problem.is_plain and problem.seeds is None
    return has_sizes and has_scores and min(problem.shape) >= 256 and _has_cheap_mask(problem.rule)


def _suits_fusing(problem: Problem) -> bool:
    """Whether lines are long, and every token is in use. After NaN in one, all the queries' gradient is made again."""
    (term, *others), (queries, keys) = problem.rule.terms, problem.shape
    is_causal = isinstance(term.high, int) and queries == keys
    rest = dataclasses.replace(term, high=None) if is_causal else term
    is_unmasked = not (others or jax.tree.leaves(rest) or term.layouts or problem.rule.overflow)
    is_long = min(queries, keys) >= FUSED_LENGTH and keys % 128 == 0
    return is_unmasked and is_long and min(problem.size, problem.value_size) > 64


def _preferred(problem: Problem, result: str) -> Tiles | None:
    is_narrow = width_of(problem) == 64
    if result == "all":
        return Tiles(128, 64, depth=1, warps=WARPS, stages=3) if _suits_fusing(problem) else None
    if any(min(layout.block) == 64 for layout in problem.layouts):
        # A tile cannot span two blocks, so a program has one warpgroup, and shares its multiprocessor.
        if result != "out":
            return Tiles(64, 64, depth=2, warps=8, stages=2, registers=80) if is_narrow and result == "dq" else None
        return Tiles(64, 64, depth=1, warps=8, stages=3 if is_narrow else 2, registers=80 if is_narrow else 128)
    if result == "out":
        return Tiles(128, 128, depth=1, warps=WARPS, stages=2)
    return Tiles(128, 128 if is_narrow else 64, depth=2, warps=WARPS, stages=3)


def choose(problem: Problem, batches: Batches, result: str, device: Device) -> Tiles | None:
    """Tiles for "out", "dq", "dk" or "all" three gradients, or None to use another kernel."""
    flipped = result in ("dk", "all")
    # Only "dk" sums matrices. The fused kernel could, but is 14% slower with four query heads a key head.
    if not (device.is_hopper and _is_supported(problem)) or (batches.summed > 1 and result != "dk"):
        return None
    tiles = _preferred(problem, result)
    # The portable kernels can split lines, and so fill the GPU with fewer.
    if tiles is None or batches.matrices * -(-problem.shape[flipped] // 128) < 2 * device.multiprocessors:
        return None
    return dataclasses.replace(tiles, band=min(cached_heads(problem, flipped), batches.matrices))
