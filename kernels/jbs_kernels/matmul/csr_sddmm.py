"""SDDMM entry by entry, for the blocks and dtypes that the tensor cores do not take.

Each program has as many entries as any other, whatever rows they lie in. Neighbouring entries share their row of the
first operand, which the L1 cache then serves.
"""

import triton
import triton.language as tl

from jbs_kernels.common.access import (
    block_origin,
    in_bounds,
    matrix_start,
    nan_if_overflowed,
    to_accumulator,
    widen,
)


@triton.jit
def csr_sddmm_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    coordinates: tl.tuple,
    overflow_ptr: tl.tensor,
    out_ptr: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    OUT: tl.constexpr,
    K: tl.constexpr,
    SUMMED: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Computes `block_m` consecutive stored entries of `a @ b.T`, over one of `num_splits` parts of K.

    The result is `[matrices, num_splits, entries]`. Programs that run together share their part of K, so that this
    slice of `b` stays in the L2 cache.
    """
    ENTRIES: tl.constexpr = OUT.entries
    TILES: tl.constexpr = (ENTRIES + CONFIG.block_m - 1) // CONFIG.block_m
    STEPS: tl.constexpr = (K + CONFIG.block_k * CONFIG.num_splits - 1) // (CONFIG.block_k * CONFIG.num_splits)
    part = tl.program_id(0) // TILES
    matrix, first_k = part // CONFIG.num_splits, part % CONFIG.num_splits * STEPS * CONFIG.block_k
    entries = widen(tl.program_id(0) % TILES, OUT) * CONFIG.block_m + tl.arange(0, CONFIG.block_m)
    slots = tl.minimum(entries // OUT.panel_size, OUT.capacity - 1)
    top, left, is_used = block_origin(coordinates, OUT, matrix * SUMMED, slots)
    rows, columns = top + entries // OUT.block_columns % OUT.block_rows, left + entries % OUT.block_columns
    is_stored = is_used & in_bounds(OUT, rows, columns)
    a_ptr += widen(tl.minimum(rows, OUT.rows - 1), A)[:, None] * A.pitch
    b_ptr += widen(tl.minimum(columns, OUT.columns - 1), B)[:, None] * B.pitch

    acc = to_accumulator(tl.zeros((CONFIG.block_m, CONFIG.block_k), a_ptr.dtype.element_ty))
    for summand in range(SUMMED):
        a_rows, b_rows = (
            matrix_start(a_ptr, A, matrix * SUMMED + summand),
            matrix_start(b_ptr, B, matrix * SUMMED + summand),
        )
        for step in tl.range(STEPS, loop_unroll_factor=CONFIG.unroll):
            k = first_k + step * CONFIG.block_k + tl.arange(0, CONFIG.block_k)[None, :]
            if STEPS * CONFIG.block_k * CONFIG.num_splits == K:
                a, b = tl.load(a_rows + k), tl.load(b_rows + k)
            else:
                a = tl.load(a_rows + k, mask=k < K, other=0)
                b = tl.load(b_rows + k, mask=k < K, other=0)
            acc += a.to(acc.dtype) * b.to(acc.dtype)
    result = nan_if_overflowed(tl.where(is_stored, tl.sum(acc, 1), 0), overflow_ptr, matrix)
    tl.store(out_ptr + part.to(tl.int64) * ENTRIES + entries, result, mask=entries < ENTRIES)
