"""Sums sorted entries by row, in a fixed order, and stores each sum or takes an optimiser's step with it.

Entries are `(keys, values, sources[, scales])`, and the entries of one key are a run. A long run is shared out through
a tree. Each aligned chunk of `X.chunk` entries within a run has a partial sum, each aligned chunk of those has one
on the next level, and so on. The program that owns a run adds fewer than two chunks' worth on each level.
"""

import triton
import triton.language as tl

from jbs_kernels.common.random_bits import rounded_stochastically
from jbs_kernels.embedding.tables import FIELDS, aligned, facts_of, last_at_most, pick


@triton.jit
def partial_sums_kernel(
    entries: tl.tuple,
    facts_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    X: tl.constexpr,
    CONFIG: tl.constexpr,
    SPAN: tl.constexpr,
    FIRST: tl.constexpr,
) -> None:
    """`CONFIG.block_m` partial sums of `SPAN` entries each. Their level begins at the row `FIRST` of `partials`."""
    DEPTH: tl.constexpr = CONFIG.unroll
    chunks = tl.program_id(0) * CONFIG.block_m + tl.arange(0, CONFIG.block_m)[:, None]
    exists = chunks < X.entries // SPAN
    key = tl.load(entries[0] + chunks * SPAN, mask=exists, other=0)
    is_whole = exists & (key == tl.load(entries[0] + chunks * SPAN + (SPAN - 1), mask=exists, other=0))
    is_whole &= key < X.parts // X.tables * X.rows
    table = last_at_most(facts_ptr, key % X.rows, X.tables, FIELDS)
    width = aligned(tl.where(is_whole, facts_of(facts_ptr, table)[4], 0), X.vector)
    for left in range(0, tl.max(width), CONFIG.block_d):
        columns = left + tl.arange(0, CONFIG.block_d)[None, :]
        total = tl.zeros((CONFIG.block_m, CONFIG.block_d), tl.float32)
        for first in range(0, X.chunk, DEPTH):
            for step in tl.static_range(DEPTH):
                places = chunks * X.chunk + first + step
                if FIRST == 0:
                    total += _entry(entries, places, is_whole, columns, width, X)
                else:
                    below = places + (FIRST - X.entries // (SPAN // X.chunk))
                    total += _partial(partials_ptr, below, is_whole, columns, width, X)
        tl.store(partials_ptr + (FIRST + chunks).to(tl.int64) * X.pitch + columns, total, mask=columns < width)


@triton.jit
def row_sums_kernel(
    entries: tl.tuple,
    partials_ptr: tl.tensor,
    runs: tl.tuple,
    facts_ptr: tl.tensor,
    rates_ptr: tl.tensor,
    targets: tl.tuple,
    X: tl.constexpr,
    CONFIG: tl.constexpr,
    ACTION: tl.constexpr,
) -> None:
    """Programs take turns at the jobs, each of which is some runs of one part.

    `runs` has each run's first entry, each part's first run, and each part's first job, with one more at the end of
    each. `targets` has the arrays to write and, for Adagrad, their states. `ACTION` is "dense" or "sparse", to store
    the sums in gradients of that form, or "sgd" or "adagrad".
    """
    for job in range(tl.program_id(0), tl.load(runs[2] + X.parts), tl.num_programs(0)):
        part = last_at_most(runs[2], tl.program_id(0) * 0 + job, X.parts, 1)
        facts = facts_of(facts_ptr, part % X.tables)
        tile = job - tl.load(runs[2] + part)
        for number in tl.static_range(len(X.cuts)):
            if facts[1] == number:
                inputs = (entries, partials_ptr, runs)
                _finish(inputs, rates_ptr, targets, part, tile, facts, X, X.cuts[number], CONFIG.unroll, ACTION)


@triton.jit
def _finish(
    inputs: tl.tuple,
    rates_ptr: tl.tensor,
    targets: tl.tuple,
    part: tl.tensor,
    tile: tl.tensor,
    facts: tl.tuple,
    X: tl.constexpr,
    CUT: tl.constexpr,
    DEPTH: tl.constexpr,
    ACTION: tl.constexpr,
) -> None:
    entries, partials_ptr, runs = inputs
    batch = part // X.tables
    width = aligned(facts[4], CUT.vector)
    run = tl.load(runs[1] + part) + tile * CUT.rows + tl.arange(0, CUT.rows)[:, None]
    exists = run < tl.load(runs[1] + part + 1)
    start = tl.load(runs[0] + run, mask=exists, other=0)
    end = tl.load(runs[0] + run + 1, mask=exists, other=0)
    if ACTION == "sparse":
        row = batch * X.capacity + run - tl.load(runs[1] + batch * X.tables)
        row_ptr = targets[0][0] + row.to(tl.int64) * X.width
    else:
        own_row = tl.load(entries[0] + start, mask=exists, other=0) - batch * X.rows - facts[0]
        row = own_row + batch * facts[3]
        row_ptr = pick(targets[0], facts[2]) + row.to(tl.int64) * width
    across = tl.arange(0, CUT.columns)[None, :]

    if ACTION == "sgd" or ACTION == "adagrad":
        rate = tl.load(rates_ptr + 3 * batch) + tl.zeros((CUT.rows, 1), tl.float32)
    if ACTION == "adagrad":
        eps = tl.load(rates_ptr + 3 * batch + 1)
        state_ptr = pick(targets[1], facts[2]) + row
        state = tl.load(state_ptr, mask=exists, other=0.0)
        if CUT.is_split:  # The step needs the whole row, so a wide one is summed twice.
            squares = tl.zeros((CUT.rows, CUT.columns), tl.float32)
            for left in range(0, width, CUT.columns):
                some = _total(entries, partials_ptr, start, end, left + across, width, X, DEPTH)
                squares += some * some
            rate = _adapted(rate, eps, state, squares, width, state_ptr, exists)

    for left in range(0, width if CUT.is_split else 1, CUT.columns):
        columns = left + across
        mask = exists & (columns < width)
        if ACTION == "sgd" or ACTION == "adagrad":
            old = tl.load(row_ptr + columns, mask=mask, other=0.0)
        total = _total(entries, partials_ptr, start, end, columns, width, X, DEPTH)
        if ACTION == "adagrad" and not CUT.is_split:
            rate = _adapted(rate, eps, state, total * total, width, state_ptr, exists)
        if ACTION == "sgd" or ACTION == "adagrad":
            total = old.to(tl.float32) - rate * total
            if old.dtype != tl.float32:
                total = rounded_stochastically(total, old.dtype, tl.load(rates_ptr + 3 * batch + 2), own_row, columns)
        tl.store(row_ptr + columns, total, mask=mask)


@triton.jit
def _adapted(
    rate: tl.tensor,
    eps: tl.tensor,
    state: tl.tensor,
    squares: tl.tensor,
    width: tl.tensor,
    state_ptr: tl.tensor,
    exists: tl.tensor,
) -> tl.tensor:
    """Stores Adagrad's new state, and gives each row's rate."""
    state += tl.sum(squares, 1, keep_dims=True) / width.to(tl.float32)
    tl.debug_barrier()  # Several threads read a row's state, and one of them writes it.
    tl.store(state_ptr, state, mask=exists)
    divisor = tl.sqrt_rn(state) + eps
    return tl.where(divisor == 0, 0.0, rate / divisor)


@triton.jit
def _total(
    entries: tl.tuple,
    partials_ptr: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    X: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Some columns of the sums of the runs from `start` to `end`."""
    total = tl.zeros((start.shape[0], columns.shape[1]), tl.float32)
    longest = tl.max(end - start)
    ends, above, above_end = _level(start, end, X)
    for first in range(0, longest if longest < X.chunk else tl.max(ends[3]), DEPTH):
        for step in tl.static_range(DEPTH):
            total += _entry(entries, _place(ends, first + step), first + step < ends[3], columns, width, X)
    level_first = longest * 0
    level_size = level_first + X.entries // X.chunk
    while longest >= X.chunk:
        ends, above, above_end = _level(above, above_end, X)
        for first in range(0, tl.max(ends[3]), DEPTH):
            for step in tl.static_range(DEPTH):
                places = level_first + _place(ends, first + step)
                total += _partial(partials_ptr, places, first + step < ends[3], columns, width, X)
        level_first += level_size
        level_size //= X.chunk
        longest //= X.chunk
    return total


@triton.jit
def _level(start: tl.tensor, end: tl.tensor, X: tl.constexpr) -> tl.tuple:
    """Splits a range into its two ends, and the range of its whole chunks on the level above.

    The ends are the first place, the place where the chunks begin, the chunks' length, and the ends' own length.
    """
    above = (start + (X.chunk - 1)) // X.chunk
    chunks = tl.maximum(end // X.chunk - above, 0)
    return (start, above * X.chunk, chunks * X.chunk, end - start - chunks * X.chunk), above, above + chunks


@triton.jit
def _place(ends: tl.tuple, number: tl.tensor) -> tl.tensor:
    place = ends[0] + number
    return tl.where(place < ends[1], place, place + ends[2])


@triton.jit
def _entry(
    entries: tl.tuple, places: tl.tensor, mask: tl.tensor, columns: tl.tensor, width: tl.tensor, X: tl.constexpr
) -> tl.tensor:
    source = tl.load(entries[2] + places, mask=mask, other=0).to(tl.int64)
    values = tl.load(entries[1] + source * X.unit + columns, mask=mask & (columns < width), other=0.0).to(tl.float32)
    if len(entries) == 4:
        values = tl.where(values != 0, values * tl.load(entries[3] + places, mask=mask, other=0.0), 0.0)
    return values


@triton.jit
def _partial(
    partials_ptr: tl.tensor, places: tl.tensor, mask: tl.tensor, columns: tl.tensor, width: tl.tensor, X: tl.constexpr
) -> tl.tensor:
    return tl.load(partials_ptr + places.to(tl.int64) * X.pitch + columns, mask=mask & (columns < width), other=0.0)
