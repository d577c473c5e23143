"""Both passes block by block: a program holds a block of keys, and gathers the queries that selected it.

A row of a tile is one query head of one pair. It gives a partial output, or a partial dQ, in an array of
`[pairs, group, head size]`, and a second kernel combines each selection's slots in order. The gradients of the block
itself stay in registers for a whole run: see `inverted`. The mask is evaluated on each tile. As in `main_loop`, a run
with NaN is computed on the safe path, where NaN reaches only the rows and keys that see it.
"""

import triton
import triton.language as tl

from jbs_kernels.attention.backward import recomputed_weights
from jbs_kernels.attention.combine import merge_splits
from jbs_kernels.attention.forward import update_softmax
from jbs_kernels.attention.main_loop import has_nan
from jbs_kernels.attention.mask import visible_at
from jbs_kernels.attention.scores import scaled
from jbs_kernels.attention.selected.by_token import store_statistics
from jbs_kernels.attention.selected.inverted import add_run, run_at, slice_bounds
from jbs_kernels.attention.selected.rows import Rows, load_rows, load_statistics, rows_of, store_rows, traced_scale
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.attention.tiles import accumulate, chunk_dims, dot_tokens, gather_tokens, zero_chunks


@triton.jit
def _load_block(inputs: Inputs, block: tl.tensor, CALL: tl.constexpr, SEL: tl.constexpr) -> tl.tuple:
    """A block's (matrix, keys, k, v)."""
    matrix, keys = block // SEL.num_blocks, block % SEL.num_blocks * SEL.block + tl.arange(0, SEL.block)
    k = gather_tokens(inputs.k, CALL.k, matrix * CALL.group, keys[:, None])
    return matrix, keys, k, gather_tokens(inputs.v, CALL.v, matrix * CALL.group, keys[:, None])


@triton.jit
def _is_not_finite(chunks: tl.tuple) -> tl.tensor:
    return has_nan([chunk.to(tl.float32) * 0.0 for chunk in chunks])


