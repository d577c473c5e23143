"""Attention under a layout of small blocks, edge by edge. `common/lanes.py` describes how it divides the rows.

The forward kernel is an online softmax along each query's edges. The backward kernel goes along each key's edges, and
sums the gradients of that key and its value. It also stores the gradient of each `q . k`, from which an SpMM gives the
queries' gradient. So each edge gathers five rows in all, and every sum has a fixed order.

A head's vector is a tuple of chunks, `CONFIG.block_k` wide for q and k and `CONFIG.block_n` wide for v. All the threads
of a lane repeat the arithmetic on its score, so narrow chunks, which need fewer threads, save instructions.
"""

import triton
import triton.language as tl

from jbs_kernels.attention.scores import evaluate, read_arrays, scaled, score_function
from jbs_kernels.attention.tiles import TileCoords
from jbs_kernels.common import access
from jbs_kernels.common.access import nan_if_overflowed
from jbs_kernels.common.csr import add_pieces
from jbs_kernels.common.lanes import (
    Entry,
    Lanes,
    across_lanes,
    assign_lanes,
    count_entries,
    entry_pointer,
    load_entries,
    outer_index,
    partial_pointer,
    row_pointer,
)

# Up to this size, the rounding error of a log-sum-exp changes a weight by under 1e-6, and is not worth a gather.
_SMALL_LSE = tl.constexpr(16.0)
# The eviction policy that leaves the L2 cache to the rows that are gathered.
_USED_ONCE = tl.constexpr("evict_first")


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
        nothing = _load_head(tokens, 2, lanes, lanes.row, lanes.ranges[0][0] < 0, SPEC, CONFIG.block_n)[0]
        row_sum = tl.sum(nothing.to(tl.float32), 1, keep_dims=True)
    state = _zeros(lanes, SPEC.head_dims[2], CONFIG.block_n), row_sum - float("inf"), row_sum
    if LEVEL <= 1:
        count = count_entries(lanes, TREE.matrix)
        q = _load_head(tokens, 0, lanes, lanes.row, count > 0, SPEC, CONFIG.block_k, _USED_ONCE)
        for step in range(0, tl.max(count), CONFIG.lanes * UNROLL):
            edges = load_entries(csr, lanes, step, TREE.matrix, CONFIG)
            keys: tl.tuple = ()
            terms: tl.tuple = ()
            for turn in tl.static_range(UNROLL):
                k = _load_head(tokens, 1, lanes, edges[turn].column, edges[turn].is_valid, SPEC, CONFIG.block_k)
                v = _load_head(tokens, 2, lanes, edges[turn].column, edges[turn].is_valid, SPEC, CONFIG.block_n)
                keys = keys + ((k, v),)
            _issue_loads()
            for turn in tl.static_range(UNROLL):
                terms = terms + (_edge_state(q, keys[turn][0], keys[turn][1], functions, lanes, edges[turn], SPEC),)
            state = _merge(state, terms)
    for below in tl.static_range(1, len(lanes.ranges)):
        if LEVEL == 0 or below + 1 == LEVEL:
            state = _merge_pieces(state, partials[below - 1], lanes, below, SPEC, CONFIG)

    row_max = across_lanes(state[1], CONFIG, MAXIMUM=True)
    factor = tl.exp(state[1] - _shift(row_max)) if CONFIG.lanes > 1 else 1.0
    row_sum = across_lanes(state[2] * factor, CONFIG)
    if LEVEL == 0:
        row_sum = tl.where(row_sum == 0, 1.0, row_sum)
        factor *= SPEC.dropout_scale / row_sum
    _store_head(_times(state[0], factor), 0, out_ptr, overflow_ptr, lanes, SPEC.head_dims[2], SPEC, LEVEL, CONFIG)
    access.store_unconverted(partial_pointer(max_ptr, lanes, lanes.item, TREE.heights[LEVEL], 1), row_max, lanes.writes)
    access.store_unconverted(partial_pointer(sum_ptr, lanes, lanes.item, TREE.heights[LEVEL], 1), row_sum, lanes.writes)


@triton.jit
def _issue_loads() -> None:
    """Keeps the loads before it in flight together. To save registers, ptxas would otherwise wait for each in turn."""
    tl.debug_barrier()


