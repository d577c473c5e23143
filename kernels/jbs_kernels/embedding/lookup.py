"""Sums the rows of each bag, and takes the gradient of the weights. A program has some bags of one feature.

A request is `(indices, offsets, weights)`. Its offsets never fall and lie within the indices, which may hold anything.
"""

import triton
import triton.language as tl

from jbs_kernels.common.access import batch_index
from jbs_kernels.embedding.tables import aligned, feature_of, pick
from jbs_kernels.quantize.mx4 import SHORTFALL, load_group, packed_source, stacked, unpacked

WINDOW = tl.constexpr(32)  # A warp finds the least of this many in one instruction.
_DONE = tl.constexpr(2**32 - 1)


@triton.jit
def lookup_kernel(
    tables: tl.tuple, request: tl.tuple, facts_ptr: tl.tensor, out_ptr: tl.tensor, X: tl.constexpr, CONFIG: tl.constexpr
) -> None:
    """A tile of the result. `CONFIG.unroll` rows of each bag are on their way at once."""
    batch, job, facts = _job(facts_ptr, X)
    table_ptr = pick(tables, facts[2])
    for number in tl.static_range(len(X.cuts)):
        if facts[1] == number:
            _look_up(table_ptr, request, out_ptr, batch, job, facts, X, X.cuts[number], CONFIG.unroll)


