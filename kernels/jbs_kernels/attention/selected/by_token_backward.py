"""The backward pass token by token, as three small GEMMs for each selection of a chunk.

The first stores the weights and the gradient of the scores, each `[chunk, group, slots]`. The other two multiply those
into dQ, and into a partial gradient for each pair, which `inverted` then sums by key. No program holds a whole head,
so heads of any width fit in registers. The lists of keys are those of `by_token`.
"""

import triton
import triton.language as tl

from jbs_kernels.attention.backward import recomputed_weights
from jbs_kernels.attention.scores import scaled
from jbs_kernels.attention.selected.by_token import keys_at
from jbs_kernels.attention.selected.rows import Rows, load_statistics, row_pointers, rows_of, store_rows, traced_scale
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.attention.tiles import accumulate
from jbs_kernels.common.tf32 import round_to_tf32_even


@triton.jit
def _load_dims(array_ptr: tl.tensor, X: tl.constexpr, rows: Rows, dims: tl.tensor) -> tl.tensor:
    pointers, exists = row_pointers(array_ptr, X, rows, dims)
    tile = tl.load(pointers, exists, 0.0)
    return round_to_tf32_even(tile) if X.tf32 else tile


@triton.jit
def _score_offsets(
    local: tl.tensor, heads: tl.tensor, slots: tl.tensor, CALL: tl.constexpr, SEL: tl.constexpr
) -> tl.tuple:
    """The offsets of a tile of a chunk's scores, and which are in bounds."""
    return (local.to(tl.int64) * CALL.group + heads) * SEL.slots + slots, (heads < CALL.group) & (slots < SEL.slots)


@triton.jit
def _slice_dims(index: tl.tensor, WIDTHS: tl.constexpr) -> tl.tuple:
    """The `[1, width]` dims of each chunk of one slice of a head. `WIDTHS` has one width or two."""
    if len(WIDTHS) == 1:
        dims: tl.tuple = (index * WIDTHS[0] + tl.arange(0, WIDTHS[0])[None, :],)
    else:
        first = index * (WIDTHS[0] + WIDTHS[1])
        dims = first + tl.arange(0, WIDTHS[0])[None, :], first + WIDTHS[0] + tl.arange(0, WIDTHS[1])[None, :]
    return dims


