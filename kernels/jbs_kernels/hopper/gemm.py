"""Shared-memory storage, TMA coordinates and the wgmma step of Hopper's warp-specialized GEMM kernels.

Each of two consumer warpgroups accumulates a 64 x 256 tile, in steps of 64 along K. The scheduler warp fetches work
tiles and posts them to a mailbox, and the producer warp loads their operands. The consumers know only how many steps a
work tile has and where its result goes. `jbs_kernels.common.gemm` states the conventions of all GEMM kernels.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from jbs_kernels.hopper import pipeline
from jbs_kernels.hopper.wgmma import WGMMA_M

WGMMA_N = gl.constexpr(256)
# How many TMA stores of 64 x 64 subtiles each warpgroup can have in flight, in the kernels whose warpgroups share B.
EPILOGUE_STAGES = gl.constexpr(2)
# The most rows that the memory of a `clipped` matrix may have.
MAX_CLIPPED_ROWS = gl.constexpr(2**30)
# The threads that gather A's rows. Each arrives at a stage's barrier when its own copies have.
GATHER_THREADS = gl.constexpr(64)


class GemmStorage(NamedTuple):
    """A program's shared memory, apart from that of the epilogue."""

    mailbox: pipeline.Mailbox
    stages: pipeline.Pipeline
    a_tiles: gl.shared_memory_descriptor  # two for each stage, or one if the warpgroups split the tile along N
    b_tiles: gl.shared_memory_descriptor  # one for each stage, or two if the warpgroups split the tile along N


@gluon.jit
def new_storage(DTYPE: gl.constexpr, SPEC: gl.constexpr, CONFIG: gl.constexpr, FIELDS: gl.constexpr = 5) -> GemmStorage:
    """Allocates the pipeline for A and B, and a mailbox for work tiles of `FIELDS` integers."""
    B_TILES: gl.constexpr = CONFIG.num_stages * CONFIG.block_n // WGMMA_N
    B_SHAPE: gl.constexpr = (
        [B_TILES, CONFIG.block_k, WGMMA_N] if SPEC.b.transposed else [B_TILES, WGMMA_N, CONFIG.block_k]
    )
    A_SHAPE: gl.constexpr = [CONFIG.num_stages * CONFIG.block_m // WGMMA_M, WGMMA_M, CONFIG.block_k]
    a_tiles = gl.allocate_shared_memory(DTYPE, A_SHAPE, gl.NVMMASharedLayout(128, 16))
    b_tiles = gl.allocate_shared_memory(DTYPE, B_SHAPE, a_tiles.layout)
    # The mailbox's consumers are the producer warp, the two warpgroups and any warps that gather.
    mailbox = pipeline.new_mailbox(FIELDS, 4 if SPEC.gathers else 3)
    stages = pipeline.new_pipeline(CONFIG.num_stages, 2 * CONFIG.num_ctas, 1 + GATHER_THREADS if SPEC.gathers else 1)
    return GemmStorage(mailbox, stages, a_tiles, b_tiles)


@gluon.jit
def take_work(storage: GemmStorage, work_count: gl.tensor) -> gl.tuple:
    """Waits for a consumer warpgroup's next work tile. `work_count` is how many it has taken before."""
    work = pipeline.collect(storage.mailbox, work_count)
    pipeline.consumer_release(storage.mailbox.pipeline, 0)
    return work


@gluon.jit
def tma_coordinates(X: gl.constexpr, panel: gl.tensor, row: gl.tensor, column: gl.tensor) -> gl.tuple:
    """The TMA coordinates of an entry of a matrix.

    If the matrix is `clipped`, `panel` is instead the row in memory at which the copy stops. The descriptor that makes
    this work is built by `_clipped` in `jbs.ops.ragged_dot.hopper`.
    """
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
    stage: gl.tensor,
    acc: gl.tensor,
    use_acc: gl.tensor,
    WARPGROUP: gl.constexpr,
    SPEC: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tensor:
    """Issues an asynchronous wgmma on a warpgroup's tiles in a stage. It adds to `acc` if `use_acc`, or replaces it."""
    COLUMNS: gl.constexpr = acc.shape[1]
    a = storage.a_tiles.index(stage if CONFIG.block_m == WGMMA_M else 2 * stage + WARPGROUP)
    b = storage.b_tiles.index(2 * stage + WARPGROUP if CONFIG.block_m == WGMMA_M else stage)
    a = a.permute((1, 0)) if SPEC.a.transposed else a
    b = b.slice(0, COLUMNS, 1) if SPEC.b.transposed else b.slice(0, COLUMNS, 0).permute((1, 0))
    return warpgroup_mma(a, b, acc, use_acc=use_acc, is_async=True)


@gluon.jit
def subtiles_of(acc: gl.tensor, COLUMNS: gl.constexpr = WGMMA_M) -> gl.tuple:
    """Splits an accumulator into subtiles of so many columns, from left to right, without moving any register."""
    if acc.shape[1] == COLUMNS:
        subtiles = (acc,)
    else:
        left, right = acc.reshape(WGMMA_M, 2, acc.shape[1] // 2).permute(0, 2, 1).split()
        subtiles = subtiles_of(left, COLUMNS) + subtiles_of(right, COLUMNS)
    return subtiles
