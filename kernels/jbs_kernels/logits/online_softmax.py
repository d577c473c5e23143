"""The two passes over a vocabulary: the moments of each row of logits, and their gradient.

A tile is `[block_m, block_vectors, X.vector]`, where a thread holds one aligned vector. A row of odd length begins
anywhere in memory, so its whole vectors are read by wide loads, and the few entries at its two ends one by one.
`CONFIG.num_splits` programs share a row. A gap is `(logit - peak) / temperature`, here in bits.
"""

import triton
import triton.language as tl

from jbs_kernels.common.access import batch_index, widen
from jbs_kernels.common.constants import LOG2_E

# The first peak is finite, so that no gap is -inf minus -inf.
LOWEST = tl.constexpr(-3.4028234663852886e38)
# A gap whose weight is exactly 0.
FLOOR = tl.constexpr(-160.0)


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
    """For a part of some rows: the peak, then the sum of `2**gap * gap**n` for each n up to `ORDER`.

    Each thread keeps a peak and sums of its own through `CONFIG.num_steps` steps of `CONFIG.unroll` tiles, so the loop
    has no barrier, and one rescaling serves a whole step. The result is `[rows, splits, ORDER + 2]`.
    """
    DEPTH: tl.constexpr = CONFIG.unroll
    rows, part = _share(X, CONFIG)
    start = widen(batch_index(rows, X.data_map), X) * X.length
    scale = _scale(tl.load(temperature_ptr + batch_index(rows, TEMPERATURE_MAP)))
    zeros = tl.zeros((CONFIG.block_m, CONFIG.block_vectors, 1), tl.float32)
    state = (zeros + LOWEST, zeros + LOWEST, (zeros, zeros, zeros), (zeros, zeros, zeros))

    if X.has_ends:
        places, is_end = _ends(start, part, X, CONFIG)
        state = _absorb(state, (_load(x_ptr + start, places, is_end),), scale, ORDER)
    for step in range(CONFIG.num_steps):
        tiles: tl.tuple = ()
        for number in tl.static_range(DEPTH):
            offsets, is_inside = _tile(start, (part * CONFIG.num_steps + step) * DEPTH + number, X, CONFIG)
            tiles = tiles + (_load(x_ptr, offsets, is_inside),)
        state = _absorb(state, tiles, scale, ORDER)

    peak, base, sums, _ = state
    top = tl.max(peak, 1, keep_dims=True)
    sums = _lowered(sums, (base - top) * scale, ORDER)
    out_ptr += (rows.to(tl.int64) * CONFIG.num_splits + part) * (ORDER + 2)
    tl.store(out_ptr, top)
    for power in tl.static_range(ORDER + 1):
        tl.store(out_ptr + 1 + power, tl.sum(sums[power], 1, keep_dims=True))