@triton.jit
def _zeros(lanes: Lanes, SIZE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    chunks: tl.tuple = ()
    for _ in tl.static_range(0, SIZE, WIDTH):
        chunks = chunks + (tl.zeros((lanes.row.shape[0], WIDTH), tl.float32),)
    return chunks


@triton.jit
def _load_chunks(first_ptr: tl.tensor, is_read: tl.tensor, SIZE: tl.constexpr, EVICTION: tl.constexpr = "") -> tl.tuple:
    """Loads a vector in its own dtype, given the pointers to its first chunk."""
    WIDTH: tl.constexpr = first_ptr.shape[1]
    chunks: tl.tuple = ()
    for start in tl.static_range(0, SIZE, WIDTH):
        is_inside = start + tl.arange(0, WIDTH)[None, :] < SIZE
        chunks = chunks + (tl.load(first_ptr + start, mask=is_read & is_inside, other=0, eviction_policy=EVICTION),)
    return chunks


@triton.jit
def _load_head(
    tokens: tl.tuple,
    WHICH: tl.constexpr,
    lanes: Lanes,
    token: tl.tensor,
    is_read: tl.tensor,
    SPEC: tl.constexpr,
    WIDTH: tl.constexpr,
    EVICTION: tl.constexpr = "",
) -> tl.tuple:
    first_ptr = row_pointer(tokens[WHICH], SPEC.tokens[WHICH], lanes.batch, token, tl.arange(0, WIDTH)[None, :])
    return _load_chunks(first_ptr, is_read, SPEC.head_dims[WHICH], EVICTION)


@triton.jit
def _store_head(
    chunks: tl.tuple,
    WHICH: tl.constexpr,
    out_ptr: tl.tensor,
    overflow_ptr: tl.tensor,
    lanes: Lanes,
    SIZE: tl.constexpr,
    SPEC: tl.constexpr,
    LEVEL: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Sums the lanes of each row, and stores them in one of the results or, above level 0, of the partial results."""
    WIDTH: tl.constexpr = chunks[0].shape[1]
    if LEVEL > 0:
        out_ptr = partial_pointer(out_ptr, lanes, lanes.item, SPEC.tree.heights[LEVEL], SIZE)
    else:
        out_ptr = row_pointer(out_ptr, SPEC.results[WHICH], lanes.batch, lanes.item)
    for n in tl.static_range(len(chunks)):
        dims, total = n * WIDTH + tl.arange(0, WIDTH)[None, :], across_lanes(chunks[n], CONFIG)
        if LEVEL == 0:
            total = nan_if_overflowed(total, overflow_ptr, lanes.batch)
        if WIDTH == 1 and out_ptr.dtype.element_ty == tl.float32:
            access.store_unconverted(out_ptr + dims, total, lanes.writes)
        else:
            tl.store(out_ptr + dims, total, mask=lanes.writes & (dims < SIZE), eviction_policy=_USED_ONCE)


@triton.jit
def _dot(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    products = a[0].to(tl.float32) * b[0].to(tl.float32)
    for n in tl.static_range(1, len(a)):
        products = tl.fma(a[n].to(tl.float32), b[n].to(tl.float32), products)
    return tl.sum(products, 1, keep_dims=True)


@triton.jit
def _times(chunks: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return [chunk * factor for chunk in chunks]


@triton.jit
def _add_scaled(acc: tl.tuple, chunks: tl.tuple, factor: tl.tensor, is_added: tl.tensor) -> tl.tuple:
    """`acc + factor * chunks` where `is_added`, if that is given. Elsewhere not even NaN is added."""
    sums: tl.tuple = ()
    for n in tl.static_range(len(acc)):
        total = acc[n] + chunks[n].to(tl.float32) * factor
        sums = sums + (total if is_added is None else tl.where(is_added, total, acc[n]),)
    return sums


@triton.jit
def _score(
    q: tl.tuple, k: tl.tuple, functions: tl.tuple, place: tl.tuple, is_valid: tl.tensor, SPEC: tl.constexpr
) -> tl.tuple:
    """(0 the score, 1 any derivative of the score function, 2 whether dropout keeps the weight) of an edge.

    `place` is its `(batch, query, key)`. The score is -inf where there is no edge.
    """
    batch, query, key = place
    coords = TileCoords(batch, batch, query, key, query, key, (query, -key))
    outputs = score_function(_dot(q, k), read_arrays(SPEC.score, functions[0], coords), coords, SPEC)
    is_kept = True if SPEC.dropout is None else evaluate(SPEC.dropout, functions[1], coords)
    return tl.where(is_valid, scaled(outputs[0], SPEC), float("-inf")), outputs[1:], is_kept


@triton.jit
def _edge_state(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, functions: tl.tuple, lanes: Lanes, edge: Entry, SPEC: tl.constexpr
) -> tl.tuple:
    """The state of a softmax over one edge."""
    score, _, is_kept = _score(q, k, functions, (lanes.batch, lanes.row, edge.column), edge.is_valid, SPEC)
    if SPEC.score is not None or SPEC.dropout is not None:  # A score of -inf hides its key, even if that is NaN.
        v = [tl.where((score != float("-inf")) & is_kept, chunk, 0) for chunk in v]
    return v, score, 1.0


@triton.jit
def _shift(row_max: tl.tensor) -> tl.tensor:
    return tl.where(row_max == float("-inf"), 0.0, row_max)


@triton.jit
def _merge(state: tl.tuple, others: tl.tuple) -> tl.tuple:
    """The state of a softmax over the edges of `state` and of some other states."""
    row_max = state[1]
    for n in tl.static_range(len(others)):
        row_max = tl.maximum(row_max, others[n][1], tl.PropagateNan.ALL)
    shift = _shift(row_max)
    factor = tl.exp(state[1] - shift)
    acc, row_sum = _times(state[0], factor), state[2] * factor
    for n in tl.static_range(len(others)):
        factor = tl.exp(others[n][1] - shift)
        acc, row_sum = _add_scaled(acc, others[n][0], factor, None), row_sum + others[n][2] * factor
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
            acc = _load_chunks(partials[0] + index * SIZE + tl.arange(0, CONFIG.block_n)[None, :], piece < last, SIZE)
            row_max = tl.load(partials[1] + index, mask=piece < last, other=float("-inf"))
            others = others + ((acc, row_max, tl.load(partials[2] + index, mask=piece < last, other=0.0)),)
        state = _merge(state, others)
    return state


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
    dk, dv = _zeros(lanes, SPEC.head_dims[1], CONFIG.block_k), _zeros(lanes, SPEC.head_dims[2], CONFIG.block_n)
    if LEVEL <= 1:
        count = count_entries(lanes, A)
        k = _load_head(tokens, 1, lanes, lanes.row, count > 0, SPEC, CONFIG.block_k, _USED_ONCE)
        v = _load_head(tokens, 2, lanes, lanes.row, count > 0, SPEC, CONFIG.block_n, _USED_ONCE)
        for step in range(0, tl.max(count), CONFIG.lanes * UNROLL):
            edges = load_entries(csr, lanes, step, A, CONFIG)
            queries: tl.tuple = ()
            dproducts: tl.tuple = ()
            for turn in tl.static_range(UNROLL):
                queries = queries + (_load_query(tokens, statistics[0], lanes, edges[turn], SPEC, CONFIG),)
            _issue_loads()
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
    _store_head(dk, 0, dk_ptr, overflow_ptr, lanes, SPEC.head_dims[1], SPEC, LEVEL, CONFIG)
    _store_head(dv, 1, dv_ptr, overflow_ptr, lanes, SPEC.head_dims[2], SPEC, LEVEL, CONFIG)


@triton.jit
def _load_query(
    tokens: tl.tuple, pairs_ptr: tl.tensor, lanes: Lanes, edge: Entry, SPEC: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    """The `(q, dout, lse, delta)` at the other end of an edge."""
    q = _load_head(tokens, 0, lanes, edge.column, edge.is_valid, SPEC, CONFIG.block_k)
    dout = _load_head(tokens, 3, lanes, edge.column, edge.is_valid, SPEC, CONFIG.block_n)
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
    score, derivatives, is_kept = _score(
        q, key[0], functions, (lanes.batch, edge.column, lanes.row), edge.is_valid, SPEC
    )
    weight = tl.exp(score - lse - residue)
    kept = tl.where(is_kept, weight * SPEC.dropout_scale, 0.0)
    dproduct = (kept * _dot(dout, key[1]) - weight * delta) * SPEC.gradient_scale
    if len(derivatives) > 0:
        dproduct *= derivatives[0]
    is_seen = score != float("-inf")
    dproduct = tl.where(is_seen, dproduct, 0.0)
    is_added = None if SPEC.score is None else is_seen
    return _add_scaled(dk, q, dproduct, is_added), _add_scaled(dv, dout, kept, is_added), dproduct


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
