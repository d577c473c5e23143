"""Graph attention's backward pass. It goes along each key's edges, and sums the gradients of that key and its value.

It also stores the gradient of each `q . k`, from which an SpMM gives the gradient of q. That gathers one row for each
edge, where a second pass like this one would gather two.
"""

import triton
import triton.language as tl

from jbs_kernels.attention.graph.heads import (
    USED_ONCE,
    add_scaled,
    dot,
    edge_score,
    issue_loads,
    load_head,
    store_head,
    unless_hidden,
    zero_head,
)
from jbs_kernels.common import access
from jbs_kernels.common.csr import add_pieces
from jbs_kernels.common.lanes import (
    Entry,
    Lanes,
    assign_lanes,
    count_entries,
    entry_pointer,
    load_entries,
    outer_index,
    row_pointer,
)

# Up to this size, the rounding error of a log-sum-exp changes a weight by about 1e-6, and is not worth a gather.
_SMALL_LSE = tl.constexpr(16.0)


@triton.jit
def graph_backward_kernel(
    tokens: tl.tuple,
    functions: tl.tuple,
    overflow_ptr: tl.tensor,
    statistics: tl.tuple,
    csr: tl.tuple,
    rows_ptr: tl.tensor,
    partials: tl.tuple,
    dproducts_ptr: tl.tensor,
    dk_ptr: tl.tensor,
    dv_ptr: tl.tensor,
    SPEC: tl.constexpr,
    LEVEL: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """The rows of the matrix are keys. `tokens` is `(q, k, v, dout)`.

    `statistics` is (0 each query's `lse` and `delta` side by side, 1 its `residue`). The gradients of the products are
    stored in the order of the keys.
    """
    TREE: tl.constexpr = SPEC.tree
    A: tl.constexpr = TREE.matrix
    UNROLL: tl.constexpr = CONFIG.unroll
    lanes = assign_lanes(csr, rows_ptr, outer_index(TREE, LEVEL, CONFIG), TREE, LEVEL, CONFIG)
    dk, dv = zero_head(lanes, SPEC.head_dims[1], CONFIG.block_k), zero_head(lanes, SPEC.head_dims[2], CONFIG.block_n)
    if LEVEL <= 1:
        count = count_entries(lanes, A)
        k = load_head(tokens, 1, lanes, lanes.row, count > 0, SPEC, CONFIG.block_k, USED_ONCE)
        v = load_head(tokens, 2, lanes, lanes.row, count > 0, SPEC, CONFIG.block_n, USED_ONCE)
        for step in range(0, tl.max(count), CONFIG.lanes * UNROLL):
            edges = load_entries(csr, lanes, step, A, CONFIG)
            queries: tl.tuple = ()
            dproducts: tl.tuple = ()
            for turn in tl.static_range(UNROLL):
                queries = queries + (_load_query(tokens, statistics[0], lanes, edges[turn], SPEC, CONFIG),)
            issue_loads()
            for turn in tl.static_range(UNROLL):
                dk, dv, dproduct = _add_edge(
                    dk, dv, queries[turn], (k, v), functions, statistics[1], lanes, edges[turn], SPEC
                )
                dproducts = dproducts + (dproduct,)
            if dproducts_ptr is not None:
                for turn in tl.static_range(UNROLL):
                    edge = edges[turn]
                    edge_ptr = entry_pointer(
                        dproducts_ptr, SPEC.dproducts, lanes.batch, edge.position, lanes.row, edge.column, A
                    )
                    access.store_unconverted(edge_ptr, dproducts[turn], edge.is_valid)
    for below in tl.static_range(1, len(lanes.ranges)):
        if LEVEL == 0 or below + 1 == LEVEL:
            dk = _add_pieces(dk, partials[below - 1][0], lanes, below, SPEC.head_dims[1], TREE, CONFIG)
            dv = _add_pieces(dv, partials[below - 1][1], lanes, below, SPEC.head_dims[2], TREE, CONFIG)
    store_head(dk, 0, dk_ptr, overflow_ptr, lanes, SPEC.head_dims[1], SPEC, LEVEL, CONFIG)
    store_head(dv, 1, dv_ptr, overflow_ptr, lanes, SPEC.head_dims[2], SPEC, LEVEL, CONFIG)


@triton.jit
def _load_query(
    tokens: tl.tuple, pairs_ptr: tl.tensor, lanes: Lanes, edge: Entry, SPEC: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    """The `(q, dout, lse, delta)` at the other end of an edge."""
    q = load_head(tokens, 0, lanes, edge.column, edge.is_valid, SPEC, CONFIG.block_k)
    dout = load_head(tokens, 3, lanes, edge.column, edge.is_valid, SPEC, CONFIG.block_n)
    pair_ptr = row_pointer(pairs_ptr, SPEC.statistics[0], lanes.batch, edge.column).to(tl.pointer_type(tl.int64))
    pair = tl.load(pair_ptr, mask=edge.is_valid, other=0)
    return (
        q,
        dout,
        pair.to(tl.int32).to(tl.float32, bitcast=True),
        (pair >> 32).to(tl.int32).to(tl.float32, bitcast=True),
    )


@triton.jit
def _add_edge(
    dk: tl.tuple,
    dv: tl.tuple,
    query: tl.tuple,
    key: tl.tuple,
    functions: tl.tuple,
    residue_ptr: tl.tensor,
    lanes: Lanes,
    edge: Entry,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """Adds an edge's terms to `dk` and `dv`, and also returns the gradient of its `q . k`."""
    q, dout, lse, delta = query
    residue_ptr = row_pointer(residue_ptr, SPEC.statistics[1], lanes.batch, edge.column)
    residue = tl.load(residue_ptr, mask=tl.abs(lse) > _SMALL_LSE, other=0.0)
    score, derivatives, is_kept = edge_score(
        q, key[0], functions, (lanes.batch, edge.column, lanes.row), edge.is_valid, SPEC
    )
    weight = tl.exp(score - lse - residue)
    kept = tl.where(is_kept, weight * SPEC.dropout_scale, 0.0)
    dproduct = (kept * dot(dout, key[1]) - weight * delta) * SPEC.gradient_scale
    if len(derivatives) > 0:
        dproduct *= derivatives[0]
    dproduct = tl.where(score == float("-inf"), 0.0, dproduct)
    if SPEC.hides:
        q, dout, kept = unless_hidden(q, score), unless_hidden(dout, score), unless_hidden((kept,), score)[0]
    return add_scaled(dk, q, dproduct), add_scaled(dv, dout, kept), dproduct


@triton.jit
def _add_pieces(
    acc: tl.tuple,
    partials_ptr: tl.tensor,
    lanes: Lanes,
    BELOW: tl.constexpr,
    SIZE: tl.constexpr,
    TREE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    WIDTH: tl.constexpr = acc[0].shape[1]
    sums: tl.tuple = ()
    for n in tl.static_range(len(acc)):
        dims = n * WIDTH + tl.arange(0, WIDTH)[None, :]
        sums = sums + (add_pieces(acc[n], partials_ptr, lanes, dims, BELOW, TREE, SIZE, CONFIG),)
    return sums
