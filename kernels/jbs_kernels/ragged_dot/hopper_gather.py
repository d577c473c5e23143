"""The gather prologue of Hopper's grouped GEMM. TMA cannot gather, so two warps copy the rows of A with `cp.async`.

They fill the same pipeline stages as the producer warp, which loads B.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from jbs_kernels.common.access import panel_index
from jbs_kernels.hopper import cluster, pipeline
from jbs_kernels.hopper.dense_output import WorkTile
from jbs_kernels.hopper.gemm import WGMMA_N, GemmStorage, take_work
from jbs_kernels.hopper.wgmma import WGMMA_M
from jbs_kernels.ragged_dot.grouped_gemm import group_bounds, product_steps, source_rows

_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [2, 1], [1, 0]))
# A layout of 64 rows with one for each thread, in which each warp has the same rows as in `_LAYOUT`.
_ONE_EACH = gl.constexpr(gl.DistributedLinearLayout([], [[8], [16], [32], [1], [2]], [[4]], [], [64]))
# Loads return in order, so a load of indices waits for all the copies before it. Those of this many steps are loaded
# together, and as many steps ahead.
_STEPS = gl.constexpr(4)
_ROWS = gl.constexpr(gl.SliceLayout(1, _LAYOUT))


@gluon.jit
def gather_warps(
    storage: GemmStorage, a_ptr: gl.tensor, metadata: gl.tuple, SPEC: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """Copies the tiles of A for every work tile. If nothing is gathered, the warps only join the cluster's barrier."""
    cluster.sync(CONFIG)
    if SPEC.gathers:
        count, work_count = 0, 0
        fields = take_work(storage, work_count)
        while fields[0] >= 0:
            if SPEC.out.clipped:
                count = _product_tiles(storage, a_ptr, metadata, fields, count, SPEC, CONFIG)
            else:
                count = _dw_tiles(storage, a_ptr, metadata, fields, count, SPEC, CONFIG)
            work_count += 1
            fields = take_work(storage, work_count)


@gluon.jit
def _source_rows(
    metadata: gl.tuple, batch: gl.tensor, rows: gl.tensor, end: gl.tensor, LENGTH: gl.constexpr, SPEC: gl.constexpr
) -> gl.tensor:
    """The rows of A for some grouped rows. Those from `end` on repeat the one before."""
    return source_rows(metadata, batch, gl.maximum(gl.minimum(rows, end - 1), 0), LENGTH, SPEC)


@gluon.jit
def _columns(first: gl.tensor) -> gl.tensor:
    # Rounding `first`, which changes nothing, shows the compiler that the copies are aligned.
    return first // WGMMA_M * WGMMA_M + gl.arange(0, WGMMA_M, gl.SliceLayout(0, _LAYOUT))[None, :]


@gluon.jit
def _pointers(matrix_ptr: gl.tensor, rows: gl.tensor, column: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    """The addresses of 64 columns of some rows."""
    return (matrix_ptr + _columns(column)) + rows.to(gl.int64)[:, None] * WIDTH


@gluon.jit
def _copy(
    tile: gl.shared_memory_descriptor, pointers: gl.tensor, column: gl.tensor, height: gl.tensor, WIDTH: gl.constexpr
) -> None:
    """Starts copying the first `height` rows of a tile that begins at `column`, with zeros beyond those and `WIDTH`.

    The other rows must not be read. They all have one address, and one slice of L2 would serve them in turn.
    """
    exists = gl.arange(0, WGMMA_M, _ROWS)[:, None] < height
    if WIDTH % WGMMA_N != 0:
        exists &= _columns(column) < WIDTH
    async_copy.async_load(tile, pointers, exists)


@gluon.jit
def _product_tiles(
    storage: GemmStorage,
    a_ptr: gl.tensor,
    metadata: gl.tuple,
    fields: gl.tuple,
    count: gl.tensor,
    SPEC: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tensor:
    """In the product, a work tile keeps its rows and steps along them."""
    work, batch = WorkTile(*fields[:5]), fields[5]
    base, a_ptr = batch * SPEC.out.rows, a_ptr + panel_index(SPEC.a, batch, 0).to(gl.int64) * SPEC.a.panel_size
    rows, firsts = gl.arange(0, WGMMA_M, _ROWS) - base, (work.upper_row, work.lower_row)
    sources = [_source_rows(metadata, batch, first + rows, work.matrix - base, SPEC.out.rows, SPEC) for first in firsts]
    first_step, end_step = product_steps(batch, fields[6], SPEC, CONFIG)
    for k in range(first_step * CONFIG.block_k, end_step * CONFIG.block_k, CONFIG.block_k):
        stage = pipeline.producer_acquire(storage.stages, count)
        for half in gl.static_range(2):
            pointers, height = _pointers(a_ptr, sources[half], k, SPEC.a.columns), work.matrix - firsts[half]
            _copy(storage.a_tiles.index(2 * stage + half), pointers, k, height, SPEC.a.columns)
        async_copy.mbarrier_arrive(storage.stages.full.index(stage), increment_count=False)
        count += 1
    return count


@gluon.jit
def _dw_tiles(
    storage: GemmStorage,
    a_ptr: gl.tensor,
    metadata: gl.tuple,
    fields: gl.tuple,
    count: gl.tensor,
    SPEC: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tensor:
    """In the weight gradient, each step takes the group's next rows."""
    work = WorkTile(*fields[:5])
    for batch in range(fields[5], fields[5] + SPEC.summed):
        matrix_ptr = a_ptr + panel_index(SPEC.a, batch, 0).to(gl.int64) * SPEC.a.panel_size
        begin, end = group_bounds(metadata, batch, fields[6], SPEC.groups + 1, SPEC)
        following = _rows_of_steps(metadata, batch, begin, end, SPEC)
        for first in range(begin, end, _STEPS * WGMMA_M):
            queue, following = following, _rows_of_steps(metadata, batch, first + _STEPS * WGMMA_M, end, SPEC)
            for k in range(first, gl.minimum(first + _STEPS * WGMMA_M, end), WGMMA_M):
                upper = _pointers(matrix_ptr, gl.convert_layout(queue[0], _ROWS), work.upper_row, SPEC.a.rows)
                # At a constant distance, both tiles' addresses share registers, so no copy waits for one to be free.
                lower, stage = upper + CONFIG.cluster_m // 2, pipeline.producer_acquire(storage.stages, count)
                _copy(storage.a_tiles.index(2 * stage), upper, work.upper_row, end - k, SPEC.a.rows)
                _copy(storage.a_tiles.index(2 * stage + 1), lower, work.lower_row, end - k, SPEC.a.rows)
                async_copy.mbarrier_arrive(storage.stages.full.index(stage), increment_count=False)
                queue, count = queue[1:] + queue[:1], count + 1
    return count


@gluon.jit
def _rows_of_steps(
    metadata: gl.tuple, batch: gl.tensor, first: gl.tensor, end: gl.tensor, SPEC: gl.constexpr
) -> gl.tuple:
    steps: gl.tuple = ()
    for step in gl.static_range(_STEPS):
        rows = first + step * WGMMA_M + gl.arange(0, WGMMA_M, _ONE_EACH)
        steps = steps + (_source_rows(metadata, batch, rows, end, SPEC.b.columns, SPEC),)
    return steps
