"""The block CSR and CSC indices behind a Layout, which keeps them as its `tables`.

Each function accepts any leading batch axes. It runs in NumPy when its inputs are concrete, and in JAX when one is
traced, so static and dynamic layouts are built by the same code.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jbs.base import checks, sharding
from jbs.base.checks import Pair, is_traced
from jbs.base.sharding import batched

type IndexArray = Any  # an integer or boolean array, of NumPy or of JAX

# Up to this many comparisons, one fused compare-and-sum beats the launches of a binary search.
_COMPARE_ALL = 2**22
# Above this many cells, traced masks are packed into words before they are counted.
_PACK = 2**16
# How many slots of small blocks are checked for damage. Checking all would take longer than a product with a vector.
_CHECKED_SLOTS = 2**10


class BlockIndices(NamedTuple):
    """The block CSR and CSC indices of each matrix. Every field is int32.

    `row_starts` and `columns` are CSR's row pointers and column indices, and `rows` completes the COO form.
    `column_starts` and `column_rows` are CSC's column pointers and row indices. The blocks are stored only once, in CSR
    order, so `column_slots` says where each block of the CSC order lies.

    A slot is a position in `BlockSparse.blocks`. Unused slots come last in both orders. Checkpoints store the fields by
    name, so the names must not change.
    """

    row_starts: IndexArray  # [..., block rows + 1]: the first slot of each block row
    rows: IndexArray  # [..., capacity]: each slot's block row, or -1
    columns: IndexArray  # [..., capacity]: each slot's block column, or -1
    column_starts: IndexArray  # [..., block columns + 1]: where each column begins in the next two
    column_rows: IndexArray  # [..., capacity]: `rows` in column-major order
    column_slots: IndexArray  # [..., capacity]: the slots in column-major order
    overflowed: IndexArray  # [...]: 1 where blocks did not fit


def namespace(*values: Any) -> Any:
    """`jax.numpy` if any value is traced, and NumPy otherwise."""
    return jnp if is_traced(values) else np


def _aligned(*arrays: IndexArray) -> list[IndexArray]:
    """The arrays in one namespace, with leading axes of size 1 added up to one rank."""
    xp, rank = namespace(arrays), max(array.ndim for array in arrays)
    return [xp.asarray(array).reshape((1,) * (rank - array.ndim) + array.shape) for array in arrays]


def argsort(keys: IndexArray) -> IndexArray:
    """A stable argsort along the last axis."""
    return sharding.argsort(keys) if is_traced(keys) else np.argsort(np.asarray(keys), stable=True).astype(np.int32)


def arange_like(table: IndexArray, size: int) -> IndexArray:
    """`0, ..., size - 1` along a last axis, with the rank of `table`."""
    return namespace(table).arange(size, dtype=np.int32).reshape((1,) * (table.ndim - 1) + (size,))


@batched(1, 1)
def take(table: IndexArray, index: IndexArray) -> IndexArray:
    """`table[..., index]` matrix by matrix, and -1 where `index` is out of range."""
    xp, size = namespace(table, index), table.shape[-1]
    table, index = _aligned(table, index)
    if size == 0:
        return xp.full((*np.broadcast_shapes(table.shape[:-1], index.shape[:-1]), index.shape[-1]), -1, np.int32)
    found = xp.take_along_axis(table, xp.clip(index, 0, size - 1), axis=-1)
    return xp.where((index >= 0) & (index < size), found, -1)


@batched(1, 1)
def count_below(ascending: IndexArray, limits: IndexArray) -> IndexArray:
    """A batched `searchsorted`: how many entries of the sorted, non-negative `ascending` are below each limit."""
    ascending, limits = _aligned(ascending, limits)
    batch, size = np.broadcast_shapes(ascending.shape[:-1], limits.shape[:-1]), ascending.shape[-1]
    if is_traced(ascending, limits):
        if math.prod(batch) * size * limits.shape[-1] <= _COMPARE_ALL:
            return (ascending[..., None, :] < limits[..., None]).sum(-1, dtype=np.int32)
        search = functools.partial(jnp.searchsorted, method="scan_unrolled")  # one launch, where a loop takes many
        return jnp.vectorize(search, signature="(n),(m)->(m)")(ascending, limits).astype(np.int32)
    # Offsetting each matrix into a range of values of its own lets one search serve them all.
    matrix = np.arange(math.prod(batch), dtype=np.int64).reshape((*batch, 1))
    found = np.searchsorted((ascending + (matrix << 32)).ravel(), limits + (matrix << 32))
    return (found - matrix * size).astype(np.int32)


def _count_before(counts: IndexArray, positions: IndexArray) -> IndexArray:
    """The exclusive prefix sum of `counts` at each of `positions`, which range from 0 to the length of `counts`."""
    xp, size = namespace(counts), counts.shape[-1]
    if is_traced(counts) and counts.size * size <= _COMPARE_ALL:  # One launch, where a scan takes several.
        is_before = arange_like(counts, size)[..., None, :] < positions[..., None]
        return jnp.where(is_before, counts[..., None, :], 0).sum(-1, dtype=np.int32)
    return take(xp.cumulative_sum(counts, axis=-1, dtype=np.int32, include_initial=True), positions)


def _first_positions(running: IndexArray, capacity: int) -> IndexArray:
    """Where a running count of kept entries reaches 1, 2, ... `capacity`, or -1 if it never does."""
    positions = count_below(running, arange_like(running, capacity) + 1)
    return namespace(positions).where(positions < running.shape[-1], positions, -1)


def _fit_capacity(nnz: IndexArray, capacity: int | None) -> int:
    """Checks that `nnz` blocks fit `capacity`, and returns it. None stands for the largest concrete `nnz`."""
    if capacity is None:
        return int(nnz.max(initial=0))
    if not is_traced(nnz) and nnz.max(initial=0) > capacity:
        raise ValueError(
            f"the layout has {nnz.max()} blocks in one matrix, more than capacity={capacity}; "
            f"pass a capacity of at least {nnz.max()}"
        )
    return capacity


@batched(1)
def select(keep: IndexArray, capacity: int | None) -> tuple[IndexArray, IndexArray]:
    """Stream compaction: the first `capacity` positions where `keep` is true, padded with -1, and the full count."""
    if not is_traced(keep):
        return _select_on_host(np.asarray(keep), capacity)
    nnz = keep.sum(-1, dtype=np.int32)
    running = _count_before(keep.astype(np.int32), arange_like(keep, keep.shape[-1]) + 1)
    return _first_positions(running, _fit_capacity(nnz, capacity)), nnz


def _select_on_host(keep: np.ndarray, capacity: int | None) -> tuple[IndexArray, IndexArray]:
    """`select` with one quick pass over `keep`, and then work only for what is kept."""
    batch = keep.shape[:-1]
    matrices, positions = np.divmod(np.flatnonzero(keep), max(keep.shape[-1], 1))
    nnz = np.bincount(matrices, minlength=math.prod(batch)).astype(np.int32).reshape(batch)
    kept = np.full((*batch, _fit_capacity(nnz, capacity)), -1, np.int32)
    kept[arange_like(kept, kept.shape[-1]) < nnz[..., None]] = positions
    return kept, nnz


def _starts(coordinates: IndexArray, size: int) -> IndexArray:
    """The CSR or CSC pointers for sorted block rows or block columns, in which unused slots hold -1."""
    return count_below(
        namespace(coordinates).where(coordinates < 0, size, coordinates), arange_like(coordinates, size + 1)
    )


def _from_row_major(
    row_starts: IndexArray, rows: IndexArray, columns: IndexArray, width: int, nnz: IndexArray
) -> BlockIndices:
    """Completes the indices from their CSR half, by sorting the blocks into CSC order."""
    xp = namespace(rows, columns)
    slots = argsort(xp.where(columns < 0, width, columns))
    return BlockIndices(
        row_starts=row_starts,
        rows=rows,
        columns=columns,
        column_starts=_starts(take(columns, slots), width),
        column_rows=take(rows, slots),
        column_slots=slots,
        overflowed=xp.asarray(nnz > rows.shape[-1], dtype=np.int32),
    )


@batched(2)
def from_mask(mask: IndexArray, capacity: int | None) -> BlockIndices:
    """The indices for a boolean `[..., block rows, block columns]` mask."""
    xp, (*batch, height, width) = namespace(mask), mask.shape
    if is_traced(mask) and mask.size > _PACK:
        return _from_words(mask, capacity)
    if is_traced(mask):  # Counting row by row takes fewer launches than one long scan.
        in_row = _count_before(mask.astype(np.int32), arange_like(mask, width) + 1)
        counts = in_row[..., -1] if width else mask.sum(-1, dtype=np.int32)
        starts = _count_before(counts, arange_like(counts, height + 1))
        running, nnz = (starts[..., :-1, None] + in_row).reshape((*batch, height * width)), starts[..., -1]
        cells = _first_positions(running, _fit_capacity(nnz, capacity))
    else:
        cells, nnz = select(np.asarray(mask).reshape((*batch, height * width)), capacity)
    rows, columns = (xp.where(cells < 0, -1, part) for part in xp.divmod(cells, max(width, 1)))
    row_starts = xp.minimum(starts, capacity) if is_traced(mask) else _starts(rows, height)
    return _from_row_major(row_starts, rows, columns, width, nnz)


def _from_words(mask: jax.Array, capacity: int | None) -> BlockIndices:
    """`from_mask` for a large traced mask, packed into 32-bit words. It finds each slot's word, and then its bit."""
    *batch, height, width = mask.shape
    per_row = -(-width // 32)
    bits = jnp.pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, -width % 32)]).reshape((*batch, height * per_row, 32))
    words = (bits.astype(np.int32) << arange_like(bits, 32)).sum(-1, dtype=np.int32)
    before = jnp.cumulative_sum(jax.lax.population_count(words), axis=-1, dtype=np.int32, include_initial=True)
    nnz = before[..., -1]
    slots = arange_like(before, _fit_capacity(nnz, capacity))
    word_index = count_below(before[..., 1:], slots + 1)
    word, rank, bit = take(words, word_index), slots - take(before, word_index), jnp.zeros_like(word_index)
    for step in (16, 8, 4, 2, 1):
        bit = jnp.where(jax.lax.population_count(word & ~(-1 << (bit + step))) <= rank, bit + step, bit)
    rows, columns = (
        jnp.where(slots < nnz[..., None], x, -1) for x in (word_index // per_row, word_index % per_row * 32 + bit)
    )
    return _from_row_major(jnp.minimum(before[..., ::per_row], slots.shape[-1]), rows, columns, width, nnz)


@batched(1, 1)
def sort_entries(rows: IndexArray, columns: IndexArray) -> tuple[IndexArray, IndexArray]:
    """The stable row-major argsort of some coordinates and, in that order, which are first occurrences."""
    xp = namespace(rows, columns)
    order: IndexArray
    if is_traced(rows, columns):
        order = jnp.lexsort((columns, rows), axis=-1).astype(np.int32)
    else:  # NumPy sorts one wide key faster than two.
        order = np.argsort((np.asarray(rows, np.int64) << 32) + np.asarray(columns), stable=True).astype(np.int32)
    rows, columns = take(rows, order), take(columns, order)
    repeats = (rows == xp.roll(rows, 1, -1)) & (columns == xp.roll(columns, 1, -1))
    return order, ~repeats | (arange_like(order, order.shape[-1]) == 0)


@batched(1, 1)
def from_entries(rows: IndexArray, columns: IndexArray, grid: Pair, capacity: int | None) -> BlockIndices:
    """The indices for `[..., n]` block coordinates in any order. Duplicates and those off the grid are ignored."""
    rows, columns = namespace(rows, columns).broadcast_arrays(*_aligned(rows, columns))
    if rows.ndim == 1 and not is_traced(rows, columns):  # SciPy's counting sort is faster, and takes less memory.
        if not (on_grid := _is_on_grid(rows, columns, grid)).all():
            rows, columns = rows[on_grid], columns[on_grid]
        pattern = scipy.sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), grid)
        return from_csr(pattern.indptr, pattern.indices, grid, capacity)
    order, is_first = sort_entries(rows, columns)
    rows, columns = take(rows, order), take(columns, order)
    kept, nnz = select(is_first & _is_on_grid(rows, columns, grid), capacity)
    rows, columns = take(rows, kept), take(columns, kept)
    return _from_row_major(_starts(rows, grid[0]), rows, columns, grid[1], nnz)


