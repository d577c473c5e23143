"""The portable key/value loader. It reads a contiguous cache as it lies, and a paged one through its page table."""

import triton
import triton.language as tl

from jbs_kernels.attention import float8
from jbs_kernels.attention.specs import Inputs, PagedInputs
from jbs_kernels.attention.tiles import TileCoords, gather_tokens, load_tokens
from jbs_kernels.attention.work_items import WorkItem
from jbs_kernels.common.access import clamp


@triton.jit
def look_up(inputs: Inputs, item: WorkItem, keys: tl.tensor, CALL: tl.constexpr) -> tl.tuple:
    """The page and the slot of each key. One outside the item's range is masked, and stands for the nearest inside."""
    X: tl.constexpr = CALL.paging
    keys = tl.minimum(tl.maximum(keys, item.first_key), item.last_key)
    pages = tl.load(PagedInputs(*inputs.paged).page_table + item.sequence * X.max_pages + (keys >> X.page_bits))
    return clamp(pages, X.num_pages - 1), keys & X.page_size - 1


@triton.jit
def rows_of_keys(inputs: Inputs, item: tl.tuple, coords: TileCoords, CALL: tl.constexpr) -> tl.tensor:
    """Where a tile's keys lie: the first one if they are contiguous, and otherwise `[n, 1]` rows of the pool."""
    if CALL.paging is None:
        rows = coords.kv_start
    else:
        pages, slots = look_up(inputs, item, coords.kv_start + tl.arange(0, coords.columns.numel)[:, None], CALL)
        rows = pages * CALL.paging.page_size + slots
    return rows


@triton.jit
def load_cached(
    source: tl.tensor, X: tl.constexpr, rows: tl.tensor, coords: TileCoords, DTYPE: tl.constexpr, CALL: tl.constexpr
) -> tl.tuple:
    """Loads a tile of keys or of values, as `DTYPE`."""
    if CALL.paging is None:
        chunks = load_tokens(source, X, coords.batch_head, rows, coords.columns.numel)
    elif CALL.paging.float8 is None:
        chunks = gather_tokens(source, X, coords.batch_head, rows)
    else:
        chunks = float8.gather(source, X, coords.batch_head, rows, DTYPE, CALL.paging)
    return chunks
