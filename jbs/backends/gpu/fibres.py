"""Launches the scatter that collects rows in shared memory, or hands the work to the general one."""

import jax
import jax.numpy as jnp
import numpy as np

from jbs import backends, padding
from jbs.backends.directory import directory
from jbs.backends.gpu import indexing
from jbs.backends.gpu.convert import transpose
from jbs.backends.gpu.dtypes import for_any_dtype
from jbs.backends.gpu.launch import launch
from jbs.backends.operand import Operand, joint_batch, sparse_result
from jbs.layout import Layout
from jbs_kernels.fibres import scatter_window_kernel
from jbs_kernels.specs import Tiles

_WINDOW = 8192  # entries of 4 bytes
_MOST_WINDOWS = 8  # Each reads the whole row again.


@for_any_dtype
def scatter(x: Operand, out: Operand, *, index: Operand, axis: int, adds: bool, flags: jax.Array | None) -> jax.Array:
    serves = axis >= -2 and x.data.dtype.itemsize <= 4 and backends.process_choice() != "interpret"
    tiles = _tiles(out.T if axis == -2 else out) if serves else None
    if tiles is None:
        return indexing.scatter(x, out, index=index, axis=axis, adds=adds, flags=flags)
    if axis == -1:
        return padding.poison(_along_rows(x, index, out, adds, tiles), flags)
    # Entries of a column lie apart in memory, so three transpositions cost less than reading them in place.
    near, far = x.pattern.T, sparse_result(out.data_batch, out.pattern.T, out.data.dtype)
    blocks = _along_rows(_transposed(x, near), _transposed(index, near), far, adds, tiles)
    return padding.poison(transpose(Operand(blocks, far.layout), out), flags)


def _transposed(x: Operand, layout: Layout) -> Operand:
    return Operand(transpose(x, sparse_result(joint_batch(x), layout, x.data.dtype)), layout)


def _tiles(out: Operand) -> Tiles | None:
    """Windows for the rows of the result, unless the average entry lies in a row that needs too many."""
    if out.pattern.is_static:
        lengths = np.maximum(np.diff(out.lines[0]), 1) * float(out.block[1])
        longest, usual = int(lengths.max()), np.average(lengths, weights=lengths)
    else:
        width = out.oriented(out.pattern.grid)[1]
        longest = max(min(out.pattern.capacity, width), 1) * out.block[1]
        usual = min(out.slots_per_row, width) * out.block[1]
    if usual > _MOST_WINDOWS * _WINDOW:
        return None
    windows = -(-longest // _WINDOW)
    return Tiles(1, -(-longest // (128 * windows)) * 128, depth=8, warps=1, splits=min(windows, _MOST_WINDOWS))


def _along_rows(x: Operand, index: Operand, out: Operand, adds: bool, tiles: Tiles) -> jax.Array:
    batches = indexing.scatter_batches(x, index, out, -1)
    return launch(
        scatter_window_kernel,
        x.data,
        index.data,
        x.lines,
        out.lines,
        directory(out),
        out=jnp.zeros(out.data.shape, out.data.dtype) if padding.has_padding(out.pattern) else out.data,
        programs=batches.matrices * x.shape[0] * tiles.splits,
        tiles=tiles,
        X=batches.describe(x),
        INDEX=batches.describe(index),
        OUT=batches.describe(out),
        TERMS=batches.summed,
        ADDS=adds,
    )