@triton.jit
def _rows_at(
    pairs_ptr: tl.tensor,
    places: tl.tensor,
    end: tl.tensor,
    matrix: tl.tensor,
    first: tl.tensor,
    CALL: tl.constexpr,
    SEL: tl.constexpr,
) -> tl.tuple:
    """Some `Rows` of a run, and where their partial results go. That is negative after the run's `end`.

    `places` counts a row for each head of each sorted pair, and `first` is the chunk's first selection.
    """
    pairs = tl.load(pairs_ptr + places.to(tl.uint32) // CALL.group, places < end * CALL.group, -1)
    heads = (places.to(tl.uint32) % CALL.group).to(tl.int32)
    tokens = (first - matrix * CALL.q.length) + (pairs.to(tl.uint32) // SEL.slots).to(tl.int32)
    return Rows(matrix * CALL.group, heads, tl.where(pairs < 0, CALL.q.length, tokens)), pairs * CALL.group + heads


@triton.jit
def _store_partial(partials_ptr: tl.tensor, X: tl.constexpr, at: tl.tensor, chunks: tl.tuple) -> None:
    for chunk in tl.static_range(len(chunks)):
        dims = chunk_dims(X, chunk)
        values = chunks[chunk].to(partials_ptr.dtype.element_ty)
        tl.store(partials_ptr + at.to(tl.int64) * X.head_dim + dims, values, (at >= 0) & (dims < X.head_dim))


@triton.jit
def selected_by_block_kernel(
    raw_inputs: tl.tuple,
    inverted: tl.tuple,
    outs_ptr: tl.tensor,
    row_maxes_ptr: tl.tensor,
    row_sums_ptr: tl.tensor,
    CALL: tl.constexpr,
    SEL: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Each program computes the partial outputs of a slice. `inverted` points to (blocks, pairs, first selection)."""
    inputs, partials = Inputs(*raw_inputs), (outs_ptr, row_maxes_ptr, row_sums_ptr)
    begin, stop = slice_bounds(inverted[0], tl.program_id(0), SEL)
    while begin < stop:
        number, end = run_at(inverted[0], begin, stop, SEL)
        block = _load_block(inputs, number, CALL, SEL)
        if _is_not_finite(block[3]):
            _forward_run(inputs, inverted, block, (begin, end), partials, CALL, SEL, 16, True)
        else:
            _forward_run(inputs, inverted, block, (begin, end), partials, CALL, SEL, CONFIG.block_m, False)
        begin = end


@triton.jit
def _forward_run(
    inputs: Inputs,
    inverted: tl.tuple,
    block: tl.tuple,
    bounds: tl.tuple,
    partials: tl.tuple,
    CALL: tl.constexpr,
    SEL: tl.constexpr,
    ROWS: tl.constexpr,
    SAFE: tl.constexpr,
) -> None:
    begin, end = bounds
    matrix, keys, k, v = block
    factor = traced_scale(inputs, matrix * CALL.group, SEL.scale)
    first, zeros = tl.load(inverted[2]), tl.zeros((ROWS,), tl.float32)
    for start in tl.range(begin * CALL.group, end * CALL.group, ROWS, num_stages=1 if SAFE else None):
        rows, at = _rows_at(inverted[1], start + tl.arange(0, ROWS)[:, None], end, matrix, first, CALL, SEL)
        scores = scaled(dot_tokens(load_rows(inputs.q, CALL.q, rows), k, CALL) * factor, CALL)
        scores = tl.where(visible_at(inputs, rows.batch_head, rows.tokens, keys[None, :], CALL), scores, float("-inf"))
        weights, _, row_max, row_sum = update_softmax(scores, zeros - float("inf"), zeros, CALL, False)
        acc = accumulate(zero_chunks(ROWS, CALL.v), weights, v, scores != float("-inf"), CALL, SAFE)
        inverse = 1 / tl.maximum(row_sum, 1.0)[:, None]  # The largest weight is 1, unless the row sees nothing.
        _store_partial(partials[0], CALL.v, at, [chunk * inverse for chunk in acc])
        tl.store(partials[1] + at, row_max[:, None], at >= 0)
        tl.store(partials[2] + at, row_sum[:, None], at >= 0)


@triton.jit
def selected_by_block_backward_kernel(
    raw_inputs: tl.tuple,
    inverted: tl.tuple,
    statistics_ptr: tl.tensor,
    results: tl.tuple,
    CALL: tl.constexpr,
    SEL: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Each program adds one slice to the sums of dK and dV. `results` points to (those sums, the partial dQs)."""
    inputs, arrays = Inputs(*raw_inputs), (statistics_ptr, results[1])
    begin, stop = slice_bounds(inverted[0], tl.program_id(0), SEL)
    while begin < stop:
        number, end = run_at(inverted[0], begin, stop, SEL)
        block = _load_block(inputs, number, CALL, SEL)
        has_bad_key = _is_not_finite(block[2])
        dk, dv = _backward_run(inputs, inverted, block, (begin, end), arrays, CALL, SEL, CONFIG.block_m, False)
        if has_bad_key | has_nan(dk):
            block = _load_block(inputs, number, CALL, SEL)
            dk, dv = _backward_run(inputs, inverted, block, (begin, end), arrays, CALL, SEL, 16, True)
        factor = CALL.scale * traced_scale(inputs, block[0] * CALL.group, SEL.scale)
        _add_gradient(results[0], inverted[0], (number, begin), [x * factor for x in dk], CALL.k, 0, SEL)
        _add_gradient(results[0], inverted[0], (number, begin), dv, CALL.v, CALL.k.head_dim, SEL)
        begin = end


@triton.jit
def _backward_run(
    inputs: Inputs,
    inverted: tl.tuple,
    block: tl.tuple,
    bounds: tl.tuple,
    arrays: tl.tuple,
    CALL: tl.constexpr,
    SEL: tl.constexpr,
    ROWS: tl.constexpr,
    SAFE: tl.constexpr,
) -> tl.tuple:
    """Returns a run's dK and dV. Tiles of scores are `[keys, rows]`, so that only dQ needs one transposed."""
    begin, end = bounds
    matrix, keys, k, v = block
    factor = traced_scale(inputs, matrix * CALL.group, SEL.scale)
    first, dk, dv = tl.load(inverted[2]), zero_chunks(SEL.block, CALL.k), zero_chunks(SEL.block, CALL.v)
    for start in tl.range(begin * CALL.group, end * CALL.group, ROWS, num_stages=1 if SAFE else None):
        places = start + tl.arange(0, ROWS)
        rows, at = _rows_at(inverted[1], places[:, None], end, matrix, first, CALL, SEL)
        q, dout = load_rows(inputs.q, CALL.q, rows), load_rows(inputs.dout, CALL.dout, rows)
        across = _rows_at(inverted[1], places, end, matrix, first, CALL, SEL)[0]
        lse, delta, residue = load_statistics(arrays[0], across, CALL)
        is_visible = visible_at(inputs, rows.batch_head, across.tokens[None, :], keys[:, None], CALL)
        scores = tl.where(is_visible, scaled(dot_tokens(k, q, CALL) * factor, CALL), float("-inf"))
        weights, is_seen = recomputed_weights(scores, lse[None, :], residue[None, :]), scores != float("-inf")
        dv = accumulate(dv, tl.where(is_seen, weights, 0.0) if SAFE else weights, dout, is_seen, CALL, SAFE)
        dscores = weights * (dot_tokens(v, dout, CALL) - delta[None, :])
        dscores = tl.where(is_seen, dscores, 0.0) if SAFE else dscores.to(q[0].dtype)  # The two products share it.
        dk = accumulate(dk, dscores, q, is_seen, CALL, SAFE)
        dq = accumulate(zero_chunks(ROWS, CALL.k), dscores.T, k, is_seen.T, CALL, SAFE)
        _store_partial(arrays[1], CALL.k, at, dq)
    return dk, dv


@triton.jit
def _add_gradient(
    sums_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    run: tl.tuple,
    chunks: tl.tuple,
    X: tl.constexpr,
    START: tl.constexpr,
    SEL: tl.constexpr,
) -> None:
    for chunk in tl.static_range(len(chunks)):
        dims = chunk_dims(X, chunk)
        offsets = tl.arange(0, SEL.block)[:, None] * SEL.width + START + dims
        add_run(sums_ptr, blocks_ptr, run, offsets, dims < X.head_dim, chunks[chunk], SEL)


@triton.jit
def _rows_to_combine(lists: tl.tuple, CALL: tl.constexpr, SEL: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """A program's `block_m` rows of a chunk: their `Rows`, their first partial rows and their numbers of slots."""
    index = tl.program_id(0) * CONFIG.block_m + tl.arange(0, CONFIG.block_m)
    local, heads = index // CALL.group, index % CALL.group
    selections = tl.load(lists[1]) + local
    exists = (local < SEL.chunk) & (selections < SEL.total)
    rows = rows_of(selections[:, None], tl.where(exists, heads, CALL.group)[:, None], CALL)
    return rows, (local * (SEL.slots * CALL.group) + heads).to(tl.int64), tl.load(lists[0] + selections, exists, 0)


@triton.jit
def selected_merge_kernel(
    lists: tl.tuple, partials: tl.tuple, results: tl.tuple, CALL: tl.constexpr, SEL: tl.constexpr, CONFIG: tl.constexpr
) -> None:
    """Merges a chunk's partial outputs into (out, row_max, row_sum). `lists` points to (counts, first selection)."""
    rows, at, counts = _rows_to_combine(lists, CALL, SEL, CONFIG)
    out, row_max, row_sum = merge_splits(partials, at, at, counts, CALL.group, SEL.slots, CALL.v, CONFIG)
    store_rows(results[0], CALL.results[0], rows, tl.arange(0, out.shape[1])[None, :], out)
    store_statistics(results, rows, row_max[:, None], row_sum[:, None], CALL)


@triton.jit
def selected_sum_dq_kernel(
    lists: tl.tuple,
    partials_ptr: tl.tensor,
    dq_ptr: tl.tensor,
    CALL: tl.constexpr,
    SEL: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Sums a chunk's partial dQs."""
    rows, at, counts = _rows_to_combine(lists, CALL, SEL, CONFIG)
    dims = tl.arange(0, triton.next_power_of_2(CALL.q.head_dim))[None, :]
    acc = tl.zeros((CONFIG.block_m, dims.numel), tl.float32)
    for slot in tl.range(SEL.slots, loop_unroll_factor=4):
        pointers = partials_ptr + (at[:, None] + slot * CALL.group) * CALL.q.head_dim + dims
        acc += tl.load(pointers, (slot < counts[:, None]) & (dims < CALL.q.head_dim), 0.0).to(tl.float32)
    store_rows(dq_ptr, CALL.results[0], rows, dims, acc * CALL.scale)
