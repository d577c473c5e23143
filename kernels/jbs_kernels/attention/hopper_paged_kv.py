"""The producer warp's loader for a paged cache: one TMA load for each page and each 64 columns of a tile.

A pool has one descriptor, whose axes are (page, head, slot, dim).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jbs_kernels.attention.paged_kv import look_up
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.attention.work_items import WorkItem
from jbs_kernels.common.access import batch_index
from jbs_kernels.hopper.ptx import emit

# The width of the 128-byte swizzle. A wider tile lies in shared memory as whole boxes of it, one after another.
BOX_COLUMNS = gl.constexpr(64)


@gluon.jit
def look_up_pages(
    inputs: Inputs, item: WorkItem, start: gl.tensor, CALL: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tensor:
    """The pages of the tile that starts at that key, one in each lane."""
    offsets = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0])) * min(CALL.paging.page_size, CONFIG.block_n)
    return look_up(inputs, item, start + (offsets & CONFIG.block_n - 1), CALL)[0]


@gluon.jit
def load_pages(
    pool: tma.tensor_descriptor,
    X: gl.constexpr,
    place: gl.tuple,
    pages: gl.tensor,
    barrier: gl.shared_memory_descriptor,
    tile: gl.tuple,
    CALL: gl.constexpr,
) -> None:
    """Starts the loads of a tile, whose `place` begins with its batch-head index and its first key."""
    ROWS: gl.constexpr = pool.block_shape[2]
    PAGES: gl.constexpr = tile[0].shape[0] // ROWS
    head, slot = batch_index(place[0], X.head_map), place[1] & CALL.paging.page_size - 1
    # Unrolled, each load would set up its registers anew, and those instructions slow the consumers. The grid has one
    # axis, but ptxas cannot tell.
    for index in range(PAGES * gl.num_programs(1)):
        emit('.pragma "nounroll";')
        page = gl.max(gl.where(gl.arange(0, 32, pages.type.layout) == index, pages, 0), 0)
        for chunk in gl.static_range(len(tile)):
            boxes = tile[chunk].reinterpret(
                pool.dtype, [X.widths[chunk] // BOX_COLUMNS * PAGES, ROWS, BOX_COLUMNS], tile[chunk].layout
            )
            for box in gl.static_range(X.widths[chunk] // BOX_COLUMNS):
                corner = page, head, slot, X.starts[chunk] + box * BOX_COLUMNS
                tma.async_load(pool, corner, barrier, boxes.index(box * PAGES + index))