@triton.jit
def logit_gradient_kernel(
    x_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    out_ptr: tl.tensor,
    X: tl.constexpr,
    CONFIG: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """For `CONFIG.unroll` tiles of some rows: the sum over a row's terms of `exp(gap) * (constant + slope * gap)`.

    `terms` is `[rows, TERMS, 4]`: a peak, a temperature, a constant and a slope. A row of the result begins at the same
    place within a vector as the row that it reads.
    """
    DEPTH: tl.constexpr = CONFIG.unroll
    rows, part = _share(X, CONFIG)
    start = widen(rows, X) * X.length
    shift = widen(batch_index(rows, X.data_map) - rows, X) * X.length // X.vector * X.vector
    terms_ptr += rows.to(tl.int64) * TERMS * 4

    tiles: tl.tuple = ()
    for number in tl.static_range(DEPTH):
        offsets, is_inside = _tile(start, part * DEPTH + number, X, CONFIG)
        tiles = tiles + ((offsets, is_inside, _load(x_ptr + shift, offsets, is_inside)),)
    if X.has_ends:
        places, is_end = _ends(start, part, X, CONFIG)
        tiles = tiles + ((start + places, is_end, _load(x_ptr + shift, start + places, is_end)),)
    first = _term(terms_ptr)
    for number in tl.static_range(len(tiles)):
        offsets, is_inside, x = tiles[number]
        total = _gradient(x, first)
        for term in range(1, TERMS):
            total += _gradient(x, _term(terms_ptr + 4 * term))
        tl.store(out_ptr + offsets, total, mask=is_inside)


@triton.jit
def _share(X: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """This program's rows, and which part of them it has. A tile that overhangs repeats the last row."""
    rows = tl.program_id(0) // CONFIG.num_splits * CONFIG.block_m + tl.arange(0, CONFIG.block_m)[:, None, None]
    return tl.minimum(rows, X.count - 1), tl.program_id(0) % CONFIG.num_splits


@triton.jit
def _tile(start: tl.tensor, number: tl.tensor, X: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """The offsets of a tile of the rows that begin at `start`, and which of its vectors lie wholly within them."""
    first = (start + (X.vector - 1)) // X.vector
    count = ((start + X.length) // X.vector - first).to(tl.int32)
    places = number * CONFIG.block_vectors + tl.arange(0, CONFIG.block_vectors)[None, :, None]
    return (first + places) * X.vector + tl.arange(0, X.vector)[None, None, :], places < count


@triton.jit
def _ends(start: tl.tensor, part: tl.tensor, X: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """The entries that no whole vector holds, one for a thread: their places in the row, and which of them exist."""
    head = (-start & (X.vector - 1)).to(tl.int32)
    lanes = tl.arange(0, CONFIG.block_vectors)[None, :, None]
    places = tl.where(lanes < head, lanes, lanes + (X.length - head) // X.vector * X.vector)
    return places, (places < X.length) & (part == 0)


@triton.jit
def _load(x_ptr: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(x_ptr + offsets, mask=mask, other=float("-inf")).to(tl.float32)


@triton.jit
def _floored(gaps: tl.tensor) -> tl.tensor:
    """Finite gaps, which a weight of 0 can multiply. NaN becomes the floor too."""
    return tl.maximum(gaps, FLOOR)


@triton.jit
def _lowered(sums: tl.tuple, drop: tl.tensor, ORDER: tl.constexpr) -> tl.tuple:
    """The sums once `drop`, which is not positive, has been added to every gap."""
    total, first, second = sums
    drop = _floored(drop)
    factor = tl.exp2(drop)
    if ORDER > 1:
        second = (second + drop * (2 * first + drop * total)) * factor
    if ORDER > 0:
        first = (first + drop * total) * factor
    return total * factor, first, second


@triton.jit
def _absorb(state: tl.tuple, tiles: tl.tuple, scale: tl.tensor, ORDER: tl.constexpr) -> tl.tuple:
    """Each thread's state, with its entries of `tiles` in it.

    Sorted or equal logits would make the same rounding error in every step. So gaps are taken from a base that follows
    the peak only once it is a bit behind, which halves the older errors, and the sums carry what rounding took.
    """
    peak, old_base, sums, lost = state
    for number in tl.static_range(len(tiles)):
        peak = tl.maximum(peak, tl.max(tiles[number], 2, keep_dims=True))
    has_moved = (peak - old_base) * scale > 1
    base = tl.where(has_moved, peak, old_base)
    sums = _lowered(sums, (old_base - base) * scale, ORDER)

    total = tl.where(has_moved, 0.0, lost[0])
    first = tl.where(has_moved, 0.0, lost[1])
    second = tl.where(has_moved, 0.0, lost[2])
    for number in tl.static_range(len(tiles)):
        gaps = (tiles[number] - base) * scale  # Subtracting first keeps large logits exact.
        weights = tl.exp2(gaps)
        total += tl.sum(weights, 2, keep_dims=True)
        if ORDER > 0:
            weights *= _floored(gaps)
            first += tl.sum(weights, 2, keep_dims=True)
        if ORDER > 1:
            second += tl.sum(weights * _floored(gaps), 2, keep_dims=True)
    new = (sums[0] + total, sums[1] + first, sums[2] + second)
    return peak, base, new, (total - (new[0] - sums[0]), first - (new[1] - sums[1]), second - (new[2] - sums[2]))


@triton.jit
def _scale(temperature: tl.tensor) -> tl.tensor:
    """From a difference of logits to a gap. A plain `/` rounds less exactly."""
    return tl.div_rn(tl.full(temperature.shape, LOG2_E, tl.float32), temperature)


@triton.jit
def _term(term_ptr: tl.tensor) -> tl.tuple:
    """A term's four numbers, for gaps in bits."""
    scale = _scale(tl.load(term_ptr + 1))
    return tl.load(term_ptr), scale, tl.load(term_ptr + 2), tl.load(term_ptr + 3) * (1 / LOG2_E)


@triton.jit
def _gradient(x: tl.tensor, term: tl.tuple) -> tl.tensor:
    peak, scale, constant, slope = term
    gaps = _floored((x - peak) * scale)
    return tl.exp2(gaps) * (constant + slope * gaps)
