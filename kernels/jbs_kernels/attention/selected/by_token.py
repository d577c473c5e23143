"""The forward pass token by token: a program holds the heads of one selection, and gathers its keys past them.

`selected_keys_kernel` first lists the single keys that each selection of a chunk sees. An unused slot holds the number
of keys, and is never read, so NaN in a hidden key reaches nothing. Each list has a count, after which all its slots are
unused. The other kernels take `lists`, which points to (keys, counts, the chunk's first selection).
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jbs_kernels.attention.forward import finalize_softmax, update_softmax
from jbs_kernels.attention.mask import visible_at
from jbs_kernels.attention.scores import scaled
from jbs_kernels.attention.selected.rows import Rows, load_rows, rows_of, store_rows, traced_scale
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.attention.tiles import (
    accumulate,
    chunk_dims,
    dot_tokens,
    gather_tokens,
    matrix_of,
    store_per_query,
    zero_chunks,
)


class Work(NamedTuple):
    local: tl.tensor  # the selection's number within the chunk
    selection: tl.tensor
    first_head: tl.tensor  # past the group for a selection after the last
    split: tl.tensor
    begin: tl.tensor  # the split's slots
    end: tl.tensor


@triton.jit
def selected_keys_kernel(
    raw_inputs: tl.tuple,
    blocks_ptr: tl.tensor,
    first_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    CALL: tl.constexpr,
    SEL: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Each program expands one selection's blocks of `BLOCK` keys, and applies the mask. `BLOCKS` maps their lists."""
    local, count = tl.program_id(0), 0
    selection = tl.load(first_ptr) + local
    rows = rows_of(selection, tl.zeros((1, 1), tl.int32), CALL)
    blocks_ptr = matrix_of(blocks_ptr, BLOCKS, rows.batch_head, CALL.q.length * (SEL.slots // BLOCK))
    blocks_ptr += rows.tokens.to(tl.int64) * (SEL.slots // BLOCK)
    for start in range(0, SEL.slots, CONFIG.block_n):
        slots = start + tl.arange(0, CONFIG.block_n)[None, :]
        exists = (slots < SEL.slots) & (selection < SEL.total)
        keys = tl.load(blocks_ptr + slots // BLOCK, exists, 0) * BLOCK + slots % BLOCK
        exists &= keys < CALL.k.length
        exists &= visible_at(Inputs(*raw_inputs), rows.batch_head, rows.tokens, tl.where(exists, keys, 0), CALL)
        pointers = keys_ptr + local.to(tl.int64) * SEL.slots + slots
        tl.store(pointers, tl.where(exists, keys, CALL.k.length), slots < SEL.slots)
        count = tl.maximum(count, tl.max(tl.where(exists, slots + 1, 0)))
    tl.store(counts_ptr + local, count)


@triton.jit
def work_of(index: tl.tensor, lists: tl.tuple, CALL: tl.constexpr, SEL: tl.constexpr, CONFIG: tl.constexpr) -> Work:
    PACKS: tl.constexpr = (CALL.group + CONFIG.block_m - 1) // CONFIG.block_m
    ROUND: tl.constexpr = CONFIG.block_n * CONFIG.num_splits
    local, split = index // (PACKS * CONFIG.num_splits), index // PACKS % CONFIG.num_splits
    selection, count = tl.load(lists[2]) + local, tl.load(lists[1] + local)
    first_head = tl.where(selection < SEL.total, index % PACKS * CONFIG.block_m, CALL.group)
    share = (count + (ROUND - 1)) // ROUND * CONFIG.block_n
    return Work(local, selection, first_head, split, split * share, tl.minimum((split + 1) * share, count))


@triton.jit
def keys_at(lists: tl.tuple, local: tl.tensor, slots: tl.tensor, CALL: tl.constexpr, SEL: tl.constexpr) -> tl.tensor:
    return tl.load(lists[0] + local.to(tl.int64) * SEL.slots + slots, slots < SEL.slots, CALL.k.length)


@triton.jit
def result_rows(work: Work, heads: tl.tensor, CALL: tl.constexpr) -> Rows:
    """Where the results of some of a work's heads go. Each split has results of its own."""
    rows = rows_of(work.selection, work.first_head + heads, CALL)
    return Rows(work.split * CALL.num_batch_heads + rows.batch_head, rows.heads, rows.tokens)


@triton.jit
def store_statistics(results: tl.tuple, rows: Rows, row_max: tl.tensor, row_sum: tl.tensor, CALL: tl.constexpr) -> None:
    store_per_query(results[1], rows.batch_head + rows.heads, rows.tokens, row_max, CALL)
    store_per_query(results[2], rows.batch_head + rows.heads, rows.tokens, row_sum, CALL)


@triton.jit
def selected_by_token_kernel(
    raw_inputs: tl.tuple,
    lists: tl.tuple,
    results: tl.tuple,
    CALL: tl.constexpr,
    SEL: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Each program computes (out, row_max, row_sum) for `block_m` heads of a selection, over one split of its slots."""
    inputs, work = Inputs(*raw_inputs), work_of(tl.program_id(0), lists, CALL, SEL, CONFIG)
    heads = tl.arange(0, CONFIG.block_m)[:, None]
    rows = rows_of(work.selection, work.first_head + heads, CALL)
    factor = traced_scale(inputs, rows.batch_head, SEL.scale)
    q = load_rows(inputs.q, CALL.q, rows)
    acc, row_sum = zero_chunks(CONFIG.block_m, CALL.v), tl.zeros((CONFIG.block_m,), tl.float32)
    row_max = row_sum - float("inf")
    for first in range(work.begin, work.end, CONFIG.block_n):
        keys = keys_at(lists, work.local, first + tl.arange(0, CONFIG.block_n), CALL, SEL)
        k, is_seen = gather_tokens(inputs.k, CALL.k, rows.batch_head, keys[:, None]), keys[None, :] < CALL.k.length
        scores = tl.where(is_seen, scaled(dot_tokens(q, k, CALL) * factor, CALL), float("-inf"))
        weights, rescale, row_max, row_sum = update_softmax(scores, row_max, row_sum, CALL, False)
        v = k[: len(acc)] if CALL.shares_latent else gather_tokens(inputs.v, CALL.v, rows.batch_head, keys[:, None])
        acc = accumulate([chunk * rescale[:, None] for chunk in acc], weights, v, is_seen, CALL, False)
    rows = result_rows(work, heads, CALL)
    for chunk in tl.static_range(len(acc)):
        out = finalize_softmax((acc[chunk], row_max, row_sum), inputs, (), work.split, (), CALL)[0]
        store_rows(results[0], CALL.results[0], rows, chunk_dims(CALL.v, chunk), out)
    store_statistics(results, rows, row_max[:, None], row_sum[:, None], CALL)
