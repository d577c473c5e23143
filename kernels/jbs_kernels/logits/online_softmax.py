"""Online softmax over a vocabulary: one kernel for each row's statistics, and one for the gradient of the logits.

A shifted logit is `(logit - row_max) / temperature`. These kernels also scale it by log2(e), so that they can use
`exp2`. The moment of order `n` is the sum of `2**shifted * shifted**n` over a row, so that of order 0 is `row_sum`.

A tile is `[block_m, block_vectors, X.vector]`, and each thread holds one aligned vector of it. Unless the vector size
divides the row length, a row can begin anywhere within a vector. Its whole vectors are then still read by vector loads,
and the few elements at its two edges by scalar loads. Each row is split among `CONFIG.num_splits` programs.
"""

import triton
import triton.language as tl

from jbs_kernels.common.access import batch_index, widen
from jbs_kernels.common.constants import LOG2_E

# The initial row_max. It is finite, so that no shifted logit is -inf minus -inf.
LOWEST = tl.constexpr(-3.4028234663852886e38)
# A shifted logit so low that its `exp2` is exactly 0.
MIN_SHIFTED = tl.constexpr(-160.0)


@triton.jit
def logit_moments_kernel(
    x_ptr: tl.tensor,
    temperature_ptr: tl.tensor,
    out_ptr: tl.tensor,
    X: tl.constexpr,
    TEMPERATURE_MAP: tl.constexpr,
    CONFIG: tl.constexpr,
    ORDER: tl.constexpr,
) -> None:
    """For one split of `block_m` rows, computes the maximum and the moments of orders 0 to `ORDER`.

    Each thread runs its own online softmax through `CONFIG.num_steps` steps of `CONFIG.unroll` tiles. The loop
    therefore has no barrier, and rescales only once a step. The result is `[rows, num_splits, ORDER + 2]`.
    """
    UNROLL: tl.constexpr = CONFIG.unroll
    rows, split = _rows_and_split(X, CONFIG)
    start = widen(batch_index(rows, X.data_map), X) * X.length
    scale = _log2_scale(tl.load(temperature_ptr + batch_index(rows, TEMPERATURE_MAP)))
    zeros = tl.zeros((CONFIG.block_m, CONFIG.block_vectors, 1), tl.float32)
    state = (zeros + LOWEST, zeros + LOWEST, (zeros, zeros, zeros), (zeros, zeros, zeros))

    if X.has_edges:
        positions, is_edge = _edge_positions(start, split, X, CONFIG)
        state = _online_update(state, (_load(x_ptr + start, positions, is_edge),), scale, ORDER)
    for step in range(CONFIG.num_steps):
        tiles: tl.tuple = ()
        for index in tl.static_range(UNROLL):
            offsets, is_inside = _tile_offsets(start, (split * CONFIG.num_steps + step) * UNROLL + index, X, CONFIG)
            tiles = tiles + (_load(x_ptr, offsets, is_inside),)
        state = _online_update(state, tiles, scale, ORDER)

    row_max, base, moments, _ = state
    split_max = tl.max(row_max, 1, keep_dims=True)
    moments = _rescale(moments, (base - split_max) * scale, ORDER)
    out_ptr += (rows.to(tl.int64) * CONFIG.num_splits + split) * (ORDER + 2)
    tl.store(out_ptr, split_max)
    for power in tl.static_range(ORDER + 1):
        tl.store(out_ptr + 1 + power, tl.sum(moments[power], 1, keep_dims=True))