def _is_on_grid(rows: IndexArray, columns: IndexArray, grid: Pair) -> IndexArray:
    return (rows >= 0) & (rows < grid[0]) & (columns >= 0) & (columns < grid[1])


def from_csr(row_starts: np.ndarray, columns: np.ndarray, grid: Pair, capacity: int | None) -> BlockIndices:
    """The indices of one matrix, from concrete CSR arrays whose rows are sorted and hold no duplicates."""
    nnz = checks.count("the number of stored blocks", len(columns))
    spare = _fit_capacity(np.asarray(nnz), capacity) - nnz
    row_starts, columns = (x.astype(np.int32, copy=False) for x in (row_starts, columns))
    by_column = scipy.sparse.csr_array((np.arange(nnz, dtype=np.int32), columns, row_starts), grid).tocsc()

    def padded(table: np.ndarray, fill: Any = -1) -> np.ndarray:
        table = table.astype(np.int32, copy=False)
        return np.concatenate([table, np.full(spare, fill, np.int32)]) if spare else table

    return BlockIndices(
        row_starts=row_starts,
        rows=padded(np.repeat(np.arange(grid[0], dtype=np.int32), np.diff(row_starts))),
        columns=padded(columns),
        column_starts=by_column.indptr.astype(np.int32, copy=False),
        column_rows=padded(by_column.indices),
        column_slots=padded(by_column.data, np.arange(nnz, nnz + spare)),
        overflowed=np.zeros((), np.int32),
    )


