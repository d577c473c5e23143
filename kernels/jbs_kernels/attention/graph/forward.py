"""Graph attention's forward pass: an online softmax along each query's edges."""

import triton
import triton.language as tl

from jbs_kernels.attention.graph.heads import (
    USED_ONCE,
    add_scaled,
    edge_score,
    issue_loads,
    load_chunks,
    load_head,
    store_head,
    unless_hidden,
    zero_head,
)
from jbs_kernels.attention.scores import zero_if_empty
from jbs_kernels.common import access
from jbs_kernels.common.lanes import (
    Entry,
    Lanes,
    across_lanes,
    assign_lanes,
    count_entries,
    load_entries,
    outer_index,
    partial_pointer,
)


@triton.jit
def graph_forward_kernel(
    tokens: tl.tuple,
    functions: tl.tuple,
    overflow_ptr: tl.tensor,
    csr: tl.tuple,
    rows_ptr: tl.tensor,
    partials: tl.tuple,
    _: tl.tensor,
    out_ptr: tl.tensor,
    max_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    SPEC: tl.constexpr,
    LEVEL: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """`tokens` is `(q, k, v)`, and `functions` has the arrays of the score function and of dropout.

    The state of a lane is (0 its weighted sum of values, 1 `row_max`, 2 `row_sum`), which is also a partial result.
    """
    TREE: tl.constexpr = SPEC.tree
    UNROLL: tl.constexpr = CONFIG.unroll
    lanes = assign_lanes(csr, rows_ptr, outer_index(TREE, LEVEL, CONFIG), TREE, LEVEL, CONFIG)
    row_sum = tl.zeros(lanes.row.shape, tl.float32)
    if CONFIG.block_k < CONFIG.block_n:  # These zeros have the values' layout, or Triton would compute scores in two.
        nothing = load_head(tokens, 2, lanes, lanes.row, lanes.ranges[0][0] < 0, SPEC, CONFIG.block_n)[0]
        row_sum = tl.sum(nothing.to(tl.float32), 1, keep_dims=True)
    state = zero_head(lanes, SPEC.head_dims[2], CONFIG.block_n), row_sum - float("inf"), row_sum
    if LEVEL <= 1:
        count = count_entries(lanes, TREE.matrix)
        q = load_head(tokens, 0, lanes, lanes.row, count > 0, SPEC, CONFIG.block_k, USED_ONCE)
        for step in range(0, tl.max(count), CONFIG.lanes * UNROLL):
            edges = load_entries(csr, lanes, step, TREE.matrix, CONFIG)
            keys: tl.tuple = ()
            terms: tl.tuple = ()
            for turn in tl.static_range(UNROLL):
                k = load_head(tokens, 1, lanes, edges[turn].column, edges[turn].is_valid, SPEC, CONFIG.block_k)
                v = load_head(tokens, 2, lanes, edges[turn].column, edges[turn].is_valid, SPEC, CONFIG.block_n)
                keys = keys + ((k, v),)
            issue_loads()
            for turn in tl.static_range(UNROLL):
                terms = terms + (_edge_state(q, keys[turn][0], keys[turn][1], functions, lanes, edges[turn], SPEC),)
            state = _merge(state, terms)
    for below in tl.static_range(1, len(lanes.ranges)):
        if LEVEL == 0 or below + 1 == LEVEL:
            state = _merge_pieces(state, partials[below - 1], lanes, below, SPEC, CONFIG)

    row_max = across_lanes(state[1], CONFIG, MAXIMUM=True)
    factor = tl.exp(state[1] - zero_if_empty(row_max)) if CONFIG.lanes > 1 else 1.0
    row_sum = across_lanes(state[2] * factor, CONFIG)
    if LEVEL == 0:
        row_sum = tl.where(row_sum == 0, 1.0, row_sum)
        factor *= SPEC.dropout_scale / row_sum
    store_head(_times(state[0], factor), 0, out_ptr, overflow_ptr, lanes, SPEC.head_dims[2], SPEC, LEVEL, CONFIG)
    access.store_unconverted(partial_pointer(max_ptr, lanes, lanes.item, TREE.heights[LEVEL], 1), row_max, lanes.writes)
    access.store_unconverted(partial_pointer(sum_ptr, lanes, lanes.item, TREE.heights[LEVEL], 1), row_sum, lanes.writes)


@triton.jit
def _edge_state(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, functions: tl.tuple, lanes: Lanes, edge: Entry, SPEC: tl.constexpr
) -> tl.tuple:
    """The state of a softmax over one edge."""
    score, _, is_kept = edge_score(q, k, functions, (lanes.batch, lanes.row, edge.column), edge.is_valid, SPEC)
    if SPEC.hides:
        v = unless_hidden(v, score)
    if SPEC.dropout is not None:
        v = [chunk.to(tl.float32) * is_kept.to(tl.float32) for chunk in v]
    return v, score, 1.0


@triton.jit
def _times(chunks: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return [chunk * factor for chunk in chunks]


@triton.jit
def _merge(state: tl.tuple, others: tl.tuple) -> tl.tuple:
    """The state of a softmax over the edges of `state` and of some other states."""
    row_max = state[1]
    for n in tl.static_range(len(others)):
        row_max = tl.maximum(row_max, others[n][1], tl.PropagateNan.ALL)
    shift = zero_if_empty(row_max)
    factor = tl.exp(state[1] - shift)
    acc, row_sum = _times(state[0], factor), state[2] * factor
    for n in tl.static_range(len(others)):
        factor = tl.exp(others[n][1] - shift)
        acc, row_sum = add_scaled(acc, others[n][0], factor), row_sum + others[n][2] * factor
    return acc, row_max, row_sum


@triton.jit
def _merge_pieces(
    state: tl.tuple, partials: tl.tuple, lanes: Lanes, BELOW: tl.constexpr, SPEC: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    """Merges `state` with each lane's share of the partial results at level `BELOW`."""
    ROWS: tl.constexpr = SPEC.tree.matrix.block_rows
    SIZE: tl.constexpr = SPEC.head_dims[2]
    UNROLL: tl.constexpr = CONFIG.unroll
    first, last = lanes.ranges[BELOW]
    for step in range(0, tl.max(last - first), CONFIG.lanes * UNROLL):
        others: tl.tuple = ()
        for turn in tl.static_range(UNROLL):
            piece = first + step + turn * CONFIG.lanes + lanes.lane
            index = lanes.batch.to(tl.int64) * SPEC.tree.heights[BELOW] + piece * ROWS + lanes.item % ROWS
            acc = load_chunks(partials[0] + index * SIZE + tl.arange(0, CONFIG.block_n)[None, :], piece < last, SIZE)
            row_max = tl.load(partials[1] + index, mask=piece < last, other=float("-inf"))
            others = others + ((acc, row_max, tl.load(partials[2] + index, mask=piece < last, other=0.0)),)
        state = _merge(state, others)
    return state
