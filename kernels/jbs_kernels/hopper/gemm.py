"""What the kernels for matrix products share. `jbs_kernels.product` has the conventions.

Each of two warpgroups sums 64 x 256 entries, in steps that are 64 deep. The planner draws jobs and announces them, the
streamer loads their steps, and the warpgroups know only how long a job is and where its result goes.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from jbs_kernels.hopper import pipeline
from jbs_kernels.hopper.wgmma import WGMMA_M, new_tiles

WGMMA_N = gl.constexpr(256)
# How many 64 x 64 tiles of its result a warpgroup can have on their way out, where the two share B.
STAGED = gl.constexpr(2)
# The most rows that the memory of a `clipped` matrix may have.
MAX_CLIPPED_ROWS = gl.constexpr(2**30)


class GemmStorage(NamedTuple):
    work: pipeline.Mailbox
    stages: pipeline.Pipeline
    a_tiles: gl.shared_memory_descriptor  # two for each slot, or one where the warpgroups lie side by side
    b_tiles: gl.shared_memory_descriptor  # one, or two


@gluon.jit
def new_storage(sources: gl.tuple, SPEC: gl.constexpr, CONFIG: gl.constexpr, NOTES: gl.constexpr = 5) -> GemmStorage:
    """For jobs of that many integers."""
    B_TILES: gl.constexpr = CONFIG.num_stages * CONFIG.block_n // WGMMA_N
    B_SHAPE: gl.constexpr = (
        [B_TILES, CONFIG.block_k, WGMMA_N] if SPEC.b.transposed else [B_TILES, WGMMA_N, CONFIG.block_k]
    )
    a_tiles = new_tiles(CONFIG.num_stages * CONFIG.block_m // WGMMA_M, sources[0])
    b_tiles = gl.allocate_shared_memory(a_tiles.dtype, B_SHAPE, a_tiles.layout)
    return GemmStorage(
        pipeline.new_mailbox(NOTES, 3), pipeline.new_pipeline(CONFIG.num_stages, 2 * CONFIG.num_ctas), a_tiles, b_tiles
    )


@gluon.jit
def take_work(storage: GemmStorage, jobs: gl.tensor) -> gl.tuple:
    """A warpgroup's next job, after that many."""
    job = pipeline.collect(storage.work, jobs)
    pipeline.consumer_release(storage.work.pipeline, 0)
    return job


@gluon.jit
def tma_coordinates(X: gl.constexpr, panel: gl.tensor, row: gl.tensor, column: gl.tensor) -> gl.tuple:
    """TMA's coordinates for an entry of a matrix. If that is `clipped`, `panel` is the row in memory to stop at."""
    if X.sparse:
        row, column = row % X.block_rows, column % X.block_columns
    if X.transposed:
        row, column = column, row
    return (
        (gl.to_tensor(MAX_CLIPPED_ROWS), panel, MAX_CLIPPED_ROWS - panel + row, column)
        if X.clipped
        else (panel, row, column)
    )


@gluon.jit
def issue_wgmma(
    storage: GemmStorage,
    slot: gl.tensor,
    total: gl.tensor,
    adds: gl.tensor,
    GROUP: gl.constexpr,
    SPEC: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tensor:
    """Starts the product of a warpgroup's tiles in a slot, which `adds` to `total` or replaces it."""
    COLUMNS: gl.constexpr = total.shape[1]
    a = storage.a_tiles.index(slot if CONFIG.block_m == WGMMA_M else 2 * slot + GROUP)
    b = storage.b_tiles.index(2 * slot + GROUP if CONFIG.block_m == WGMMA_M else slot)
    a = a.permute((1, 0)) if SPEC.a.transposed else a
    b = b.slice(0, COLUMNS, 1) if SPEC.b.transposed else b.slice(0, COLUMNS, 0).permute((1, 0))
    return warpgroup_mma(a, b, total, use_acc=adds, is_async=True)


@gluon.jit
def subtiles_of(total: gl.tensor) -> gl.tuple:
    """A sum cut into 64 x 64 tiles, each of which stays in the registers that it is in."""
    if total.shape[1] == WGMMA_M:
        squares = (total,)
    else:
        left, right = total.reshape(WGMMA_M, 2, total.shape[1] // 2).permute(0, 2, 1).split()
        squares = subtiles_of(left) + subtiles_of(right)
    return squares