@batched(1)
def one_in_each_row(columns: IndexArray, width: int) -> BlockIndices:
    """The indices of matrices whose row `i` stores only the block at `columns[..., i]`, which must be on the grid."""
    xp, (*batch, height) = namespace(columns), columns.shape
    row_starts = xp.zeros_like(columns, shape=(*batch, height + 1)) + arange_like(columns, height + 1)
    return _from_row_major(row_starts, row_starts[..., :-1], columns, width, row_starts[..., -1])


@batched(1)
def transpose(tables: BlockIndices) -> BlockIndices:
    """The indices of the transposed matrices, in which CSR and CSC swap roles."""
    return BlockIndices(
        row_starts=tables.column_starts,
        rows=take(tables.columns, tables.column_slots),
        columns=tables.column_rows,
        column_starts=tables.row_starts,
        column_rows=tables.columns,
        column_slots=inverse(tables.column_slots),
        overflowed=tables.overflowed,
    )


def inverse(permutation: IndexArray) -> IndexArray:
    """The inverse of permutations along the last axis."""
    positions = arange_like(permutation, permutation.shape[-1])
    if is_traced(permutation):
        scatter = jnp.vectorize(lambda x: jnp.zeros_like(x).at[x].set(positions.ravel()), signature="(n)->(n)")
        return scatter(permutation)
    places = np.zeros(permutation.shape, np.int32)
    np.put_along_axis(places, np.clip(np.asarray(permutation), 0, places.shape[-1] - 1), positions, -1)
    return places