@triton.jit
def weight_gradient_kernel(
    tables: tl.tuple,
    request: tl.tuple,
    facts_ptr: tl.tensor,
    cotangent_ptr: tl.tensor,
    out_ptr: tl.tensor,
    X: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """For each index of some bags, its row times its bag's cotangent. The result begins as zeros."""
    batch, job, facts = _job(facts_ptr, X)
    table_ptr = pick(tables, facts[2])
    for number in tl.static_range(len(X.cuts)):
        if facts[1] == number:
            _multiply(table_ptr, request, cotangent_ptr, out_ptr, batch, job, facts, X, X.cuts[number], CONFIG.unroll)


@triton.jit
def _look_up(
    table_ptr: tl.tensor,
    request: tl.tuple,
    out_ptr: tl.tensor,
    batch: tl.tensor,
    job: tl.tensor,
    facts: tl.tuple,
    X: tl.constexpr,
    CUT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    width = aligned(facts[4], CUT.vector)
    left = job * 0
    if CUT.is_split:
        across = tl.cdiv(width, CUT.columns)
        left = job % across * CUT.columns
        job = job // across
    bags = job * CUT.rows + tl.arange(0, CUT.rows)[:, None]
    columns = left + tl.arange(0, CUT.columns)[None, :]
    if X.group:
        total = _sum_packed(table_ptr, request, batch, job * CUT.rows, left, facts, X, CUT, DEPTH)
    else:
        table_ptr += batch_index(batch, X.table_map).to(tl.int64) * facts[3] * width
        walk, longest = _walk(request, batch, bags, facts, X)
        sums = tl.zeros((CUT.rows, CUT.columns), tl.float32), tl.zeros((CUT.rows, 1), tl.int32)
        if X.is_swept:
            sums = _sweep(sums, table_ptr, columns, width, walk, longest, facts[3], DEPTH)
        else:
            for first in range(0, longest, DEPTH):
                entries = _entries(walk, first, facts[3], DEPTH)
                for step in tl.static_range(DEPTH):
                    sums = _add(sums, table_ptr, columns, width, entries[step])
        total = _reduced(sums[0], sums[1], X)
    offsets = _result_offsets(batch, bags, facts, X) + columns
    tl.store(out_ptr + offsets, total, mask=(bags < facts[6]) & (columns < width))


@triton.jit
def _sweep(
    sums: tl.tuple,
    table_ptr: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    walk: tl.tuple,
    longest: tl.tensor,
    height: tl.tensor,
    DEPTH: tl.constexpr,
) -> tl.tuple:
    """Adds the rows of each `WINDOW` places lowest first.

    Bags that run at once then cross their table together, and a row that two of them have is still in the L2 cache.
    """
    lanes = tl.arange(0, WINDOW)[None, :]
    for first in range(0, longest, WINDOW):
        rows = tl.load(walk[0] + first + lanes, mask=first + lanes < walk[1], other=-1).to(tl.uint32)
        waiting = tl.where(rows < height.to(tl.uint32), rows * WINDOW + lanes.to(tl.uint32), _DONE)
        for _ in range(0, tl.minimum(longest - first, WINDOW), DEPTH):
            for _step in tl.static_range(DEPTH):
                lowest = tl.min(waiting, 1, keep_dims=True)
                waiting = tl.where(waiting == lowest, _DONE, waiting)
                weight = _weight(walk, first + (lowest % WINDOW).to(tl.int32), lowest != _DONE)
                entry = (lowest // WINDOW).to(tl.int64), lowest != _DONE, weight
                sums = _add(sums, table_ptr, columns, width, entry)
    return sums


@triton.jit
def _add(sums: tl.tuple, table_ptr: tl.tensor, columns: tl.tensor, width: tl.tensor, entry: tl.tuple) -> tl.tuple:
    """The bags' totals and counts, with one more of `_entries`."""
    row, is_used, weight = entry
    values = tl.load(table_ptr + row * width + columns, mask=is_used & (columns < width), other=0.0)
    return sums[0] + weight * values.to(tl.float32), sums[1] + is_used.to(tl.int32)


@triton.jit
def _sum_packed(
    table_ptr: tl.tensor,
    request: tl.tuple,
    batch: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    facts: tl.tuple,
    X: tl.constexpr,
    CUT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """A tile from an MX4 table. A thread has one group of one bag, so that it finds a row and a scale only once."""
    GROUP: tl.constexpr = X.group
    ACROSS: tl.constexpr = CUT.columns // GROUP
    lanes = tl.arange(0, CUT.rows * ACROSS)
    pitch = tl.cdiv(facts[4], GROUP) * (GROUP // 2 + 1)
    within = (left // GROUP + lanes % ACROSS) * (GROUP // 2 + 1)
    size = facts[3].to(tl.int64) * pitch
    source = packed_source(table_ptr, size * X.table_count, X.has_tail)
    corner = batch_index(batch, X.table_map) * size + within
    height = tl.where(within < pitch, facts[3], 0)

    walk, longest = _walk(request, batch, top + lanes // ACROSS, facts, X)
    count = lanes * 0
    totals: tl.tuple = ()
    for _ in tl.static_range(GROUP):
        totals = totals + (tl.zeros(lanes.shape, tl.float32),)
    for first in range(0, longest, DEPTH):
        entries = _entries(walk, first, height, DEPTH)
        groups: tl.tuple = ()
        for step in tl.static_range(DEPTH):
            row, is_used = entries[step][0], entries[step][1]
            groups = groups + (load_group(source, corner + row * pitch, is_used, GROUP, X.has_tail),)
            count += is_used.to(tl.int32)
        for step in tl.static_range(DEPTH):
            values, scale = unpacked(groups[step])
            scale *= entries[step][2]
            added: tl.tuple = ()
            for element in tl.static_range(GROUP):
                added = added + (totals[element] + values[element] * scale,)
            totals = added
    return (_reduced(stacked(totals), count[:, None], X) * SHORTFALL).reshape(CUT.rows, CUT.columns)


@triton.jit
def _multiply(
    table_ptr: tl.tensor,
    request: tl.tuple,
    cotangent_ptr: tl.tensor,
    out_ptr: tl.tensor,
    batch: tl.tensor,
    job: tl.tensor,
    facts: tl.tuple,
    X: tl.constexpr,
    CUT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    width = aligned(facts[4], CUT.vector)
    bags = job * CUT.rows + tl.arange(0, CUT.rows)[:, None]
    table_ptr += batch_index(batch, X.table_map).to(tl.int64) * facts[3] * width
    cotangent_ptr += _result_offsets(batch_index(batch, X.cotangent_map), bags, facts, X)
    walk, longest = _walk(request, batch, bags, facts, X)
    out_ptr += batch.to(tl.int64) * X.indices + walk[2]
    count = tl.zeros((CUT.rows, 1), tl.int32)
    if X.is_mean:
        for first in range(longest):
            count += _entries(walk, first, facts[3], 1)[0][1].to(tl.int32)
    for first in range(0, longest, DEPTH):
        entries = _entries(walk, first, facts[3], DEPTH)
        totals: tl.tuple = ()
        for _ in tl.static_range(DEPTH):
            totals = totals + (tl.zeros((CUT.rows, CUT.columns), tl.float32),)
        for left in range(0, width, CUT.columns):
            columns = left + tl.arange(0, CUT.columns)[None, :]
            cotangent = tl.load(cotangent_ptr + columns, mask=(bags < facts[6]) & (columns < width), other=0.0)
            added: tl.tuple = ()
            for step in tl.static_range(DEPTH):
                mask = entries[step][1] & (columns < width)
                values = tl.load(table_ptr + entries[step][0] * width + columns, mask=mask, other=0.0)
                added = added + (totals[step] + values.to(tl.float32) * cotangent.to(tl.float32),)
            totals = added
        for step in tl.static_range(DEPTH):
            product = _reduced(tl.sum(totals[step], 1, keep_dims=True), count, X)
            tl.store(out_ptr + first + step, product, mask=entries[step][1])


@triton.jit
def _job(facts_ptr: tl.tensor, X: tl.constexpr) -> tl.tuple:
    """This program's request, its job within its feature, and that feature's facts."""
    job = tl.program_id(0) % X.jobs
    facts = feature_of(facts_ptr, job, X)
    return tl.program_id(0) // X.jobs, job - facts[0], facts


@triton.jit
def _walk(request: tl.tuple, batch: tl.tensor, bags: tl.tensor, facts: tl.tuple, X: tl.constexpr) -> tl.tuple:
    """What `_entries` needs for some bags of a feature, and the greatest of their lengths."""
    offsets_ptr = request[1] + batch_index(batch, X.offset_map).to(tl.int64) * (X.bags + 1) + facts[5] + bags
    start = tl.load(offsets_ptr, mask=bags < facts[6], other=0)
    length = tl.load(offsets_ptr + 1, mask=bags < facts[6], other=0) - start
    walk = (request[0] + batch_index(batch, X.index_map).to(tl.int64) * X.indices + start, length, start)
    if len(request) == 3:
        walk = walk + (request[2] + batch_index(batch, X.weight_map).to(tl.int64) * X.indices + start,)  # type: ignore
    return walk, tl.max(length)


@triton.jit
def _entries(walk: tl.tuple, first: tl.tensor, height: tl.tensor, DEPTH: tl.constexpr) -> tl.tuple:
    """For `DEPTH` places in each bag: the row, whether the table has it, and its weight."""
    entries: tl.tuple = ()
    for step in tl.static_range(DEPTH):
        row = tl.load(walk[0] + first + step, mask=first + step < walk[1], other=-1).to(tl.uint32)
        is_used = row < height.to(tl.uint32)
        entries = entries + ((row.to(tl.int64), is_used, _weight(walk, first + step, is_used)),)
    return entries


@triton.jit
def _weight(walk: tl.tuple, place: tl.tensor, is_used: tl.tensor) -> tl.tensor:
    if len(walk) == 4:
        weight = tl.load(walk[3] + place, mask=is_used, other=0.0).to(tl.float32)
    else:
        weight = tl.full(is_used.shape, 1.0, tl.float32)
    return weight


@triton.jit
def _reduced(total: tl.tensor, count: tl.tensor, X: tl.constexpr) -> tl.tensor:
    if X.is_mean:
        total = tl.div_rn(total, tl.maximum(count, 1).to(tl.float32))
    return total


@triton.jit
def _result_offsets(batch: tl.tensor, bags: tl.tensor, facts: tl.tuple, X: tl.constexpr) -> tl.tensor:
    return (batch.to(tl.int64) * X.units + facts[7] + bags.to(tl.int64) * facts[8]) * X.unit
