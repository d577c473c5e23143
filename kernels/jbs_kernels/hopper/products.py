"""What the kernels for matrix products share. `jbs_kernels.product` has the conventions.

Each of two warpgroups sums 64 x 256 entries, in steps that are 64 deep. The planner draws jobs and announces them, the
streamer loads their steps, and the warpgroups know only how long a job is and where its result goes.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from jbs_kernels.hopper import rings
from jbs_kernels.hopper.tensor_cores import HEIGHT, new_tiles

WIDTH = gl.constexpr(256)
# How many 64 x 64 tiles of its result a warpgroup can have on their way out, where the two share B.
STAGED = gl.constexpr(2)
# The most rows that the memory of a `clipped` matrix may have.
REACH = gl.constexpr(2**30)


class Feed(NamedTuple):
    jobs: rings.Mailbox
    ring: rings.Ring
    a_tiles: gl.shared_memory_descriptor  # two for each slot, or one where the warpgroups lie side by side
    b_tiles: gl.shared_memory_descriptor  # one, or two


@gluon.jit
def new_feed(sources: gl.tuple, SPEC: gl.constexpr, TILES: gl.constexpr, NOTES: gl.constexpr = 5) -> Feed:
    """For jobs of that many integers."""
    B_TILES: gl.constexpr = TILES.stages * TILES.columns // WIDTH
    B_SHAPE: gl.constexpr = [B_TILES, TILES.depth, WIDTH] if SPEC.b.transposed else [B_TILES, WIDTH, TILES.depth]
    a_tiles = new_tiles(TILES.stages * TILES.rows // HEIGHT, sources[0])
    b_tiles = gl.allocate_shared_memory(a_tiles.dtype, B_SHAPE, a_tiles.layout)
    return Feed(rings.new_mailbox(NOTES, 3), rings.new_ring(TILES.stages, 2 * TILES.cluster), a_tiles, b_tiles)


@gluon.jit
def take_job(feed: Feed, jobs: gl.tensor) -> gl.tuple:
    """A warpgroup's next job, after that many."""
    job = rings.collect(feed.jobs, jobs)
    rings.release(feed.jobs.ring, 0)
    return job


@gluon.jit
def corner_of(X: gl.constexpr, panel: gl.tensor, row: gl.tensor, column: gl.tensor) -> gl.tuple:
    """TMA's coordinates for an entry of a matrix. If that is `clipped`, `panel` is the row in memory to stop at."""
    if X.sparse:
        row, column = row % X.block_rows, column % X.block_columns
    if X.transposed:
        row, column = column, row
    return (gl.to_tensor(REACH), panel, REACH - panel + row, column) if X.clipped else (panel, row, column)


@gluon.jit
def start_step(
    feed: Feed,
    slot: gl.tensor,
    total: gl.tensor,
    adds: gl.tensor,
    GROUP: gl.constexpr,
    SPEC: gl.constexpr,
    TILES: gl.constexpr,
) -> gl.tensor:
    """Starts the product of a warpgroup's tiles in a slot, which `adds` to `total` or replaces it."""
    COLUMNS: gl.constexpr = total.shape[1]
    a = feed.a_tiles.index(slot if TILES.rows == HEIGHT else 2 * slot + GROUP)
    b = feed.b_tiles.index(2 * slot + GROUP if TILES.rows == HEIGHT else slot)
    a = a.permute((1, 0)) if SPEC.a.transposed else a
    b = b.slice(0, COLUMNS, 1) if SPEC.b.transposed else b.slice(0, COLUMNS, 0).permute((1, 0))
    return warpgroup_mma(a, b, total, use_acc=adds, is_async=True)


@gluon.jit
def squares_of(total: gl.tensor) -> gl.tuple:
    """A sum cut into 64 x 64 tiles, each of which stays in the registers that it is in."""
    if total.shape[1] == HEIGHT:
        squares = (total,)
    else:
        left, right = total.reshape(HEIGHT, 2, total.shape[1] // 2).permute(0, 2, 1).split()
        squares = squares_of(left) + squares_of(right)
    return squares
