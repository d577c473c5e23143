"""Plans a mask of bounds and segment ids on the GPU, with the same result as `jbs.masks.plan.build`.

Rows are the resident tokens and columns are the streamed ones. `jbs.masks.reach` explains the hash tables.
"""

import triton
import triton.language as tl

from jbs_kernels.attention.tiles import matrix_of


@triton.jit
def attention_id_runs_kernel(ids_ptr: tl.tensor, tables_ptr: tl.tensor, CONFIG: tl.constexpr, X: tl.constexpr) -> None:
    """Enters the ends of each run of the columns' ids into zeroed hash tables, `[batch, hashes, 3, buckets]`."""
    CHUNKS: tl.constexpr = (X.columns + CONFIG.block_n - 1) // CONFIG.block_n
    batch = (tl.program_id(0) // CHUNKS).to(tl.int64)
    columns = tl.program_id(0) % CHUNKS * CONFIG.block_n + tl.arange(0, CONFIG.block_n)[None, :]
    pointers = ids_ptr + batch * X.columns + columns
    ids = tl.load(pointers, columns < X.columns, -1)
    is_first = (ids >= 0) & (ids != tl.load(pointers - 1, (columns > 0) & (columns < X.columns), -1))
    is_last = (ids >= 0) & (ids != tl.load(pointers + 1, columns + 1 < X.columns, -1))
    buckets = _buckets(tables_ptr + batch * X.table_size, ids, X)
    tl.atomic_max(buckets, X.columns - columns, is_first, "relaxed")
    tl.atomic_max(buckets + X.buckets, columns, is_first, "relaxed")
    tl.atomic_max(buckets + X.buckets + X.buckets, columns + 1, is_last, "relaxed")


@triton.jit
def attention_plan_kernel(
    bounds_ptr: tl.tensor, ids: tl.tuple, spans_ptr: tl.tensor, CONFIG: tl.constexpr, X: tl.constexpr
) -> None:
    """Writes one tile row of a span table. `ids` holds (row ids, column ids, hash tables) for each set of ids."""
    TILE_ROWS: tl.constexpr = (X.rows + CONFIG.block_m - 1) // CONFIG.block_m
    batch = tl.program_id(0) // TILE_ROWS
    rows = tl.minimum(tl.program_id(0) % TILE_ROWS * CONFIG.block_m + tl.arange(0, CONFIG.block_m), X.rows - 1)
    first, end = _bounded_columns(matrix_of(bounds_ptr, X.bounds, batch, 4), rows, X)
    is_contiguous = rows >= 0
    for index in tl.static_range(len(X.ids)):
        run_first, run_end, is_one_run = _run_of(ids[index], X.ids[index], batch, rows, X)
        first, end, is_contiguous = tl.maximum(first, run_first), tl.minimum(end, run_end), is_contiguous & is_one_run

    sees_any = first < end
    touched = tl.min(tl.where(sees_any, first, X.columns)), tl.max(tl.where(sees_any, end, 0))
    covered = tl.max(first), tl.min(tl.where(sees_any & is_contiguous, end, 0))
    start, full_start, full_stop, stop = tiles_reached(touched, covered, CONFIG.block_n)

    # The spans are the masked tiles before the full ones, the masked tiles after them, and then the full ones.
    before = full_start - start
    masked = before + stop - full_stop
    ends_and_shifts = before, masked, stop - start, start, full_stop - before, full_start - masked
    for index in tl.static_range(6):
        tl.store(spans_ptr + tl.program_id(0).to(tl.int64) * 6 + index, ends_and_shifts[index])


@triton.jit
def tiles_reached(touched: tl.tuple, covered: tl.tuple, WIDTH: tl.constexpr) -> tl.tuple:
    """Turns the columns that any row sees, and those that all rows see, into (start, full start, full stop, stop)."""
    stop = tl.cdiv(touched[1], WIDTH)
    start = tl.minimum(touched[0] // WIDTH, stop)
    full_start = tl.minimum(tl.maximum(tl.cdiv(covered[0], WIDTH), start), stop)
    return start, full_start, tl.minimum(tl.maximum(covered[1] // WIDTH, full_start), stop), stop


@triton.jit
def _bounded_columns(bounds_ptr: tl.tensor, rows: tl.tensor, X: tl.constexpr) -> tl.tuple:
    """The range of columns that `TermInputs.bounds` allow each row."""
    first, end = rows * 0, rows * 0 + X.columns
    if X.bounded[0]:
        first = tl.maximum(rows + tl.load(bounds_ptr), 0)
    if X.bounded[1]:
        end = tl.minimum(end, rows + tl.load(bounds_ptr + 1) + 1)
    if X.bounded[2]:
        end = tl.where(rows < tl.load(bounds_ptr + 2), end, 0)
    if X.bounded[3]:
        end = tl.minimum(end, tl.load(bounds_ptr + 3))
    return first, end


@triton.jit
def _run_of(arrays: tl.tuple, MAPS: tl.constexpr, batch: tl.tensor, rows: tl.tensor, X: tl.constexpr) -> tl.tuple:
    """For each row, a range that contains all the columns with its id, and whether it contains only those."""
    ids = tl.load(matrix_of(arrays[0], MAPS[0], batch, X.rows) + rows)
    buckets = _buckets(matrix_of(arrays[2], MAPS[1], batch, X.table_size), ids[None, :], X)
    is_real = ids[None, :] >= 0
    first = X.columns - tl.min(tl.load(buckets, is_real, -1), 0)
    last_run = tl.min(tl.load(buckets + X.buckets, is_real, -1), 0)
    end = tl.min(tl.load(buckets + X.buckets + X.buckets, is_real, -1), 0)
    first_id = tl.load(matrix_of(arrays[1], MAPS[1], batch, X.columns) + first, first < X.columns, -1)
    return first, end, (first == last_run) & (first_id == ids)


@triton.jit
def _buckets(tables_ptr: tl.tensor, ids: tl.tensor, X: tl.constexpr) -> tl.tensor:
    """Points to the bucket of each of the `[1, n]` ids in each hash table, as `[hashes, n]`."""
    tables = tl.arange(0, len(X.hashes))[:, None]
    multipliers = tl.zeros_like(tables).to(tl.uint32)
    for index in tl.static_range(len(X.hashes)):
        multipliers = tl.where(tables == index, tl.full((), X.hashes[index], tl.uint32), multipliers)
    hashed = ids.to(tl.uint32) * multipliers % tl.full((), X.buckets, tl.uint32)
    return tables_ptr + tables.to(tl.int64) * (3 * X.buckets) + hashed.to(tl.int64)