@batched(1, gives=0)
def are_lost(tables: BlockIndices, samples: bool) -> IndexArray:
    """1 for each matrix that overflowed, or whose indices are inconsistent, as after arithmetic on the leaves.

    Such arithmetic changes every slot. So with `samples` only some are checked, spaced evenly back from the last.
    """
    xp, capacity = namespace(tables), tables.rows.shape[-1]
    row_starts, rows, columns, column_starts, column_rows, column_slots, overflowed = map(xp.asarray, tables)
    if capacity == 0:
        return (overflowed != 0).astype(np.int32)
    step, nnz = -(-capacity // _CHECKED_SLOTS) if samples else 1, row_starts[..., -1:]
    slots = (capacity - 1) % step + step * arange_like(rows, -(-capacity // step))
    own_rows, column_rows, column_slots = (
        take(table, slots) if step > 1 else table for table in (rows, column_rows, column_slots)
    )

    def lies_in(starts: IndexArray, segments: IndexArray) -> IndexArray:
        return (segments >= 0) & (take(starts, segments) <= slots) & (slots < take(starts, segments + 1))

    by_column = lies_in(column_starts, take(columns, column_slots)) & (take(rows, column_slots) == column_rows)
    is_consistent = xp.where(slots < nnz, lies_in(row_starts, own_rows) & by_column, own_rows == -1)
    is_consistent &= (nnz <= capacity) & (overflowed[..., None] == 0)
    return (~is_consistent).astype(np.int32).max(-1)  # Any step after the reduction would be one more launch.


@batched(1, 1, 1)
def find(tables: BlockIndices, rows: IndexArray, columns: IndexArray) -> IndexArray:
    """The slot of the block at each of the `[..., n]` coordinates, or -1 if it is not stored."""
    xp = namespace(tables, rows, columns)
    starts, stored, rows, columns = _aligned(tables.row_starts, tables.columns, rows, columns)
    if xp is np and stored.ndim == 1 and stored.size:  # One search of wide keys takes fewer passes.
        keys = (np.asarray(tables.rows, np.int64)[: starts[-1]] << 32) + stored[: starts[-1]]
        slot = np.searchsorted(keys, (rows.astype(np.int64) << 32) + columns).astype(np.int32)
        return np.where((rows >= 0) & (take(tables.rows, slot) == rows) & (take(stored, slot) == columns), slot, -1)
    slot, end = take(starts, rows), take(starts, rows + 1)
    longest_row = min(stored.shape[-1], tables.column_starts.shape[-1] - 1)
    for bit in reversed(range(longest_row.bit_length())):
        last = slot + ((1 << bit) - 1)
        slot = xp.where((last < end) & (take(stored, last) < columns), last + 1, slot)
    return xp.where((rows >= 0) & (slot < end) & (take(stored, slot) == columns), slot, -1)


@batched(1, gives=2)
def slot_grid(tables: BlockIndices) -> IndexArray:
    """`[..., block rows, block columns]`: the slot of each block, or -1 if it is not stored."""
    rows, columns = tables.rows, tables.columns
    grid = (tables.row_starts.shape[-1] - 1, tables.column_starts.shape[-1] - 1)
    if not is_traced(tables):
        rows, columns = np.asarray(rows), np.asarray(columns)
        slots = np.full((*rows.shape[:-1], *grid), -1, np.int32)
        used = np.nonzero(rows >= 0)
        slots[(*used[:-1], rows[used], columns[used])] = used[-1]
        return slots

    @functools.partial(jnp.vectorize, signature="(n),(n)->(r,c)")
    def scatter(rows: jax.Array, columns: jax.Array) -> jax.Array:
        cells = jnp.full(grid, -1, np.int32).at[rows, columns]
        return cells.set(arange_like(rows, rows.shape[0]), mode="drop", wrap_negative_indices=False)

    return scatter(rows, columns)
