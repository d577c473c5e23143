"""Decides which attention problems take Hopper's kernels, and chooses their tile sizes, which were measured."""

import dataclasses
from typing import Literal

import jax

from jbs.core.device import Device
from jbs.core.operand import Operand
from jbs.expressions.program import Function
from jbs.launch.config import HOPPER_WARPS
from jbs.launch.describe import Batches, is_aligned
from jbs.masks.rule import Rule
from jbs.ops.attention.config import AttentionConfig, cached_heads, padded_head_dim
from jbs.ops.attention.problem import Problem

# What a kernel computes. "dqkv" is the fused backward pass.
type Result = Literal["out", "dq", "dkv", "dqkv"]

# The shortest sequence for the fused backward kernel. It must zero and round a float32 dQ, so it saves only 3% at this
# length, and 6% at twice this length.
FUSED_LENGTH = 4096
_BARRIER_BYTES = 1024


def for_hopper(problem: Problem, batches: Batches, result: Result, device: Device) -> AttentionConfig | str:
    """The config of Hopper's kernel for that result, or the reason to use another kernel."""
    if refusal := device.hopper_refusal or _input_refusal(problem) or _mask_refusal(problem.rule):
        return refusal
    # Only "dkv" sums over batch-heads. The fused kernel could, but is 14% slower with a GQA group of four.
    if batches.summed > 1 and result == "dq":
        return "the queries must not be broadcast over the batch"
    if batches.summed > 1 and result == "dqkv":
        return "the keys must not be shared by grouped heads or over the batch"
    # With few tile rows the portable kernels fill the GPU better, because they have split-KV.
    kv_major, needed = result in ("dkv", "dqkv"), 2 * device.multiprocessors
    if (tile_rows := batches.matrices * -(-problem.shape[kv_major] // 128)) < needed:
        tokens = "keys" if kv_major else "queries"
        return f"all batch entries and heads together must have {needed} tiles of 128 {tokens}, and have {tile_rows}"
    config = _preferred(problem, result)
    if isinstance(config, str):
        return config
    if problem.score or problem.dropout:
        config = _for_score_function(problem, config, result, device)
    is_crowded = result == "out" and config.block_n == padded_head_dim(problem) == 128
    if is_crowded and _loads_much(problem):
        config = dataclasses.replace(config, num_resident_stages=2)  # The queries give up their registers.
    return dataclasses.replace(config, swizzle=min(cached_heads(problem, kv_major), batches.matrices))


def _input_refusal(problem: Problem) -> str | None:
    if problem.q.dtype.itemsize != 2:
        return f"q, k and v must be bfloat16 or float16, and are {problem.q.dtype}"
    for head_dim in (problem.head_dim, problem.head_dim_v):
        if not (40 <= head_dim <= 128 and head_dim % 8 == 0):
            return f"head sizes must be multiples of 8 from 40 to 128, and one is {head_dim}"
    if min(problem.shape) < 256:
        return f"there must be at least 256 queries and 256 keys, and one side has {min(problem.shape)}"
    return "a bias must not be a BlockSparse" if len(problem.layouts) > len(problem.rule.layouts) else None


def _mask_refusal(rule: Rule) -> str | None:
    """The mask must allow large tiles, and evaluating it must fit in the registers that the WGMMAs leave free."""
    if any(term.bitmaps or term.row_flags is not None or term.column_flags is not None for term in rule.nested_terms):
        return "the mask must not use a boolean array, masks.tokens or masks.from_fn"
    if len(rule.terms) > 2 or (len(rule.terms) == 2 and any(term.ids or term.layouts for term in rule.terms)):
        return "a mask with | may have only two alternatives, and neither may use segments or a layout"
    if len(rule.terms[0].ids) > 1:
        return "the mask may use masks.segments only once"
    if (side := min((min(layout.block) for layout in rule.layouts), default=64)) < 64:
        return f"both sides of a layout's blocks must be at least 64, and one is {side}"
    return None


def _fusion_refusal(problem: Problem) -> str | None:
    """Tile rows must be long, and every token in use, since NaN in one token makes the retry redo all of dQ."""
    (term, *others), (queries, keys) = problem.rule.terms, problem.shape
    if problem.score or problem.dropout:
        return "the scores must only be scaled, by a constant, and there must be no dropout"
    is_causal = isinstance(term.high, int) and queries == keys
    rest = dataclasses.replace(term, high=None) if is_causal else term
    if others or jax.tree.leaves(rest) or term.layouts or term.excluded or term.predicates or problem.rule.overflow:
        return "there must be no mask, or only a causal one with as many queries as keys"
    if min(queries, keys) < FUSED_LENGTH or keys % 128:
        return f"there must be at least {FUSED_LENGTH:,} queries and keys, and the keys must be a multiple of 128"
    return None if min(problem.head_dim, problem.head_dim_v) > 64 else "head sizes must be over 64"


def _preferred(problem: Problem, result: Result) -> AttentionConfig | str:
    is_narrow = padded_head_dim(problem) == 64
    if result == "dqkv":
        return _fusion_refusal(problem) or AttentionConfig(128, 64, num_warps=HOPPER_WARPS, num_stages=3)
    if any(min(layout.block) == 64 for layout in problem.layouts):
        if problem.score or problem.dropout:
            return "with a score function or dropout, a layout's blocks must be at least 128"
        # A tile cannot span two blocks, so a program has one consumer warpgroup, and shares its SM.
        if result == "out":
            stages, registers = (3, 80) if is_narrow else (2, 128)
            return AttentionConfig(64, 64, num_warps=8, num_stages=stages, maxnreg=registers)
        if result == "dq" and is_narrow:
            return AttentionConfig(64, 64, num_resident_stages=2, num_warps=8, num_stages=2, maxnreg=80)
        return "a layout's blocks must be at least 128" + (", or the head sizes at most 64" if result == "dq" else "")
    if result == "out":
        return AttentionConfig(128, 128, num_warps=HOPPER_WARPS, num_stages=2)
    return AttentionConfig(128, 128 if is_narrow else 64, num_resident_stages=2, num_warps=HOPPER_WARPS, num_stages=3)


def _for_score_function(problem: Problem, config: AttentionConfig, result: Result, device: Device) -> AttentionConfig:
    """Frees registers for what the score function and dropout load, and has TMA load a bias if there is room for it."""
    head_dim = padded_head_dim(problem)
    if result != "out":
        config = dataclasses.replace(config, block_n=64)
    if problem.score and (number := _aligned_matrix(problem.score)) is not None:
        itemsize, resident_arrays = problem.score.arrays[number].dtype.itemsize, 2 * config.num_resident_stages
        resident = resident_arrays * config.block_m * head_dim * 2  # In the forward pass, q and the output.
        for block_n in (config.block_n, 64):
            stage = block_n * (4 * head_dim + config.block_m * itemsize + 8)
            if (stages := (device.shared_memory - resident - _BARRIER_BYTES) // stage) >= 2:
                return dataclasses.replace(config, block_n=block_n, num_stages=min(stages, 3), staged=number)
    return config


def _loads_much(problem: Problem) -> bool:
    """Whether every step loads a value for each key, or a masked step loads more than an interval's three arrays."""
    kinds = {kind for function in (problem.score, problem.dropout) if function for kind in function.kinds}
    of_mask = [
        x for term in problem.rule.nested_terms for function in term.functions(problem.shape) for x in function.arrays
    ]
    return not kinds <= {"head", "row"} or len(of_mask) > 3


def _aligned_matrix(score: Function) -> int | None:
    """The number of the score function's first `T x S` array that TMA can load."""
    for number, (kind, x) in enumerate(zip(score.kinds, score.arrays, strict=True)):
        if kind == "entry" and x.dtype.itemsize in (2, 4) and is_aligned(Operand(x)):
            return number
    return None
