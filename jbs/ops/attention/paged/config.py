"""Divides the sequences of paged attention between two kernels, and chooses the tiles and the splits of each.

Decoding is bound by memory bandwidth. Its tiles hold all the query heads of a key head, so that each key is read once.
Prefill is bound by arithmetic, and takes the large tiles of ordinary attention.
"""

import dataclasses
import math
from typing import NamedTuple

from jbs.core.device import Device
from jbs.launch.config import HOPPER_WARPS, power_of_2
from jbs.ops.attention import hopper_config
from jbs.ops.attention.config import (
    MERGED_ENTRIES,
    AttentionConfig,
    chunk_widths,
    padded_dims,
    preferred,
    shrink_to_fit,
)
from jbs.ops.attention.paged.problem import PagedProblem
from jbs_kernels.attention.specs import WorkSpec

# The most new tokens of a sequence that the decoding kernel serves. Each 16 rows of them read the keys again.
DECODED_TOKENS = 16


class Launch(NamedTuple):
    config: AttentionConfig
    spec: WorkSpec


def has_prefill(problem: PagedProblem) -> bool:
    """Whether a sequence, or the padding, can have too many new tokens for the decoding kernel."""
    return problem.most_tokens > DECODED_TOKENS


def for_decode(problem: PagedProblem, device: Device) -> Launch:
    config, group, width = preferred(problem, "out", device), problem.heads[1], max(padded_dims(problem))
    if problem.q.dtype.itemsize == 2 and width <= 128:
        config = AttentionConfig(64, 64, num_stages=4 if width <= 64 else 3)
    elif problem.q.dtype.itemsize == 2 and width > 256:
        config = AttentionConfig(16, 32, num_stages=3)
    config = _portable(problem, config, min(group, 64), device)
    return _launch(problem, config, device, pack_gqa=group, rounds=12, least_keys=512, most=DECODED_TOKENS)


def for_prefill(problem: PagedProblem, device: Device) -> Launch:
    group = problem.heads[1]
    config = _portable(problem, preferred(problem, "out", device), problem.shape[0] * group, device)
    return _launch(problem, config, device, pack_gqa=group, rounds=4, least_keys=1024, fewest=DECODED_TOKENS + 1)


def _portable(problem: PagedProblem, config: AttentionConfig, rows: int, device: Device) -> AttentionConfig:
    """Triton gives half of its stages to the page table, so it needs more of them to load as many tiles ahead."""
    config = shrink_to_fit(problem, config, [power_of_2(size, 16, 256) for size in (rows, problem.shape[1])], 1, device)
    return dataclasses.replace(config, use_tma=False, num_stages=2 * config.num_stages - 1)


def for_hopper(problem: PagedProblem, device: Device) -> Launch | str:
    """Hopper's kernel, or the reason not to use it. It serves prefill or, if the latent is shared, every sequence."""
    refusal = device.hopper_refusal or hopper_config.head_refusal(problem) or hopper_config.mask_refusal(problem.rule)
    if refusal := refusal or _pool_refusal(problem):
        return refusal
    new = AttentionConfig(128, 128, num_warps=HOPPER_WARPS, num_stages=2, stores_directly=True)
    if problem.v is None:
        config = dataclasses.replace(new, block_m=64, block_n=32, num_stages=4)
        return _launch(problem, config, device, pack_gqa=problem.heads[1], rounds=2, least_keys=256)
    if max(padded_dims(problem, for_hopper=True)) > 128:
        config = dataclasses.replace(new, block_n=64)
    else:
        config = dataclasses.replace(new, held_chunks=0 if hopper_config.loads_much(problem) else 1)
    return _launch(problem, config, device, pack_gqa=1, rounds=2, least_keys=1024, fewest=DECODED_TOKENS + 1)


def _pool_refusal(problem: PagedProblem) -> str | None:
    if problem.k.dtype != problem.q.dtype:
        return "the pages must not be float8"
    if problem.pool.page_size < 8:
        return f"a page must hold at least 8 tokens, and holds {problem.pool.page_size}"
    if problem.v is None:
        is_mla = problem.heads[0] == 1 and problem.head_dim_v > 256
        return None if is_mla else "a shared latent must have one key head, and a value_size over 256"
    for head_dim in (problem.head_dim, problem.head_dim_v):
        if head_dim > 256 or min(chunk_widths(problem, head_dim, for_hopper=True)) < 64:
            return f"head sizes must be at most 128, or from 168 to 256, and one is {head_dim}"
    return None


def _launch(
    problem: PagedProblem,
    config: AttentionConfig,
    device: Device,
    *,
    pack_gqa: int,
    rounds: int,
    least_keys: int,
    fewest: int = 1,
    most: int | None = None,
) -> Launch:
    """Splits aim at `rounds` programs of equal length for each SM, with at least `least_keys` in each."""
    matrices, most = math.prod(problem.heads) // pack_gqa, min(most or problem.most_tokens, problem.most_tokens)
    spec = WorkSpec(
        sequences=problem.page_table.shape[-2],
        segments=problem.is_bad.shape[-1],
        keys=problem.shape[1],
        terms=len(problem.rule.terms),
        fewest=fewest,
        most=most,
        pack_gqa=pack_gqa,
        block_m=config.block_m,
        block_n=config.block_n,
        tile_rows=problem.most_tile_rows(config.block_m, pack_gqa, fewest, most),
        shares=-(-rounds * device.multiprocessors // matrices),
        least_steps=-(-least_keys // config.block_n),
        at_once=device.multiprocessors // matrices if config.num_warps == HOPPER_WARPS else 0,
    )
    return Launch(dataclasses.replace(config, swizzle=matrices), spec)


def for_merge(problem: PagedProblem, spec: WorkSpec) -> AttentionConfig:
    """The config of the kernel that merges the splits: `block_m` rows, and `block_n` splits at a time."""
    at_once = MERGED_ENTRIES // power_of_2(problem.head_dim_v, 16, 512)
    block_n = power_of_2(spec.most_splits, 1, at_once if spec.tile_rows * spec.rows <= 128 else at_once // 4)
    return AttentionConfig(power_of_2(spec.rows, 1, at_once // block_n), block_n, maxnreg=96)
