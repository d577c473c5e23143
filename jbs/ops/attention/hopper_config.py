"""Decides which attention problems take Hopper's kernels, and chooses their tile sizes, which were measured."""

import dataclasses
import functools
import math
from typing import Literal

from jbs.core.device import Device
from jbs.core.operand import Operand
from jbs.expressions.program import Function
from jbs.launch.config import HOPPER_WARPS
from jbs.launch.describe import Batches, is_aligned
from jbs.masks import plan as plans
from jbs.masks.rule import Rule, Term
from jbs.ops.attention.config import AttentionConfig, chunk_widths, num_parts, padded_dims, with_swizzle
from jbs.ops.attention.problem import Problem

# What a kernel computes. "dqkv" is the fused backward pass.
type Result = Literal["out", "dq", "dkv", "dqkv"]

# The fused backward kernel makes extra passes over dQ, which pay only from this length, or a window of half of it.
FUSED_LENGTH = 2048
_BARRIER_BYTES = 1024


def for_hopper(problem: Problem, batches: Batches, result: Result, device: Device) -> AttentionConfig | str:
    """The config of Hopper's kernel for that result, or the reason to use another kernel."""
    if (
        refusal := device.hopper_refusal
        or head_refusal(problem)
        or _input_refusal(problem)
        or mask_refusal(problem.rule)
    ):
        return refusal
    if batches.summed > 1 and result == "dq":
        return "the queries must not be broadcast over the batch"
    # With few tile rows the portable kernels fill the GPU better, because they have split-KV.
    kv_major, width = result in ("dkv", "dqkv"), _width(problem)
    needed = device.multiprocessors * (8 if width <= 128 else 4 if width <= 256 else 1) // 4
    if (tile_rows := batches.matrices * -(-problem.shape[kv_major] // 128)) < needed:
        tokens = "keys" if kv_major else "queries"
        return f"all batch entries and heads together must have {needed} tiles of 128 {tokens}, and have {tile_rows}"
    config = _preferred(problem, result)
    if isinstance(config, str):
        return config
    return with_swizzle(_fitted(problem, config, result, device), problem, batches.matrices, kv_major, device)


def for_nan_retry(problem: Problem, config: AttentionConfig) -> AttentionConfig:
    """The config of the portable kernel that redoes the tile rows of a kernel with that `config`."""
    block_m = config.block_m if _width(problem) <= 128 else 32 if _width(problem) <= 256 else 16
    return AttentionConfig(block_m, config.block_n, num_warps=8)


def _width(problem: Problem) -> int:
    return max(padded_dims(problem, for_hopper=True))


def _has_blocks_of_64(problem: Problem) -> bool:
    return any(min(layout.block) == 64 for layout in problem.layouts)


def head_refusal(problem: Problem) -> str | None:
    if problem.q.dtype.itemsize != 2:
        return f"q, k and v must be bfloat16 or float16, and are {problem.q.dtype}"
    for head_dim in (problem.head_dim, problem.head_dim_v):
        if head_dim < 40 or head_dim % 8:
            return f"head sizes must be multiples of 8 from 40 up, and one is {head_dim}"
    return None


def _input_refusal(problem: Problem) -> str | None:
    if min(problem.shape) < 128:
        return f"there must be at least 128 queries and 128 keys, and one side has {min(problem.shape)}"
    return "a bias must not be a BlockSparse" if len(problem.layouts) > len(problem.rule.layouts) else None


def mask_refusal(rule: Rule) -> str | None:
    """The mask must allow large tiles, and evaluating it must fit in the registers that the WGMMAs leave free."""
    if len(rule.terms) > 2 or (len(rule.terms) == 2 and any(term.ids or term.layouts for term in rule.terms)):
        return "a mask with | may have only two alternatives, and neither may use segments or a layout"
    if len(rule.terms[0].ids) > 1:
        return "the mask may use masks.segments only once"
    if (side := min((min(layout.block) for layout in rule.layouts), default=64)) < 64:
        return f"both sides of a layout's blocks must be at least 64, and one is {side}"
    return None


def _fused(problem: Problem) -> AttentionConfig | str:
    """In a fixed order, tile rows that visit scattered tiles would spend too long waiting for each other."""
    if problem.score or problem.dropout:
        return "the scores must only be scaled, by a constant, and there must be no dropout"
    if padded_dims(problem, for_hopper=True) not in ((64, 64), (128, 128)):
        return "the sizes of the keys and of the values must both be at most 64, or both from 72 to 128"
    if _has_blocks_of_64(problem):
        return "a layout's blocks must be at least 128"
    if min(*problem.shape, 2 * max(map(_keys_in_window, problem.rule.terms))) < FUSED_LENGTH:
        return f"there must be at least {FUSED_LENGTH:,} queries and keys, and {FUSED_LENGTH // 2:,} keys in a window"
    if problem.reproducible and not plans.is_one_range(problem.rule, (128, 64), transposed=True):
        return "each key's queries must form one range"
    stages = 4 if _width(problem) == 64 else 3
    return AttentionConfig(
        128, 64, num_warps=HOPPER_WARPS, num_stages=stages, num_writers=2, is_ordered=problem.reproducible
    )


def _keys_in_window(term: Term) -> float:
    """Infinite, unless both bounds of the window are known while compiling."""
    return term.high - term.low + 1 if isinstance(term.low, int) and isinstance(term.high, int) else math.inf


def _preferred(problem: Problem, result: Result) -> AttentionConfig | str:
    """The best config if shared memory were no limit."""
    if result == "dqkv":
        return _fused(problem)
    if _has_blocks_of_64(problem):
        return _for_blocks_of_64(problem, result)
    if _width(problem) > 128:
        return _for_wide_heads(problem, result)
    is_narrow, is_plain = _width(problem) == 64, not (problem.score or problem.dropout)
    if result != "out":
        block_n = 128 if is_narrow and is_plain else 64
        return AttentionConfig(128, block_n, num_resident_stages=2, num_warps=HOPPER_WARPS, num_stages=3)
    if is_narrow and is_plain and problem.shape[1] <= 256:  # Two programs on an SM hide each other's epilogues.
        return AttentionConfig(64, 128, num_warps=8, num_stages=2, maxnreg=128, held_chunks=1)
    if is_narrow and is_plain and problem.rule.terms[0].ids and not loads_much(problem):
        return _for_blocks_of_64(problem, result)  # Small tiles waste less at the documents' edges.
    if not is_narrow and loads_much(problem):  # The queries give up their registers.
        return AttentionConfig(128, 128, num_warps=HOPPER_WARPS, num_stages=2, num_resident_stages=2)
    return AttentionConfig(128, 128, num_warps=HOPPER_WARPS, num_stages=2, held_chunks=1)


def _for_blocks_of_64(problem: Problem, result: Result) -> AttentionConfig | str:
    """A tile cannot span two blocks. So a program has one consumer and shares its SM, or its consumers are paired."""
    width = _width(problem)
    if width > 128 and (config := _for_wide_heads(problem, result)).is_paired:
        return config
    if problem.score or problem.dropout:
        return "with a score function or dropout, a layout's blocks must be at least 128"
    if result == "out" and width <= 128:
        stages, registers = (3, 80) if width == 64 else (2, 128)
        return AttentionConfig(64, 64, num_warps=8, num_stages=stages, maxnreg=registers, held_chunks=1)
    if result == "dq" and width == 64:
        return AttentionConfig(64, 64, num_resident_stages=2, num_warps=8, num_stages=2, maxnreg=80)
    widest = {"out": ", or the head sizes at most 128", "dq": ", or the head sizes at most 64"}
    return f"a layout's blocks must be at least 128{widest.get(result, '')}"


def _for_wide_heads(problem: Problem, result: Result) -> AttentionConfig:
    """Registers hold what is left of the resident tiles beside the sums, which leaves shared memory to the stages."""
    keys, values = padded_dims(problem, for_hopper=True)
    wide = functools.partial(AttentionConfig, num_warps=HOPPER_WARPS, num_stages=3, stores_directly=True)
    holding = functools.partial(wide, widest_chunk=128, loads_directly=True)
    if num_parts(problem) == 2:
        if result == "out" and keys == 512 and not (problem.score or problem.dropout or loads_much(problem)):
            return holding(128, 32, widest_chunk=64, held_chunks=3, num_slices=2)  # That makes room for a third stage.
        if result == "out":
            return holding(128, 32, held_chunks=1, num_slices=2)
        return holding(64, 32, held_chunks=2, num_slices=1 if result == "dq" else 2)
    if result == "dq":
        return wide(128, 64 if keys <= 192 else 32)
    if result == "dkv":  # `hopper_backward_paired` says why a chunk of 64 rules out holding any.
        has_64 = any(64 in chunk_widths(problem, x, for_hopper=True) for x in (keys, values))
        return holding(64, 64, held_chunks=0 if has_64 or loads_much(problem) else 1)
    if values > 128 and loads_much(problem):
        return wide(128, 64)
    block_n = 128 if values <= 128 and not loads_much(problem) else 64
    return holding(128, block_n, held_chunks=1, num_resident_stages=1 + (values <= 128), stores_directly=False)


def _fitted(problem: Problem, config: AttentionConfig, result: Result, device: Device) -> AttentionConfig:
    """Shrinks a config until shared memory has room for two stages. If it can, TMA loads a bias along with them."""
    variants = [config]
    if _width(problem) > 128:
        variants.append(dataclasses.replace(config, stores_directly=True, num_resident_stages=1))
    if config.block_n > (32 if _width(problem) > 128 else 64):
        variants.append(dataclasses.replace(config, block_n=config.block_n // 2, num_stages=3))
    if problem.score and (number := _aligned_matrix(problem.score)) is not None:
        variants[:0] = [dataclasses.replace(x, staged=number, num_stages=3) for x in variants]
    config, stages = next((x, n) for x in variants if (n := _stages_that_fit(problem, x, result, device)) >= 2)
    return dataclasses.replace(config, num_stages=min(stages, config.num_stages))


def _stages_that_fit(problem: Problem, config: AttentionConfig, result: Result, device: Device) -> int:
    keys, values = (chunk_widths(problem, x, config.widest_chunk, True) for x in (problem.head_dim, problem.head_dim_v))
    skipped = config.held_chunks if config.loads_directly else 0
    resident = sum(keys[skipped:]) + (0 if result == "out" else sum(values[skipped:]))
    per_row = 2 * resident * config.num_resident_stages + (8 * config.block_n if config.is_paired else 0)
    if result == "out":
        values = values[: len(values) // config.num_slices]
        per_row += 0 if config.stores_directly else 2 * values[0] * len(values)
    per_token = 2 * sum(keys + values) + (8 if result == "dkv" else 0)
    if problem.score and config.staged is not None:
        per_token += config.block_m * problem.score.arrays[config.staged].dtype.itemsize
    return (device.shared_memory - _BARRIER_BYTES - config.block_m * per_row) // (config.block_n * per_token)


def loads_much(problem: Problem) -> bool:
    """Whether every step loads a value for each key, or a masked step loads a bitmap or over three arrays."""
    kinds = {kind for function in (problem.score, problem.dropout) if function for kind in function.kinds}
    of_mask = [
        x for term in problem.rule.nested_terms for function in term.functions(problem.shape) for x in function.arrays
    ]
    return not kinds <= {"head", "row"} or len(of_mask) > 3 or any(x.bitmaps for x in problem.rule.nested_terms)


def _aligned_matrix(score: Function) -> int | None:
    """The number of the score function's first `T x S` array that TMA can load."""
    for number, (kind, x) in enumerate(zip(score.kinds, score.arrays, strict=True)):
        if kind == "entry" and x.dtype.itemsize in (2, 4) and is_aligned(Operand(x)):
            return number
    return None