@triton.jit
def logit_gradient_kernel(
    x_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    out_ptr: tl.tensor,
    X: tl.constexpr,
    CONFIG: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """Computes the dense part of the logits' gradient, for `CONFIG.unroll` tiles of `block_m` rows.

    It is the sum of `exp(shifted) * (constant + slope * shifted)` over a row's terms, here with `shifted` in natural
    units. The terms are `[rows, TERMS, 4]`: row_max, temperature, constant and slope. Each output row must have the
    same alignment within a vector as the row of logits that it reads.
    """
    UNROLL: tl.constexpr = CONFIG.unroll
    rows, split = _rows_and_split(X, CONFIG)
    start = widen(rows, X) * X.length
    input_shift = widen(batch_index(rows, X.data_map) - rows, X) * X.length // X.vector * X.vector
    terms_ptr += rows.to(tl.int64) * TERMS * 4

    tiles: tl.tuple = ()
    for index in tl.static_range(UNROLL):
        offsets, is_inside = _tile_offsets(start, split * UNROLL + index, X, CONFIG)
        tiles = tiles + ((offsets, is_inside, _load(x_ptr + input_shift, offsets, is_inside)),)
    if X.has_edges:
        positions, is_edge = _edge_positions(start, split, X, CONFIG)
        tiles = tiles + ((start + positions, is_edge, _load(x_ptr + input_shift, start + positions, is_edge)),)
    first_term = _load_term(terms_ptr)
    for index in tl.static_range(len(tiles)):
        offsets, is_inside, x = tiles[index]
        acc = _evaluate_term(x, first_term)
        for term in range(1, TERMS):
            acc += _evaluate_term(x, _load_term(terms_ptr + 4 * term))
        tl.store(out_ptr + offsets, acc, mask=is_inside)


@triton.jit
def _rows_and_split(X: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """Returns this program's rows and its split of them. A partial tile repeats the last row."""
    rows = tl.program_id(0) // CONFIG.num_splits * CONFIG.block_m + tl.arange(0, CONFIG.block_m)[:, None, None]
    return tl.minimum(rows, X.count - 1), tl.program_id(0) % CONFIG.num_splits


@triton.jit
def _tile_offsets(start: tl.tensor, index: tl.tensor, X: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """Returns the offsets of tile `index` of the rows at `start`, and which vectors lie wholly within their row."""
    first = (start + (X.vector - 1)) // X.vector
    count = ((start + X.length) // X.vector - first).to(tl.int32)
    positions = index * CONFIG.block_vectors + tl.arange(0, CONFIG.block_vectors)[None, :, None]
    return (first + positions) * X.vector + tl.arange(0, X.vector)[None, None, :], positions < count


@triton.jit
def _edge_positions(start: tl.tensor, split: tl.tensor, X: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """Gives each thread one of the elements outside the row's whole vectors. Only split 0 handles them.

    Returns their positions in the row, and a mask of those that exist.
    """
    head = (-start & (X.vector - 1)).to(tl.int32)
    lanes = tl.arange(0, CONFIG.block_vectors)[None, :, None]
    positions = tl.where(lanes < head, lanes, lanes + (X.length - head) // X.vector * X.vector)
    return positions, (positions < X.length) & (split == 0)


@triton.jit
def _load(x_ptr: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(x_ptr + offsets, mask=mask, other=float("-inf")).to(tl.float32)


@triton.jit
def clamp_shifted(shifted: tl.tensor) -> tl.tensor:
    """Clamps shifted logits from below, so that multiplying by a weight of 0 gives 0. NaN is clamped too."""
    return tl.maximum(shifted, MIN_SHIFTED)


@triton.jit
def _rescale(moments: tl.tuple, shift: tl.tensor, ORDER: tl.constexpr) -> tl.tuple:
    """Returns the moments as they would be if `shift`, which is at most 0, were added to every shifted logit."""
    row_sum, moment1, moment2 = moments
    shift = clamp_shifted(shift)
    factor = tl.exp2(shift)
    if ORDER > 1:
        moment2 = (moment2 + shift * (2 * moment1 + shift * row_sum)) * factor
    if ORDER > 0:
        moment1 = (moment1 + shift * row_sum) * factor
    return row_sum * factor, moment1, moment2


@triton.jit
def _online_update(state: tl.tuple, tiles: tl.tuple, scale: tl.tensor, ORDER: tl.constexpr) -> tl.tuple:
    """One step of online softmax: folds each thread's elements of `tiles` into that thread's state.

    The state is (row_max, base, moments, compensation). The last two have one entry for each order from 0 to 2.

    Sorted or equal logits would repeat the same rounding error in every step, and two measures stop it from growing.
    First, logits are shifted by `base`, which catches up with `row_max` only when it is more than 1 behind in log2
    units, so every rescaling at least halves the earlier errors. Second, the moments use Kahan summation.
    """
    row_max, old_base, moments, compensation = state
    for index in tl.static_range(len(tiles)):
        row_max = tl.maximum(row_max, tl.max(tiles[index], 2, keep_dims=True))
    has_moved = (row_max - old_base) * scale > 1
    base = tl.where(has_moved, row_max, old_base)
    moments = _rescale(moments, (old_base - base) * scale, ORDER)

    row_sum = tl.where(has_moved, 0.0, compensation[0])
    moment1 = tl.where(has_moved, 0.0, compensation[1])
    moment2 = tl.where(has_moved, 0.0, compensation[2])
    for index in tl.static_range(len(tiles)):
        shifted = (tiles[index] - base) * scale  # Subtracting first keeps large logits exact.
        weights = tl.exp2(shifted)
        row_sum += tl.sum(weights, 2, keep_dims=True)
        if ORDER > 0:
            weights *= clamp_shifted(shifted)
            moment1 += tl.sum(weights, 2, keep_dims=True)
        if ORDER > 1:
            moment2 += tl.sum(weights * clamp_shifted(shifted), 2, keep_dims=True)
    new = (moments[0] + row_sum, moments[1] + moment1, moments[2] + moment2)
    return (
        row_max,
        base,
        new,
        (row_sum - (new[0] - moments[0]), moment1 - (new[1] - moments[1]), moment2 - (new[2] - moments[2])),
    )


@triton.jit
def _log2_scale(temperature: tl.tensor) -> tl.tensor:
    """Returns `log2(e) / temperature`. It uses `div_rn` because Triton's plain `/` is less accurate."""
    return tl.div_rn(tl.full(temperature.shape, LOG2_E, tl.float32), temperature)


@triton.jit
def _load_term(term_ptr: tl.tensor) -> tl.tuple:
    """Loads a term as (row_max, scale, constant, slope), converted for shifted logits in log2 units."""
    scale = _log2_scale(tl.load(term_ptr + 1))
    return tl.load(term_ptr), scale, tl.load(term_ptr + 2), tl.load(term_ptr + 3) * (1 / LOG2_E)


@triton.jit
def _evaluate_term(x: tl.tensor, term: tl.tuple) -> tl.tensor:
    row_max, scale, constant, slope = term
    shifted = clamp_shifted((x - row_max) * scale)
    return tl.exp2(shifted) * (constant + slope * shifted)