@triton.jit
def selected_dscores_kernel(
    raw_inputs: tl.tuple,
    lists: tl.tuple,
    statistics_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    dscores_ptr: tl.tensor,
    CALL: tl.constexpr,
    SEL: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Each program takes `block_m` heads and `block_n` slots."""
    PACKS: tl.constexpr = (CALL.group + CONFIG.block_m - 1) // CONFIG.block_m
    TILES: tl.constexpr = (SEL.slots + CONFIG.block_n - 1) // CONFIG.block_n
    inputs, index = Inputs(*raw_inputs), tl.program_id(0)
    local, first = index // (PACKS * TILES), index // PACKS % TILES * CONFIG.block_n
    selection = tl.load(lists[2]) + local
    if first < tl.load(lists[1] + local):
        rows = rows_of(selection, index % PACKS * CONFIG.block_m + tl.arange(0, CONFIG.block_m)[:, None], CALL)
        slots = first + tl.arange(0, CONFIG.block_n)
        keys = keys_at(lists, local, slots, CALL, SEL)
        of_keys = Rows(rows.batch_head, 0, keys[:, None])
        products = tl.zeros((CONFIG.block_m, CONFIG.block_n), tl.float32)
        dweights = products
        for start in range(0, max(CALL.k.head_dim, CALL.v.head_dim), CONFIG.widths[0]):
            dims = start + tl.arange(0, CONFIG.widths[0])[None, :]
            q, k = _load_dims(inputs.q, CALL.q, rows, dims), _load_dims(inputs.k, CALL.k, of_keys, dims)
            dout = _load_dims(inputs.dout, CALL.dout, rows, dims)
            v = k if CALL.shares_latent else _load_dims(inputs.v, CALL.v, of_keys, dims)
            products = tl.dot(q, k.T, products, input_precision=CALL.precision)
            dweights = tl.dot(dout, v.T, dweights, input_precision=CALL.precision)
        lse, delta, residue = load_statistics(statistics_ptr, rows, CALL)
        is_seen = keys[None, :] < CALL.k.length
        scores = scaled(products * traced_scale(inputs, rows.batch_head, SEL.scale), CALL)
        weights = tl.where(is_seen, recomputed_weights(scores, lse, residue), 0.0)
        dscores = tl.where(is_seen, weights * (dweights - delta), 0.0)
        offsets, exists = _score_offsets(local, rows.heads, slots[None, :], CALL, SEL)
        tl.store(weights_ptr + offsets, weights.to(weights_ptr.dtype.element_ty), exists)
        tl.store(dscores_ptr + offsets, dscores.to(dscores_ptr.dtype.element_ty), exists)


@triton.jit
def selected_dq_kernel(
    raw_inputs: tl.tuple,
    lists: tl.tuple,
    dscores_ptr: tl.tensor,
    dq_ptr: tl.tensor,
    CALL: tl.constexpr,
    SEL: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Each program sums one slice of dQ for `block_m` heads. `block_n` must divide that of the first kernel."""
    PACKS: tl.constexpr = (CALL.group + CONFIG.block_m - 1) // CONFIG.block_m
    inputs, index = Inputs(*raw_inputs), tl.program_id(0)
    local, dims = index // (PACKS * CONFIG.num_slices), _slice_dims(index % CONFIG.num_slices, CONFIG.widths)
    selection = tl.load(lists[2]) + local
    if selection < SEL.total:
        first_head = index // CONFIG.num_slices % PACKS * CONFIG.block_m
        rows = rows_of(selection, first_head + tl.arange(0, CONFIG.block_m)[:, None], CALL)
        acc = [tl.zeros((CONFIG.block_m, x.shape[1]), tl.float32) for x in dims]
        slots = tl.arange(0, CONFIG.block_n)
        keys = keys_at(lists, local, slots[:, None], CALL, SEL)
        for first in range(0, tl.load(lists[1] + local), CONFIG.block_n):
            k = [_load_dims(inputs.k, CALL.k, Rows(rows.batch_head, 0, keys), x) for x in dims]
            # Look up the next keys a step early, or the lookup would take a stage of the pipeline.
            keys = keys_at(lists, local, first + CONFIG.block_n + slots[:, None], CALL, SEL)
            offsets, exists = _score_offsets(local, rows.heads, first + slots[None, :], CALL, SEL)
            acc = accumulate(acc, tl.load(dscores_ptr + offsets, exists, 0.0), k, exists, CALL, False)
        for chunk in tl.static_range(len(dims)):
            store_rows(dq_ptr, CALL.results[0], rows, dims[chunk], acc[chunk] * CALL.scale)


@triton.jit
def selected_dkv_kernel(
    raw_inputs: tl.tuple,
    lists: tl.tuple,
    weights_ptr: tl.tensor,
    dscores_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    CALL: tl.constexpr,
    SEL: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Each program sums one slice of the partial gradients of `block_m` pairs, over `block_n` heads at a time."""
    TILES: tl.constexpr = (SEL.slots + CONFIG.block_m - 1) // CONFIG.block_m
    inputs, index = Inputs(*raw_inputs), tl.program_id(0)
    local, dims = index // (TILES * CONFIG.num_slices), _slice_dims(index % CONFIG.num_slices, CONFIG.widths)
    selection, first = tl.load(lists[2]) + local, index // CONFIG.num_slices % TILES * CONFIG.block_m
    if first < tl.load(lists[1] + local):
        slots = first + tl.arange(0, CONFIG.block_m)
        place, zeros = (selection, local, slots), [tl.zeros((CONFIG.block_m, x.shape[1]), tl.float32) for x in dims]
        pointers = partials_ptr + (local.to(tl.int64) * SEL.slots + slots[:, None]) * SEL.width
        dk = _sum_heads(zeros, dscores_ptr, inputs.q, CALL.q, place, dims, CALL, SEL, CONFIG)
        factor = CALL.scale * traced_scale(inputs, selection // CALL.q.length * CALL.group, SEL.scale)
        dk = [chunk * factor for chunk in dk]
        if not CALL.shares_latent:
            _store_partial(pointers, dk, slots, dims, CALL.k.head_dim, SEL)
        initial = dk if CALL.shares_latent else zeros
        dv = _sum_heads(initial, weights_ptr, inputs.dout, CALL.dout, place, dims, CALL, SEL, CONFIG)
        START: tl.constexpr = 0 if CALL.shares_latent else CALL.k.head_dim
        _store_partial(pointers + START, dv, slots, dims, SEL.width - START, SEL)


@triton.jit
def _sum_heads(
    acc: tl.tuple,
    scores_ptr: tl.tensor,
    array_ptr: tl.tensor,
    X: tl.constexpr,
    place: tl.tuple,
    dims: tl.tuple,
    CALL: tl.constexpr,
    SEL: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """`acc + scores.T @ array` for one selection."""
    selection, local, slots = place
    for first_head in range(0, CALL.group, CONFIG.block_n):
        rows = rows_of(selection, first_head + tl.arange(0, CONFIG.block_n)[:, None], CALL)
        offsets, exists = _score_offsets(local, rows.heads, slots[None, :], CALL, SEL)
        scores = tl.load(scores_ptr + offsets, exists, 0.0)
        acc = accumulate(acc, scores.T, [_load_dims(array_ptr, X, rows, x) for x in dims], exists, CALL, False)
    return acc


@triton.jit
def _store_partial(
    pointers: tl.tensor, chunks: tl.tuple, slots: tl.tensor, dims: tl.tuple, WIDTH: tl.constexpr, SEL: tl.constexpr
) -> None:
    for chunk in tl.static_range(len(chunks)):
        exists = (slots[:, None] < SEL.slots) & (dims[chunk] < WIDTH)
        tl.store(pointers + dims[chunk], chunks[chunk].to(pointers.dtype.element_ty), exists)
